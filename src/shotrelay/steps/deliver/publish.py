"""publish: checks every file against the manifest, makes it durable in the store, records it."""

from contextlib import nullcontext
from dataclasses import replace

from shotrelay import text
from shotrelay.agent.operation import Blake3
from shotrelay.agent.store import Ordered, Publish, Retire
from shotrelay.agent.values import Store, faults
from shotrelay.catalog.delivery import displaced_folders, replicas, shots, volumes
from shotrelay.catalog.models import State, Step
from shotrelay.codes import Code, Fault
from shotrelay.steps.context import Context, log
from shotrelay.steps.deliver.lease import RunningStep, replica_step
from shotrelay.steps.deliver.reveal import escaped_paths, reveal
from shotrelay.steps.sites.check_ownership import record_sequence
from shotrelay.steps.sites.store_lock import store_locked

_LATE = Fault(
    Code.LATE,
    "the store has had a newer revision of it, and keeps this one in superseded/: "
    "if this is the newest, run `shotrelay catalog rebuild`",
)
_UNANSWERED = Fault(Code.BUG, "the site's agent didn't answer for it")


def publish(ctx: Context, replica_id: int) -> bool:
    """Returns False where it doesn't apply or is already done. Shots are revealed all the same."""
    published = _publish(ctx, replica_id)
    with ctx.catalog.transaction() as db:
        replica = replicas.get(db, replica_id)
        source = ctx.config.source(replica.source)
        if replica.state != State.VERIFIED or not source.tracks_shots:
            return published
        names = {source.shot_name(key, shot) for _, key, shot in shots.of_replica(db, replica_id)}
    touched = shots.named(set(filter(None, names)))
    reveal(ctx, replica.source, replica.site, touched, replica.plan_id)
    return published


@replica_step(Step.PUBLISH)
def _publish(running: RunningStep) -> None:
    ctx, replica = running.ctx, running.replica
    layout = ctx.config.source(replica.source).keys
    with ctx.catalog.transaction() as db:
        order = volumes.order(db, replica.volume_id)
    hidden = [file.id for file in order if layout.folder(file.key)] if layout.has_folders else []
    record_sequence(ctx, running.node, replica.source, max(file.sequence for file in order))
    store = ctx.store(replica.site, running.node, source=replica.source)
    # Images never meet in a store, as the files of two volumes may.
    alone = store.format == "files"
    with store_locked(ctx, replica.site, replica.source) if alone else nullcontext(ctx) as held:
        if alone and not running.node.site.store_in_s3:
            _make_way(replace(running, ctx=held), store)
        files = [Ordered(f.id, f.key, f.sequence, f.kind, f.size, Blake3(f.blake3)) for f in order]
        result = replace(running, ctx=held).timed(
            Publish(
                running.slot,
                replica.manifest_hash,
                store,
                replica.source,
                replica.campaign,
                files,
                hidden,
            )
        )
    why = dict.fromkeys(result.late, _LATE) | faults(result.failed)
    # Only what the site vouches for counts.
    stored = set(result.stored)
    failed = {file.id: why.get(file.id, _UNANSWERED) for file in order if file.id not in stored}
    with ctx.catalog.transaction() as db:
        replicas.record_verified(
            db, running.lease, replica, failed, escaped_paths(result.escaped), hidden
        )
    but = f", but for {text.count(len(failed), 'file')}" if failed else ""
    log.info(
        f"Verified {replica.volume} at {replica.site}: "
        f"{text.count(replica.files, 'file')}, {text.size(replica.size)}{but}"
    )


def _make_way(running: RunningStep, store: Store) -> None:
    """What is current gets the name, and a folder that has gone from the source gives it up."""
    ctx, replica = running.ctx, running.replica
    with ctx.catalog.transaction() as db:
        found = displaced_folders.folders(db, replica.volume_id, replica.site)
        # A whole shot's folder is exchanged with all that is in it.
        layout = ctx.config.source(replica.source).keys
        if not (folders := [folder for folder in found if not layout.folder(folder[:-1])]):
            return
        displaced_folders.record(db, replica.source, replica.site, folders)
    Retire(store, replica.source, replica.volume, folders).call(running.node.agent, ctx.cancel)
