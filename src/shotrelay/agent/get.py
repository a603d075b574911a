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


class Find(Operation[Found, None]):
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
    scratch: str
    into: str
    files: Sequence[Held]
    ids: Sequence[int]
    folder: Key | None
