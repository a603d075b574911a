"""The live watcher finds a source's new and changed shots, without listing the whole archive.

A leaf is a folder that holds a few shots at most, and a branch is a folder above the leaves. The
watcher reads only the names in the branches. It lists a leaf when it is new or has changed, and
then less and less often. The nightly scan finds all other changes.

Where shots can be in any folder, each folder is a branch, and its own files are a leaf.
"""

import re
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any

from shotrelay.catalog import database
from shotrelay.catalog.models import Step
from shotrelay.catalog.plan import live
from shotrelay.catalog.problems import problems
from shotrelay.catalog.problems.problems import Problem
from shotrelay.catalog.scan.incomplete_shots import Held
from shotrelay.catalog.sites import pauses, registry
from shotrelay.codes import Code
from shotrelay.domain.layouts import folders_above
from shotrelay.domain.shot_completion import LIVE_FOR
from shotrelay.errors import CancelledError, ShotrelayError
from shotrelay.steps.context import Context, log
from shotrelay.steps.scan.scan import list_leaves, renumber, scan_folders

Announce = Callable[[dict[str, Any]], object]

_POLL_SECONDS = 0.5
_RETRY_SECONDS = 10
_FAULTS_BEFORE_ALARM = 3
# Shots are announced again if no plan has claimed them after this time.
_ANSWER_SECONDS = 60
# The watcher spends at most this share of its time on reading any one folder.
_DUTY = 0.2
# A leaf that has been idle for an hour is listed every three minutes.
_IDLE_SHARE = 0.05
# A leaf with an incomplete shot is listed at every look for this long.
_LONGEST_PULSE_SECONDS = 3600
_NEWEST_AT_START = 20
_LEAVES_AT_ONCE = 200
_BRANCHES_AT_ONCE = 16
# Among folders that are named only by numbers, new shots go into the highest.
_HIGHEST_NUMBERS = 2
_LATEST_SHOTS = 200
_IN_USE_SECONDS = 600


def watch(ctx: Context, source: str, announce: Announce, until: Callable[[], bool]) -> None:
    """Watches until `until` returns true.

    It announces `shots` when some need a live plan, and a `fault` once for each outage.
    """
    watcher, faults = Watcher(ctx, source), None
    announced: dict[tuple[int, int | None], float] = {}
    while not until():
        try:
            watcher.look()
            if faults != 0:
                _record_fault(ctx, source, None)
            faults = 0
        except CancelledError:
            raise
        except ShotrelayError as error:
            faults = (faults or 0) + 1
            log.warning("%s", fault := f"the live watcher cannot read {source}: {error}")
            if faults >= _FAULTS_BEFORE_ALARM:
                _record_fault(ctx, source, fault)
            if faults == _FAULTS_BEFORE_ALARM:
                announce({"fault": fault})
        with ctx.catalog.transaction() as db:
            unclaimed = live.unclaimed(db, source)
        now = time.monotonic()
        announced = {
            s: t for s, t in announced.items() if s in unclaimed and now - t < _ANSWER_SECONDS
        }
        if unclaimed - announced.keys():
            announced = dict.fromkeys(unclaimed, now)
            announce({"shots": len(unclaimed)})
        ctx.cancel.sleep(_RETRY_SECONDS if faults else _POLL_SECONDS)


def _record_fault(ctx: Context, source: str, fault: str | None) -> None:
    with ctx.catalog.transaction() as db:
        problems.clear(db, problems.matching([source], code=Code.WATCHER_FAILED))
        problems.record(
            db, [Problem(source, Step.SCAN, Code.WATCHER_FAILED, fault)] if fault else []
        )


@dataclass
class _Branch:
    children: dict[bytes, int | None] | None = None
    """Its folders, each with the time of its last change. S3 has no such times."""
    branches: dict[bytes, "_Branch"] = field(default_factory=dict)
    newest: bytes | None = None
    """In S3, its last leaf by name. That one is the most likely to grow, so it is listed often."""
    due: float = 0


@dataclass
class _Leaf:
    active_at: float
    listed_at: datetime | None
    digest: int | None = None
    due: float = 0


