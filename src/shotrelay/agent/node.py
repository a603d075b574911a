"""Operations that look at a node, or run a program there."""

from collections.abc import Mapping, Sequence
from typing import Literal

from shotrelay.agent.operation import Key, Operation, Record
from shotrelay.agent.values import Done, HeldPath, Store


class Prepared(Record):
    spool: str
    spool_free: int
    spool_used: int
    store: str | None
    store_id: str | None
    store_catalog: str | None
    store_sequences: dict[str, int]
    store_folders: list[Key]
    store_free: int | None


class Prepare(Operation[Prepared, None]):
    spool: str
    store: Store | None = None
    try_writing: bool = False


class PathReport(Record):
    path: str
    exists: bool
    is_dir: bool
    readable: bool
    writable: bool
    free: int
    store_id: str | None


class Inspected(Record):
    paths: list[PathReport]
    programs: dict[str, str | None]


class Inspect(Operation[Inspected, None]):
    paths: Sequence[str] = ()
    programs: Sequence[str] = ()


class Mark(Operation[Done, HeldPath]):
    directory: str


class Seen(Record):
    filled: list[bool]
    lock: Literal["absent", "free", "held"] | None


class Sees(Operation[Seen, None]):
    directories: Sequence[str]
    lock: str | None = None


class Ran(Record):
    status: int
    output: str


class Run(Operation[Ran, None]):
    spool: str
    argv: Sequence[str]
    env: Mapping[str, str | None] = {}
    files: Mapping[str, str] = {}
    lock: str | None = None
