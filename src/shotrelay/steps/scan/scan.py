"""scan: lists a source, and records in the catalog what is new, revised or gone."""

from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from datetime import datetime
from typing import NamedTuple

from shotrelay.catalog import Connection, history
from shotrelay.catalog.history import Action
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
from shotrelay.sources.interface import Batch, ClosedError
from shotrelay.steps.audit.close_copies import follow_source
from shotrelay.steps.context import Context, log
from shotrelay.steps.scan.ingest import Ingest
from shotrelay.steps.scan.renumber import renumber
from shotrelay.steps.sites.check_site import prepare
from shotrelay.text import count, duration

_IF_ACCEPTED = (
    "Accept these changes? The copies of lost files are kept, and what is replaced or "
    "dropped from a shot moves to superseded/"
)


class MassLossError(ShotrelayError):
    """So much of the source seems lost or damaged that a person must say whether it is."""

    code = Code.SOURCE_LOSS

    def __init__(self, question: str, losses: Losses, keys: Sequence[bytes]) -> None:
        self.question, self.losses, self.keys = question, losses, keys
        super().__init__(
            f"{question}, so nothing was changed. Check that the source is mounted and intact. "
            f"If the changes are intended, {accidents.HOW_TO_ACCEPT}"
        )


class _Reach(NamedTuple):
    """Which campaigns a scan lists."""

    campaigns: frozenset[str] | None
    also_wanted: Selection | None
    whole: bool
    """Whether that covers all that is wanted, and all that a person was asked about."""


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
    """Scans the campaigns of the selection or, without one, those that some rule wants.

    A change that looks like loss or damage is not recorded unless `agrees` answers yes. It can also
    be accepted in advance: `accept_gone` accepts all such changes, `accept_held` the keys with a
    `held` problem, and `accept_losses` the losses from an earlier question.
    """
    settings = ctx.config.source(source)
    with ctx.catalog.transaction() as db:
        registry.register(db, ctx.config)
    renumber(ctx, source)
    with ctx.catalog.transaction() as db:
        in_force = rules.in_force(db, source)
        # A campaign with an open question is scanned even if no rule wants it, so that the question
        # can be answered.
        asked = frozenset(answers.asked(db, source))
        in_doubt = asked | answers.held_campaigns(db, source)
        paused = not settings.in_s3 and settings.origin in pauses.paused(db)
    reach = _reach(rules.campaigns_of(in_force), selection, asked, in_doubt)
    if not (selection or settings.in_s3 or paused or reach.campaigns is None):
        _follow_modes_beyond(ctx, source, reach.campaigns)
    with ctx.catalog.transaction() as db:
        if not (in_force or selection or in_doubt):
            problems.clear_scan(db, source)
            log.info(f"Nothing of {source} is wanted anywhere: set replicate_to, or run a backfill")
            return Changes(0, 0, 0)
        if paused:
            reason = f"{settings.origin} is paused, so {source} wasn't scanned"
            problems.clear_scan(db, source, (), but=ACCEPTABLE)
            problems.record(db, [Problem(source, Step.SCAN, Code.PAUSED, reason, blocking=False)])
            return Changes(0, 0, 0)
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
                problems.explain(db, problems.matching([source], code=error.code), keys=error.keys)
            elif isinstance(error, ClosedError):
                listing.narrow(db, source, {b"": error.mode})
            # A backfill needs its listing, so it fails even if the problem is acknowledged.
            known = not selection and acknowledgements.covers(db, problem)
        if not known:
            if not selection:
                with suppress(TemporaryError):
                    _look_at_stores(ctx, in_force)
                    follow_source(ctx, source)
            raise
        log.warning("%s wasn't scanned, because of an acknowledged problem: %s", source, error)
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


def _look_at_stores(ctx: Context, in_force: Sequence[Rule]) -> None:
    """Checks the stores after a failed scan, since no plan follows that would check them."""
    with ctx.catalog.transaction() as db:
        wanting = {site for rule in in_force for site in rule.sites} - pauses.paused(db)
    prepare(ctx, sorted(wanting.intersection(ctx.config.stores)), create_stores=False)


