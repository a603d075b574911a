"""Gives known files their shots when the layout has changed, and sends nothing again."""

from shotrelay.agent.records import RecordsRenumber
from shotrelay.catalog.scan import shot_numbers
from shotrelay.catalog.sites import pauses
from shotrelay.catalog.totals import coverage
from shotrelay.codes import Code
from shotrelay.domain.layouts import NO_CAMPAIGN
from shotrelay.errors import ShotrelayError
from shotrelay.steps.context import Context, log
from shotrelay.steps.sites.check_ownership import advance_store
from shotrelay.steps.sites.store_lock import store_locked
from shotrelay.text import count


def renumber(ctx: Context, source: str) -> None:
    settings = ctx.config.source(source)
    with ctx.catalog.transaction() as db:
        old = shot_numbers.old_layout(db, source, settings.layout_id)
    if old:
        _tell_stores(ctx, source, old)
    with ctx.catalog.transaction() as db:
        changed = shot_numbers.fill_in(db, source, settings.layout_id, settings.keys)
    if changed:
        log.info(f"Read the shot and diagnostic of {count(changed, 'known file')} of {source}")
        coverage.refresh(ctx.catalog, source)


def _tell_stores(ctx: Context, source: str, old: str) -> None:
    """The catalog changes only after every store has, so an interrupted change is repeated."""
    with ctx.catalog.transaction() as db:
        shot_numbers.check_ready(db, source, old, ctx.config.sources[source].keys)
        dropped, paused = shot_numbers.dropped_keys(db, source), pauses.paused(db)
    for site in sorted(dropped.keys() - (set(ctx.config.stores) - paused)):
        raise ShotrelayError(
            f"sources.{source}.layout: the change needs the store at {site}, which is paused or "
            f"not configured. Resume or retire {site}, or change the layout back to {old}",
            Code.PAUSED,
        )
    for site, volumes in dropped.items():
        advance_store(ctx, site, source)
        with store_locked(ctx, site, source) as held:
            store = ctx.store(site, source=source, campaign=NO_CAMPAIGN)
            work = RecordsRenumber(store, source, list(volumes.items()))
            work.call(ctx.sites.open(site).agent, held.cancel)
