"""Decides where a site keeps a volume's data, and whether the next sites may take it early."""

from dataclasses import dataclass

from shotrelay.agent.spool import Keep
from shotrelay.agent.values import Landing
from shotrelay.catalog.delivery import leases, replicas
from shotrelay.catalog.models import Work
from shotrelay.catalog.sites import registry
from shotrelay.steps.deliver.lease import RunningStep


@dataclass
class Handling:
    running: RunningStep
    keep: Keep
    """What the site keeps, if it is the first on the route."""
    landing: Landing | None = None
    """None if the data goes into the spool."""
    _may_pass_on: bool = False

    def pass_on(self) -> None:
        """Lets the next sites begin, where they can. Only the first call does anything."""
        if self._may_pass_on:
            self._may_pass_on = False
            with self.running.ctx.catalog.transaction() as db:
                leases.update(db, self.running.lease, passes_on=True)
            self.running.ctx.admit()


def handling(running: RunningStep) -> Handling:
    config, replica = running.ctx.config, running.replica
    site = running.node.site
    with running.ctx.catalog.transaction() as db:
        hops, store_id = replicas.hops(db, replica.volume_id), registry.store_id(db, replica.site)
    onward = [hop for hop in hops if hop[0] == replica.site]
    direct = site.direct and config.are_native(onward if replica.upstream else hops)

    keep: Keep = "nothing"
    if not direct:
        keep = "image"
    # Two links would read a source twice. Downloads are in the spool already.
    elif replica.publishes or (len(onward) > 1 and not (replica.downloaded or replica.oversized)):
        keep = "draft"

    landing = None
    wanted = direct and site.lands_in_store and (replica.publishes or replica.oversized)
    if wanted and site.store and store_id and replica.work != Work.RESTORE:
        landing = Landing(site.store, store_id, fits_spool=not replica.oversized)
    return Handling(running, keep, landing, direct and bool(onward))
