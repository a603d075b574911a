"""pack: hashes each file, checks the source's checksum and writes the image, in one pass."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress

from shotrelay.catalog import problems, replicas, spools, volumes
from shotrelay.catalog.models import Kind, Step
from shotrelay.catalog.problems import Problem
from shotrelay.catalog.volumes import File
from shotrelay.errors import PassingError
from shotrelay.sites.agent import Message, to_wire
from shotrelay.steps.holding import Job, replica_step
from shotrelay.steps.stage import CHANGED, GONE


@replica_step(Step.PACK)
def pack(job: Job) -> None:
    ctx, delivery = job.ctx, job.delivery
    with ctx.catalog.transaction() as db:
        files = {file.id: file for file in volumes.files(db, delivery.volume_id)}

    image = _write(job, files.values(), opaque=())
    changed, opaque = _explain_mismatches(job, files, image["left_out"])
    if opaque:
        image = _write(job, files.values(), opaque)

    hashes = {id: bytes.fromhex(digest) if digest else None for id, digest in image["hashes"]}
    packed = [files[id] for id in hashes]
    with ctx.catalog.transaction() as db:
        problems.record(db, _problems(job, files, image["left_out"], changed))
        volumes.seal(
            db, delivery.volume_id, packed, hashes, image["manifest_hash"], image["image_size"]
        )
        if not packed:
            replicas.cancel_empty(db, job.lease, delivery)
            return
        replicas.record_spooled(db, job.lease, delivery)
    if delivery.staged:
        _drop_staged(job, image["image_size"])


def _write(job: Job, files: Collection[File], opaque: Collection[int]) -> Message:
    delivery = job.delivery
    source = job.ctx.config.source(delivery.source)
    bucket = job.ctx.sources.bucket(delivery.source) if delivery.staged else None

    def md5(file: File) -> str | None:
        checked = file.kind == Kind.FILE and file.size and file.id not in opaque
        return bucket.md5(file.token) if bucket and checked else None

    return job.call(
        "pack",
        source=delivery.source,
        source_url=source.url,
        campaign=delivery.campaign,
        root=None if delivery.staged else source.url,
        files=[file._asdict() | {"key": to_wire(file.key), "md5": md5(file)} for file in files],
    )


def _explain_mismatches(
    job: Job, files: dict[int, File], left_out: Sequence[Message]
) -> tuple[dict[int, str], set[int]]:
    """Of the files that don't match their ETag: those that changed, and those with no MD5 in it."""
    changed: dict[int, str] = {}
    opaque: set[int] = set()
    if suspects := [files[file["id"]] for file in left_out if file["cause"] == "checksum"]:
        bucket = job.ctx.sources.bucket(job.delivery.source)
        heads = bucket.heads([file.key for file in suspects], job.ctx.cancel)
        for file, head in zip(suspects, heads, strict=True):
            if head is None or head.token != file.token:
                changed[file.id] = CHANGED if head else GONE
            elif head.etag_is_opaque:
                opaque.add(file.id)
    return changed, opaque


def _problems(
    job: Job, files: dict[int, File], left_out: Sequence[Message], changed: dict[int, str]
) -> Iterator[Problem]:
    delivery = job.delivery
    reasons = {
        "changed": CHANGED,
        "gone": GONE,
        "checksum": "the download doesn't match the object's ETag; if this server's ETags "
        f"are no MD5s, set sources.{delivery.source}.check_etag = false",
    }
    for file in left_out:
        reason = changed.get(file["id"]) or reasons.get(file["cause"]) or file["reason"]
        # What went wrong between S3 and the image may go right on a second download.
        mendable = delivery.staged and file["id"] not in changed
        yield delivery.problem(Step.PACK, reason, files[file["id"]].key, mendable)


def _drop_staged(job: Job, image_size: int) -> None:
    """If this fails, release removes them with the image."""
    with suppress(PassingError):
        node, volume = job.node, job.delivery.volume
        node.agent.call(
            "release", job.ctx.cancel, spool=node.site.spool, volumes=[volume], staged_only=True
        )
        with job.ctx.catalog.transaction() as db:
            spools.record_unstaged(db, job.delivery.id, image_size)
