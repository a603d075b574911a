"""Runs an existing transfer tool at one end of the link.

Progress is read from the receiver's spool, so any tool will do.
"""

import time
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import nullcontext
from pathlib import PurePosixPath

from shotrelay.agent.node import Inspect, Ran
from shotrelay.agent.spool import Accept, Expect
from shotrelay.cancel import Cancel
from shotrelay.codes import Code
from shotrelay.engines import presets
from shotrelay.engines.interface import Ends, LinkStatus, OnProgress, Sent, TransferRequest
from shotrelay.engines.partial_image import Part
from shotrelay.engines.presets.invocation import is_plain_path
from shotrelay.errors import DamagedError, ShotrelayError
from shotrelay.sites import Node
from shotrelay.sites.node import slot

_WATCH_SECONDS = 0.5
_PART = "image.part"


def _slot_path(node: Node, volume: str, cancel: Cancel) -> PurePosixPath:
    """The volume's directory in the spool.

    It comes from the configuration and not from the node, since it goes into a command on the other
    node.
    """
    first, *rest = PurePosixPath(node.site.spool).parts
    if first == "~":
        first = Inspect(["~"]).call(node.agent, cancel).paths[0].path
        if not is_plain_path(first):
            raise ShotrelayError(
                f"{node.title}: the home directory's path has unusual characters: "
                f"write sites.{node.name}.spool without ~",
                Code.CONFIGURATION,
            )
    return PurePosixPath(first, *rest, volume)


class CommandEngine:
    def __init__(self, ends: Ends) -> None:
        self._ends = ends

    def transfer(self, request: TransferRequest, progress: OnProgress, cancel: Cancel) -> Sent:
        receiver = self._ends.receiver
        place = slot(receiver, request.volume, request.lease)
        started_at = time.time()
        there = Expect(place).call(receiver.agent, cancel)
        if there.whole:
            return Sent(0, started_at, time.time())
        source = self._image(request, cancel)
        target = _slot_path(receiver, request.volume, cancel) / _PART
        command = presets.command(
            presets.ImageCopy(self._ends, source, str(target), request.size, cancel)
        )
        part = Part(receiver, target, cancel)
        resumed = self._resume(command, part, there.size, request.size)
        with request.share.kept(lambda *_: None, cancel) if request.share else nullcontext():
            result, timeline = self._run(command, request, part, resumed, progress, cancel)
        if result.status:
            raise command.failure(self._ends.dialler.name, result.status, result.output)
        Accept(place, request.size, request.manifest_hash).call(receiver.agent, cancel)
        progress(request.size, LinkStatus())
        return Sent(request.size - resumed, started_at, time.time(), timeline)

    def _image(self, request: TransferRequest, cancel: Cancel) -> str:
        sender = self._ends.sender
        path = str(_slot_path(sender, request.volume, cancel) / "image.erofs")
        found = Inspect([path]).call(sender.agent, cancel).paths[0]
        if not found.exists:
            raise DamagedError(
                f"{sender.title}: {path} is gone from the spool: "
                f"the volume must be sent there again"
            )
        return path

    def _resume(self, command: presets.Command, part: Part, length: int, size: int) -> int:
        """How many bytes to resume from. Another engine's part may have holes, so it is removed."""
        engine = self._ends.link.engine
        # The native engine doesn't remove the mark, but it extends the part to its full length.
        if command.resumes and 0 < length < size and part.is_marked(engine):
            return length
        part.clear()
        if command.resumes:
            part.mark(engine)
        return 0

    def _run(
        self,
        command: presets.Command,
        request: TransferRequest,
        part: Part,
        arrived: int,
        progress: OnProgress,
        cancel: Cancel,
    ) -> tuple[Ran, list[tuple[float, int]]]:
        runner, receiver = self._ends.dialler, self._ends.receiver
        timeline = []
        running = Cancel(cancel)
        # Each process would use the whole rate, so only one runs at a time.
        run = command.run(runner.site.spool, lock=f"{self._ends.sender.name}_to_{receiver.name}")
        with ThreadPoolExecutor(1) as pool:
            call = pool.submit(run.call, runner.agent, running)
            try:
                while True:
                    done = wait([call], _WATCH_SECONDS).done
                    # Progress must not go down when a file is renamed while it is counted.
                    now = min(max(arrived, part.written()), request.size)
                    timeline.append((time.time(), now - arrived))
                    progress(arrived := now, LinkStatus())
                    if done:
                        return call.result(), timeline
            finally:
                running.set()
