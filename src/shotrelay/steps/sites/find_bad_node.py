"""Finds the node that made a replica fail, when all nodes pass their checks."""

from shotrelay.catalog.delivery import replicas
from shotrelay.catalog.delivery.replicas import Replica
from shotrelay.catalog.models import Step
from shotrelay.catalog.sites import failover, nodes
from shotrelay.config import Link
from shotrelay.errors import ShotrelayError
from shotrelay.steps.context import Context
from shotrelay.steps.sites.probe import try_link


def exclude_bad_node(ctx: Context, replica: Replica) -> Replica:
    """Stops using the node that caused the failure. Returns the replica as it is afterwards.

    It is cancelled if other nodes can do its work.
    """
    bad_node: tuple[str, str] | None = (replica.site, replica.node)
    if replica.failed_step == Step.TRANSFER:
        bad_node = _broken_end(ctx, replica)
    with ctx.catalog.transaction() as db:
        if bad_node:
            nodes.suspend(db, ctx.config, *bad_node, str(replica.reason), replica.plan_id)
    with ctx.catalog.transaction() as db:
        failover.move_off_lost_nodes(db)
        return replicas.get(db, replica.id)


def _broken_end(ctx: Context, replica: Replica) -> tuple[str, str] | None:
    """The site and node at fault: a test volume arrives once another node takes its place."""
    link = ctx.config.link_either_way(str(replica.upstream), replica.site)
    if link is None:
        return None
    sender, receiver = replica.upstream_node, replica.node
    if _carries(ctx, link, sender, receiver):
        return None
    with ctx.catalog.transaction() as db:
        senders, receivers = nodes.up(db, link.sender), nodes.up(db, link.receiver)
    if any(_carries(ctx, link, sender, other) for other in sorted(receivers - {receiver})[:2]):
        return link.receiver, receiver
    if any(_carries(ctx, link, other, receiver) for other in sorted(senders - {sender})[:2]):
        return link.sender, sender
    return None


def _carries(ctx: Context, link: Link, sender: str, receiver: str) -> bool:
    try:
        try_link(ctx.config, ctx.sites, link, (sender, receiver), ctx.cancel)
    except ShotrelayError:
        ctx.cancel.check()
        return False
    return True
