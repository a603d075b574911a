"""Operations that read a source."""

from collections.abc import Mapping, Sequence

from msgspec import field

from shotrelay.agent.client import Renewable
from shotrelay.agent.operation import Digest, Key, Operation, Record
from shotrelay.agent.values import Entry, Failed, FileKind, Progress, ReadRate, Slot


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
    """Streams what is below `prefixes`, or with `top_only` only returns the top directories.

    Only empty directories are listed, as `dir/` with size 0 and a constant token. Any other token
    covers size, mtime and ctime. A symlink's size is the length of its target.

    FIFOs, sockets and devices are `skipped`. A directory that can't be read is `unreadable`, with a
    key that ends in `/`, and so is a single entry under its own key. If `root` can't be opened, an
    event has it under the empty key before the error.

    With `follow`, a symlink that leads out of `root` stands for its target. It is `skipped` if it
    would make a loop, and `unreadable` if its target is missing, is in one of the `own` paths or
    holds one. No other symlink is followed. The other operations take `follow` in the same sense.
    """

    root: str
    prefixes: Sequence[Key] | None = None
    top_only: bool = False
    follow: bool = False
    own: Sequence[str] = ()
    shallow: bool = False
    """Only the files directly in the root, or in each prefix."""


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
    """Gives what `Pack` would, and writes nothing. With no token, a file may have grown."""

    root: str
    files: Sequence[Entry]
    follow: bool = False
    read_rate: ReadRate | None = None


class Piece(Record):
    """Part of an unaskable object. The caller sends one in each call, in order."""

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
    """Downloads the objects that are not yet staged with the right size.

    An object that is missing, archived, denied or of another size is `failed`. Refused credentials
    and a wrong bucket or region are permanent errors. No connection, a 429 answer and an expired
    token are temporary ones, and what has arrived is kept.

    s5cmd reads a large object in ranges, which can mix two versions. `Pack` notices that if there
    is a checksum. Otherwise the caller must check afterwards that the ETag has not changed.
    """

    slot: Slot
    s5cmd: str
    flags: Sequence[str]
    env: Mapping[str, str | None]
    bucket: str
    objects: Sequence[Object]
    read_rate: ReadRate | None = None
    certificates: str = ""
    """In PEM. s5cmd accepts these besides the node's."""
    credentials: Renewable | None = None
    """Those that expire. The agent asks for the newest every few seconds."""
