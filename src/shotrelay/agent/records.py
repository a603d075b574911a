"""Operations on a store's copy of the rules and its receipts, from which a catalog is rebuilt."""

from collections.abc import Sequence

from msgspec import field

from shotrelay.agent.operation import Key, Operation, Record
from shotrelay.agent.values import Done, Manifested, Progress, Proof, Store


class Rules(Record):
    store_id: str | None
    text: str | None


class RecordsRules(Operation[Rules, None]):
    store: Store


class RecordsWriteRules(Operation[Done, None]):
    store: Store
    text: str


class Holding(Manifested, kw_only=True):
    evidence: Proof | None
    path: Key | None
    absent: str | None
    lost: bool
    late: bool
    evicted: bool
    closed: int
    moved_to: Key | None


class Volume(Record):
    name: str
    campaign: str | None
    manifest_hash: str
    published_at: int
    image_size: int


class Unreadable(Record):
    receipt: str
    reason: str


class Holdings(Record):
    """An event: `files`, then their `volume`, or an `unreadable` receipt, or only progress.

    The first has the names of the volumes that were `evicted` whole.
    """

    files: list[Holding] = field(default_factory=list)
    volume: Volume | None = None
    unreadable: Unreadable | None = None
    evicted: list[str] = field(default_factory=list)
    done: int = field(default=0, name="bytes")
    total: int = 0


class RecordsHoldings(Operation[Done, Holdings]):
    store: Store
    source: str
    known: Sequence[str]
    suspects: Sequence[str]
    full: bool


class Amended(Record):
    complete: bool


class RecordsAmend(Operation[Amended, Progress]):
    store: Store
    source: str
    volume: str
    files: Sequence[tuple[Key, str, str | None]]
    """The key, the hash and the evidence."""
    moved: Sequence[tuple[Key, Key]]
    """The keys that have moved, each with its new key."""


class RecordsRenumber(Operation[Done, Progress]):
    store: Store
    source: str
    volumes: Sequence[tuple[str, Sequence[Key]]]
    """Each with the keys that the store doesn't show any more."""
    up_to: int
    """The last sequence that may have the old numbers, or 0."""
