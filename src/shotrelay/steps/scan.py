"""scan: streams a source's listing into the catalog, and diffs it there."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

import sqlalchemy as sa

from shotrelay.catalog import acknowledgements, coverage, listing, pauses, problems, registry, rules
from shotrelay.catalog.listing import Changes
from shotrelay.catalog.models import Step
from shotrelay.catalog.problems import Problem
from shotrelay.errors import CancelledError, PassingError, ShotrelayError
from shotrelay.layouts import LAYOUTS, Layout
from shotrelay.selection import Selection
from shotrelay.sources.archive import Batch
from shotrelay.steps.context import Context, Progress, log
from shotrelay.text import count


def scan(ctx: Context, source: str, selection: Selection | None = None) -> Changes:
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
            problems.record(db, [Problem(source, Step.SCAN, reason, blocking=False)])
            return Changes(0, 0, 0)
    try:
        changes = _scan(
            ctx, source, selection.campaigns if selection else rules.campaigns_of(standing)
        )
    except CancelledError:
        raise
    except ShotrelayError as error:
        problem, known = Problem(source, Step.SCAN, str(error)), False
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


def _scan(ctx: Context, source: str, campaigns: frozenset[str] | None) -> Changes:
    layout = LAYOUTS[ctx.config.sources[source].layout]
    url, keys = ctx.config.sources[source].url, 0
    found: list[Problem] = []
    with ctx.catalog.connection() as db:
        _await_turn(ctx, db, source)
        for batch in _batches(ctx, source, layout, campaigns):
            fitting = (file for file in batch.files if len(file[0]) <= listing.LONGEST_KEY)
            listing.add(db, (file + layout.place(file[0]) for file in fitting))
            found += (
                replace(p, campaign=layout.place(p.key or b"").campaign)
                for p in _problems(source, batch)
            )
            keys += len(batch.files)
            ctx.progress(Progress(f"scan {source}", keys, None))
        unlisted = [problem.key for problem in found if problem.blocking and problem.key]
        changes = listing.apply(db, source, campaigns, unlisted)
        if not keys and changes.gone:
            raise ShotrelayError(
                f"{url} lists nothing, but had {count(changes.gone, 'file')}: check that it is "
                "mounted. Nothing is marked as gone until it holds some file again"
            )
        if not keys and campaigns:
            reason = f"{url} has nothing in {Selection(campaigns)}: check the numbers"
            found.append(Problem(source, Step.SCAN, reason, blocking=False))
        problems.clear_scan(db, source, campaigns)
        problems.record(db, found)
        db.commit()
    log.info(
        f"Scanned {count(keys, 'key')} of {source}: "
        f"{changes.new:,} new, {changes.revised:,} revised, {changes.gone:,} gone"
    )
    return changes


def _await_turn(ctx: Context, db: sa.Connection, source: str) -> None:
    if not listing.try_begin(db, source):
        log.info("Waiting for another scan of %s", source)
        while not listing.try_begin(db, source):
            ctx.cancel.sleep(0.5)


def _batches(
    ctx: Context, source: str, layout: Layout, campaigns: frozenset[str] | None
) -> Iterator[Batch]:
    archive = ctx.sources.open(source)
    if campaigns is None:
        return archive.listing(None, ctx.cancel)
    folders = archive.folders(ctx.cancel)
    wanted = [folder for folder in folders if layout.campaign_of(folder) in campaigns]
    return archive.listing(wanted, ctx.cancel)


def _problems(source: str, batch: Batch) -> Iterator[Problem]:
    for key, reason in batch.skipped:
        yield Problem(source, Step.SCAN, f"skipped: {reason}", key=key, blocking=False)
    for key, reason in batch.unreadable:
        yield Problem(source, Step.SCAN, reason, key=key)
    for key, *_ in batch.files:
        if len(key) > listing.LONGEST_KEY:
            reason = f"its key is over {listing.LONGEST_KEY} bytes long: shorten the path"
            yield Problem(source, Step.SCAN, reason, key=key)
