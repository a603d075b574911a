"""Operations that read a source."""

from collections.abc import Mapping, Sequence

from msgspec import field

from shotrelay.agent.operation import Digest, Key, Operation, Record
from shotrelay.agent.values import (
    Entry,
    Failed,
    FileKind,
    Progress,
    ReadRate,
    Slot,
)


class Listing(Record):
    files: list[tuple[Key, FileKind, int, int, int, str]]
    """Key, kind, size, mtime_ns, mode and token."""
    skipped: list[tuple[Key, str]]
    unreadable: list[tuple[Key, str]]
    closed: list[tuple[Key, int]]
    outside: list[Key]
    dangling: list[Key]


class Top(Record):
    directories: list[Key] = field(default_factory=list)


class List(Operation[Top, Listing]):
    root: str
    prefixes: Sequence[Key] | None = None
    top_only: bool = False
    follow: bool = False
    own: Sequence[str] = ()


class Folders(Record):
    directories: list[tuple[Key, int]]


class Children(Operation[Folders, None]):
    root: str
    folder: Key
    follow: bool = False


class Hashes(Record):
    hashes: list[tuple[int, Digest]]
    left_out: list[Failed]


class Hash(Operation[Hashes, Progress]):
    root: str
    files: Sequence[Entry]
    follow: bool = False
    read_rate: ReadRate | None = None


class Piece(Record):
    start: int
    base64: str = field(name="data")


class Object(Record):
    id: int
    key: str
    size: int
    afresh: bool = False
    piece: Piece | None = None


class Staged(Record):
    failed: list[Failed]
    botched: list[Failed]
    unaskable: list[int]


class Stage(Operation[Staged, Progress]):
    slot: Slot
    s5cmd: str
    flags: Sequence[str]
    env: Mapping[str, str | None]
    bucket: str
    objects: Sequence[Object]
    read_rate: ReadRate | None = None
