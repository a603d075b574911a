"""pack: lays a volume out, and seals it with each file's hash.

If the site keeps no copy and need check no checksum, the engine reads the files as it sends them.
Then the transfer seals the volume.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress

from shotrelay.agent.spool import Pack, Packed, Release
from shotrelay.agent.values import Entry, Failed, faults
from shotrelay.catalog import Connection
from shotrelay.catalog.delivery import (
    copies_alike,
    hashes,
    leases,
    replicas,
    shots,
    spools,
    volumes,
)
from shotrelay.catalog.delivery.volumes import File
from shotrelay.catalog.models import Step
from shotrelay.catalog.problems import problems
from shotrelay.catalog.problems.problems import Problem
from shotrelay.codes import Code, Fault
from shotrelay.errors import TemporaryError
from shotrelay.sources.interface import CHANGED, GONE
from shotrelay.steps.context import Context
from shotrelay.steps.deliver.checksums import Expectations
from shotrelay.steps.deliver.handling import Handling, handling
from shotrelay.steps.deliver.lay_out import lay_out, stored_copies, stored_entry, under_new_keys
from shotrelay.steps.deliver.lease import RunningStep, leased, replica_step
from shotrelay.steps.deliver.reuse import Reusing
from shotrelay.steps.deliver.stage import stage_again
from shotrelay.steps.sites import check_nodes
from shotrelay.steps.sites.check_ownership import outdate_backups
from shotrelay.text import printable

# With these codes S3 refused to send a copy or the node failed to read it, so it may still be good.
_NO_DAMAGE = (
    Code.ARCHIVED,
    Code.S3_DENIED,
    Code.S3_REFUSED,
    Code.S3_UNAVAILABLE,
    Code.CHANGED,
    Code.IO_ERROR,
)
_Read = Callable[[list[Entry]], Packed]


@replica_step(Step.PACK)
def pack(running: RunningStep) -> None:
    ctx, replica = running.ctx, running.replica
    if not (files := _files_or_cancel(running)):
        return
    how = handling(running)
    expected = Expectations(ctx, replica.source, files.values())
    reusing = Reusing(how, files.values())
    reuse = reusing.find(expected)
    if replica.staged and replica.layout_hash and how.keep == "nothing" and not reusing.candidates:
        layout, is_sent_first = replica.layout_hash, False
    else:
        laid = lay_out(how, files.values(), reuse)
        layout = laid.layout_hash
        is_sent_first = how.keep == "nothing" and not replica.staged and laid.count > 0
    if is_sent_first:
        with ctx.catalog.transaction() as db:
            replicas.record_spooled(db, running.lease, replica)
    else:
        _seal(how, layout, files, expected, spooled=True)


def seal_sent(ctx: Context, replica_id: int) -> None:
    """Seals a volume that the engine has read from its first site. The first seal wins."""
    with leased(ctx, replica_id) as (held, lease, replica):
        running = RunningStep(held, Step.PACK, lease, replica)
        if replica.manifest_hash or not (files := _files_or_cancel(running)):
            return
        how, expected = (
            Handling(running, "nothing"),
            Expectations(ctx, replica.source, files.values()),
        )
        _seal(how, str(replica.layout_hash), files, expected, spooled=False)


def _files_or_cancel(running: RunningStep) -> dict[int, File]:
    with running.ctx.catalog.transaction() as db:
        files = {file.id: file for file in volumes.files(db, running.replica.volume_id)}
        if not files:
            replicas.cancel_empty(db, running.lease, running.replica)
            _mark_changed_shots(db, running)
    return files


def _seal(
    how: Handling, layout: str, files: dict[int, File], expected: Expectations, *, spooled: bool
) -> None:
    running = how.running
    ctx, replica = running.ctx, running.replica
    reads_source = how.keep != "nothing" and not (replica.from_store or replica.staged)

    def read(entries: list[Entry]) -> Packed:
        work = Pack(running.slot, layout, how.keep, entries, how.landing)
        return running.timed(work, limited=reads_source, on_progress=how.pass_on)

    if replica.from_store:
        image, found = _from_store(running, read, files)
    else:
        image, found = _from_source(running, read, files, expected)
        if withheld := _of_broken_trees(running, [files[id] for id, _ in image.hashes], found):
            image = read(expected.entries([id for id, _ in image.hashes if id not in withheld]))
            found += [*withheld.values(), *_problems(running, files, image.left_out, {})]

    hashed = expected.hashed(dict(image.hashes), dict(image.proofs))
    packed = [files[id] for id in hashed]
    with ctx.catalog.transaction() as db:
        hashes.check_against_known(db, replica.source, hashed)
        problems.record(db, found)
        _mark_changed_shots(db, running)
        sealed, borrowed = (image.manifest_hash, image.image_size), dict(image.borrowed)
        volumes.seal(db, replica.volume_id, packed, hashed, *sealed, borrowed)
        if borrowed:
            copies_alike.follow_modes(db, borrowed)
        if not packed:
            replicas.cancel_empty(db, running.lease, replica)
            return
        if spooled:
            replicas.record_spooled(db, running.lease, replica)
        else:
            leases.renew(db, running.lease)
    if replica.downloaded:
        _keep_one_copy(how, image.image_size)


def _mark_changed_shots(db: Connection, running: RunningStep) -> None:
    """Marks a shot as incomplete again if one of its files changed while it was read."""
    replica = running.replica
    source = running.ctx.config.source(replica.source)
    if not source.tracks_shots:
        return
    changed = replicas.changed_files(replica)
    keys = [problem.key or b"" for problem in problems.read(db, changed)]
    names = {source.shot_name(key, source.keys.place(key).shot) for key in keys}
    shots.mark_incomplete(
        db, replica.plan_id, set(filter(None, names)), "it changed while it was read"
    )
    if replica.work.is_by_shot:
        # The live watcher finds the shot again, so nobody needs to look at this.
        problems.clear(db, changed)


def _from_source(
    running: RunningStep, read: _Read, files: dict[int, File], expected: Expectations
) -> tuple[Packed, list[Problem]]:
    image = read(expected.entries())
    if not running.replica.staged:
        if running.replica.node and any(file.code == Code.GONE for file in image.left_out):
            # The source may be unmounted on this node only. Then this cancels the volume.
            check_nodes.recheck(running.ctx, [running.replica.site])
        return image, list(_problems(running, files, image.left_out, {}))

    mismatches = (Code.CHECKSUM, Code.SOURCE_DAMAGED)
    if expected.reconsider([file.id for file in image.left_out if file.code in mismatches]):
        image = read(expected.entries())
    if doubtful := expected.unconfirmed(dict(image.hashes), dict(image.proofs)):
        expected.faults |= stage_again(running, doubtful)
        image = read(expected.entries())
        for file in image.left_out:
            if file.code == Code.SOURCE_DAMAGED and file.id not in expected.known:
                file.code, file.reason = Code.CHECKSUM, "two downloads of it differ"
    return image, list(_problems(running, files, image.left_out, expected.faults))


def _of_broken_trees(
    running: RunningStep, packed: Sequence[File], found: Sequence[Problem]
) -> dict[int, Problem]:
    """The files that must wait for another of their MDSplus tree, whose old bytes wouldn't fit."""
    ctx, replica = running.ctx, running.replica
    tree = ctx.config.source(replica.source).keys.tree
    if not any(tree(file.key) for file in packed):
        return {}
    with ctx.catalog.transaction() as db:
        unstaged = problems.read(db, replicas.left_out(replica, Step.STAGE))
    causes = {tree(one.key): one for one in (*unstaged, *found) if one.key}
    read = {file.key for file in packed}
    return {
        file.id: replica.problem(
            Step.PACK,
            Fault(cause.code, f"it waits for {printable(cause.key or b'')}: {cause.reason}"),
            file.key,
            cause.retryable,
        )
        for file in packed
        if (its := tree(file.key)) and (cause := causes.get(its)) and cause.key not in read
    }