class Watcher:
    def __init__(self, ctx: Context, source: str) -> None:
        self._ctx = ctx
        self._name = source
        self._source = ctx.config.source(source)
        self._anywhere = self._source.keys.has_shots_anywhere
        self._top = _Branch()
        self._leaves: dict[bytes, _Leaf] = {}
        self._newest: set[bytes] = set()
        self._in_use: set[bytes] = set()
        """The folders of the latest shots, and those that have just appeared."""
        self._in_use_until = 0.0
        self._held = Held()
        self._looked_at: datetime | None = None
        with ctx.catalog.transaction() as db:
            registry.register(db, ctx.config)
        renumber(ctx, source)

    def look(self) -> None:
        """Looks at the source once, and records the shots that have become complete."""
        with self._ctx.catalog.transaction() as db:
            began_at = database.now(db)
            if not self._source.in_s3 and self._source.origin in pauses.paused(db):
                return
            pending = live.unfinished(db, self._name)
            if self._anywhere and time.monotonic() > self._in_use_until:
                keys = {*live.latest_keys(db, self._name, _LATEST_SHOTS), *self._held.keys}
                self._in_use = {folder for key in keys for folder in folders_above(key)}
                self._in_use_until = time.monotonic() + _IN_USE_SECONDS
        for name in pending:
            if above := self._leaf_above(name):
                self._leaves.setdefault(above, _Leaf(time.monotonic(), None))
        self._read_branches()
        writing = self._held.keys if self._anywhere else pending
        digests = self._read_leaves(set(map(self._leaf_above, writing)))
        changed = {name for name, digest in digests.items() if digest != self._leaves[name].digest}
        if changed or (self._held.again_at and self._held.again_at <= began_at):
            # A shot without a folder has files in many leaves, and all of them must be quiet.
            waiting = map(self._leaf_above, self._held.keys)
            unsettled = (name for name in waiting if name is not None)
            times = [self._leaves[name].listed_at for name in changed]
            since = min(filter(None, times), default=self._looked_at) if all(times) else None
            self._held = scan_folders(self._ctx, self._name, sorted({*changed, *unsettled}), since)
        # Only after the scan, so that the next look repeats a scan that failed.
        for name, digest in digests.items():
            leaf = self._leaves[name]
            leaf.digest, leaf.listed_at = digest, began_at
            if name in changed:
                leaf.active_at, leaf.due = time.monotonic(), 0
        self._looked_at = began_at

    def _leaf_above(self, folder: bytes) -> bytes | None:
        if self._anywhere:
            return folder[: folder.rfind(b"/") + 1]
        above = (folder[: slash.end()] for slash in re.finditer(b"/", folder))
        return next(filter(self._source.keys.is_leaf, above), None)

    def _read_branches(self) -> None:
        """Level by level, so that a wide archive costs few round trips."""
        level, self._newest = [(b"", self._top)], set()
        archive = self._ctx.sources.open(self._name)
        with ThreadPoolExecutor(_BRANCHES_AT_ONCE) as pool:
            while level:
                start = time.monotonic()
                due = [(folder, branch) for folder, branch in level if branch.due <= start]
                found = list(pool.map(lambda one: archive.children(one[0], self._ctx.cancel), due))
                again = start + (time.monotonic() - start) / _DUTY
                for (folder, branch), listed in zip(due, found, strict=True):
                    self._take_branch(folder, branch, listed)
                    branch.due = again
                for folder, branch in level:
                    self._newest.update(filter(None, [branch.newest]))
                    # Nothing shows that these have changed, except listing them.
                    if self._anywhere and (self._source.in_s3 or not folder):
                        self._newest.add(folder)
                        self._leaves.setdefault(folder, self._new_leaf())
                level = [pair for _, branch in level for pair in branch.branches.items()]

    def _new_leaf(self) -> _Leaf:
        # Most folders have no files of their own, and need no scan.
        return _Leaf(0, self._looked_at, 0 if self._anywhere else None)

    def _take_branch(
        self, folder: bytes, branch: _Branch, listed: list[tuple[bytes, int | None]]
    ) -> None:
        before, branch.children = branch.children, {folder + n + b"/": t for n, t in listed}
        followed = branch.children
        if self._anywhere:
            self._in_use.update(followed.keys() - (followed if before is None else before))
            chosen = _growing(followed) | self._in_use.intersection(followed)
            followed = {child: followed[child] for child in chosen}
        for gone in branch.branches.keys() - followed.keys():
            del branch.branches[gone]
        leaves = {}
        for child, changed_ns in followed.items():
            is_known = not self._anywhere or child in branch.branches
            unchanged = is_known and before and before.get(child, -1) == changed_ns
            if unchanged or not self._wanted(child):
                continue
            if self._anywhere or self._source.keys.is_leaf(child):
                leaves[child] = changed_ns
            if not self._source.keys.is_leaf(child):
                # Its time has changed, so it has a new name in it.
                branch.branches.setdefault(child, _Branch()).due = 0
        if self._source.in_s3 and leaves:
            branch.newest = max(leaves, key=lambda name: (len(name), name))
        at_start = before is None and self._looked_at is None
        for child in self._latest(leaves) if at_start else leaves:
            leaf = self._leaves.setdefault(child, self._new_leaf())
            leaf.active_at, leaf.due = time.monotonic(), 0

    def _wanted(self, folder: bytes) -> bool:
        source = self._source
        top = folder.partition(b"/")[0]
        chosen = source.campaigns is None or source.keys.may_hold(top, source.campaigns)
        return chosen and not source.excludes(folder)

    def _latest(self, leaves: dict[bytes, int | None]) -> Iterator[bytes]:
        """The leaves that may have changed while no watcher ran. In S3 they are chosen by name."""
        newest = sorted(leaves, key=lambda name: (leaves[name] or 0, len(name), name), reverse=True)
        oldest_ns = time.time_ns() - LIVE_FOR.total_seconds() * 1e9
        with self._ctx.catalog.transaction() as db:
            for rank, name in enumerate(newest[:_LEAVES_AT_ONCE]):
                changed_ns = leaves[name]
                if changed_ns is not None and changed_ns < oldest_ns:
                    return
                if rank < _NEWEST_AT_START or (changed_ns and not live.knows(db, self._name, name)):
                    yield name

    def _read_leaves(self, pending: set[bytes | None]) -> dict[bytes, int]:
        """A digest of the listing of each leaf that is due."""
        start, alert = time.monotonic(), pending | self._newest
        for name, leaf in list(self._leaves.items()):
            if start - leaf.active_at > LIVE_FOR.total_seconds() and name not in alert:
                del self._leaves[name]
        queue = sorted(self._leaves.items(), key=lambda pair: (pair[1].due, -pair[1].active_at))
        digests = {name: 0 for name, leaf in queue[:_LEAVES_AT_ONCE] if leaf.due <= start}
        if not digests:
            return {}
        for batch in list_leaves(self._ctx, self._name, list(digests)):
            # A link's target may come later, and into another folder.
            seen: list[tuple[Any, ...]] = [*batch.files, *zip(batch.dangling)]
            for file in seen:
                if (above := self._leaf_above(file[0])) in digests:
                    digests[above] += hash(file)
        now = time.monotonic()
        for name in digests:
            idle = now - self._leaves[name].active_at
            pause = idle * _IDLE_SHARE
            if name in alert:
                pause = 0 if idle < _LONGEST_PULSE_SECONDS else _RETRY_SECONDS
            self._leaves[name].due = start + max((now - start) / _DUTY, pause)
        return digests


def _growing(children: dict[bytes, int | None]) -> set[bytes]:
    """The folders that may get new shots: in each numbered series, the highest and the latest."""
    oldest_ns = time.time_ns() - LIVE_FOR.total_seconds() * 1e9
    series, chosen = defaultdict(list), set[bytes]()
    for name in sorted(children, key=lambda name: (len(name), name), reverse=True):
        series[re.sub(rb"\d+", b"", name.rsplit(b"/", 2)[-2])].append(name)
    for letters, names in series.items():
        chosen.update(names[: _NEWEST_AT_START if letters else _HIGHEST_NUMBERS])
        latest, *others = sorted(names, key=lambda name: -(children[name] or 0))[:_NEWEST_AT_START]
        chosen.update([latest], (name for name in others if (children[name] or 0) > oldest_ns))
    return chosen
