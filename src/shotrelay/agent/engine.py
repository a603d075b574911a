"""Operations of the native engine."""

from collections.abc import Sequence

from msgspec import field

from shotrelay.agent.operation import Operation, Record
from shotrelay.agent.values import Done, Progress


class Listen(Record):
    bind: Sequence[str]
    port: int


class Opened(Record):
    fingerprint: str
    port: int | None
    wire: str
    pid: int


class EngineOpen(Operation[Opened, None]):
    spool: str
    listen: Listen | None


class Path(Record):
    local: str | None
    remote: str
    port: int
    rate_bps: int


class Link(Record):
    name: str
    peer: str
    dial: bool
    encrypt: bool
    paths: Sequence[Path]
    stall_s: float
    rate_bps: int
    rate_serial: int | None = field(default=None, name="turn")


class Transfer(Record):
    volume: str
    lease: int
    size: int
    hash: str
    priority: int
    memory: bool


class Sending(Progress):
    rate_bps: int
    connections: int
    rtt_ms: float | None
    bottleneck: str | None


class Sent(Record):
    sent_bytes: int
    seconds: float
    rtt_ms: float | None
    connections: int
    retransmitted: float
    bottleneck: str | None


class EngineSend(Operation[Sent, Sending]):
    spool: str
    link: Link
    transfer: Transfer


class Received(Record):
    received_bytes: int
    started_at: float
    finished_at: float
    timeline: list[tuple[float, int]] = field(default_factory=list)


class EngineReceive(Operation[Received, Progress]):
    spool: str
    link: Link
    transfer: Transfer
    timeline: bool = False


class EngineRate(Operation[Done, None]):
    spool: str
    link: str
    rate_bps: int
    rate_serial: int = field(name="turn")
    """The engine ignores a rate whose serial number is lower than the last one."""


class Stopped(Record):
    stopped: bool


class EngineStop(Operation[Stopped, None]):
    spool: str
