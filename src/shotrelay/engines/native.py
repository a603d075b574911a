"""The agent's own engine. docs/engine.md says how it works."""

import contextlib
import functools
import hashlib
from collections.abc import Iterator
from typing import Any

from shotrelay import text
from shotrelay.cancel import Cancel, together
from shotrelay.engines.engine import Ends, OnProgress, Sent, Shipment
from shotrelay.errors import ShotrelayError
from shotrelay.sites import Node, Sites
from shotrelay.sites.agent import Message


class NativeEngine:
    def __init__(self, ends: Ends) -> None:
        self._ends = ends

    def transfer(self, shipment: Shipment, progress: OnProgress, cancel: Cancel) -> Sent:
        ends = self._ends
        sender, receiver = together(
            cancel, lambda c: self._open(ends.sender, c), lambda c: self._open(ends.receiver, c)
        )
        link = {
            "name": ends.link.name,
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

        def send(cancel: Cancel) -> Message:
            return ends.sender.agent.call(
                "engine_send",
                cancel,
                lambda event: progress(event["bytes"], _remark(event)),
                spool=ends.sender.site.spool,
                link=link | {"peer": receiver["fingerprint"], "dial": not ends.receiver_dials},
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


def _remark(event: Message) -> str:
    connections = text.count(event["connections"], "connection")
    remark = f"link at {text.rate(event['rate_bps'])}, {connections}"
    if event["rtt_ms"] is not None:
        remark += f", RTT {event['rtt_ms']:.0f} ms"
    return f"{remark}, held back by the {event['bottleneck']}" if event["bottleneck"] else remark
