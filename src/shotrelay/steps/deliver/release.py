"""release: removes the volumes that are no longer needed from the spools and landing areas."""

import functools

from shotrelay.agent.spool import Release
from shotrelay.cancel import Cancel, together
from shotrelay.catalog.delivery import replicas, spools
from shotrelay.catalog.models import Step
from shotrelay.catalog.plan import plans
from shotrelay.catalog.sites import nodes, pauses
from shotrelay.codes import Code, Fault
from shotrelay.errors import CancelledError, ShotrelayError, UsageError
from shotrelay.steps.context import Context, log
from shotrelay.steps.deliver.lease import leased
from shotrelay.steps.sites.check_nodes import recheck
from shotrelay.steps.sites.find_bad_node import exclude_bad_node


def release(ctx: Context, replica_id: int) -> None:
    """The last step for every replica. A replica that still has steps left is marked as failed."""
    with leased(ctx, replica_id) as (_, lease, replica):
        if replica.multi_node_sites and replica.steps_left and replica.failed_step:
            replica = exclude_bad_node(ctx, replica)
        if replica.steps_left:
            fault = replica.fault or Fault(
                Code.STOPPED, "its delivery was stopped before it finished"
            )
            with ctx.catalog.transaction() as db:
                plans.lock_planning(db, replica.source)
                # A repair that used a link backwards may be able to use the source instead.
                backwards = ctx.config.link(str(replica.upstream), replica.site) is None
                if replica.failed_step == Step.TRANSFER and (ctx.config.has_detours or backwards):
                    plans.update(db, replica.plan_id, outdated=True)
                replicas.fail(db, lease, replica, fault)
            log.warning(
                "Could not deliver %s to %s: %s", replica.volume, replica.site, fault.reason
            )
    release_unneeded(ctx, replica.volume_id)


def release_unneeded(
    ctx: Context, volume_id: int | None = None, *, leftovers: bool = False
) -> None:
    """Frees the data that no replica waits for. `spools.unneeded` explains the options."""
    with ctx.catalog.transaction() as db:
        unneeded = spools.unneeded(db, ctx.config.sites, volume_id, leftovers=leftovers)
        paused, working = pauses.paused(db), nodes.spools(db) if unneeded else {}
        for site, node in list(unneeded):
            lost = node and site in working and node not in working[site]
            # Do not log in there. The spool is cleared when the site or node is back.
            if site in paused or lost:
                spools.record_released(db, unneeded.pop((site, node)), removed=False)
    together(ctx.cancel, *(functools.partial(_free, ctx, *copies) for copies in unneeded.items()))


def _free(ctx: Context, place: tuple[str, str], copies: dict[int, str], cancel: Cancel) -> None:
    site, name = place
    try:
        node = ctx.sites.open_node(site, name)
        store = None if node.site.store_in_s3 else node.site.store
        Release(node.site.spool, list(copies.values()), store).call(node.agent, cancel)
        removed = True
    except CancelledError:
        raise
    except UsageError:
        return  # Only Airflow can log in there, and it will.
    except ShotrelayError as error:
        log.warning("Could not clear the spool at %s, so the next sync will: %s", site, error)
        removed = False
    with ctx.catalog.transaction() as db:
        spools.record_released(db, copies, removed=removed)
    if name and not removed:
        recheck(ctx, [site])