def _until_settled(
    ctx: Context, source: str, reach: _Reach, answer: Answer, agrees: Callable[[str], bool]
) -> Changes:
    """Scans, and scans again after new shots have settled or a person has accepted changes.

    No lock is held between the scans.
    """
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
        # Nobody has seen the files that this scan has held back, so they are not accepted.
        answer = replace(answer, held=False)
        if (seconds := done.held.settles_in) is not None and not waited:
            log.info(f"Waiting {duration(seconds)} for the newest files of {source} to settle")
            ctx.cancel.sleep(seconds)
            waited = True
        elif done.question and agrees(f"{done.question}. {_IF_ACCEPTED}"):
            answer = replace(answer, held=True)
        else:
            if done.question:
                log.warning(
                    "%s. The changes that would replace a copy are held back", done.question
                )
            return changes


def _follow_modes_beyond(ctx: Context, source: str, scanned: frozenset[str]) -> None:
    """Copies close with their source even in a campaign that no rule wants."""
    with ctx.catalog.connection() as db:
        if not (campaigns := coverage.campaigns_with_copies(db, source) - scanned):
            return
        _await_scan_lock(ctx, db, source)
        ingest = _begin(ctx, db, source, campaigns)
        try:
            _list(ctx, ingest)
        except CancelledError:
            raise
        except ShotrelayError as error:
            db.rollback()
            if isinstance(error, ClosedError):
                listing.narrow(db, source, {b"": error.mode})
                db.commit()
            # The source may be retired. If anything of it is wanted, that scan will fail.
            log.warning("Couldn't look at the modes in %s: %s", source, error)
        else:
            listing.keep_only_modes(db, ingest.scope, ingest.closed)


def _begin(ctx: Context, db: Connection, source: str, campaigns: Collection[str] | None) -> Ingest:
    settings = ctx.config.sources[source]
    # Keys may have campaigns from an earlier layout, which no listing could tell apart.
    listed = campaigns if settings.keys.has_campaigns else None
    return Ingest(ctx, db, settings, listing.begin(db, source, listed))


def _list(ctx: Context, ingest: Ingest) -> Collection[bytes]:
    """Loads the listing. Returns the source's top folders if it has only some campaigns."""
    archive, campaigns = ctx.sources.open(ingest.scope.source), ingest.scope.campaigns
    tops = () if campaigns is None else archive.folders(ctx.cancel)
    ingest.add(archive.listing(ingest.settings.keys.tops_of(campaigns, lambda: tops), ctx.cancel))
    return tops


def _scan(ctx: Context, source: str, reach: _Reach, answer: Answer) -> _Pass:
    settings, (campaigns, also_wanted, whole) = ctx.config.sources[source], reach
    with ctx.catalog.connection() as db:
        _await_scan_lock(ctx, db, source)
        ingest = replace(_begin(ctx, db, source, campaigns), also_wanted=also_wanted)
        tops = _list(ctx, ingest)
        sequence, held = ingest.compare(since=None, answer=answer)
        tally = ingest.tally(answer)
        purged = tally.files and ingest.keys == ingest.directories
        if ingest.keys and (tally.many or purged):
            keys = accidents.first_keys(db)
            if not settings.in_s3:
                listing.keep_only_modes(db, ingest.scope, ingest.closed)
            raise MassLossError(tally.describe(settings.url), ingest.losses, keys)
        accidents.withhold(db, ingest.scope, settings, ingest.unlisted)
        changes = ingest.record(sequence)
        if answer and (changes.gone or changes.revised):
            what = f"{source}: {changes.gone:,} gone and {changes.revised:,} revised"
            history.record(db, ctx.person, Action.ACCEPT, source, what)
        if not ingest.keys and (changes.gone or not (ingest.found or tops)):
            ingest.found.append(_refuse_empty(ctx, source, changes.gone))
        but = [Code.HELD] if whole else ACCEPTABLE
        problems.clear_scan(db, source, ingest.scope.campaigns, but=but)
        problems.record(
            db, [*ingest.found, *ingest.remarks(), *incomplete_shots.oversized(db, ingest.scope)]
        )
        db.commit()
    log.info(
        f"Scanned {count(ingest.keys, 'key')} of {source}: "
        f"{changes.new:,} new, {changes.revised:,} revised, {changes.gone:,} gone"
        + (f", and {count(held.shots, 'shot')} not yet complete" if held.shots else "")
    )
    return _Pass(changes, held, tally.describe(settings.url) if tally.held else None)


