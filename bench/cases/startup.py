"""How long a command takes that has almost nothing to do."""

import os
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path

from bench.registry import Run, case
from bench.results import Figure

_CONFIG = """
sources.lhd = { url = "source", origin = "here", replicate_to = ["here"] }
sites.here = { spool = "spool", store = "store" }
"""


@case("startup", root=False)
def startup(run: Run) -> Iterator[Figure]:
    """Median times of short commands. Each starts and stops the embedded catalog if it needs it."""
    (run.disk / "source").mkdir()
    (run.disk / "source/file").write_text("synthetic")
    config = run.disk / "shotrelay.toml"
    config.write_text(_CONFIG)
    _time(config, "sync")
    for command in ("--help", "status", "locate lhd --key file", "sync"):
        times = [_time(config, command) for _ in range(max(1, int(11 * run.scale)))]
        processor, elapsed = map(statistics.median, zip(*times, strict=True))
        yield Figure(f"{command}, processor time", processor, "CPU s")
        yield Figure(f"{command}, elapsed time", elapsed, "s")


def _time(config: Path, command: str) -> tuple[float, float]:
    """Processor and elapsed seconds. The first leaves out the PostgreSQL server's own."""
    argv = [Path(sys.executable).with_name("shotrelay"), "--config", config, *command.split()]
    before, start = sum(os.times()[2:4]), time.monotonic()
    subprocess.run(argv, check=True, capture_output=True)
    return sum(os.times()[2:4]) - before, time.monotonic() - start
