"""Operations of the audit.

Each checks the store's identity before it starts. Those that only read check it again at the end.
"""

from collections.abc import Sequence
from typing import Literal

from msgspec import field

from shotrelay.agent.operation import Blake3, Digest, Key, Operation, Record
from shotrelay.agent.store import Escaped
from shotrelay.agent.values import (
    Checksum,
    Done,
    Error,
    FileKind,
    Progress,
    ReadRate,
    Revision,
    Store,
)
from shotrelay.codes import Code

FlawName = Literal["missing", "corrupt", "unknown", "receipt", "unreadable", "superseded"]


class Damage(Record):
    flaw: FlawName
    reason: str
    blake3: Digest | None
    intact: bool
    code: Code | None


class Listing(Record):
    files: list[tuple[Key, Key | None, FileKind | None, int]]
    """Path, key, kind and size."""
    receipts: list[tuple[str, str]]
    """Name and volume."""


class AuditList(Operation[Done, Listing]):
    store: Store
    source: str | None
    superseded: bool = False


class Expected(Record):
    key: Key
    kind: str
    size: int
    blake3: Blake3
    checksum: Checksum | None = None
    """If the copy has the hash but not this, it is corrupt, with the code `checksum`."""


class Volume(Record):
    name: str
    campaign: str | None
    manifest_hash: str
    receipts: Sequence[str]
    image: bool
    doubted: Sequence[Expected] = ()
    """Files in the image that are compared with this, in place of the manifest's hash."""


class OfImage(Record):
    files: list[tuple[Key, Damage]]
    rest: Damage | None


class OfVolume(Record):
    has_receipt: bool
    receipts: list[tuple[str, Damage]]
    image: OfImage


class Verdicts(Record):
    files: list[tuple[int, Damage]]
    escaped: list[Escaped]
    kept: list[Damage | None]
    volumes: list[OfVolume]


class AuditRead(Operation[Verdicts, Progress]):
    store: Store
    source: str
    files: Sequence[Expected]
    kept: Sequence[tuple[Expected, Sequence[Key]]]
    volumes: Sequence[Volume]
    read_rate: ReadRate | None


class Shown(Record):
    folder: Key
    shot: int | None
    sequence: int


class BadRecords(Record):
    missing: list[int]
    damaged: list[int]


class AuditShots(Operation[BadRecords, Progress]):
    store: Store
    source: str
    shots: Sequence[Shown]


class FileMode(Record):
    key: Key
    sequence: int
    size: int
    mtime_ns: int
    mode: int
    shown: bool


class OpenPath(Record):
    path: Key
    reason: str
    failed: Error | None


class OpenPaths(Record):
    too_open: list[OpenPath]


class AuditModes(Operation[OpenPaths, Progress]):
    store: Store
    source: str
    action: Literal["look", "close", "follow"]
    volumes: Sequence[tuple[str, str | None, int]]
    """Name, campaign and mode."""
    shots: Sequence[tuple[Key, int | None]]
    files: Sequence[FileMode]
    folders: Sequence[tuple[Key, int]]


class FileOutcomes(Record):
    failed: Sequence[int]
    late: Sequence[int]
    hidden: Sequence[int]
    adopted: Sequence[tuple[int, str]]
    moved: Sequence[tuple[int, Key]] = ()
    evicted: Sequence[int] = ()


class AuditReceipt(Operation[Done, Progress]):
    store: Store
    source: str
    source_url: str
    campaign: str | None
    volume: str
    manifest_hash: str | None
    files: Sequence[Revision]
    fates: FileOutcomes


class Finding(Record):
    flaw: FlawName
    source: str | None
    name: Key
    reason: str


class Report(Record):
    """An event. It has a `finding`, a `line` or an `unlisted` path, or else only progress."""

    finding: Finding | None = None
    line: str | None = None
    unlisted: tuple[Key, str] | None = None
    done: int = field(default=0, name="bytes")
    total: int = 0


class Totals(Record):
    files: int
    size: int = field(name="bytes")


class AuditAlone(Operation[Totals, Report]):
    store: Store
    b3sum: bool
