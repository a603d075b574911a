"""The live watcher finds a source's new and changed shots, without listing the whole archive.

It lists a leaf (see `leaves`) when that is new or has changed, and then less and less often. The
nightly scan finds all other changes.
"""

import time
from collections.abc import Callable
from dataclasses import dataclass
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
from shotrelay.domain.shot_completion import LIVE_FOR
from shotrelay.errors import CancelledError, ShotrelayError
from shotrelay.steps.context import Context, log
from shotrelay.steps.scan.leaves import DUTY, LEAVES_AT_ONCE, AnywhereFinder, Finder
from shotrelay.steps.scan.renumber import renumber
from shotrelay.steps.scan.scan import list_leaves, scan_folders

Announce = Callable[[dict[str, Any]], object]

_POLL_SECONDS = 0.5
_RETRY_SECONDS = 10
_FAULTS_BEFORE_ALARM = 3
# Shots are announced again if no plan has claimed them after this time.
_ANSWER_SECONDS = 60
# A leaf that has been idle for an hour is listed every three minutes.
_IDLE_SHARE = 0.05
# A leaf with an incomplete shot is listed at every look for this long.
_LONGEST_PULSE_SECONDS = 3600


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
        anywhere = self._source.keys.has_shots_anywhere
        self._finder = (AnywhereFinder if anywhere else Finder)(ctx, source)
        self._leaves: dict[bytes, _Leaf] = {}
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
        for name in pending:
            if above := self._finder.leaf_above(name):
                self._leaves.setdefault(above, _Leaf(time.monotonic(), None))
        # An empty leaf has the digest 0, and needs no scan.
        for name in self._finder.changed(self._held.keys, at_start=self._looked_at is None):
            leaf = self._leaves.setdefault(name, _Leaf(0, self._looked_at, 0))
            leaf.active_at, leaf.due = time.monotonic(), 0
        for name in self._finder.unmarked:
            self._leaves.setdefault(name, _Leaf(0, self._looked_at, 0))
        digests = self._read_leaves(set(map(self._finder.leaf_above, [*pending, *self._held.keys])))
        changed = {name for name, digest in digests.items() if digest != self._leaves[name].digest}
        if changed or (self._held.again_at and self._held.again_at <= began_at):
            # A shot without a folder has files in many leaves, and all of them must be quiet.
            waiting = map(self._finder.leaf_above, self._held.keys)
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

    def _read_leaves(self, pending: set[bytes | None]) -> dict[bytes, int]:
        """A digest of the listing of each leaf that is due."""
        start, alert = time.monotonic(), pending | self._finder.unmarked
        for name, leaf in list(self._leaves.items()):
            if start - leaf.active_at > LIVE_FOR.total_seconds() and name not in alert:
                del self._leaves[name]
        queue = sorted(self._leaves.items(), key=lambda pair: (pair[1].due, -pair[1].active_at))
        digests = {name: 0 for name, leaf in queue[:LEAVES_AT_ONCE] if leaf.due <= start}
        if not digests:
            return {}
        for batch in list_leaves(self._ctx, self._name, list(digests)):
            # A link's target may come later, and into another folder.
            seen: list[tuple[Any, ...]] = [*batch.files, *zip(batch.dangling)]
            for file in seen:
                if (above := self._finder.leaf_above(file[0])) in digests:
                    digests[above] += hash(file)
        now = time.monotonic()
        for name in digests:
            idle = now - self._leaves[name].active_at
            pause = idle * _IDLE_SHARE
            if name in alert:
                pause = 0 if idle < _LONGEST_PULSE_SECONDS else _RETRY_SECONDS
            self._leaves[name].due = start + max((now - start) / DUTY, pause)
        return digests
