"""`shotrelay rules`, `pause` and `resume`."""

from shotrelay.admin import backfill
from shotrelay.catalog import models
from shotrelay.catalog.plan import rules
from shotrelay.catalog.plan.rules import Rule
from shotrelay.catalog.sites import pauses, registry
from shotrelay.cli import output, session
from shotrelay.config import Config
from shotrelay.embedded.catalog import open_catalog
from shotrelay.steps.deliver.release import release_unneeded


def show(config: Config, as_json: bool) -> None:
    with open_catalog(config) as catalog, catalog.transaction() as db:
        registry.register(db, config)
        every = rules.read(db, models.Rule.source.in_(list(config.sources)))
    if as_json:
        output.show_json({"rules": [_json(rule) for rule in every]})
    elif every:
        rows = (
            (str(r.id), r.source, str(r.selection), ", ".join(r.sites), str(r.priority), r.state)
            for r in every
        )
        output.show_table(
            ("id", "source", "selection", "sites", "priority", "state"), rows, range(1)
        )
    else:
        output.show("There are no rules: set replicate_to, or run `shotrelay backfill`.")


def drop(config: Config, rule_id: int, as_json: bool) -> None:
    with session.foreground(config) as ctx:
        rule = backfill.drop(ctx, rule_id)
    if as_json:
        output.show_json({"dropped": _json(rule)})
    else:
        output.show(f"Dropped rule {rule.id} and cancelled its work. Files that have arrived stay.")


def _json(rule: Rule) -> dict[str, object]:
    return {
        "id": rule.id,
        "source": rule.source,
        "sites": rule.sites,
        "campaigns": rule.selection.sorted_campaigns,
        "shots": rule.selection.span,
        "diagnostics": rule.selection.diagnostics,
        "selection": rule.selection.as_json(),
        "priority": rule.priority,
        "state": rule.state,
    }


def set_paused(config: Config, site: str, pause: bool, as_json: bool) -> None:
    config.site(site)
    with session.foreground(config) as ctx:
        with ctx.catalog.transaction() as db:
            registry.register(db, config)
        with ctx.catalog.transaction() as db:
            pauses.set_paused(db, site, pause, ctx.person)
        release_unneeded(ctx)
    if as_json:
        output.show_json({"site": site, "paused": pause})
    elif pause:
        output.show(
            f"{site} is paused. Work takes another route, or waits for `shotrelay resume {site}`."
        )
    else:
        output.show(f"{site} is resumed. Backfills continue now, and other work at the next sync.")