def _refuse_empty(ctx: Context, source: str, had: int) -> Problem:
    """Raises because the source is empty. For a new live directory, returns a note instead.

    A directory that can be listed exists, but an empty prefix in S3 may be a typing error.
    """
    settings = ctx.config.sources[source]
    nothing = f"{settings.url} lists nothing"
    if had:
        raise ShotrelayError(
            f"{nothing}, but had {count(had, 'file')}: check that it is mounted. Nothing is "
            "marked as gone while the source is empty",
            Code.SOURCE_EMPTY,
        )
    reason = f"{nothing}: check sources.{source}.url"
    reason += "" if settings.in_s3 else ", and that it is mounted"
    if settings.in_s3 or not settings.live:
        raise ShotrelayError(reason, Code.SOURCE_EMPTY)
    return Problem(source, Step.SCAN, Code.SOURCE_EMPTY, reason, blocking=False)


def list_leaves(ctx: Context, source: str, folders: Sequence[bytes]) -> Iterable[Batch]:
    archive = ctx.sources.open(source)
    if ctx.config.sources[source].keys.has_shots_anywhere:
        return archive.files_in(folders, ctx.cancel)
    return archive.listing([folder[:-1] for folder in folders], ctx.cancel)


def scan_folders(
    ctx: Context, source: str, folders: Sequence[bytes], since: datetime | None
) -> Held:
    """Scans only these folders for the live watcher, which last listed them at `since`.

    It does not wait for a full scan. Files that are unreadable, or gone outside a shot, are left to
    the nightly scan.
    """
    settings, archive = ctx.config.sources[source], ctx.sources.open(source)
    with ctx.catalog.connection() as db:
        ingest = Ingest(ctx, db, settings, listing.begin(db, source, settings.campaigns, folders))
        batches = list_leaves(ctx, source, folders)
        if settings.keys.has_shots_anywhere:
            # What is further down was not listed, so the scan covers only the files that it saw.
            batches = list(batches)
            keys = frozenset(file[0] for batch in batches for file in batch.files)
            ingest.scope = replace(ingest.scope, folders=(), keys=keys)
        ingest.add(batches)
        if targets := ingest.widen_to_targets():
            ingest.add(archive.listing(targets, ctx.cancel))
        sequence, held = ingest.compare(since, Answer())
        accidents.withhold(db, ingest.scope, settings, ingest.unlisted)
        listing.ignore_losses(db)
        ingest.record(sequence)
        _report_live(db, ingest)
        db.commit()
    return held


def _report_live(db: Connection, ingest: Ingest) -> None:
    source = ingest.scope.source
    live.clear_link_problems(db, source)
    links = (found for found in ingest.found if found.code == Code.LINK_OUTSIDE)
    problems.record(db, [link for link in links if ingest.scope.covers(link.key or b"")])
    if ingest.keys:
        # If the source had files before, only a full scan can tell that they are back.
        had_files = registry.last_scans(db, [source])[source]
        live.clear_empty_problem(db, source, blocking_too=not had_files)


def _await_scan_lock(ctx: Context, db: Connection, source: str) -> None:
    if not listing.try_scan_lock(db, source):
        log.info("Waiting for another scan of %s", source)
        while not listing.try_scan_lock(db, source):
            ctx.cancel.sleep(0.5)
