"""A transfer runs while the sites before it are still at work, and so may have to wait for them."""

from shotrelay.cancel import Chore
from shotrelay.catalog.delivery import replicas
from shotrelay.catalog.delivery.replicas import Replica, Upstream
from shotrelay.codes import Code
from shotrelay.errors import TemporaryError
from shotrelay.steps.context import Context
from shotrelay.steps.deliver.pack import seal_sent

_POLL_SECONDS = 0.2
_WATCH_SECONDS = 10
LONGEST_IDLE_SECONDS = 120


def _look(ctx: Context, replica: Replica) -> tuple[Upstream, Replica]:
    with ctx.catalog.transaction() as db:
        return replicas.upstream(db, replica), replicas.get(db, replica.id)


def wait_for_chunks(ctx: Context, replica: Replica) -> Replica:
    """Logs in at both ends until upstream can send. Returns the replica as it is then."""
    ctx.sites.open_meanwhile([str(replica.upstream)], replica.upstream_node)
    ctx.sites.open_meanwhile([replica.site], replica.node)
    while True:
        before, replica = _look(ctx, replica)
        if before.spooled or before.passes_on:
            return replica
        ctx.cancel.sleep(_POLL_SECONDS)


def wait_for_seal(ctx: Context, replica: Replica) -> bool:
    """For a volume that has arrived. Returns False if it was laid out anew meanwhile."""
    while True:
        before, now = _look(ctx, replica)
        if now.layout_hash != replica.layout_hash:
            return False
        # A replica that has ended is refused when the caller records its result.
        if now.manifest_hash or not now.steps_left:
            return True
        if before.is_first and before.spooled:
            seal_sent(ctx, before.id)
        else:
            ctx.cancel.sleep(_POLL_SECONDS)


def watch(ctx: Context, replica: Replica) -> Chore:
    """Fails if upstream stands still. Its next task may need the worker that this one holds."""
    while True:
        yield _WATCH_SECONDS
        try:
            before, _ = _look(ctx, replica)
        except TemporaryError:
            continue
        if before.spooled:
            return
        if before.idle_seconds > LONGEST_IDLE_SECONDS:
            raise TemporaryError(
                f"nothing has worked on {replica.volume} at {replica.upstream} for "
                f"{LONGEST_IDLE_SECONDS} s, so it can't be sent on: check that site's task",
                Code.STOPPED,
            )
