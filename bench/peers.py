"""Other tools, copying a directory to the far site's disk. None syncs what it wrote."""

import os
import shutil
import subprocess
import time
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from bench import usage
from bench.deployment import SshServer
from shotrelay.embedded.process import Service


@dataclass(frozen=True)
class Attempt:
    settings: str
    argv: Sequence[str]


@dataclass(frozen=True)
class Timed:
    bps: float
    cpu_seconds: float
    """Of the whole machine, for all the data."""


@dataclass(frozen=True)
class Best:
    attempt: Attempt
    first: Timed
    note: str

    @property
    def bps(self) -> float:
        return self.first.bps


def best(attempts: Iterable[Attempt], target: Path, size: int, limit: float) -> Best:
    """Each attempt starts with an empty `target`, and gets `limit` seconds.

    A short trial keeps the whole limit, since a tool takes as long to start with little data.
    """
    runs = [(attempt, timed(attempt, target, size, limit)) for attempt in attempts]
    note = ", ".join(f"{attempt.settings}: {run.bps / 1e9:.3f}" for attempt, run in runs)
    return Best(*max(runs, key=lambda pair: pair[1].bps), note)


def timed(attempt: Attempt, target: Path, size: int, limit: float) -> Timed:
    """A tool that isn't done in time is given the rate of its second half, free of start-up."""
    target.mkdir()
    os.sync()
    try:
        with Service(attempt.settings, attempt.argv, target.with_suffix(".log")) as tool:
            start, marks, busy = time.monotonic(), [], usage.busy_seconds()
            for _ in range(2):
                with suppress(subprocess.TimeoutExpired):
                    status = tool.process.wait(limit / 2)
                    seconds = time.monotonic() - start
                    busy = usage.busy_seconds() - busy
                    if status or _bytes_in(target) != size:
                        raise RuntimeError(f"{attempt.settings}: {tool.log.read_text()[-500:]}")
                    return Timed(8 * size / seconds, busy)
                marks.append((time.monotonic() - start, _bytes_in(target)))
            busy = usage.busy_seconds() - busy
        (middle, early), (end, late) = marks
        bps = 8 * max(late / end, (late - early) / (end - middle))
        return Timed(bps, busy * size / max(late, 1))
    finally:
        # What was still on the link may land after the tool is gone.
        while target.exists():
            shutil.rmtree(target, ignore_errors=True)


def _bytes_in(directory: Path) -> int:
    total = 0
    for entry in os.scandir(directory):
        with suppress(FileNotFoundError):
            found = entry.stat()
            total += min(found.st_size, 512 * found.st_blocks)
    return total


def rsync(server: SshServer, source: Path, target: Path) -> list[str]:
    ssh = f"ssh -F /dev/null -c aes128-gcm@openssh.com -i {server.key}"
    ssh += f" -oUserKnownHostsFile={server.known_hosts}"
    return [
        "rsync",
        "-a",
        "--whole-file",
        "-e",
        ssh,
        f"{source}/",
        f"root@{server.address}:{target}/",
    ]


def rclone(server: SshServer, source: Path, target: Path, transfers: int) -> list[str]:
    return [
        *("rclone", "copy", "--config=/dev/null", f"--transfers={transfers}", "--no-check-dest"),
        *(f"--sftp-host={server.address}", "--sftp-user=root", f"--sftp-key-file={server.key}"),
        *(f"--sftp-known-hosts-file={server.known_hosts}", "--sftp-disable-hashcheck"),
        *("--sftp-set-modtime=false", "--sftp-chunk-size=255k", "--sftp-shell-type=none"),
        *(str(source), f":sftp:{target}"),
    ]