def _from_store(
    running: RunningStep, read: _Read, files: dict[int, File]
) -> tuple[Packed, list[Problem]]:
    """Packs the copies in the site's own store.

    A bad copy is recorded as damaged, so that the next plan takes the file from somewhere else.
    """
    ctx, replica = running.ctx, running.replica
    stored = stored_copies(running, files.values())
    image = read([stored_entry(files[id], copy) for id, copy in stored.items()])
    left_out = faults(image.left_out)
    damaged = {id: fault.reason for id, fault in left_out.items() if fault.code not in _NO_DAMAGE}
    for id in [id for id in damaged if stored[id].superseded]:
        # This was the last copy, so planning again would not help.
        why = f"no good copy is left, and the last one at {replica.site} is bad: {damaged.pop(id)}"
        left_out[id] = Fault(Code.NO_GOOD_COPY, f"{why}. Restore it from a backup, and audit")
    if damaged:
        with ctx.catalog.transaction() as db:
            twins = under_new_keys(db, running, [id for id in damaged if stored[id].key])
            volumes.record_damage(db, replica.source, replica.campaign, replica.site, damaged)
            others = [(twin, damaged[id]) for id, twin in twins.items()]
            copies_alike.record_damage(db, replica.source, replica.site, others)
        outdate_backups(ctx, replica.site, [replica.source])
    reasons = dict.fromkeys(files.keys() - stored.keys(), "it is no longer verified") | damaged
    bad = {
        id: Fault(Code.CORRUPT, f"the copy at {replica.site} is bad: {why}")
        for id, why in reasons.items()
    }
    return image, [
        replica.problem(Step.PACK, fault, files[id].key, id in bad or fault.code == Code.IO_ERROR)
        for id, fault in (left_out | bad).items()
    ]


def _problems(
    running: RunningStep,
    files: dict[int, File],
    left_out: Sequence[Failed],
    changed: dict[int, Fault],
) -> Iterator[Problem]:
    replica = running.replica
    advice = {
        Code.CHECKSUM: "either the download or the object is damaged. If this server's ETags "
        f"are not MD5 checksums, set sources.{replica.source}.check_etag = false",
        Code.SOURCE_DAMAGED: "the source is damaged. Restore the file there from a good copy; "
        "if its new bytes are right, write it again, so that it becomes a new revision",
    }
    for id, fault in (faults(left_out) | changed).items():
        if fault.code in advice:
            fault = Fault(fault.code, f"{fault.reason}: {advice[fault.code]}")
        fault = {Code.CHANGED: CHANGED, Code.GONE: GONE}.get(fault.code, fault)
        # A second download may succeed, unless the object itself has changed.
        retryable = (replica.staged and id not in changed) or fault.code == Code.IO_ERROR
        yield replica.problem(Step.PACK, fault, files[id].key, retryable)


def _keep_one_copy(how: Handling, image_size: int) -> None:
    """Removes the downloads, if the site has another copy. If this fails, release does it later."""
    running = how.running
    with suppress(TemporaryError):
        node, volume = running.node, running.replica.volume
        if how.keep != "nothing":
            Release(node.site.spool, [volume], staged_only=True).call(
                node.agent, running.ctx.cancel
            )
        with running.ctx.catalog.transaction() as db:
            spools.record_unstaged(db, running.replica.id, image_size)
