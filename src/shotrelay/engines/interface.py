"""The contract of every engine. tests/sites/test_engines.py checks each engine against it."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from shotrelay.agent.values import DraftsOf, Landing
from shotrelay.cancel import Cancel
from shotrelay.config import Link
from shotrelay.sites import Node


class LinkStatus(NamedTuple):
    """The link's state, for a progress display."""

    text: str = ""
    bottleneck: str | None = None
    total: int | None = None
    """The bytes to send, if the engine knows them better than the request."""

    def __str__(self) -> str:
        return f"{self.text}, held back by the {self.bottleneck}" if self.bottleneck else self.text


OnProgress = Callable[[int, LinkStatus], None]
"""Takes the bytes that have arrived."""
SetRate = Callable[[int, int, Cancel], object]
"""Takes a rate and its serial number. When it returns, the engine sends no faster."""


class Share(Protocol):
    """A transfer's part in the rate of a link that other pairs of nodes use too."""

    def kept(self, set_rate: SetRate, cancel: Cancel) -> AbstractContextManager[tuple[int, int]]:
        """Wait for the first rate and its serial number. Later changes go to `set_rate`."""

    def report(self, rate_bps: int, held_back: bool) -> None:
        """Report the pair's real rate, and whether something other than its share limits it."""


@dataclass(frozen=True)
class Ends:
    link: Link
    sender: Node
    receiver: Node
    receiver_dials: bool

    @property
    def name(self) -> str:
        """The link's name, with the nodes' names where a site has several."""
        return f"{self.sender.title}>{self.receiver.title}"

    @property
    def dialler(self) -> Node:
        return self.receiver if self.receiver_dials else self.sender

    @property
    def listener(self) -> Node:
        return self.sender if self.receiver_dials else self.receiver


@dataclass(frozen=True)
class TransferRequest:
    volume: str
    size: int
    manifest_hash: str | None
    """None for a test volume, and for one that has a `layout_hash`."""
    lease: int = 1
    priority: int = 0
    in_memory: bool = False
    """The native engine can test a link without disks."""
    stall_seconds: int = 30
    """Seconds without progress after which the transfer fails."""
    share: Share | None = None
    """None if the link has one pair of nodes, which may use the whole rate."""
    layout_hash: str | None = None
    """This and the next three are only for the native engine."""
    landing: Landing | None = None
    drafts: DraftsOf | None = None
    on_arrival: Callable[[], object] = lambda: None
    """Called again and again, from when the next site can take the chunks as they arrive."""

    @property
    def is_test(self) -> bool:
        return not (self.manifest_hash or self.layout_hash)


@dataclass(frozen=True)
class Sent:
    size: int
    """What this call sent: less than the volume after a resume, more after a resend."""
    started_at: float
    finished_at: float
    timeline: Sequence[tuple[float, int]] = ()
    """For a test volume: times, and the bytes that arrived since the time before."""
    rtt_ms: float | None = None
    connections: int | None = None
    bottleneck: str | None = None


class Engine(Protocol):
    def transfer(self, request: TransferRequest, progress: OnProgress, cancel: Cancel) -> Sent:
        """Copy the volume from the sender to the receiver, durably.

        Transfers that run at the same time share the link's rate. A repeat sends only what is
        missing, if the tool can. A cancel stops both ends. It raises DamagedError if the sender
        lacks the data, and TemporaryError if the network fails.
        """
