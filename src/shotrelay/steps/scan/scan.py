"""scan: streams a source's listing into the catalog, and diffs it there."""

from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from dataclasses import replace
from datetime import datetime
from typing import NamedTuple

from shotrelay.catalog import Connection
from shotrelay.catalog.models import Step
from shotrelay.catalog.plan import live, rules
from shotrelay.catalog.plan.rules import Rule
from shotrelay.catalog.problems import acknowledgements, problems
from shotrelay.catalog.problems.problems import Problem
from shotrelay.catalog.scan import accidents, answers, incomplete_shots, listing
from shotrelay.catalog.scan.answers import Answer, Losses
from shotrelay.catalog.scan.incomplete_shots import Held
from shotrelay.catalog.scan.listing import Changes
from shotrelay.catalog.sites import pauses, registry
from shotrelay.catalog.totals import coverage
from shotrelay.codes import ACCEPTABLE, Code
from shotrelay.domain.selection import Selection
from shotrelay.errors import CancelledError, ShotrelayError, TemporaryError
from shotrelay.sources.interface import ClosedError
from shotrelay.steps.audit.close_copies import follow_source
from shotrelay.steps.context import Context, log
from shotrelay.steps.scan.ingest import Ingest
from shotrelay.steps.sites.check_site import prepare
from shotrelay.text import count, duration

_IF_ACCEPTED = (
    "Accept these changes? The copies of lost files are kept, and what is replaced or "
    "dropped from a shot moves to superseded/"
)


class MassLossError(ShotrelayError):
    """So much of the source seems lost or damaged that a person must say whether it is."""

    code = Code.SOURCE_LOSS

    def __init__(self, question: str, losses: Losses) -> None:
        self.question, self.losses = question, losses
        super().__init__(
            f"{question}, so nothing was changed. Check that the source is mounted and intact. "
            f"If the changes are intended, {accidents.HOW_TO_ACCEPT}"
        )


class _Reach(NamedTuple):
    campaigns: frozenset[str] | None
    also_wanted: Selection | None
    whole: bool
    """It lists all that is wanted or asked about."""


class _Pass(NamedTuple):
    changes: Changes
    held: Held
    question: str | None


def scan(
    ctx: Context,
    source: str,
    selection: Selection | None = None,
    *,
    accept_gone: bool = False,
    accept_held: bool = False,
    accept_losses: Losses | None = None,
    agrees: Callable[[str], bool] = lambda _: False,
) -> Changes:
    """Lists only the campaigns of the selection, or else those that some rule asks for.

    What looks like loss or damage is held back, unless a person `agrees` to the question. It may
    be accepted beforehand: all of it, the keys with a `held` problem, or a question's losses.
    """
    settings = ctx.config.source(source)
    with ctx.catalog.transaction() as db:
        registry.register(db, ctx.config)
        standing = rules.in_force(db, source)
        # What was asked about must stay within reach of an answer, even without a rule.
        asked = frozenset(answers.asked(db, source))
        in_doubt = asked | answers.held_campaigns(db, source)
        if not (standing or selection or in_doubt):
            problems.clear_scan(db, source)
            log.info(f"Nothing of {source} is wanted anywhere: set replicate_to, or run a backfill")
            return Changes(0, 0, 0)
        if not settings.in_s3 and settings.origin in pauses.paused(db):
            reason = f"{settings.origin} is paused, so {source} wasn't scanned"
            problems.clear_scan(db, source, (), but=ACCEPTABLE)
            problems.record(db, [Problem(source, Step.SCAN, Code.PAUSED, reason, blocking=False)])
            return Changes(0, 0, 0)
    reach = _reach(rules.campaigns_of(standing), selection, asked, in_doubt)
    answer = Answer(accept_gone, accept_held, accept_losses or {})
    try:
        changes = _until_settled(ctx, source, reach, answer, agrees)
    except CancelledError:
        raise
    except ShotrelayError as error:
        problem, known = Problem(source, Step.SCAN, error.code, str(error)), False
        with suppress(TemporaryError), ctx.catalog.transaction() as db:
            problems.clear_scan(db, source, (), but=ACCEPTABLE - {error.code})
            problems.record(db, [problem])
            if isinstance(error, MassLossError):
                answers.ask(db, source, error.losses, asked - (reach.campaigns or asked))
            elif isinstance(error, ClosedError):
                listing.narrow(db, source, {b"": error.mode})
            # A backfill can't do without its listing.
            known = not selection and acknowledgements.covers(db, problem)
        if not known:
            if not selection:
                with suppress(TemporaryError):
                    _look_at_stores(ctx, standing)
                    follow_source(ctx, source)
            raise
        log.warning("%s wasn't scanned, which is acknowledged: %s", source, error)
        return Changes(0, 0, 0)
    coverage.refresh(ctx.catalog, source)
    return changes


def _reach(
    wanted: frozenset[str] | None,
    selection: Selection | None,
    asked: frozenset[str],
    in_doubt: frozenset[str],
) -> _Reach:
    if selection:
        chosen = selection.campaigns
        whole = chosen is None or (wanted is not None and wanted | asked <= chosen)
        return _Reach(chosen, selection, whole)
    if wanted is None:
        return _Reach(None, None, True)
    unwanted = in_doubt - wanted
    return _Reach(wanted | in_doubt, Selection(unwanted) if unwanted else None, True)


def _look_at_stores(ctx: Context, standing: Sequence[Rule]) -> None:
    """No plan follows a scan that failed, and a store that is away must still be noticed."""
    with ctx.catalog.transaction() as db:
        wanting = {site for rule in standing for site in rule.sites} - pauses.paused(db)
    prepare(ctx, sorted(wanting.intersection(ctx.config.stores)), create_stores=False)


