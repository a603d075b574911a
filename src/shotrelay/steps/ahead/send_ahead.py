"""Sends rounds of drafts for as long as a source's incomplete shots have more than the sites.

Several lanes each send one round at a time, with different files. So one lane's data fills the link
while another waits for answers. A site's error fails no run, since the delivery sends the rest.
"""

import functools
import math
import threading
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime, timedelta

from shotrelay.agent.spool import Release
from shotrelay.cancel import Cancel, together
from shotrelay.catalog import Connection
from shotrelay.catalog.delivery import drafts
from shotrelay.catalog.delivery.drafts import Due
from shotrelay.catalog.plan import live
from shotrelay.catalog.sites import nodes
from shotrelay.config import Config
from shotrelay.errors import CancelledError, ShotrelayError
from shotrelay.steps.ahead import way
from shotrelay.steps.ahead.one_round import Round
from shotrelay.steps.context import Context, Progress, log
from shotrelay.steps.sites.check_site import prepare

_LANES_OF_A_NODE = 4
_PIECE = 128 * 2**10
# A round has at most this many seconds of the link's data, so that a delivery needn't wait long.
_ROUND_SECONDS = 2
_SHORTEST_ROUND_SECONDS = 1
# A round sends a file's last piece again, so it waits until there is much more than that.
_WORTH_A_ROUND = 32 * _PIECE
_WORTH_A_RUN = 2**20
_RETRY_SECONDS = 30
_IDLE_SECONDS = 120
_LONGEST_RUN = timedelta(hours=1)


def _behind(db: Connection, config: Config, source: str) -> int:
    """The bytes that rounds could send now, if every site were up."""
    tree = way.sites_that_could(db, config, source)
    sites = way.destinations(config, source, tree)
    return sum(file.size - file.sent for file in drafts.due(db, source, sites, _LONGEST_RUN))


def needs_a_run(db: Connection, config: Config, source: str) -> bool:
    is_worth = _behind(db, config, source) >= _WORTH_A_RUN
    return is_worth and drafts.try_rounds_lock(db, source, keep=False)


def send_ahead(ctx: Context, source: str, *, follow: bool) -> dict[tuple[str, str], int]:
    """Sends what the last scan saw, and returns the bytes sent over each link.

    With `follow`, it goes on with what the watcher sees, until the source has come to rest.
    """
    with ctx.catalog.connection() as lock:
        tree = way.sites_that_could(lock, ctx.config, source)
        sites = way.destinations(ctx.config, source, tree)
        has_work = follow or drafts.due(lock, source, sites, drafts.ABANDONED_AFTER)
        mine = sites and has_work and drafts.try_rounds_lock(lock, source, keep=True)
        unready = tree.keys() - live.ready_spools(lock).keys()
        lock.commit()
        if not mine:
            return {}
        prepare(ctx, sorted(unready), create_stores=True)
        widest = max(len(ctx.config.sites[site].nodes) for site in tree)
        sending = _Sending(ctx, source, follow, _LANES_OF_A_NODE * widest)
        lanes = (functools.partial(sending.lane, number) for number in range(sending.lanes))
        return dict(sum(together(ctx.cancel, *lanes), Counter[tuple[str, str]]()))


