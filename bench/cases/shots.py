"""How the work grows with many small shots, with one large shot, and with a large directory."""

import os
import subprocess
import sys
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from bench import usage
from bench.registry import Run, case
from bench.results import Figure

_CONFIG = """
sources.mast = {{ url = "source", origin = "here", {source} }}
sites.here = {{ spool = "spool", store = "store" }}
"""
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


def _deployment(home: Path, source: str, keys: Iterable[str], content: str = "synthetic") -> Path:
    for key in keys:
        path = home / "source" / key
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(content)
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
