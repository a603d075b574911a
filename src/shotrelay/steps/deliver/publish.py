"""publish: checks every file against the manifest, makes it durable in the store, records it."""

from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import replace

from shotrelay import text
from shotrelay.agent.store import Publish, Retire
from shotrelay.agent.values import Store, faults
from shotrelay.catalog.delivery import (
    copies_alike,
    displaced_folders,
    drafts,
    replicas,
    shots,
    volumes,
)
from shotrelay.catalog.models import State, Step, Work
from shotrelay.catalog.remove import removals
from shotrelay.codes import Code, Fault
from shotrelay.errors import DamagedError
from shotrelay.steps.context import Context, log
from shotrelay.steps.deliver import bases
from shotrelay.steps.deliver.lease import RunningStep, replica_step
from shotrelay.steps.deliver.put_back import ordered, put_back
from shotrelay.steps.deliver.reveal import escaped_paths, reveal
from shotrelay.steps.remove.delete import finish_removals
from shotrelay.steps.sites.check_ownership import outdate_backups, record_sequence
from shotrelay.steps.sites.store_lock import store_locked

_LATE = Fault(
    Code.LATE,
    "the store already had a newer revision of this file, so this one was put in superseded/. If "
    "this one is the newest, run `shotrelay catalog rebuild`",
)
_UNANSWERED = Fault(
    Code.BUG,
    "the site's agent did not say whether it stored this file. This is a bug in shotrelay: sync "
    "again, and report it",
)


def publish(ctx: Context, replica_id: int) -> bool:
    """Publishes the replica, and reveals the shots that are now complete at its site.

    Returns False if the replica needs no publish or is already verified. It still reveals then.
    """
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
    if replica.work == Work.RESTORE:
        put_back(running)
        return
    layout = ctx.config.source(replica.source).keys
    with ctx.catalog.transaction() as db:
        in_the_way = removals.may_affect(db, replica, whole_shots=layout.has_folders)
    if in_the_way:
        finish_removals(ctx, replica.source, replica.site)
    with ctx.catalog.transaction() as db:
        order = volumes.order(db, replica.volume_id)
        named = [(file.id, file.key) for file in order if replica.reused]
        held_here = bases.at(db, ctx.config, replica.source, replica.site, named)
    in_shots = layout.has_folders and not replica.superseded
    hidden = [file.id for file in order if layout.folder(file.key)] if in_shots else []
    record_sequence(ctx, running.node, replica.source, max(file.sequence for file in order))
    store = ctx.store(replica.site, running.node, source=replica.source, campaign=replica.campaign)
    # Two volumes may write the same path in a store of files, but never in one of images.
    alone = store.format == "files"
    with store_locked(ctx, replica.site, replica.source) if alone else nullcontext(ctx) as held:
        if alone and not (running.node.site.store_in_s3 or replica.superseded):
            _make_way(replace(running, ctx=held), store)
        work = Publish(
            running.slot,
            replica.manifest_hash,
            store,
            replica.source,
            replica.campaign,
            ordered(order),
            hidden,
            replica.layout_hash,
            held_here.of({file.id: file.blake3 for file in order}),
            replica.superseded,
        )
        try:
            result = replace(running, ctx=held).timed(work)
        except DamagedError:
            _give_up_reuse(running, held_here, order, {})
            raise
    if wrong := faults(result.failed):
        _give_up_reuse(running, held_here, [file for file in order if file.id in wrong], wrong)
    why = dict.fromkeys(result.late, _LATE) | wrong
    # A file is verified only if the agent says that it has stored it.
    kept = result.late if replica.superseded else []
    stored = {*result.stored, *kept}
    failed = {file.id: why.get(file.id, _UNANSWERED) for file in order if file.id not in stored}
    with ctx.catalog.transaction() as db:
        replicas.record_verified(
            db, running.lease, replica, failed, escaped_paths(result.escaped), hidden, kept
        )
    but = f", except for {text.count(len(failed), 'file')}" if failed else ""
    log.info(
        f"Verified {replica.volume} at {replica.site}: "
        f"{text.count(replica.files, 'file')}, {text.size(replica.size)}{but}"
    )


def _give_up_reuse(
    running: RunningStep,
    held: bases.SiteBases,
    files: Sequence[volumes.Ordered],
    why: Mapping[int, Fault],
) -> None:
    """The next plan sends these files whole. A copy that could not be borrowed is damaged."""
    ctx, replica = running.ctx, running.replica
    if not (files := [file for file in files if file.id in held]):
        return
    damaged = [
        (twin, why[file.id].reason)
        for file in files
        if file.id in why and why[file.id].code in (Code.CHECKSUM, Code.GONE)
        # Another key's newer revision may just have taken the twin's path.
        if (twin := held.twin(file.id, file.blake3)) and (twin.current or twin.file.key == file.key)
    ]
    with ctx.catalog.transaction() as db:
        copies_alike.give_up(db, [file.id for file in files])
        drafts.forget(db, replica.source, replica.site, [file.key for file in files])
        copies_alike.record_damage(db, replica.source, replica.site, damaged)
    if damaged:
        outdate_backups(ctx, replica.site, [replica.source])


def _make_way(running: RunningStep, store: Store) -> None:
    """Moves a folder to superseded/ if the source now has a file or link of that name instead."""
    ctx, replica = running.ctx, running.replica
    with ctx.catalog.transaction() as db:
        found = displaced_folders.folders(db, replica.volume_id, replica.site)
        # A shot's folder needs nothing here, since reveal replaces it as a whole.
        layout = ctx.config.source(replica.source).keys
        if not (folders := [folder for folder in found if not layout.folder(folder[:-1])]):
            return
        displaced_folders.record(db, replica.source, replica.site, folders)
    Retire(store, replica.source, replica.volume, folders).call(running.node.agent, ctx.cancel)
