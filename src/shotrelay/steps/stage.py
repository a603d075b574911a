"""stage: s5cmd downloads a volume's objects into the spool, each under its revision's id."""

from collections.abc import Mapping, Sequence

from shotrelay.catalog import leases, problems, volumes
from shotrelay.catalog.models import Kind, Step
from shotrelay.catalog.volumes import File
from shotrelay.steps.holding import Job, replica_step

CHANGED = "it changed while it was read: the next scan picks it up"
GONE = "it vanished before it was read: the next scan notes that"


@replica_step(Step.STAGE)
def stage(job: Job) -> None:
    ctx, delivery = job.ctx, job.delivery
    bucket = ctx.sources.bucket(delivery.source)
    with ctx.catalog.transaction() as db:
        files = [file for file in volumes.files(db, delivery.volume_id) if file.kind == Kind.FILE]
    flags, env = bucket.s5cmd_access()
    result = job.call(
        "stage",
        s5cmd=job.node.s5cmd(),
        flags=flags,
        env=env,
        bucket=bucket.name,
        read_rate=ctx.read_rate(delivery.source),
        objects=[{"id": f.id, "key": bucket.whole_key(f.key), "size": f.size} for f in files],
    )
    failed = {failure["id"]: failure["reason"] for failure in result["failed"]}
    # s5cmd's ranged reads can mix two versions. Where there is an MD5, pack finds that out.
    md5 = ctx.config.source(delivery.source).md5_in
    unsure = [f for f in files if f.size and f.id not in failed and not md5(f.token)]
    for file, head in zip(unsure, bucket.heads([f.key for f in unsure], ctx.cancel), strict=True):
        if head is None or head.token != file.token:
            failed[file.id] = CHANGED if head else GONE
    _leave_out(job, files, failed)


def _leave_out(job: Job, files: Sequence[File], failed: Mapping[int, str]) -> None:
    found = [job.delivery.problem(job.step, failed[f.id], f.key) for f in files if f.id in failed]
    with job.ctx.catalog.transaction() as db:
        leases.update(db, job.lease, reason=None, failed_step=None)
        volumes.leave_out(db, job.delivery.volume_id, failed)
        problems.record(db, found)
