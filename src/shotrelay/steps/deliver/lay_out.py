"""Fixes a volume's names, sizes and offsets at the first site of its route."""

from collections.abc import Collection

from shotrelay.agent.spool import LaidOut, LayOut
from shotrelay.agent.values import Entry
from shotrelay.catalog.delivery import replicas, volumes
from shotrelay.catalog.delivery.volumes import File, Stored
from shotrelay.steps.deliver.checksums import entry
from shotrelay.steps.deliver.handling import Handling
from shotrelay.steps.deliver.lease import RunningStep


def lay_out(how: Handling, files: Collection[File], *, before_staging: bool = False) -> LaidOut:
    running = how.running
    ctx, replica = running.ctx, running.replica
    source = ctx.config.source(replica.source)
    work = LayOut(running.slot, replica.source, source.url, replica.campaign, [])
    if replica.from_store:
        copies = stored_copies(running, files)
        work.files = [stored_entry(file, copies[file.id]) for file in files if file.id in copies]
        work.store = ctx.store(replica.site, running.node)
    else:
        work.files, work.before_staging = [entry(file) for file in files], before_staging
    if not (replica.from_store or replica.staged):
        work.root, work.follow = source.url, source.follows
        work.read_rate = ctx.read_rate(replica.source, running.node)
    laid = work.call(running.node.agent, ctx.cancel, lambda at: running.report(at.done, at.total))
    with ctx.catalog.transaction() as db:
        # A finished image travels under its manifest's hash.
        travels_as = None if how.keep == "image" else laid.layout_hash
        replicas.record_layout(db, running.lease, replica, travels_as)
    return laid


def stored_copies(running: RunningStep, files: Collection[File]) -> dict[int, Stored]:
    site, ids = running.replica.site, {file.id for file in files}
    with running.ctx.catalog.transaction() as db:
        copies = volumes.stored(db, site, ids)
        return copies | volumes.superseded(db, site, ids - copies.keys())


def stored_entry(file: File, copy: Stored) -> Entry:
    stored = entry(file, blake3=copy.blake3)
    stored.volume, stored.path, stored.superseded = copy.volume, copy.path, copy.superseded
    return stored
