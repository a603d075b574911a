"""How the work grows with many small shots, with one large shot, and with a large directory."""

import os
import subprocess
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import partial
from itertools import product
from pathlib import Path
from typing import NamedTuple

from bench import usage
from bench.registry import Run, case
from bench.results import Figure
from shotrelay.catalog.plan import live
from shotrelay.config import load
from shotrelay.domain.layouts import TREE_FILES
from shotrelay.steps.context import Context, open_context
from shotrelay.steps.scan.watch import Watcher

_CONFIG = """
sources.mast = {{ url = "source", origin = "here", {source} }}
sites.here = {{ spool = "spool", store = "store" }}
"""
_POLL_SECONDS = 0.5
_ZARR = 'layout = "zarr", settle = "0s", replicate_to = ["here"]'


class Cost(NamedTuple):
    seconds: float
    processor: float
    """Of the command and its agent, without PostgreSQL."""
    megabytes: float
    """Of the command alone."""


@case("shots", root=False)
def shots(run: Run) -> Iterator[Figure]:
    """A first sync of 3,000 and of 30,000 synthetic Zarr shots of three files each."""
    each = []
    for count in (int(3000 * run.scale), int(30_000 * run.scale)):
        files = ("zarr.json", "ip/zarr.json", "ip/c/0")
        keys = (f"{shot}.zarr/{file}" for shot in range(10_000, 10_000 + count) for file in files)
        cost = _measure(_deployment(run.memory / str(count), _ZARR, keys), "sync")
        each.append(cost.seconds / count)
        yield Figure(f"{count:,} shots, elapsed time", cost.seconds, "s")
        yield Figure(f"{count:,} shots, peak memory", cost.megabytes, "MB")
    yield Figure("time for a shot, many to few", each[1] / each[0], "x", at_most=1.2)


@case("large_shot", root=False)
def large_shot(run: Run) -> Iterator[Figure]:
    """A sync after one chunk has changed in a synthetic Zarr shot of 50,000 files."""
    chunks = (f"1.zarr/te/c/{n // 500}/{n % 500}" for n in range(int(50_000 * run.scale)))
    home = _deployment(run.memory / "large", _ZARR, ("1.zarr/zarr.json", *chunks))
    _measure(home, "sync")
    yield Figure("nothing has changed, processor time", _measure(home, "sync").processor, "CPU s")
    before = _record_bytes(home)
    (home / "source/1.zarr/te/c/0/0").write_text("rewritten, and synthetic too")
    cost = _measure(home, "sync")
    yield Figure("one chunk has changed, processor time", cost.processor, "CPU s")
    yield Figure("one chunk has changed, peak memory", cost.megabytes, "MB")
    yield Figure("growth of the store's records", (_record_bytes(home) - before) / 1e6, "MB")


@case("large_directory", root=False)
def large_directory(run: Run) -> Iterator[Figure]:
    """The memory of `backfill --dry-run`, with 120,000 and 1,200,000 files in one campaign."""
    for count in (int(120_000 * run.scale), int(1_200_000 * run.scale)):
        keys = (f"2025-26th/FIR/{n // 100}00-{n // 100}99/FIR-{n}-1.zip" for n in range(count))
        home = _deployment(run.disk / str(count), 'layout = "lhd"', keys, content="")
        cost = _measure(home, "backfill", "mast", "--to", "here", "--dry-run")
        yield Figure(f"{count:,} files, peak memory", cost.megabytes, "MB")


@case("mdsplus", root=False)
def mdsplus(run: Run) -> Iterator[Figure]:
    """A change of layout, and the live watcher, on 10,000 synthetic shots of ten MDSplus trees.

    The 300,000 files lie in folders of a hundred shots, as DIII-D's do, and are first synced as
    `imas`. The watcher starts while all folders are still new, which is its worst case.
    """
    first = 180_000
    last = first + int(10_000 * run.scale)
    source = 'layout = "imas", settle = "0s", live = true, replicate_to = ["here"]'
    home = _deployment(run.memory / "d3d", source, _trees(range(first, last)))
    synced, unchanged, path = (
        _measure(home, "sync"),
        _measure(home, "sync"),
        home / "shotrelay.toml",
    )
    path.write_text(path.read_text().replace("imas", "mdsplus"))
    changed = _measure(home, "sync")
    yield Figure("the first sync", synced.seconds, "s")
    yield Figure("a sync with nothing new", unchanged.seconds, "s")
    yield Figure("the sync that changes the layout", changed.seconds, "s")
    yield Figure("that, over the first sync", changed.seconds / synced.seconds, "x")
    yield Figure("its peak memory", changed.megabytes, "MB")
    yield Figure("the next sync with nothing new", _measure(home, "sync").seconds, "s")
    with open_context(load(path), "bench") as ctx:
        watcher, delays, busy = Watcher(ctx, "mast"), [], 0.0
        yield Figure("the watcher's first look", _timed(watcher.look), "s")
        for shot in range(last, last + 5):
            for _ in range(8):
                time.sleep(_POLL_SECONDS)
                busy += _timed(watcher.look)
            _write(home, _trees([shot]), "synthetic")
            delays.append(_timed(partial(_look_for, ctx, watcher, shot)))
        note = ", ".join(f"{delay:.1f}" for delay in delays)
        yield Figure("from a shot's last file until it is found", max(delays), "s", note=note)
        share = busy / (busy + 5 * 8 * _POLL_SECONDS)
        yield Figure("between shots, the share of time in which it looks", 100 * share, "%")


def _trees(numbers: Iterable[int]) -> Iterator[str]:
    for shot, tree, part in product(numbers, range(1, 11), TREE_FILES):
        folder = f"00/00/{shot // 10_000}/{shot // 100 % 100:02}"
        yield f"codes/efit{tree:02}/{folder}/efit{tree:02}_{shot}{part.decode()}"


def _timed(work: Callable[[], object]) -> float:
    start = time.monotonic()
    work()
    return time.monotonic() - start


def _look_for(ctx: Context, watcher: Watcher, shot: int) -> None:
    for _ in range(200):
        time.sleep(_POLL_SECONDS)
        watcher.look()
        with ctx.catalog.transaction() as db:
            if set(live.latest_keys(db, "mast", 1)) == set(map(str.encode, _trees([shot]))):
                return
    raise RuntimeError(f"the watcher did not find shot {shot}")


def _write(home: Path, keys: Iterable[str], content: str) -> None:
    for key in keys:
        path = home / "source" / key
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(content)


def _deployment(home: Path, source: str, keys: Iterable[str], content: str = "synthetic") -> Path:
    _write(home, keys, content)
    (home / "shotrelay.toml").write_text(_CONFIG.format(source=source))
    _measure(home, "rules")  # It creates the catalog.
    return home


def _record_bytes(home: Path) -> int:
    return sum(path.stat().st_size for path in home.glob("store/.shotrelay/**/*.jsonl*"))


def _measure(home: Path, *command: str) -> Cost:
    argv = [Path(sys.executable).with_name("shotrelay"), "--config", "shotrelay.toml", *command]
    before, start, peak = sum(os.times()[2:4]), time.monotonic(), 0
    with subprocess.Popen(argv, cwd=home, stdout=subprocess.DEVNULL) as process:
        while process.poll() is None:
            # The figure from wait4 would include this process, from before the exec.
            with suppress(OSError, IndexError):
                peak = usage.peak_resident_bytes(process.pid)
            time.sleep(0.05)
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, argv)
    return Cost(time.monotonic() - start, sum(os.times()[2:4]) - before, peak / 1e6)
