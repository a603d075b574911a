"""Gives known files their shots when the layout has changed, and sends nothing again."""

from shotrelay.agent.records import RecordsRenumber
from shotrelay.catalog.models import Step
from shotrelay.catalog.problems import problems
from shotrelay.catalog.problems.problems import Problem
from shotrelay.catalog.scan import shot_numbers
from shotrelay.catalog.sites import ownership, pauses
from shotrelay.catalog.totals import coverage
from shotrelay.codes import ACCEPTABLE, Code
from shotrelay.domain.layouts import NO_CAMPAIGN
from shotrelay.errors import CancelledError, ShotrelayError
from shotrelay.steps.context import Context, log
from shotrelay.steps.sites.check_ownership import advance_store
from shotrelay.steps.sites.store_lock import store_locked
from shotrelay.text import count


def renumber(ctx: Context, source: str) -> None:
    settings = ctx.config.source(source)
    with ctx.catalog.transaction() as db:
        old = shot_numbers.old_layout(db, source, settings.layout_id)
    try:
        if old:
            _tell_stores(ctx, source, old)
    except CancelledError:
        raise
    except ShotrelayError as error:
        with ctx.catalog.transaction() as db:
            problems.clear_scan(db, source, (), but=ACCEPTABLE)
            problems.record(db, [Problem(source, Step.SCAN, error.code, str(error))])
        raise
    with ctx.catalog.transaction() as db:
        changed = shot_numbers.fill_in(db, source, settings.layout_id, settings.keys)
    if changed:
        log.info(f"Read the shot and diagnostic of {count(changed, 'known file')} of {source}")
        coverage.refresh(ctx.catalog, source)


def _tell_stores(ctx: Context, source: str, old: str) -> None:
    """The catalog changes only afterwards, so the next scan finishes an interrupted change."""
    with ctx.catalog.transaction() as db:
        shot_numbers.check_ready(db, source, old, ctx.config.sources[source].keys)
        sites, up_to = shot_numbers.sites_with_copies(db, source), ownership.advance(db, source)
        absent = sites - (set(ctx.config.stores) - pauses.paused(db))
    for site in sorted(absent):
        raise ShotrelayError(
            f"sources.{source}.layout: the change needs the store at {site}, which is paused or "
            f"not configured. Resume or retire {site}, or change the layout back to {old}",
            Code.PAUSED,
        )
    # No store changes unless all are in reach.
    for site in sorted(sites):
        advance_store(ctx, site, source)
    for site in sorted(sites):
        tell_store(ctx, source, site, up_to)


def tell_store(ctx: Context, source: str, site: str, up_to: int) -> None:
    """Ends the store's shot folders, and notes that receipts `up_to` this sequence are outdated."""
    with ctx.catalog.transaction() as db:
        volumes = shot_numbers.dropped_keys(db, source, site)
    with store_locked(ctx, site, source) as held:
        store = ctx.store(site, source=source, campaign=NO_CAMPAIGN)
        work = RecordsRenumber(store, source, list(volumes.items()), up_to)
        work.call(ctx.sites.open(site).agent, held.cancel)
