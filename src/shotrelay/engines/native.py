"""The engine that is built into the agent."""

import contextlib
import functools
import time
from collections.abc import Callable, Iterator
from weakref import WeakKeyDictionary

import tenacity

from shotrelay import text
from shotrelay.agent.client import Agent, OccupiedError
from shotrelay.agent.engine import (
    Content,
    EngineOpen,
    EngineRate,
    EngineReceive,
    EngineSend,
    EngineStop,
    EngineWarm,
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
# An engine gives way to another version after 3 s without a call. Tasks of two versions can each
# keep one end of the link busy, until one of them pauses for longer than that.
_OCCUPIED_PAUSE = (1, 7)
_STALL_SECONDS = TransferRequest.stall_seconds
_STAYS_OPEN_SECONDS = 10
_opened = WeakKeyDictionary[Agent, dict[str, tuple[float, Opened]]]()
"""For each link, what a node's engine said last and when. Asking again costs a round trip."""


class NativeEngine:
    def __init__(self, ends: Ends) -> None:
        self._ends = ends

    def transfer(self, request: TransferRequest, progress: OnProgress, cancel: Cancel) -> Sent:
        try:
            engines = self._open_both(request, progress, cancel)
            if not request.share:
                return self._move(engines, (self._ends.link.rate, None), request, progress, cancel)
            # Ask for a share only now: an engine must be running to be told of a lower rate.
            with request.share.kept(self._set_rate, cancel) as share:
                return self._move(engines, share, request, progress, cancel)
        except ShotrelayError:
            for node in (self._ends.sender, self._ends.receiver):
                _opened.pop(node.agent, None)
            raise

    def warm(self, cancel: Cancel) -> None:
        """Makes the link's connections now, so that its first transfer need not wait for them."""
        ends = self._ends
        engines = together(cancel, *map(self._opening, (ends.sender, ends.receiver)))
        # The listener needs no call, since the connections wait there for the transfer.
        node, sends = ends.dialler, not ends.receiver_dials
        link = self._link(engines, sends, _STALL_SECONDS, (ends.link.rate, None))
        EngineWarm(node.site.spool, link, sends).call(node.agent, cancel)

    def _link(
        self, engines: list[Opened], sends: bool, stall: int, share: tuple[int, int | None]
    ) -> Link:
        """The link as the sender or the receiver takes it."""
        ends, (sender, receiver) = self._ends, engines
        paths = self._paths((sender if ends.receiver_dials else receiver).port or 0)
        peer, dials = receiver if sends else sender, sends != ends.receiver_dials
        return Link(ends.name, peer.fingerprint, dials, ends.link.encrypt, paths, stall, *share)

    def _set_rate(self, rate: int, serial: int, cancel: Cancel) -> None:
        node, link = self._ends.sender, self._ends.name
        EngineRate(node.site.spool, link, rate, serial).call(node.agent, cancel)

    def _open_both(
        self, request: TransferRequest, progress: OnProgress, cancel: Cancel
    ) -> list[Opened]:
        ends = self._ends
        opening = [self._opening(node) for node in (ends.sender, ends.receiver)]
        engines = tenacity.Retrying(
            retry=tenacity.retry_if_exception_type(OccupiedError),
            # A person is waiting for a test volume, so give up sooner.
            stop=tenacity.stop_after_attempt(3 if request.is_test else _OCCUPIED_TRIES),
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
        ends, stall = self._ends, request.stall_seconds
        transfer = Transfer(
            request.volume,
            request.lease,
            request.size,
            request.layout_hash or request.manifest_hash or "",
            request.priority,
            _content(request),
        )

        def report(event: Sending) -> None:
            if request.share:
                request.share.report(event.rate_bps, bool(event.bottleneck))
            progress(event.done, _status(event, "pair of nodes" if request.share else "link"))

        send = EngineSend(ends.sender.site.spool, self._link(engines, True, stall, share), transfer)
        link = self._link(engines, False, stall, (ends.link.rate, None))
        receive = EngineReceive(
            ends.receiver.site.spool,
            link,
            transfer,
            request.is_test,
            request.landing,
            request.drafts,
        )
        sent, received = both(
            cancel,
            lambda cancel: send.call(ends.sender.agent, cancel, report),
            lambda cancel: receive.call(
                ends.receiver.agent, cancel, lambda _: request.on_arrival()
            ),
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

    def _opening(self, node: Node) -> Callable[[Cancel], Opened]:
        return functools.partial(self._open, node)

    def _open(self, node: Node, cancel: Cancel) -> Opened:
        known, now = _opened.setdefault(node.agent, {}), time.monotonic()
        if (last := known.get(self._ends.name)) and now - last[0] < _STAYS_OPEN_SECONDS:
            return last[1]
        listen = None
        if node is self._ends.listener:
            addresses = [node.site.bind] if node.site.bind else [p.remote for p in self._paths(0)]
            listen = Listen(list(dict.fromkeys(addresses)), node.site.port or 0)
        opened = EngineOpen(node.site.spool, listen).call(node.agent, cancel)
        known[self._ends.name] = now, opened
        return opened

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
            _opened.pop(node.agent, None)
            EngineStop(node.site.spool).call(node.agent, cancel)

    try:
        yield
    finally:
        together(Cancel(), *(functools.partial(stop, node) for node in sites.opened()))


def _content(request: TransferRequest) -> Content:
    if request.is_test:
        return "generated" if request.in_memory else "plain"
    return "layout" if request.layout_hash else "manifest"


def _status(event: Sending, carrier: str) -> LinkStatus:
    connections = text.count(event.connections, "connection")
    line = f"{carrier} at {text.rate(event.rate_bps)}, {connections}"
    if event.rtt_ms is not None:
        line += f", RTT {event.rtt_ms:.0f} ms"
    return LinkStatus(line, event.bottleneck, event.total)
