"""publish: checks every file against the manifest, makes it durable in the store, records it."""

from contextlib import nullcontext
from dataclasses import replace

from shotrelay import text
from shotrelay.catalog import replicas, shots
from shotrelay.catalog.models import State, Step
from shotrelay.sites.agent import faults
from shotrelay.steps.context import Context, log
from shotrelay.steps.holding import Job, replica_step
from shotrelay.steps.reveal import escaped_paths, reveal
from shotrelay.steps.turns import taking_turns


def publish(ctx: Context, replica_id: int) -> bool:
    """Returns False where it doesn't apply or is already done. Shots are revealed all the same."""
    published = _publish(ctx, replica_id)
    with ctx.catalog.transaction() as db:
        delivery = replicas.get(db, replica_id)
        source = ctx.config.source(delivery.source)
        if delivery.state != State.VERIFIED or not source.tracks_shots:
            return published
        names = {source.shot_name(key, shot) for _, key, shot in shots.of_replica(db, replica_id)}
    touched = shots.named(set(filter(None, names)))
    reveal(ctx, delivery.source, delivery.site, touched, delivery.plan_id)
    return published


@replica_step(Step.PUBLISH)
def _publish(job: Job) -> None:
    ctx, delivery = job.ctx, job.delivery
    layout, hidden = ctx.config.source(delivery.source).keys, []
    if layout.has_folders:
        with ctx.catalog.transaction() as db:
            hidden = [id for id, key, _ in shots.of_replica(db, delivery.id) if layout.folder(key)]
    store = ctx.store(delivery.site, job.node)
    # Images never meet in a store, as the files of two volumes may.
    alone = store["format"] == "files"
    with taking_turns(ctx, delivery.site, delivery.source) if alone else nullcontext(ctx) as held:
        result = replace(job, ctx=held).call(
            "publish", manifest_hash=delivery.manifest_hash, store=store, hidden=hidden
        )
    failed = faults(result["failed"])
    with ctx.catalog.transaction() as db:
        replicas.record_verified(db, job.lease, delivery, failed, escaped_paths(result), hidden)
    but = f", but for {text.count(len(failed), 'file')}" if failed else ""
    log.info(
        f"Verified {delivery.volume} at {delivery.site}: "
        f"{text.count(delivery.files, 'file')}, {text.size(delivery.size)}{but}"
    )
