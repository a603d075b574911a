"""A directory at the origin, listed by the agent there."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from shotrelay.agent.client import Message, from_wire, to_wire
from shotrelay.cancel import Cancel
from shotrelay.errors import CancelledError, PassingError, ShotrelayError
from shotrelay.sites import Node
from shotrelay.sources.interface import Batch, ClosedError
from shotrelay.text import count


class Directory:
    def __init__(
        self, root: str, node: Node, *, follow: bool = False, own: Sequence[str] = ()
    ) -> None:
        """No link is followed to the site's `own` store and spools."""
        self._root = root
        self._follow = follow
        self._own = list(own)
        self._agent = node.agent

    def folders(self, cancel: Cancel) -> list[bytes]:
        with _noting_a_closed_root() as note:
            top = self._agent.call(
                "list", cancel, note, root=self._root, prefixes=None, top_only=True
            )
        return [from_wire(name) for name in top["directories"]]

    def children(self, folder: bytes, cancel: Cancel) -> list[tuple[bytes, int | None]]:
        found = self._agent.call(
            "children", cancel, root=self._root, folder=to_wire(folder), follow=self._follow
        )
        return [(from_wire(name), changed_ns) for name, changed_ns in found["directories"]]

    def listing(self, folders: Sequence[bytes] | None, cancel: Cancel) -> Iterator[Batch]:
        prefixes = None if folders is None else [to_wire(folder) for folder in folders]
        how = {"top_only": False, "follow": self._follow, "own": self._own}
        with _noting_a_closed_root() as note:
            for event in self._agent.stream(
                "list", cancel, root=self._root, prefixes=prefixes, **how
            ):
                note(event)
                yield Batch(
                    [(from_wire(f[0]), f[1], f[2], f[3], f[4], f[5]) for f in event["files"]],
                    [(from_wire(key), why) for key, why in event["skipped"]],
                    [(from_wire(key), why) for key, why in event["unreadable"]],
                    [from_wire(key) for key in event["outside"]],
                    [from_wire(key) for key in event["dangling"]],
                    [(from_wire(key), mode) for key, mode in event["closed"]],
                )

    def check(self, cancel: Cancel) -> str:
        return f"{self._root} can be read and has {count(len(self.folders(cancel)), 'folder')}"


@contextmanager
def _noting_a_closed_root() -> Iterator[Callable[[Message], None]]:
    """Before `list` fails at the root, an event tells its mode under the empty key."""
    modes: list[int] = []
    try:
        yield lambda event: modes.extend(mode for key, mode in event["closed"] if not key)
    except ShotrelayError as error:
        if modes and not isinstance(error, CancelledError | PassingError):
            raise ClosedError(error, modes[0]) from error
        raise
