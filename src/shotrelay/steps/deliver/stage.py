"""stage: s5cmd downloads a volume's objects into the spool, each under its revision's id."""

import base64
from collections.abc import Sequence
from contextlib import closing

from shotrelay.agent.source import Object, Piece, Stage
from shotrelay.agent.values import faults
from shotrelay.catalog.delivery import leases, volumes
from shotrelay.catalog.delivery.volumes import File
from shotrelay.catalog.models import Kind, Step
from shotrelay.catalog.problems import problems
from shotrelay.catalog.totals import egress
from shotrelay.codes import Fault
from shotrelay.sources.interface import CHANGED, GONE, BadResponseError, ObjectError
from shotrelay.steps.context import log
from shotrelay.steps.deliver.handling import handling
from shotrelay.steps.deliver.lay_out import Reuse, lay_out
from shotrelay.steps.deliver.lease import RunningStep, replica_step
from shotrelay.steps.deliver.reuse import Reusing
from shotrelay.text import count

_PIECE = 4 * 2**20
_PAUSES = (1, 4)
"""The seconds to wait before each further try of the objects whose download failed."""
_SAME_TIME_NS = 10**9
"""Some servers round an object's time one way in a listing, and another in its headers."""


@replica_step(Step.STAGE)
def stage(running: RunningStep) -> None:
    ctx, replica = running.ctx, running.replica
    with ctx.catalog.transaction() as db:
        revisions = volumes.files(db, replica.volume_id)
    how = handling(running)
    if revisions and how.keep == "nothing" and not Reusing(how, revisions).candidates:
        # The engine sends each object as soon as it is whole, in the order of the keys.
        lay_out(how, revisions, Reuse(), before_staging=True)
        how.pass_on()
    files = sorted((file for file in revisions if file.kind == Kind.FILE), key=lambda f: f.key)
    staging = _Staging(running)
    staging.fetch(files)

    # s5cmd reads in ranges, and so can mix two versions of an object. With an MD5, pack notices
    # that. The other objects are checked here.
    md5 = ctx.config.source(replica.source).md5_in
    if rewritten := staging.confirm([f for f in files if f.size and not md5(f.token)]):
        # Their ETag is as listed, but it may have been different during the download.
        staging.fetch(rewritten, afresh=True)
        for file in staging.confirm(rewritten):
            staging.failed[file.id] = CHANGED

    failed = staging.failed | staging.botched
    found = [
        replica.problem(running.step, failed[file.id], file.key, file.id in staging.botched)
        for file in files
        if file.id in failed
    ]
    with ctx.catalog.transaction() as db:
        leases.update(db, running.lease, code=None, reason=None, failed_step=None)
        volumes.leave_out(db, replica.volume_id, failed)
        problems.record(db, found)


def stage_again(running: RunningStep, files: Sequence[File]) -> dict[int, Fault]:
    """Downloads these files again. Returns the fault of each one that did not arrive."""
    staging = _Staging(running)
    staging.fetch(files, afresh=True)
    return staging.failed | staging.botched


class _Staging:
    def __init__(self, running: RunningStep) -> None:
        self._running = running
        self._cancel = running.ctx.cancel
        self._bucket = running.ctx.sources.bucket(running.replica.source)
        self.failed: dict[int, Fault] = {}
        self.botched: dict[int, Fault] = {}
        """Those that S3 kept answering badly for, while it was up."""

    def fetch(self, files: Sequence[File], *, afresh: bool = False) -> None:
        botched = self._try(files, afresh=afresh)
        for pause in _PAUSES:
            if not botched:
                return
            first = next(iter(botched.values())).reason
            log.warning(f"{first}; trying {count(len(botched), 'object')} again in {pause} s")
            self._cancel.sleep(pause)
            botched = self._try([f for f in files if f.id in botched], afresh=True)
        if botched:
            self._bucket.ping(self._cancel)
            for id, (code, reason) in botched.items():
                advice = "if this happens again, ask the source's owner to check the object"
                self.botched[id] = Fault(code, f"{reason}: {advice}")

    def confirm(self, files: Sequence[File]) -> list[File]:
        """Asks S3 whether the objects have changed. One that is gone or has another ETag fails.

        Returns the objects that have the same ETag but a new time, with that time.
        """
        files = [f for f in files if f.id not in self.failed and f.id not in self.botched]
        heads = self._bucket.heads([file.key for file in files], self._cancel)
        rewritten = []
        for file, head in zip(files, heads, strict=True):
            if head is None or not head.has(file.token):
                self.failed[file.id] = CHANGED if head else GONE
            elif abs(head.mtime_ns - file.mtime_ns) > _SAME_TIME_NS:
                rewritten.append(file._replace(mtime_ns=head.mtime_ns))
        return rewritten

    def _try(self, files: Sequence[File], *, afresh: bool) -> dict[int, Fault]:
        """Downloads the files once. Returns the faults of those that are worth another try."""
        running, work = self._running, self._stage(files, afresh=afresh)
        if afresh:
            with running.ctx.catalog.transaction() as db:
                size = sum(file.size for file in files)
                egress.add(db, running.replica.source, running.replica.work, size)
        # Repeated downloads are few, so they are left out of the step's recorded speed.
        result = (
            work.call(running.node.agent, self._cancel)
            if afresh
            else running.timed(work, limited=bool(work.read_rate))
        )
        self.failed |= faults(result.failed)
        botched, unaskable = faults(result.botched), set(result.unaskable)
        for file in (file for file in files if file.id in unaskable):
            try:
                self._bring(file)
            except ObjectError as error:
                self.failed[file.id] = error.fault
            except BadResponseError as error:
                botched[file.id] = error.fault
        return botched

    def _bring(self, file: File) -> None:
        """Downloads an object that s5cmd cannot name, and hands it to the agent piece by piece."""
        start, work = 0, self._stage([file])
        with closing(self._bucket.read(file.key, file.token, file.size, _PIECE)) as pieces:
            for data in pieces:
                work.objects[0].piece = Piece(start, base64.b64encode(data).decode())
                work.call(self._running.node.agent, self._cancel)
                start += len(data)

    def _stage(self, files: Sequence[File], *, afresh: bool = False) -> Stage:
        bucket, running = self._bucket, self._running
        objects = [Object(f.id, bucket.whole_key(f.key), f.size, afresh) for f in files]
        rate = running.ctx.read_rate(running.replica.source, running.node)
        return bucket.staging(running.node, running.slot, objects, rate)
