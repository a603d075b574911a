"""A directory at the origin, listed by the agent there."""

from collections.abc import Iterator, Sequence

from shotrelay.cancel import Cancel
from shotrelay.sites import Node
from shotrelay.sites.agent import from_wire, to_wire
from shotrelay.sources.archive import Batch
from shotrelay.text import count


class Directory:
    def __init__(self, root: str, node: Node, *, follow: bool = False) -> None:
        self._root = root
        self._follow = follow
        self._agent = node.agent

    def folders(self, cancel: Cancel) -> list[bytes]:
        top = self._agent.call("list", cancel, root=self._root, prefixes=None, top_only=True)
        return [from_wire(name) for name in top["directories"]]

    def children(self, folder: bytes, cancel: Cancel) -> list[tuple[bytes, int | None]]:
        found = self._agent.call(
            "children", cancel, root=self._root, folder=to_wire(folder), follow=self._follow
        )
        return [(from_wire(name), changed_ns) for name, changed_ns in found["directories"]]

    def listing(self, folders: Sequence[bytes] | None, cancel: Cancel) -> Iterator[Batch]:
        prefixes = None if folders is None else [to_wire(folder) for folder in folders]
        events = self._agent.stream(
            "list", cancel, root=self._root, prefixes=prefixes, top_only=False, follow=self._follow
        )
        for event in events:
            yield Batch(
                [(from_wire(f[0]), f[1], f[2], f[3], f[4], f[5]) for f in event["files"]],
                [(from_wire(key), why) for key, why in event["skipped"]],
                [(from_wire(key), why) for key, why in event["unreadable"]],
                [from_wire(key) for key in event["outside"]],
                [from_wire(key) for key in event["dangling"]],
            )

    def check(self, cancel: Cancel) -> str:
        return f"{self._root} can be read and has {count(len(self.folders(cancel)), 'folder')}"
