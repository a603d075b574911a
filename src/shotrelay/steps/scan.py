"""scan: streams a source's listing into the catalog, and diffs it there."""

from collections.abc import Sequence
from contextlib import suppress
from datetime import datetime

import sqlalchemy as sa

from shotrelay.catalog import (
    acknowledgements,
    coverage,
    listing,
    pauses,
    problems,
    registry,
    rules,
    sightings,
)
from shotrelay.catalog.listing import Changes, Scope
from shotrelay.catalog.models import Step
from shotrelay.catalog.problems import Problem
from shotrelay.catalog.sightings import Held
from shotrelay.codes import Code
from shotrelay.errors import CancelledError, PassingError, ShotrelayError
from shotrelay.selection import Selection
from shotrelay.steps.context import Context, log
from shotrelay.steps.intake import Intake
from shotrelay.text import count

_SUSPICIOUS_SHARE = 0.1
_FEWEST_SUSPICIOUS = 5


class MassLossError(ShotrelayError):
    """So much seems gone from the source that a person must say whether it is."""

    code = Code.SOURCE_LOSS

    def __init__(self, question: str) -> None:
        self.question = question
        super().__init__(
            f"{question}, so nothing was changed. Check that it is whole and mounted. If they are "
            "gone or excluded, run `shotrelay sync --yes`, or the sync DAG with accept_gone"
        )


def scan(
    ctx: Context, source: str, selection: Selection | None = None, *, accept_gone: bool = False
) -> Changes:
    """Lists only the campaigns of the selection, or else those that some rule asks for."""
    settings = ctx.config.source(source)
    with ctx.catalog.transaction() as db:
        registry.register(db, ctx.config)
        standing = rules.in_force(db, source)
        if not (standing or selection):
            problems.clear_scan(db, source)
            log.info(f"Nothing of {source} is wanted anywhere: set replicate_to, or run a backfill")
            return Changes(0, 0, 0)
        if not settings.in_s3 and settings.origin in pauses.paused(db):
            reason = f"{settings.origin} is paused, so {source} wasn't scanned"
            problems.clear_scan(db, source, ())
            problems.record(db, [Problem(source, Step.SCAN, Code.PAUSED, reason, blocking=False)])
            return Changes(0, 0, 0)
    campaigns = selection.campaigns if selection else rules.campaigns_of(standing)
    try:
        changes = _scan(ctx, source, campaigns, accept_gone)
    except CancelledError:
        raise
    except ShotrelayError as error:
        problem, known = Problem(source, Step.SCAN, error.code, str(error)), False
        with suppress(PassingError), ctx.catalog.transaction() as db:
            problems.clear_scan(db, source, ())
            problems.record(db, [problem])
            # A backfill can't do without its listing.
            known = not selection and acknowledgements.covers(db, problem)
        if not known:
            raise
        log.warning("%s wasn't scanned, which is acknowledged: %s", source, error)
        return Changes(0, 0, 0)
    coverage.refresh(ctx.catalog, source)
    return changes


def _scan(
    ctx: Context, source: str, campaigns: frozenset[str] | None, accept_gone: bool
) -> Changes:
    settings = ctx.config.sources[source]
    with ctx.catalog.connection() as db:
        _await_turn(ctx, db, source)
        taken = Intake(ctx, db, settings, listing.begin(db, source, campaigns))
        archive, folders = ctx.sources.open(source), None
        if campaigns is not None:
            tops = archive.folders(ctx.cancel)
            folders = [top for top in tops if settings.keys.may_hold(top, campaigns)]
        taken.add(archive.listing(folders, ctx.cancel))
        sequence, held = taken.compare(since=None)
        if not accept_gone and taken.keys:
            _question_losses(db, taken.scope, settings.url)
        changes = listing.record(db, taken.scope, sequence, taken.inserted, taken.inserted_into)
        if not taken.keys and changes.gone:
            raise ShotrelayError(
                f"{settings.url} lists nothing, but had {count(changes.gone, 'file')}: check that "
                "it is mounted. Nothing is marked as gone until it holds some file again",
                Code.SOURCE_EMPTY,
            )
        problems.clear_scan(db, source, campaigns)
        problems.record(db, [*taken.found, *taken.remarks(), *sightings.oversized(db, taken.scope)])
        db.commit()
    log.info(
        f"Scanned {count(taken.keys, 'key')} of {source}: "
        f"{changes.new:,} new, {changes.revised:,} revised, {changes.gone:,} gone"
        + (f", and {count(held.shots, 'shot')} not yet complete" if held.shots else "")
    )
    return changes


def scan_folders(
    ctx: Context, source: str, folders: Sequence[bytes], since: datetime | None
) -> Held:
    """For a watcher, which last looked `since` then. It needn't wait for a scan of the whole.

    What is gone outside a shot, and what can't be read, is left to the nightly scan.
    """
    settings = ctx.config.sources[source]
    with ctx.catalog.connection() as db:
        taken = Intake(ctx, db, settings, listing.begin(db, source, settings.campaigns, folders))
        taken.add(ctx.sources.open(source).listing([f[:-1] for f in folders], ctx.cancel))
        sequence, held = taken.compare(since)
        listing.ignore_losses(db)
        listing.record(db, taken.scope, sequence)
        db.commit()
    return held


def _question_losses(db: sa.Connection, scope: Scope, url: str) -> None:
    wishes = rules.in_force(db, scope.source)
    wanted = sa.or_(sa.false(), *(rules.selected(rule.selection) for rule in wishes))
    lost, of = listing.losses(db, scope, wanted)
    if lost >= _FEWEST_SUSPICIOUS and lost > _SUSPICIOUS_SHARE * of:
        raise MassLossError(f"{lost:,} of {count(of, 'file')} seem gone from {url}")


def _await_turn(ctx: Context, db: sa.Connection, source: str) -> None:
    if not listing.take_turn(db, source):
        log.info("Waiting for another scan of %s", source)
        while not listing.take_turn(db, source):
            ctx.cancel.sleep(0.5)
