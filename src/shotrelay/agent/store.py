"""Operations that write into a store."""

from collections.abc import Mapping, Sequence

from shotrelay.agent.operation import Blake3, Digest, Key, Operation, Record
from shotrelay.agent.values import (
    Done,
    Entry,
    Error,
    Failed,
    Progress,
    Proof,
    Slot,
    Store,
)


class Claim(Operation[dict[str, int], None]):
    """Make the store belong to this catalog. Returns the store's sequence for each source."""

    store: Store
    catalog: str
    sequences: Mapping[str, int] = {}


class Escaped(Record):
    key: Key
    path: Key


class Ordered(Record):
    id: int
    key: Key
    sequence: int
    kind: str
    size: int
    blake3: Blake3


class Published(Record):
    stored: list[int]
    late: list[int]
    failed: list[Failed]
    escaped: list[Escaped]


class Publish(Operation[Published, Progress]):
    slot: Slot
    manifest_hash: str | None
    store: Store
    source: str
    campaign: str | None
    files: Sequence[Ordered]
    hidden: Sequence[int] = ()


class Retire(Operation[Done, None]):
    store: Store
    source: str
    volume: str
    folders: Sequence[Key]


class Shot(Record):
    folder: Key
    sequence: int
    shot: int | None
    files: Sequence[Entry]


class Fate(Record):
    lacking: list[Failed]
    stale: bool
    failed: Error | None


class Revealed(Record):
    shots: list[Fate]
    escaped: list[Escaped]


class Reveal(Operation[Revealed, Progress]):
    store: Store
    source: str
    shots: Sequence[Shot]


class Adopted(Record):
    manifest_hash: str
    adopted: list[tuple[int, Digest, Proof]]
    mismatched: list[Failed]
    missing: list[int]
    escaped: list[Escaped]


class Adopt(Operation[Adopted, Progress]):
    store: Store
    source: str
    source_url: str
    campaign: str | None
    volume: str
    dry_run: bool
    files: Sequence[Entry]
