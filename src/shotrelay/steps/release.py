"""release: frees the spool copies that nobody waits for."""

import functools

from shotrelay.cancel import Cancel, together
from shotrelay.catalog import replicas, spools
from shotrelay.errors import CancelledError, ShotrelayError
from shotrelay.steps.context import Context, log
from shotrelay.steps.holding import holding


def release(ctx: Context, replica_id: int) -> None:
    """The last step of every delivery. One that hasn't finished by now is given up."""
    with holding(ctx, replica_id) as (_, lease, delivery):
        if delivery.steps_left:
            reason = delivery.reason or "its delivery was stopped before it finished"
            with ctx.catalog.transaction() as db:
                replicas.fail(db, lease, delivery, reason)
            log.warning("Gave up %s at %s: %s", delivery.volume, delivery.site, reason)
    release_unneeded(ctx)


def release_unneeded(ctx: Context, *, leftovers: bool = False) -> None:
    with ctx.catalog.transaction() as db:
        unneeded = spools.unneeded(db, ctx.config.sites, leftovers=leftovers)
    together(ctx.cancel, *(functools.partial(_free, ctx, *copies) for copies in unneeded.items()))


def _free(ctx: Context, site: str, copies: dict[int, str], cancel: Cancel) -> None:
    try:
        node = ctx.sites.open(site)
        volumes = list(copies.values())
        node.agent.call(
            "release", cancel, spool=node.site.spool, volumes=volumes, staged_only=False
        )
        removed = True
    except CancelledError:
        raise
    except ShotrelayError as error:
        log.warning("The next sync will clear the spool at %s: %s", site, error)
        removed = False
    with ctx.catalog.transaction() as db:
        spools.record_released(db, copies, removed=removed)
