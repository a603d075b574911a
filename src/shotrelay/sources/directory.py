"""A directory at the origin, listed by the agent there."""

from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import contextmanager

from shotrelay.agent.source import Children, List, Listing
from shotrelay.cancel import Cancel
from shotrelay.errors import CancelledError, ShotrelayError, TemporaryError
from shotrelay.sites import Node
from shotrelay.sources.interface import Batch, ClosedError


class Directory:
    def __init__(
        self, root: str, node: Node, *, follow: bool = False, own: Sequence[str] = ()
    ) -> None:
        """Links into the site's `own` store and spools are never followed."""
        self._root = root
        self._follow = follow
        self._own = list(own)
        self._agent = node.agent

    def folders(self, cancel: Cancel) -> list[bytes]:
        with _noting_a_closed_root() as note:
            return List(self._root, top_only=True).call(self._agent, cancel, note).directories

    def children(self, folder: bytes, cancel: Cancel) -> list[tuple[bytes, int | None]]:
        return list(
            Children(self._root, folder, self._follow).call(self._agent, cancel).directories
        )

    def listing(self, folders: Sequence[bytes] | None, cancel: Cancel) -> Generator[Batch]:
        return self._list(folders, cancel, shallow=False)

    def files_in(self, folders: Sequence[bytes], cancel: Cancel) -> Iterator[Batch]:
        if b"" in folders:
            yield from self._list(None, cancel, shallow=True)
        if below := [folder[:-1] for folder in folders if folder]:
            yield from self._list(below, cancel, shallow=True)

    def _list(
        self, folders: Sequence[bytes] | None, cancel: Cancel, *, shallow: bool
    ) -> Generator[Batch]:
        listing = List(self._root, folders, follow=self._follow, own=self._own, shallow=shallow)
        with _noting_a_closed_root() as note:
            for found in listing.stream(self._agent, cancel):
                note(found)
                yield Batch(
                    found.files,
                    found.skipped,
                    found.unreadable,
                    found.outside,
                    found.dangling,
                    found.closed,
                )


@contextmanager
def _noting_a_closed_root() -> Iterator[Callable[[Listing], None]]:
    """Raise ClosedError if `list` reports the root's mode (the empty key) and then fails."""
    modes: list[int] = []
    try:
        yield lambda event: modes.extend(mode for key, mode in event.closed if not key)
    except ShotrelayError as error:
        if modes and not isinstance(error, CancelledError | TemporaryError):
            raise ClosedError(error, modes[0]) from error
        raise
