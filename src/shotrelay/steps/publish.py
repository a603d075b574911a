"""publish: checks every file against the manifest, makes it durable in the store, records it."""

from shotrelay import text
from shotrelay.catalog import replicas
from shotrelay.catalog.models import Step
from shotrelay.sites.agent import Message, from_wire
from shotrelay.steps.context import log
from shotrelay.steps.holding import Job, replica_step


@replica_step(Step.PUBLISH)
def publish(job: Job) -> None:
    ctx, delivery = job.ctx, job.delivery
    store = ctx.store(delivery.site)
    result = job.call("publish", manifest_hash=delivery.manifest_hash, store=store)
    failed = {failure["id"]: failure["reason"] for failure in result["failed"]}
    escaped = escaped_paths(result)
    with ctx.catalog.transaction() as db:
        replicas.record_verified(db, job.lease, delivery, failed, escaped)
    but = f", but for {text.count(len(failed), 'file')}" if failed else ""
    log.info(
        f"Verified {delivery.volume} at {delivery.site}: "
        f"{text.count(delivery.files, 'file')}, {text.size(delivery.size)}{but}"
    )


def escaped_paths(result: Message) -> dict[bytes, bytes]:
    return {from_wire(file["key"]): from_wire(file["path"]) for file in result["escaped"]}
