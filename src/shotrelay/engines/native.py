"""The engine that is built into the agent."""

import contextlib
import functools
import hashlib
from collections.abc import Iterator

import tenacity

from shotrelay import text
from shotrelay.agent.client import OccupiedError
from shotrelay.agent.engine import (
    EngineOpen,
    EngineRate,
    EngineReceive,
    EngineSend,
    EngineStop,
    Link,
    Listen,
    Opened,
    Path,
    Sending,
    Transfer,
)
from shotrelay.cancel import Cancel, both, together
from shotrelay.codes import Code
from shotrelay.engines.interface import Ends, LinkStatus, OnProgress, Sent, TransferRequest
from shotrelay.errors import ShotrelayError
from shotrelay.sites import Node, Sites

_OCCUPIED_TRIES = 150
# An engine exits after 3 s without a call. Tasks of two versions can each keep one end of the link
# busy, until one of them pauses for longer than that.
_OCCUPIED_PAUSE = (1, 7)


class NativeEngine:
    def __init__(self, ends: Ends) -> None:
        self._ends = ends

    def transfer(self, request: TransferRequest, progress: OnProgress, cancel: Cancel) -> Sent:
        engines = self._open_both(request, progress, cancel)
        if not request.share:
            return self._move(engines, (self._ends.link.rate, None), request, progress, cancel)
        # Ask for a share only now: an engine must be running to be told of a lower rate.
        with request.share.kept(self._set_rate, cancel) as share:
            return self._move(engines, share, request, progress, cancel)

    def _set_rate(self, rate: int, serial: int, cancel: Cancel) -> None:
        node, link = self._ends.sender, self._ends.name
        EngineRate(node.site.spool, link, rate, serial).call(node.agent, cancel)

    def _open_both(
        self, request: TransferRequest, progress: OnProgress, cancel: Cancel
    ) -> list[Opened]:
        ends = self._ends
        opening = [functools.partial(self._open, node) for node in (ends.sender, ends.receiver)]
        engines = tenacity.Retrying(
            retry=tenacity.retry_if_exception_type(OccupiedError),
            # A person is waiting for a test volume, so give up sooner.
            stop=tenacity.stop_after_attempt(_OCCUPIED_TRIES if request.manifest_hash else 3),
            wait=tenacity.wait_random(*_OCCUPIED_PAUSE),
            sleep=cancel.sleep,
            before_sleep=lambda _: progress(
                0, LinkStatus("waiting for the engine of another version to end")
            ),
            reraise=True,
        )(together, cancel, *opening)
        sent, received = (engine.wire for engine in engines)
        if sent != received:
            raise ShotrelayError(
                f"link {ends.link.name}: the engine at {ends.sender.title} speaks {sent}, but the "
                f"one at {ends.receiver.title} speaks {received}: "
                f"install the same version of the agent at both, or remove the sites' agent_path",
                Code.AGENT_UNUSABLE,
            )
        return engines

    def _move(
        self,
        engines: list[Opened],
        share: tuple[int, int | None],
        request: TransferRequest,
        progress: OnProgress,
        cancel: Cancel,
    ) -> Sent:
        ends, (sender, receiver) = self._ends, engines
        paths = self._paths((sender if ends.receiver_dials else receiver).port or 0)
        digest = request.manifest_hash or hashlib.sha256(request.volume.encode()).hexdigest()
        transfer = Transfer(
            request.volume,
            request.lease,
            request.size,
            digest,
            request.priority,
            request.in_memory,
        )

        def link(peer: Opened, dial: bool, rate: int, serial: int | None = None) -> Link:
            return Link(
                ends.name,
                peer.fingerprint,
                dial,
                ends.link.encrypt,
                paths,
                request.stall_seconds,
                rate,
                serial,
            )

        def report(event: Sending) -> None:
            if request.share:
                request.share.report(event.rate_bps, bool(event.bottleneck))
            progress(event.done, _status(event, "pair of nodes" if request.share else "link"))

        send = EngineSend(
            ends.sender.site.spool, link(receiver, not ends.receiver_dials, *share), transfer
        )
        receive = EngineReceive(
            ends.receiver.site.spool,
            link(sender, ends.receiver_dials, ends.link.rate),
            transfer,
            timeline=request.manifest_hash is None,
        )
        sent, received = both(
            cancel,
            lambda cancel: send.call(ends.sender.agent, cancel, report),
            lambda cancel: receive.call(ends.receiver.agent, cancel),
        )
        return Sent(
            sent.sent_bytes,
            received.started_at,
            received.finished_at,
            received.timeline,
            sent.rtt_ms,
            sent.connections,
            sent.bottleneck,
        )

    def _open(self, node: Node, cancel: Cancel) -> Opened:
        listen = None
        if node is self._ends.listener:
            addresses = [node.site.bind] if node.site.bind else [p.remote for p in self._paths(0)]
            listen = Listen(list(dict.fromkeys(addresses)), node.site.port or 0)
        return EngineOpen(node.site.spool, listen).call(node.agent, cancel)

    def _paths(self, port: int) -> list[Path]:
        ends = self._ends
        pairs: list[tuple[str | None, str, int]] = [
            (p.receiver, p.sender, p.rate)
            if ends.receiver_dials
            else (p.sender, p.receiver, p.rate)
            for p in ends.link.paths
        ]
        return [
            Path(local, remote, port, rate)
            for local, remote, rate in pairs or [(None, ends.listener.address, ends.link.rate)]
        ]


@contextlib.contextmanager
def idle_engines_stopped(sites: Sites) -> Iterator[None]:
    """Stop the idle engines on exit, for a command that should leave no process behind."""

    def stop(node: Node, cancel: Cancel) -> None:
        with contextlib.suppress(ShotrelayError):
            EngineStop(node.site.spool).call(node.agent, cancel)

    try:
        yield
    finally:
        together(Cancel(), *(functools.partial(stop, node) for node in sites.opened()))


def _status(event: Sending, carrier: str) -> LinkStatus:
    connections = text.count(event.connections, "connection")
    line = f"{carrier} at {text.rate(event.rate_bps)}, {connections}"
    if event.rtt_ms is not None:
        line += f", RTT {event.rtt_ms:.0f} ms"
    return LinkStatus(line, event.bottleneck)
