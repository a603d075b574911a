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
    campaigns: list[Key]
    shots: list[tuple[int | None, int]]
    """Only if too many files match: each shot, with about how many it has."""


class Wanted(Record):
    campaigns: Sequence[str] | None = None
    shots: Sequence[tuple[int, int]] | None = None
    shotless: bool = False
    diagnostics: str | None = None
    """A regular expression."""
    keys: tuple[Sequence[Key], str | None] | None = None
    """A key must be one of these, or match the regular expression."""
    numbering: Sequence[str] = ()
    """Regular expressions whose groups give the shot and diagnostic of a file that has no shot."""
    mixed: bool = False
    """Such a file may share its volume with files that have a shot."""


class Find(Operation[Found, None]):
    """Gives each selected shot's folders as their newest records have them.

    Outside those folders it gives each key's newest revision that is not hidden, by the receipts.
    With `as_of`, in microseconds, it gives the records and revisions of that time instead.
    The ids are new, from 1, and each mode is narrowed to that of the copy.
    """

    store: Store
    source: str
    selection: Wanted
    as_of: int | None = None
    most: int | None = None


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
    superseded: bool = False
    """Some of them may have left their paths."""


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
