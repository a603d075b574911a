"""Operations of the native engine.

Open both ends, and then call `EngineSend` and `EngineReceive` in either order. If the receiver
already has an image of that size and manifest, both succeed with nothing sent. A call that is
cancelled, or whose agent dies, drops its transfer and keeps what has arrived.
"""

from collections.abc import Sequence
from typing import Literal

from msgspec import field

from shotrelay.agent.operation import Operation, Record
from shotrelay.agent.values import Done, DraftsOf, Landing, Progress

Content = Literal["generated", "plain", "layout", "manifest"]


class Listen(Record):
    """`0.0.0.0` means every IPv4 address, `::` every IPv6 address, and port 0 any free port."""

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
    """Both ends give the same `name`, `encrypt` and order of `paths`.

    `peer` is the other engine's fingerprint. Exactly one end dials, and only it uses the addresses.
    Data flows either way. The newest call's `rate_bps` applies to the whole link.
    """

    name: str
    peer: str
    dial: bool
    encrypt: bool
    paths: Sequence[Path]
    stall_s: float
    """No connection or no progress for this long is a temporary error. Time behind other transfers
    doesn't count.
    """
    rate_bps: int
    rate_serial: int | None = field(default=None, name="turn")


class Transfer(Record):
    """Both ends give the same `volume`, `size`, `hash` and `content`.

    For a volume, `content` says whether the hash is its `layout`'s or its `manifest`'s. To test a
    link, `plain` sends any file at the image's place, and `generated` needs no disk. What the
    sender's slot lacks is `damaged`. The receiver claims its slot with `lease`.
    """

    volume: str
    lease: int
    size: int
    hash: str
    priority: int
    content: Content


class EngineWarm(Operation[Done, None]):
    """Makes the link's connections ahead of its first transfer. It doesn't wait for them."""

    spool: str
    link: Link
    sends: bool


class Sending(Progress):
    """`rate_bps` is the link's goodput, and `rtt_ms` is that of its longest path."""

    rate_bps: int
    connections: int
    rtt_ms: float | None
    bottleneck: str | None


class Sent(Record):
    """`sent_bytes` includes what was sent again, and `retransmitted` is a fraction."""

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
    """The first connect, or the call's start if the link was already connected."""
    finished_at: float
    timeline: list[tuple[float, int]] = field(default_factory=list)
    """Unix seconds and bytes, for each tenth of a second in which chunks came."""


class EngineReceive(Operation[Received, Progress]):
    """From its first event on, the volume can be sent on to the next site."""

    spool: str
    link: Link
    transfer: Transfer
    timeline: bool = False
    landing: Landing | None = None
    drafts: DraftsOf | None = None
    """For a round of a shot that isn't complete, whose chunks are added to these drafts."""


class EngineRate(Operation[Done, None]):
    spool: str
    link: str
    rate_bps: int
    rate_serial: int = field(name="turn")
    """The engine ignores a rate whose serial number is lower than the last one."""


class Stopped(Record):
    stopped: bool
    """False if the engine has work."""


class EngineStop(Operation[Stopped, None]):
    spool: str
