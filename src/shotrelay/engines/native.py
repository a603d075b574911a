"""The agent's own engine. docs/engine.md says how it works."""

import contextlib
import functools
import hashlib
from collections.abc import Iterator
from typing import Any

import tenacity

from shotrelay import text
from shotrelay.agent.client import Message, OccupiedError
from shotrelay.cancel import Cancel, together
from shotrelay.codes import Code
from shotrelay.engines.interface import Ends, OnProgress, Remark, Sent, Shipment
from shotrelay.errors import ShotrelayError
from shotrelay.sites import Node, Sites

_FIRST_WIRE = "shotrelay/1"
"""What an engine speaks that doesn't say."""
_OCCUPIED_TRIES = 150
# An engine gives way after 3 s without a call. Tasks of two versions may each keep one end of the
# link from doing so, until one of them pauses for longer.
_OCCUPIED_PAUSE = (1, 7)


class NativeEngine:
    def __init__(self, ends: Ends) -> None:
        self._ends = ends

    def transfer(self, shipment: Shipment, progress: OnProgress, cancel: Cancel) -> Sent:
        engines = self._open_both(shipment, progress, cancel)
        if not shipment.share:
            return self._move(engines, {}, shipment, progress, cancel)
        # Only now, since an engine that isn't running can't be told of a cut.
        with shipment.share.kept(self._set_rate, cancel) as (rate, turn):
            return self._move(engines, {"rate_bps": rate, "turn": turn}, shipment, progress, cancel)

    def _set_rate(self, rate: int, turn: int, cancel: Cancel) -> None:
        node, link = self._ends.sender, self._ends.name
        node.agent.call(
            "engine_rate", cancel, spool=node.site.spool, link=link, rate_bps=rate, turn=turn
        )

    def _open_both(self, shipment: Shipment, progress: OnProgress, cancel: Cancel) -> list[Message]:
        ends = self._ends
        opening = [functools.partial(self._open, node) for node in (ends.sender, ends.receiver)]
        engines = tenacity.Retrying(
            retry=tenacity.retry_if_exception_type(OccupiedError),
            # Somebody is waiting for a test volume.
            stop=tenacity.stop_after_attempt(_OCCUPIED_TRIES if shipment.manifest_hash else 3),
            wait=tenacity.wait_random(*_OCCUPIED_PAUSE),
            sleep=cancel.sleep,
            before_sleep=lambda _: progress(
                0, Remark("waiting for the engine of another version to end")
            ),
            reraise=True,
        )(together, cancel, *opening)
        sent, received = (engine.get("wire", _FIRST_WIRE) for engine in engines)
        if sent != received:
            raise ShotrelayError(
                f"link {ends.link.name}: the engine at {ends.sender.title} speaks {sent}, and the "
                f"one at {ends.receiver.title} {received}: install one version's agent at both, "
                "or remove the sites' agent_path",
                Code.AGENT_UNUSABLE,
            )
        return engines

    def _move(
        self,
        engines: list[Message],
        share: Message,
        shipment: Shipment,
        progress: OnProgress,
        cancel: Cancel,
    ) -> Sent:
        ends, (sender, receiver) = self._ends, engines
        link = {
            "name": ends.name,
            "rate_bps": ends.link.rate,
            "encrypt": ends.link.encrypt,
            "paths": self._paths((sender if ends.receiver_dials else receiver)["port"]),
            "stall_s": shipment.patience,
        }
        transfer = {
            "volume": shipment.volume,
            "lease": shipment.lease,
            "size": shipment.size,
            "hash": shipment.manifest_hash or hashlib.sha256(shipment.volume.encode()).hexdigest(),
            "priority": shipment.priority,
            "memory": shipment.in_memory,
        }

        def report(event: Message) -> None:
            if shipment.share:
                shipment.share.report(event["rate_bps"], bool(event["bottleneck"]))
            progress(event["bytes"], _remark(event, "pair of nodes" if shipment.share else "link"))

        def send(cancel: Cancel) -> Message:
            return ends.sender.agent.call(
                "engine_send",
                cancel,
                report,
                spool=ends.sender.site.spool,
                link=link
                | share
                | {"peer": receiver["fingerprint"], "dial": not ends.receiver_dials},
                transfer=transfer,
            )

        def receive(cancel: Cancel) -> Message:
            return ends.receiver.agent.call(
                "engine_receive",
                cancel,
                spool=ends.receiver.site.spool,
                link=link | {"peer": sender["fingerprint"], "dial": ends.receiver_dials},
                transfer=transfer,
                timeline=shipment.manifest_hash is None,
            )

        sent, received = together(cancel, send, receive)
        return Sent(
            sent["sent_bytes"],
            received["started_at"],
            received["finished_at"],
            [(time, size) for time, size in received.get("timeline") or ()],
            sent["rtt_ms"],
            sent["connections"],
            sent["bottleneck"],
        )

    def _open(self, node: Node, cancel: Cancel) -> Message:
        listen = None
        if node is self._ends.listener:
            addresses = (
                [node.site.bind] if node.site.bind else [p["remote"] for p in self._paths(0)]
            )
            listen = {"bind": list(dict.fromkeys(addresses)), "port": node.site.port or 0}
        return node.agent.call("engine_open", cancel, spool=node.site.spool, listen=listen)

    def _paths(self, port: int) -> list[dict[str, Any]]:
        ends = self._ends
        pairs: list[tuple[str | None, str, int]] = [
            (p.receiver, p.sender, p.rate)
            if ends.receiver_dials
            else (p.sender, p.receiver, p.rate)
            for p in ends.link.paths
        ]
        return [
            {"local": local, "remote": remote, "port": port, "rate_bps": rate}
            for local, remote, rate in pairs or [(None, ends.listener.address, ends.link.rate)]
        ]


@contextlib.contextmanager
def idle_engines_stopped(sites: Sites) -> Iterator[None]:
    """For a command that should leave no process behind. They would go a little later anyway."""

    def stop(node: Node, cancel: Cancel) -> None:
        with contextlib.suppress(ShotrelayError):
            node.agent.call("engine_stop", cancel, spool=node.site.spool)

    try:
        yield
    finally:
        together(Cancel(), *(functools.partial(stop, node) for node in sites.opened()))


def _remark(event: Message, carrier: str) -> Remark:
    connections = text.count(event["connections"], "connection")
    remark = f"{carrier} at {text.rate(event['rate_bps'])}, {connections}"
    if event["rtt_ms"] is not None:
        remark += f", RTT {event['rtt_ms']:.0f} ms"
    return Remark(remark, event["bottleneck"])
