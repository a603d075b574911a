"""Tells the stores which of their copies have gained or lost their proof, or have moved."""

from shotrelay.agent.records import RecordsAmend
from shotrelay.catalog.audit import receipts
from shotrelay.catalog.sites import pauses
from shotrelay.errors import CancelledError, ShotrelayError
from shotrelay.steps.context import Context, log
from shotrelay.steps.sites.store_lock import store_locked


def amend_receipts(ctx: Context, source: str, most: int | None = None) -> None:
    """A site that is paused or fails is left to the next sync or audit, as are over `most`."""
    with ctx.catalog.transaction() as db:
        behind, sites = receipts.behind(db, source), set(ctx.config.stores) - pauses.paused(db)
    for replica_id, site, volume, campaign in behind[:most]:
        if site not in sites:
            continue
        with ctx.catalog.transaction() as db:
            news = receipts.amendment(db, site, replica_id)
        try:
            with store_locked(ctx, site, source) as held:
                store = ctx.store(site, source=source, campaign=campaign)
                amend = RecordsAmend(store, source, volume, *news)
                amended = amend.call(ctx.sites.open(site).agent, held.cancel)
        except CancelledError:
            raise
        except ShotrelayError as error:
            log.warning("The next sync will update the receipts at %s: %s", site, error)
            sites.remove(site)
            continue
        if amended.complete:
            with ctx.catalog.transaction() as db:
                receipts.record_amended(db, site, replica_id, news)
