"""Adds and drops backfills: rules whose work has a lower priority than the nightly sync."""

from collections.abc import Iterable
from dataclasses import replace
from datetime import UTC, datetime

from shotrelay.catalog import history
from shotrelay.catalog.history import Action
from shotrelay.catalog.plan import backfills, rules
from shotrelay.catalog.plan.rules import Rule
from shotrelay.catalog.sites import registry
from shotrelay.catalog.totals import coverage
from shotrelay.config import Config
from shotrelay.domain.embargo import Embargo
from shotrelay.domain.layouts import campaign_order
from shotrelay.domain.selection import Selection, has_wildcard, start
from shotrelay.errors import UsageError
from shotrelay.steps.context import Context, log
from shotrelay.steps.deliver.release import release_unneeded
from shotrelay.steps.plan.copy_rules import keep_rules_current
from shotrelay.text import encode, printable


def make_rule(
    config: Config,
    source: str,
    to: Iterable[str],
    selection: Selection,
    priority: int = rules.USUAL_PRIORITY,
) -> Rule:
    """Check the options that a person typed, and make a rule of them."""
    config.source(source)
    sites = sorted({site for names in to for site in names.replace(",", " ").split()})
    if not sites:
        raise UsageError("to: name at least one site")
    for site in sites:
        check_destination(config, source, site, selection)
    if not 0 <= priority < rules.NIGHTLY_PRIORITY:
        raise UsageError(
            f"priority: choose 0 to {rules.NIGHTLY_PRIORITY - 1}; a higher number goes first"
        )
    if selection.campaigns and not config.source(source).keys.has_campaigns:
        raise UsageError(f"campaigns: the layout of {source} has none; leave this option out")
    check_whole_shots(config, source, selection)
    return Rule(source, tuple(sites), selection, priority)


def check_destination(config: Config, source: str, site: str, selection: Selection) -> None:
    settings = config.source(source)
    if not config.site(site).store:
        raise UsageError(f"to: {site} has no store; set sites.{site}.store")
    if site not in config.reachable(settings.origin):
        raise UsageError(
            f"to: no route leads to {site}; add [[links]] from {settings.origin} to {site}"
        )
    for embargo in barring(config, source, site):
        if embargo.selection.covers(selection):
            raise UsageError(f"to: {site} may not have it, because {embargo}")


def barring(config: Config, source: str, site: str) -> list[Embargo]:
    return [one for one in config.embargoes_at(source, datetime.now(UTC)) if site not in one.sites]


def check_whole_shots(config: Config, source: str, selection: Selection) -> None:
    """Refuses a selection that could take part of a shot's folder."""
    layout = config.source(source).keys
    if selection.diagnostics and layout.splits_shots_by_diagnostic:
        raise UsageError(
            f"diagnostics: each shot of {source} is copied as one folder, "
            f"with all its diagnostics; leave this option out"
        )
    for glob in selection.keys or () if layout.has_folders else ():
        first = encode(start(glob))
        is_prefix = has_wildcard(glob) and glob.endswith("*") and not has_wildcard(glob[:-1])
        folder = layout.folder(first + b"x" * has_wildcard(glob))
        is_whole = folder is None or (is_prefix and folder == first)
        if (has_wildcard(glob) and not is_prefix) or not is_whole:
            raise UsageError(
                f"keys: each shot of {source} is one folder, and {printable(glob)} may select part "
                "of one: name whole folders, like 'folder/*', or use --shots"
            )


def check_matches(ctx: Context, rule: Rule) -> None:
    """Refuse a selection that matches nothing, and say what the source has. Scan first."""
    with ctx.catalog.transaction() as db:
        if backfills.size_of(db, rule.source, rule.selection) is not None:
            return
    layout = ctx.config.sources[rule.source].keys
    folders = ctx.sources.open(rule.source).folders(ctx.cancel)
    raise _no_match(ctx, rule.source, rule.selection, map(layout.campaign_of, folders))


def check_known(ctx: Context, source: str, selection: Selection) -> None:
    """The same for files that the source may have lost. It asks only the catalog."""
    with ctx.catalog.transaction() as db:
        if selection == Selection() or backfills.has_known(db, source, selection):
            return
    raise _no_match(ctx, source, selection, ())


def _no_match(ctx: Context, source: str, selection: Selection, more: Iterable[str]) -> UsageError:
    with ctx.catalog.transaction() as db:
        there = backfills.contents(db, source, selection.campaigns)
        scanned = coverage.campaigns(db, source, Selection())
    campaigns = sorted({*scanned, *more} - {""}, key=campaign_order)
    hints = [f"it has the campaigns {', '.join(campaigns)}" if campaigns else "it has no campaigns"]
    where = "the chosen campaigns have" if selection.campaigns else "it has"
    if there.first_shot is not None:
        hints.append(f"{where} shots {there.first_shot}-{there.last_shot}")
    if there.diagnostics:
        hints.append(f"{where} the diagnostics {', '.join(there.diagnostics)}")
    return UsageError(f"nothing in {source} matches ({selection}): {'; '.join(hints)}")


def add(ctx: Context, rule: Rule, *, approved: bool = False, attended: bool = False) -> Rule:
    """Add the rule. Airflow starts a run for it, unless the caller runs it (`attended`)."""
    with ctx.catalog.transaction() as db:
        registry.register(db, ctx.config)
        added = backfills.add(db, replace(rule, made_by=printable(ctx.person)))
        history.record(db, ctx.person, Action.BACKFILL, rule.source, str(added))
        if attended:
            backfills.extend_claim(db, added.id)
        if approved:
            backfills.approve(db, added)
            history.record(db, ctx.person, Action.APPROVE, rule.source, str(added))
    log.info(f"Rule {added.id}: {rule.selection} of {rule.source}, at {', '.join(rule.sites)}")
    if not attended:
        # An attended rule is planned next, and planning copies the rules to the stores.
        keep_rules_current(ctx)
    return added


def drop(ctx: Context, rule_id: int) -> Rule:
    with ctx.catalog.transaction() as db:
        backfills.stop(db, rule := backfills.named(db, rule_id), ctx.person)
    keep_rules_current(ctx)
    release_unneeded(ctx)
    return rule
