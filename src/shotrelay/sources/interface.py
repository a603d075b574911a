"""What a scan needs from a source, and the errors of reading one."""

from collections.abc import Generator, Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol

from shotrelay.cancel import Cancel
from shotrelay.codes import Code, Fault
from shotrelay.errors import ShotrelayError, TemporaryError

Listed = tuple[bytes, str, int, int, int, str]
"""Key, kind, size, mtime_ns, mode and change token: a plain tuple, since there are millions."""
CHANGED = Fault(
    Code.CHANGED, "it changed while it was read: the next scan will find the new version"
)
GONE = Fault(Code.GONE, "it vanished before it was read: the next scan will record that")


@dataclass(frozen=True)
class Batch:
    files: Sequence[Listed]
    skipped: Sequence[tuple[bytes, str]] = ()
    """Entries that are neither files nor symlinks, each with its type."""
    unreadable: Sequence[tuple[bytes, str]] = ()
    """Keys and folders that couldn't be listed, and why."""
    outside: Sequence[bytes] = ()
    """The symlinks that lead out of the source."""
    dangling: Sequence[bytes] = ()
    """The other symlinks that point to nothing."""
    closed: Sequence[tuple[bytes, int]] = ()
    """Unreadable entries that aren't open to everybody, with the widest mode possible below."""


class ClosedError(ShotrelayError):
    """The source can't be listed, and no file in it is more open than `mode`."""

    def __init__(self, cause: ShotrelayError, mode: int) -> None:
        super().__init__(str(cause), cause.code)
        self.mode = mode


class SourceReader(Protocol):
    def folders(self, cancel: Cancel) -> list[bytes]:
        """The names of the top-level folders."""

    def children(self, folder: bytes, cancel: Cancel) -> list[tuple[bytes, int | None]]:
        """The subfolders of `folder` (empty, or ending in `/`), with their times of change."""

    def listing(self, folders: Sequence[bytes] | None, cancel: Cancel) -> Generator[Batch]:
        """List everything, or everything below these folders, in any order.

        If it can't finish, it raises an error.
        """

    def files_in(self, folders: Sequence[bytes], cancel: Cancel) -> Iterator[Batch]:
        """List only what is directly in these folders. Each is empty, or ends in `/`."""


class ObjectError(ShotrelayError):
    """One object can't be read. The rest of the bucket may be fine."""


class BadResponseError(TemporaryError):
    """The server sent a bad response for one object. Another try may work."""

    code = Code.S3_UNAVAILABLE
