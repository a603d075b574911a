"""The contract of every engine. tests/sites/test_engines.py holds each to it."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from shotrelay.cancel import Cancel
from shotrelay.config import Link
from shotrelay.sites import Node


class Remark(NamedTuple):
    """On the link's state."""

    text: str = ""
    bottleneck: str | None = None

    def __str__(self) -> str:
        return f"{self.text}, held back by the {self.bottleneck}" if self.bottleneck else self.text


OnProgress = Callable[[int, Remark], None]
"""Takes the bytes that have arrived."""
SetRate = Callable[[int, int, Cancel], object]
"""Takes a rate and its serial number. When it returns, the engine sends no faster."""


class Share(Protocol):
    """A transfer's part in the rate of a link that other pairs of nodes use too."""

    def kept(self, set_rate: SetRate, cancel: Cancel) -> AbstractContextManager[tuple[int, int]]:
        """Waits for the first rate and its serial number, and then follows the changes."""

    def report(self, rate_bps: int, held_back: bool) -> None:
        """What the pair carries, and whether something other than its rate keeps it to that."""


@dataclass(frozen=True)
class Ends:
    link: Link
    sender: Node
    receiver: Node
    receiver_dials: bool

    @property
    def name(self) -> str:
        """The link's, with the nodes where a site has several."""
        return f"{self.sender.title}>{self.receiver.title}"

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
    share: Share | None = None
    """None where the link has one pair of nodes, which keep to its rate by themselves."""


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
    def transfer(self, request: Shipment, progress: OnProgress, cancel: Cancel) -> Sent:
        """Bring the image from the sender's spool to the receiver's, whole and durable.

        Transfers that run at once keep to the link's rate between them. A repeat sends only what
        is missing, where the tool allows. A cancel stops the work at both ends. An image that
        the sender lacks raises DamagedError, and a fault of the network TemporaryError.
        """
