"""The contract of every engine. tests/test_engines.py holds each to it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

from shotrelay.cancel import Cancel
from shotrelay.config import Link
from shotrelay.sites import Node

OnProgress = Callable[[int, str], None]
"""Takes the bytes that have arrived, and a remark on the link's state."""


@dataclass(frozen=True)
class Ends:
    link: Link
    sender: Node
    receiver: Node
    receiver_dials: bool

    @property
    def dialler(self) -> Node:
        return self.receiver if self.receiver_dials else self.sender

    @property
    def listener(self) -> Node:
        return self.sender if self.receiver_dials else self.receiver


@dataclass(frozen=True)
class Shipment:
    volume: str
    size: int
    manifest_hash: str | None
    """None for a test volume, which is no image."""
    lease: int = 1
    priority: int = 0
    in_memory: bool = False
    """The native engine can test a link without disks."""
    patience: int = 30
    """Seconds without progress after which the transfer fails."""


@dataclass(frozen=True)
class Sent:
    size: int
    """What this call sent: less than the image after a resume, more after a resend."""
    started_at: float
    finished_at: float
    timeline: Sequence[tuple[float, int]] = ()
    """For a test volume: times, and the bytes that arrived since the time before."""
    rtt_ms: float | None = None
    connections: int | None = None
    bottleneck: str | None = None


class Engine(Protocol):
    def transfer(self, shipment: Shipment, progress: OnProgress, cancel: Cancel) -> Sent:
        """Bring the image from the sender's spool to the receiver's, whole and durable.

        Transfers that run at once keep to the link's rate between them. A repeat sends only what
        is missing, where the tool allows. A cancel stops the work at both ends. An image that
        the sender lacks raises DamagedError, and a fault of the network PassingError.
        """
