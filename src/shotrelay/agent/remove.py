"""Operations that delete from a store, and the one that first reads the copies that remain."""

from collections.abc import Sequence

from shotrelay.agent.get import Unread
from shotrelay.agent.operation import Key, Operation, Record
from shotrelay.agent.values import Done, Entry, Progress, Store


class Verify(Operation[Unread, Progress]):
    """Reads the copies from the medium, and returns those that are missing or wrong."""

    store: Store
    source: str
    files: Sequence[Entry]


class RemoveCopies(Operation[Done, None]):
    """Changes the records first, and then deletes. Repeating it finishes a call that was killed.

    In a directory of files, a shot's folder moves to `superseded/`, for `RemoveSuperseded`.
    """

    store: Store
    source: str
    campaign: str | None
    volumes: Sequence[tuple[str, Sequence[Key] | None]]
    """Each with the keys that go, or None if the store keeps nothing of it."""
    shots: Sequence[tuple[Key, int | None]]
    files: Sequence[tuple[Key, str, int]]
    """The key, kind and sequence of those whose keys the store no longer has at all."""
    staying: Sequence[Key]
    """Folders that stay even if they are empty."""


class Removed(Record):
    removed: list[int]
    """Indexes of `files`."""


class RemoveSuperseded(Operation[Removed, None]):
    store: Store
    source: str
    files: Sequence[tuple[Key, Sequence[str] | None]]
    """By their paths as `AuditList` gives them. If hashes are given, a file needs one of them."""
    before: int | None = None
    """In seconds since 1970. A file stays if anything about it has changed since then."""
    dry_run: bool = False