def _until_settled(
    ctx: Context, source: str, reach: _Reach, answer: Answer, agrees: Callable[[str], bool]
) -> Changes:
    """Lists again once after shots have settled, and once after a yes. No lock is held between."""
    changes, waited = Changes(0, 0, 0), False
    while True:
        try:
            done = _scan(ctx, source, reach, answer)
        except MassLossError as error:
            if not agrees(f"{error.question}. {_IF_ACCEPTED}"):
                raise
            answer = replace(answer, losses=error.losses)
            continue
        changes += done.changes
        # What this pass has held, nobody has seen yet.
        answer = replace(answer, held=False)
        if (seconds := done.held.settles_in) is not None and not waited:
            log.info(f"Waiting {duration(seconds)} for the newest files of {source} to settle")
            ctx.cancel.sleep(seconds)
            waited = True
        elif done.question and agrees(f"{done.question}. {_IF_ACCEPTED}"):
            answer = replace(answer, held=True)
        else:
            if done.question:
                log.warning("%s. Those that would change a copy are held back", done.question)
            return changes


def _scan(ctx: Context, source: str, reach: _Reach, answer: Answer) -> _Pass:
    settings, (campaigns, also_wanted, whole) = ctx.config.sources[source], reach
    with ctx.catalog.connection() as db:
        _await_scan_lock(ctx, db, source)
        taken = Ingest(ctx, db, settings, listing.begin(db, source, campaigns), also_wanted)
        archive, folders = ctx.sources.open(source), None
        tops: Collection[bytes] = ()
        if campaigns is not None:
            tops = archive.folders(ctx.cancel)
            folders = [top for top in tops if settings.keys.may_hold(top, campaigns)]
        taken.add(archive.listing(folders, ctx.cancel))
        sequence, held = taken.compare(since=None, answer=answer)
        tally = taken.tally(answer)
        purged = tally.files and taken.keys == taken.directories
        if taken.keys and (tally.many or purged):
            if not settings.in_s3:
                listing.keep_only_modes(db, taken.scope, taken.closed)
            raise MassLossError(tally.describe(settings.url), taken.losses)
        accidents.withhold(db, taken.scope, settings, taken.unlisted)
        changes = listing.record(db, taken.scope, sequence, taken.inserted, taken.inserted_into)
        if not taken.keys and (changes.gone or not (taken.found or tops)):
            taken.found.append(_refuse_empty(ctx, source, changes.gone))
        problems.clear_scan(db, source, campaigns, but=[Code.HELD] if whole else ACCEPTABLE)
        problems.record(
            db, [*taken.found, *taken.remarks(), *incomplete_shots.oversized(db, taken.scope)]
        )
        db.commit()
    log.info(
        f"Scanned {count(taken.keys, 'key')} of {source}: "
        f"{changes.new:,} new, {changes.revised:,} revised, {changes.gone:,} gone"
        + (f", and {count(held.shots, 'shot')} not yet complete" if held.shots else "")
    )
    return _Pass(changes, held, tally.describe(settings.url) if tally.held else None)


def _refuse_empty(ctx: Context, source: str, had: int) -> Problem:
    """Only a live directory may wait for its first file. Unlike a prefix, it is known to exist."""
    settings = ctx.config.sources[source]
    nothing = f"{settings.url} lists nothing"
    if had:
        raise ShotrelayError(
            f"{nothing}, but had {count(had, 'file')}: check that it is mounted. "
            "Nothing is marked as gone until it holds some file again",
            Code.SOURCE_EMPTY,
        )
    reason = f"{nothing}: check sources.{source}.url"
    reason += "" if settings.in_s3 else ", and that it is mounted"
    if settings.in_s3 or not settings.live:
        raise ShotrelayError(reason, Code.SOURCE_EMPTY)
    return Problem(source, Step.SCAN, Code.SOURCE_EMPTY, reason, blocking=False)


def scan_folders(
    ctx: Context, source: str, folders: Sequence[bytes], since: datetime | None
) -> Held:
    """For a watcher, which last looked `since` then. It needn't wait for a scan of the whole.

    What is gone outside a shot, and what can't be read, is left to the nightly scan.
    """
    settings, archive = ctx.config.sources[source], ctx.sources.open(source)
    with ctx.catalog.connection() as db:
        taken = Ingest(ctx, db, settings, listing.begin(db, source, settings.campaigns, folders))
        taken.add(archive.listing([folder[:-1] for folder in folders], ctx.cancel))
        if targets := taken.widen_to_targets():
            taken.add(archive.listing(targets, ctx.cancel))
        sequence, held = taken.compare(since, Answer())
        accidents.withhold(db, taken.scope, settings, taken.unlisted)
        listing.ignore_losses(db)
        listing.record(db, taken.scope, sequence)
        _report_live(db, taken)
        db.commit()
    return held


def _report_live(db: Connection, taken: Ingest) -> None:
    source = taken.scope.source
    live.clear_link_problems(db, source)
    links = (found for found in taken.found if found.code == Code.LINK_OUTSIDE)
    problems.record(db, [link for link in links if taken.scope.covers(link.key or b"")])
    if taken.keys:
        # If it had files before, only a scan of the whole can tell that they are back.
        had_files = registry.last_scans(db, [source])[source]
        live.clear_empty_problem(db, source, blocking_too=not had_files)


def _await_scan_lock(ctx: Context, db: Connection, source: str) -> None:
    if not listing.try_scan_lock(db, source):
        log.info("Waiting for another scan of %s", source)
        while not listing.try_scan_lock(db, source):
            ctx.cancel.sleep(0.5)
