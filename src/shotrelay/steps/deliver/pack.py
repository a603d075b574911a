"""pack: hashes each file, checks the source's checksum and writes the image, in one pass."""

from collections.abc import Iterator, Sequence
from contextlib import suppress

from shotrelay.agent.spool import Pack, Packed, Release
from shotrelay.agent.values import Entry, Failed, Store, faults
from shotrelay.catalog import Connection
from shotrelay.catalog.delivery import hashes, replicas, shots, spools, volumes
from shotrelay.catalog.delivery.volumes import File, Stored
from shotrelay.catalog.models import Step
from shotrelay.catalog.problems import problems
from shotrelay.catalog.problems.problems import Problem
from shotrelay.codes import Code, Fault
from shotrelay.errors import TemporaryError
from shotrelay.sources.interface import CHANGED, GONE
from shotrelay.steps.deliver.checksums import Expectations, entry
from shotrelay.steps.deliver.lease import RunningStep, replica_step
from shotrelay.steps.deliver.stage import stage_again
from shotrelay.steps.sites import check_nodes
from shotrelay.steps.sites.check_ownership import outdate_backups

# With these codes S3 refused to send an object, so its bytes may still be good.
_REFUSALS = (Code.ARCHIVED, Code.S3_DENIED, Code.S3_REFUSED, Code.S3_UNAVAILABLE, Code.CHANGED)


@replica_step(Step.PACK)
def pack(running: RunningStep) -> None:
    ctx, replica = running.ctx, running.replica
    with ctx.catalog.transaction() as db:
        files = {file.id: file for file in volumes.files(db, replica.volume_id)}

    if not files:
        with ctx.catalog.transaction() as db:
            replicas.cancel_empty(db, running.lease, replica)
            _mark_changed_shots(db, running)
        return
    expected = Expectations(ctx, replica.source, files.values())
    if replica.from_store:
        image, found = _from_store(running, files)
    else:
        image, found = _from_source(running, files, expected)

    hashed = expected.hashed(dict(image.hashes), dict(image.proofs))
    packed = [files[id] for id in hashed]
    with ctx.catalog.transaction() as db:
        hashes.check_against_known(db, replica.source, hashed)
        problems.record(db, found)
        _mark_changed_shots(db, running)
        volumes.seal(db, replica.volume_id, packed, hashed, image.manifest_hash, image.image_size)
        if not packed:
            replicas.cancel_empty(db, running.lease, replica)
            return
        replicas.record_spooled(db, running.lease, replica)
    if replica.downloaded:
        _drop_staged(running, image.image_size)


def stored_entry(file: File, copy: Stored) -> Entry:
    stored = entry(file, blake3=copy.blake3)
    stored.volume, stored.path, stored.superseded = copy.volume, copy.path, copy.superseded
    return stored


def _mark_changed_shots(db: Connection, running: RunningStep) -> None:
    """Marks a shot as incomplete again if one of its files changed during stage or pack."""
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


def _write(
    running: RunningStep,
    entries: list[Entry],
    *,
    root: str | None = None,
    store: Store | None = None,
) -> Packed:
    name, campaign = running.replica.source, running.replica.campaign
    source = running.ctx.config.source(name)
    follow, rate = (
        (source.follows, running.ctx.read_rate(name, running.node)) if root else (False, None)
    )
    work = Pack(running.slot, name, source.url, campaign, entries, root, follow, store, rate)
    return running.timed(work, limited=bool(rate))


def _from_source(
    running: RunningStep, files: dict[int, File], expected: Expectations
) -> tuple[Packed, list[Problem]]:
    ctx, source = running.ctx, running.replica.source
    if not running.replica.staged:
        image = _write(running, expected.entries(), root=ctx.config.source(source).url)
        if running.replica.node and any(file.code == Code.GONE for file in image.left_out):
            # The source may be unmounted on this node only. Then this cancels the volume.
            check_nodes.recheck(ctx, [running.replica.site])
        return image, list(_problems(running, files, image.left_out, {}))

    image = _write(running, expected.entries())
    mismatches = (Code.CHECKSUM, Code.SOURCE_DAMAGED)
    if expected.reconsider([file.id for file in image.left_out if file.code in mismatches]):
        image = _write(running, expected.entries())
    if doubtful := expected.unconfirmed(dict(image.hashes), dict(image.proofs)):
        expected.faults |= stage_again(running, doubtful)
        image = _write(running, expected.entries())
        for file in image.left_out:
            if file.code == Code.SOURCE_DAMAGED and file.id not in expected.known:
                file.code, file.reason = Code.CHECKSUM, "two downloads of it differ"
    return image, list(_problems(running, files, image.left_out, expected.faults))


def _from_store(running: RunningStep, files: dict[int, File]) -> tuple[Packed, list[Problem]]:
    """Packs the copies in the site's own store.

    A bad copy is recorded as damaged, so that the next plan takes the file from somewhere else.
    """
    ctx, replica = running.ctx, running.replica
    with ctx.catalog.transaction() as db:
        stored = volumes.stored(db, replica.site, files)
        stored |= volumes.superseded(db, replica.site, files.keys() - stored.keys())
    entries = [stored_entry(files[id], copy) for id, copy in stored.items()]
    image = _write(running, entries, store=ctx.store(replica.site, running.node))
    left_out = faults(image.left_out)
    damaged = {id: fault.reason for id, fault in left_out.items() if fault.code not in _REFUSALS}
    for id in [id for id in damaged if stored[id].superseded]:
        # This was the last copy, so planning again would not help.
        why = f"no good copy is left, and the last one at {replica.site} is bad: {damaged.pop(id)}"
        left_out[id] = Fault(Code.NO_GOOD_COPY, f"{why}. Restore it from a backup, and audit")
    if damaged:
        with ctx.catalog.transaction() as db:
            volumes.record_damage(db, replica.source, replica.campaign, replica.site, damaged)
        outdate_backups(ctx, replica.site, [replica.source])
    reasons = dict.fromkeys(files.keys() - stored.keys(), "it is no longer verified") | damaged
    bad = {
        id: Fault(Code.CORRUPT, f"the copy at {replica.site} is bad: {why}")
        for id, why in reasons.items()
    }
    return image, [
        replica.problem(Step.PACK, fault, files[id].key, id in bad)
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
        retryable = replica.staged and id not in changed
        yield replica.problem(Step.PACK, fault, files[id].key, retryable)


def _drop_staged(running: RunningStep, image_size: int) -> None:
    """Removes the downloaded files from the spool. If this fails, release removes them later."""
    with suppress(TemporaryError):
        node, volume = running.node, running.replica.volume
        Release(node.site.spool, [volume], staged_only=True).call(node.agent, running.ctx.cancel)
        with running.ctx.catalog.transaction() as db:
            spools.record_unstaged(db, running.replica.id, image_size)
