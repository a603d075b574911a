"""Operations that look at a node, or run a program there."""

from collections.abc import Mapping, Sequence
from typing import Literal

from shotrelay.agent.operation import Key, Operation, Record
from shotrelay.agent.values import Done, HeldPath, Store


class Prepared(Record):
    """The paths are resolved. `store_free` is None in S3."""

    spool: str
    spool_free: int
    spool_used: int
    store: str | None
    store_id: str | None
    store_catalog: str | None
    store_sequences: dict[str, int]
    store_folders: list[Key]
    store_free: int | None
    store_landings: list[str]
    """The volumes that have a landing area in the store."""
    store_apart: list[str]
    """Those of `sources` whose folder is not on the store's own file system."""


class Prepare(Operation[Prepared, None]):
    """Makes the spool, with mode 0700, and checks the store's identity.

    With `store.id`, the store must have that identity, or the call fails and makes nothing. Without
    it, `store.create` makes a missing store, and otherwise `store_id` is None. It refuses the store
    of another site, format or catalog, a group that the agent can't give, and a new store below a
    mount point that isn't mounted.
    """

    spool: str
    store: Store | None = None
    try_writing: bool = False
    """Puts a test file into a store in S3, or into each source's folder, and removes it."""
    sources: Sequence[str] = ()


class Trial(Operation[Done, HeldPath]):
    """Holds a private directory on the store's file system, or else in the spool.

    When it is stopped, or its caller dies, it removes that directory and the volume.
    """

    spool: str
    volume: str
    store: str | None = None


class PathReport(Record):
    path: str
    exists: bool
    is_dir: bool
    readable: bool
    writable: bool
    """The path, or else its nearest existing parent."""
    free: int
    store_id: str | None


class Inspected(Record):
    paths: list[PathReport]
    programs: dict[str, str | None]


class Inspect(Operation[Inspected, None]):
    paths: Sequence[str] = ()
    programs: Sequence[str] = ()


class Mark(Operation[Done, HeldPath]):
    """Holds a locked file in the directory, or its nearest existing parent, until it is stopped."""

    directory: str


class Seen(Record):
    filled: list[bool]
    lock: Literal["absent", "free", "held"] | None


class Sees(Operation[Seen, None]):
    """Whether each directory has an entry, and whether the file of a `Mark` is seen as locked."""

    directories: Sequence[str]
    lock: str | None = None


class Ran(Record):
    status: int
    output: str


class Run(Operation[Ran, None]):
    """Waits for the named `lock`, and runs the program with no shell.

    `files` are written with mode 0600 into a private directory under the spool, whose path replaces
    `{files}` in `argv`.
    """

    spool: str
    argv: Sequence[str]
    env: Mapping[str, str | None] = {}
    files: Mapping[str, str] = {}
    lock: str | None = None
