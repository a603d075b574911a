"""Operations that copy a shot out of a store."""

from collections.abc import Sequence

from msgspec import field

from shotrelay.agent.operation import Key, Operation, Record
from shotrelay.agent.values import Done, Failed, HeldPath, Manifested, Progress, Store


class Held(Record):
    file: Manifested
    path: Key | None


class Found(Record):
    files: list[Held]
    folders: list[Key]
    by_size: list[Key]


class Find(Operation[Found, None]):
    """Gives each of a shot's folders exactly as its newest record has it.

    Outside those folders it gives each key's newest revision that is not hidden, by the receipts.
    The ids are new, from 1, and each mode is narrowed to that of the copy.
    """

    store: Store
    source: str
    shot: int


class Reading(Record):
    """An event: progress if the agent writes the files itself, or else a piece of a file."""

    done: int = field(default=0, name="bytes")
    total: int = 0
    id: int | None = None
    start: int = 0
    data: bytes = b""


class Unread(Record):
    left_out: list[Failed]


class Read(Operation[Unread, Reading]):
    """Writes each file to `<into>/<id>`, or else sends it in events. The caller checks it."""

    store: Store
    source: str
    files: Sequence[Held]
    into: str | None


class Scratch(Operation[Done, HeldPath]):
    into: str


class Kept(Record):
    kept: list[tuple[int, Key]]
    absent: list[int]
    failed: list[Failed]
    refused: str | None


class Keep(Operation[Kept, Progress]):
    """Hashes `<scratch>/<id>`, and renames it to its key's path, but never over another file.

    A file that is there already with the right hash is `kept` too. With `folder`, the files are
    kept only if all are there and right, by one rename. A folder that is there already must be
    exactly these files, or it is `refused`.
    """

    scratch: str
    into: str
    files: Sequence[Held]
    ids: Sequence[int]
    folder: Key | None
