"""Two shortcuts that bring a live shot to a site sooner.

For a small volume, starting a task and logging in take as long as the work itself. So for urgent
work the task `transfer` starts before the image is ready, and it also publishes the volume.
"""

from shotrelay.catalog.delivery import replicas
from shotrelay.catalog.delivery.replicas import Replica
from shotrelay.catalog.models import Step
from shotrelay.errors import CancelledError, ShotrelayError
from shotrelay.steps.context import Context, log
from shotrelay.steps.deliver.publish import publish

_POLL_SECONDS = 0.2


def wait_for_image(ctx: Context, replica: Replica) -> Replica:
    """Logs in at both ends while the image is made upstream. Returns the replica as it is then."""
    if not replica.work.is_urgent:
        return replica
    ctx.sites.open_meanwhile([str(replica.upstream)], replica.upstream_node)
    ctx.sites.open_meanwhile([replica.site], replica.node)
    while True:
        with ctx.catalog.transaction() as db:
            if replicas.is_ready_upstream(db, replica):
                return replicas.get(db, replica.id)
        ctx.cancel.sleep(_POLL_SECONDS)


def publish_early(ctx: Context, replica: Replica, *, after: Step) -> None:
    """Publishes an urgent volume in the process that has just transferred it.

    The task `publish` still runs. It emits the asset event, and tries again if this has failed.
    """
    if not (replica.work.is_urgent and after == Step.TRANSFER and replica.steps_left):
        return
    try:
        publish(ctx, replica.id)
    except CancelledError:
        raise
    except ShotrelayError as error:
        log.warning("Could not publish at once, so the task publish will try again: %s", error)
