"""Runs an existing transfer tool at one end of the link.

Progress is read from the receiver's spool, so any tool will do.
"""

import time
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import PurePosixPath

from shotrelay.cancel import Cancel
from shotrelay.engines import presets
from shotrelay.engines.engine import Ends, OnProgress, Sent, Shipment
from shotrelay.errors import DamagedError, PassingError, ShotrelayError
from shotrelay.sites.agent import Message
from shotrelay.sites.node import slot
from shotrelay.text import printable

_WATCH_SECONDS = 0.5


class CommandEngine:
    def __init__(self, ends: Ends) -> None:
        self._ends = ends

    def transfer(self, shipment: Shipment, progress: OnProgress, cancel: Cancel) -> Sent:
        receiver = self._ends.receiver
        place = slot(receiver, shipment.volume, shipment.lease)
        started_at = time.time()
        there = receiver.agent.call("expect", cancel, slot=place)
        if there["whole"]:
            return Sent(0, started_at, time.time())
        command = presets.command(
            self._ends, self._image(shipment, cancel), there["path"], shipment.size
        )
        result, timeline = self._run(command, shipment, there["bytes"], progress, cancel)
        if status := result["status"]:
            said = "; ".join(line for line in result["output"].splitlines()[-3:] if line.strip())
            kind = ShotrelayError if command.is_permanent(status, said) else PassingError
            program = PurePosixPath(command.argv[0]).name
            site = self._ends.dialler.name
            raise kind(f"{site}: {program} ended with status {status}: {printable(said)}")
        receiver.agent.call(
            "accept",
            cancel,
            slot=place,
            image_size=shipment.size,
            manifest_hash=shipment.manifest_hash,
        )
        progress(shipment.size, "")
        resumed = there["bytes"] if command.resumes else 0
        return Sent(shipment.size - resumed, started_at, time.time(), timeline)

    def _image(self, shipment: Shipment, cancel: Cancel) -> str:
        sender = self._ends.sender
        path = f"{sender.site.spool}/{shipment.volume}/image.erofs"
        found = sender.agent.call("inspect", cancel, paths=[path], programs=[])["paths"][0]
        if not found["exists"]:
            raise DamagedError(f"{sender.name}: {path} is gone from the spool")
        return str(found["path"])

    def _run(
        self,
        command: presets.Command,
        shipment: Shipment,
        arrived: int,
        progress: OnProgress,
        cancel: Cancel,
    ) -> tuple[Message, list[tuple[float, int]]]:
        runner, receiver = self._ends.dialler, self._ends.receiver
        timeline = []
        running = Cancel(cancel)
        with ThreadPoolExecutor(1) as pool:
            call = pool.submit(
                runner.agent.call,
                "run",
                running,
                argv=command.argv,
                env=command.env,
                files=command.files,
                spool=runner.site.spool,
                # Each process would keep to the rate by itself, so only one runs at a time.
                lock=f"{self._ends.sender.name}_to_{receiver.name}",
            )
            try:
                while True:
                    done = wait([call], _WATCH_SECONDS).done
                    now = receiver.agent.call(
                        "arrived", cancel, spool=receiver.site.spool, volume=shipment.volume
                    )["bytes"]
                    timeline.append((time.time(), max(0, now - arrived)))
                    progress(arrived := now, "")
                    if done:
                        return call.result(), timeline
            finally:
                running.set()