@dataclass
class _Sending:
    ctx: Context
    source: str
    follow: bool
    lanes: int
    began: float = field(default_factory=time.monotonic)
    active: float = field(default_factory=time.monotonic)
    down: dict[str, float] = field(default_factory=dict)
    """The sites that failed, each with the time of its next try."""
    total: int = 0
    busy: set[bytes] = field(default_factory=set)
    """The keys that are in a round."""
    choosing: threading.Lock = field(default_factory=threading.Lock)

    def lane(self, number: int, cancel: Cancel) -> Counter[tuple[str, str]]:
        ctx, name = replace(self.ctx, cancel=cancel), f"{self.source}-ahead-{number}"
        sent, used = Counter[tuple[str, str]](), set[tuple[str, str]]()
        while True:
            start, moved = time.monotonic(), False
            with self.choosing:
                one = ctx.retrying(lambda: self._next_round(ctx, name, number))
                keys = {file.key for file, _ in one.files} if one else set()
                self.busy |= keys
            if one:
                used.update(one.nodes.items())
                moved = self._run(one)
                with self.choosing:
                    self.busy -= keys
                sent.update(one.sent)
            if not (self._goes_on(ctx, moved) if self.follow else moved):
                break
            if self.follow:
                cancel.sleep(start + _SHORTEST_ROUND_SECONDS - time.monotonic())
        for site, node_name in used:
            # Otherwise the next round there clears it.
            with suppress(ShotrelayError):
                node = ctx.sites.open_node(site, node_name)
                Release(node.site.spool, [name]).call(node.agent, cancel)
        return sent

    def _goes_on(self, ctx: Context, moved: bool) -> bool:
        now = time.monotonic()
        if moved:
            self.active = now
        elif now - self.active > _IDLE_SECONDS:
            # While a site is down, ending would only start another run.
            with ctx.catalog.transaction() as db:
                if _behind(db, ctx.config, self.source) < _WORTH_A_RUN:
                    return False
        return now - self.began < _LONGEST_RUN.total_seconds()

    def _run(self, one: Round) -> bool:
        moved = False
        try:
            moved = one.run()
        except CancelledError:
            raise
        except ShotrelayError as error:
            one.failed[next(iter(one.way.tree))] = error
        for site, fault in one.failed.items():
            log.warning("No drafts of %s go through %s for now: %s", self.source, site, fault)
            self.down[site] = time.monotonic() + _RETRY_SECONDS if self.follow else float("inf")
        self.total += max(one.sent.values(), default=0)
        behind = sum(file.size - size for file, size in one.files)
        self.ctx.progress(Progress(f"send {self.source} ahead", self.total, self.total + behind))
        return moved

    def _next_round(self, ctx: Context, name: str, lane: int) -> Round | None:
        down = [site for site, until in list(self.down.items()) if until > time.monotonic()]
        within = _LONGEST_RUN if self.follow else drafts.ABANDONED_AFTER
        with ctx.catalog.transaction() as db:
            found = way.find(db, ctx.config, self.source, down)
            due = drafts.due(db, self.source, found.places, within)
            share = math.ceil(len(due) / self.lanes)
            due = [file for file in due if file.key not in self.busy]
            if self.follow:
                due = [f for f in due if f.resting or f.size - f.sent >= _WORTH_A_ROUND]
            if not due:
                return None
            working, spools = nodes.spools(db), live.ready_spools(db)
            drafted = drafts.in_spools(db)
        chosen = {}
        for site in found.tree:
            names = list(working.get(site) or [""])
            chosen[site] = names[lane % len(names)]
        in_s3 = ctx.config.source(self.source).in_s3
        # What passes through a spool has no reservation there, so it stays small.
        passing = [s for s, up in found.tree.items() if s not in found.places and (up or in_s3)]
        room = [spools.get(site, 0) // (4 * _LANES_OF_A_NODE) for site in passing]
        room += [
            (spools.get(site, 0) // 2 - drafted.get(site, 0)) // self.lanes
            for site, place in found.places.items()
            if place.id is None
        ]
        if not in_s3:
            now, links = datetime.now(UTC), ctx.config.links
            width = self.lanes // _LANES_OF_A_NODE
            rate = min(
                one.rate_at(now) for one in links if found.tree.get(one.receiver) == one.sender
            )
            room.append(max(_WORTH_A_ROUND, rate // 8 * _ROUND_SECONDS // width))
        files = list(_fitting(due[:share], min(room), whole=in_s3))
        return Round(ctx, self.source, name, found, chosen, files) if files else None


def _fitting(due: Sequence[Due], room: int, *, whole: bool) -> Iterator[tuple[Due, int]]:
    """Files of the first shot, each with the size up to which it fits."""
    for file in (file for file in due if file.shot == due[0].shot):
        start = 0 if whole else file.sent // _PIECE * _PIECE
        if file.size - start <= room:
            room -= file.size - start
            yield file, file.size
        elif not whole and room >= 2 * _PIECE:
            yield file, start + room // _PIECE * _PIECE
            return
