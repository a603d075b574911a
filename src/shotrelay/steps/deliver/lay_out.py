"""Fixes a volume's names, sizes and offsets at the first site of its route."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

from shotrelay.agent.operation import Blake3
from shotrelay.agent.spool import LaidOut, LayOut, Present
from shotrelay.agent.values import Entry
from shotrelay.catalog import Connection
from shotrelay.catalog.delivery import copies_alike, hashes, replicas, volumes
from shotrelay.catalog.delivery.copies_alike import Copy
from shotrelay.catalog.delivery.volumes import File, Stored
from shotrelay.catalog.models import Work
from shotrelay.steps.deliver.checksums import entry
from shotrelay.steps.deliver.handling import Handling
from shotrelay.steps.deliver.lease import RunningStep


@dataclass
class Reuse:
    """What the volume's destinations have already."""

    borrowed: Mapping[int, tuple[bytes, list[str]]] = field(default_factory=dict)
    """The files that they have whole: each one's hash, and the volumes that brought it."""
    present: Present = field(default_factory=Present)


def lay_out(
    how: Handling, files: Collection[File], reuse: Reuse, *, before_staging: bool = False
) -> LaidOut:
    running = how.running
    laid = lay_out_in_slot(running, files, reuse, before_staging=before_staging)
    with running.ctx.catalog.transaction() as db:
        # A finished image travels under its manifest's hash.
        travels_as = None if how.keep == "image" else laid.layout_hash
        replicas.record_layout(db, running.lease, running.replica, travels_as, laid.reused)
    return laid


def lay_out_in_slot(
    running: RunningStep, files: Collection[File], reuse: Reuse, *, before_staging: bool = False
) -> LaidOut:
    """The catalog doesn't hear of it, so no other site takes this layout."""
    ctx, replica = running.ctx, running.replica
    source = ctx.config.source(replica.source)
    work = LayOut(running.slot, replica.source, source.url, replica.campaign, [])
    work.before_staging, work.present = before_staging, reuse.present
    if replica.from_store:
        copies = stored_copies(running, files)
        work.files = [stored_entry(file, copies[file.id]) for file in files if file.id in copies]
        work.store = ctx.store(replica.site, running.node)
    elif replica.staged:
        work.files = [entry(file) for file in files]
    else:
        # A file with a hash can still be read after it has grown.
        with ctx.catalog.transaction() as db:
            known = {id: one.blake3 for id, one in hashes.known(db, (f.id for f in files)).items()}
        work.files = [entry(file, blake3=known.get(file.id)) for file in files]
        work.root, work.follow = source.url, source.follows
        work.read_rate = ctx.read_rate(replica.source, running.node)
    for file in work.files:
        if borrowed := reuse.borrowed.get(file.id):
            file.blake3, file.lies_in = Blake3(borrowed[0]), borrowed[1]
    return work.call(running.node.agent, ctx.cancel, lambda at: running.report(at.done, at.total))


def stored_copies(running: RunningStep, files: Collection[File]) -> dict[int, Stored]:
    site, ids = running.replica.site, {file.id for file in files}
    with running.ctx.catalog.transaction() as db:
        copies = volumes.stored(db, site, ids)
        if running.replica.superseded and running.replica.work == Work.MOVE:
            copies = {id: copy._replace(superseded=True) for id, copy in copies.items()}
        moved = under_new_keys(db, running, ids - copies.keys())
        copies |= {id: copy.stored._replace(key=copy.file.key) for id, copy in moved.items()}
        return copies | volumes.superseded(db, site, ids - copies.keys())


def under_new_keys(db: Connection, running: RunningStep, ids: Collection[int]) -> dict[int, Copy]:
    """The site's copies of files that have moved at the source."""
    replica, known = running.replica, hashes.known(db, ids)
    return {
        id: copy
        for id, copies in copies_alike.find(db, replica.source, replica.site, known).items()
        for copy in copies
        if copy.current and copy.stored.blake3 == known[id].blake3
    }


def stored_entry(file: File, copy: Stored) -> Entry:
    stored = entry(file, blake3=copy.blake3)
    stored.volume, stored.path, stored.superseded = copy.volume, copy.path, copy.superseded
    stored.stored_as = copy.key
    return stored
