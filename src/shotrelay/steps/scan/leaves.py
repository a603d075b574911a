"""Finds the folders in which the live watcher should look for new shots.

A leaf is a folder that holds a few shots at most, and a branch is a folder above the leaves. Only
the names in the branches are read.
"""

import re
import time
from collections import defaultdict
from collections.abc import Collection, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

from shotrelay.catalog.plan import live
from shotrelay.domain.layouts import folders_above
from shotrelay.domain.shot_completion import LIVE_FOR
from shotrelay.steps.context import Context

# The watcher spends at most this share of its time on reading any one folder.
DUTY = 0.2
LEAVES_AT_ONCE = 200
_NEWEST_AT_START = 20
_BRANCHES_AT_ONCE = 16
# Among folders that are named only by numbers, new shots go into the highest.
_HIGHEST_NUMBERS = 2
_LATEST_SHOTS = 200
_IN_USE_SECONDS = 600

Folders = dict[bytes, int | None]
"""Each with the time of its last change. S3 has no such times."""


@dataclass
class _Branch:
    children: Folders | None = None
    branches: dict[bytes, "_Branch"] = field(default_factory=dict)
    newest: bytes | None = None
    """In S3, its last leaf by name. That one is the most likely to grow."""
    due: float = 0


class Finder:
    """For a layout that tells a leaf by its name."""

    def __init__(self, ctx: Context, source: str) -> None:
        self._ctx, self._name, self._source = ctx, source, ctx.config.source(source)
        self._top = _Branch()
        self.unmarked: set[bytes] = set()
        """The leaves that may change without a sign in their branch."""

    def leaf_above(self, key: bytes) -> bytes | None:
        return next(filter(self._is_leaf, folders_above(key)), None)

    def changed(self, waiting: Collection[bytes], *, at_start: bool) -> Iterator[bytes]:
        """The new and the changed leaves. `waiting` are the keys of incomplete shots."""
        level, self.unmarked = [(b"", self._top)], set()
        archive = self._ctx.sources.open(self._name)
        # Level by level, so that a wide archive costs few round trips.
        with ThreadPoolExecutor(_BRANCHES_AT_ONCE) as pool:
            while level:
                start = time.monotonic()
                due = [(folder, branch) for folder, branch in level if branch.due <= start]
                found = list(pool.map(lambda one: archive.children(one[0], self._ctx.cancel), due))
                again = start + (time.monotonic() - start) / DUTY
                for (folder, branch), listed in zip(due, found, strict=True):
                    is_first = at_start and branch.children is None
                    leaves = self._take(branch, {folder + n + b"/": t for n, t in listed})
                    yield from self._latest(leaves) if is_first else leaves
                    branch.due = again
                for folder, branch in level:
                    self.unmarked.update(self._unmarked(folder, branch))
                level = [pair for _, branch in level for pair in branch.branches.items()]

    def _is_leaf(self, folder: bytes) -> bool:
        return self._source.keys.is_leaf(folder)

    def _followed(self, children: Folders, before: Folders | None) -> Folders:
        return children

    def _unmarked(self, folder: bytes, branch: _Branch) -> Iterator[bytes]:
        return filter(None, [branch.newest])

    def _take(self, branch: _Branch, children: Folders) -> Folders:
        """Returns its changed leaves."""
        before, branch.children = branch.children, children
        followed = self._followed(children, before)
        for gone in branch.branches.keys() - followed.keys():
            del branch.branches[gone]
        leaves = {}
        for child, changed_ns in followed.items():
            is_branch = not self._source.keys.is_leaf(child)
            is_same = before and before.get(child, -1) == changed_ns
            if (is_same and (child in branch.branches or not is_branch)) or self._skips(child):
                continue
            if self._is_leaf(child):
                leaves[child] = changed_ns
            if is_branch:
                # Its time has changed, so it has a new name in it.
                branch.branches.setdefault(child, _Branch()).due = 0
        if self._source.in_s3 and leaves:
            branch.newest = max(leaves, key=lambda name: (len(name), name))
        return leaves

    def _skips(self, folder: bytes) -> bool:
        source = self._source
        top = folder.partition(b"/")[0]
        chosen = source.campaigns is None or source.keys.may_hold(top, source.campaigns)
        return not chosen or source.excludes(folder)

    def _latest(self, leaves: Folders) -> Iterator[bytes]:
        """The leaves that may have changed while no watcher ran. In S3 they are chosen by name."""
        newest = sorted(leaves, key=lambda name: (leaves[name] or 0, len(name), name), reverse=True)
        oldest_ns = _oldest_live_ns()
        with self._ctx.catalog.transaction() as db:
            for rank, name in enumerate(newest[:LEAVES_AT_ONCE]):
                changed_ns = leaves[name]
                if changed_ns is not None and changed_ns < oldest_ns:
                    return
                if rank < _NEWEST_AT_START or (changed_ns and not live.knows(db, self._name, name)):
                    yield name


class AnywhereFinder(Finder):
    """Where shots can be in any folder, each folder is a branch, and its own files are a leaf."""

    def __init__(self, ctx: Context, source: str) -> None:
        super().__init__(ctx, source)
        self._in_use: set[bytes] = set()
        """The folders of the latest shots, and those that have just appeared."""
        self._in_use_until = 0.0

    def leaf_above(self, key: bytes) -> bytes | None:
        return key[: key.rfind(b"/") + 1]

    def changed(self, waiting: Collection[bytes], *, at_start: bool) -> Iterator[bytes]:
        if time.monotonic() > self._in_use_until:
            with self._ctx.catalog.transaction() as db:
                keys = {*live.latest_keys(db, self._name, _LATEST_SHOTS), *waiting}
            self._in_use = {folder for key in keys for folder in folders_above(key)}
            self._in_use_until = time.monotonic() + _IN_USE_SECONDS
        return super().changed(waiting, at_start=at_start)

    def _is_leaf(self, folder: bytes) -> bool:
        return True

    def _followed(self, children: Folders, before: Folders | None) -> Folders:
        self._in_use.update(() if before is None else children.keys() - before)
        chosen = _growing(children) | self._in_use.intersection(children)
        return {child: children[child] for child in chosen}

    def _unmarked(self, folder: bytes, branch: _Branch) -> Iterator[bytes]:
        if self._source.in_s3 or not folder:
            yield folder


def _oldest_live_ns() -> float:
    return time.time_ns() - LIVE_FOR.total_seconds() * 1e9


def _growing(children: Folders) -> set[bytes]:
    """The folders that may get new shots: in each numbered series, the highest and the latest."""
    series, chosen, oldest_ns = defaultdict(list), set[bytes](), _oldest_live_ns()
    for name in sorted(children, key=lambda name: (len(name), name), reverse=True):
        series[re.sub(rb"\d+", b"", name.rsplit(b"/", 2)[-2])].append(name)
    for letters, names in series.items():
        chosen.update(names[: _NEWEST_AT_START if letters else _HIGHEST_NUMBERS])
        latest, *others = sorted(names, key=lambda name: -(children[name] or 0))[:_NEWEST_AT_START]
        chosen.update([latest], (name for name in others if (children[name] or 0) > oldest_ns))
    return chosen
