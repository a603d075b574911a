"""A whole `shotrelay sync`, verified, against tools that only copy.

The command is timed from its start to its exit, which includes the SSH login and the scan. The
source, the spools and the catalog are in memory, and the store is on disk. Each peer's settings
are swept once. Then shotrelay and the best setting of the best peer take turns, and each gets the
median of three runs. A peer that isn't done within 14 to 40 s is given the rate of its second half.

The S3 server is MinIO beside the origin, on the same cores, so AWS may give other ratios. It comes
from conda-forge's `minio-server`, and the peers from Debian's `globus-gass-copy-progs`,
`globus-gridftp-server-progs`, `rclone` and `rsync`.
"""

import os
import shutil
import subprocess
import time
from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

from bench import deployment as deploy
from bench import gridftp, peers, usage
from bench.deployment import Deployment
from bench.link import Network, Shape
from bench.peers import Attempt, Best, Timed
from bench.registry import Run, case
from bench.results import Figure

_ROUNDS = 3
_LIMIT = 40
_RTT_MS = 400
_RATE_BPS = 8e9
# Name, files, mean size.
_LARGE = ("5 MB", 1600, 5_000_000)
_SMALL = ("50 kB", 40_000, 50_000)


@dataclass(frozen=True)
class _Synced(Timed):
    first_bytes: float
    """Seconds until the first bytes of a file were on the far disk."""
    memory: int
    """The peak of the larger engine."""


def _ours(site: Deployment, source: dict[str, Any], files: Path, size: int) -> _Synced:
    site.configure(source, _RATE_BPS)
    os.sync()
    store, busy, start = site.home / "far/store", usage.busy_seconds(), time.monotonic()
    with usage.first_landing(store) as landed, usage.engine_peaks(site.spools) as peaks:
        _, seconds = site.shotrelay("sync")
    busy = usage.busy_seconds() - busy
    subprocess.run(["diff", "-rq", files, store / "lhd"], check=True)
    shutil.rmtree(site.home)
    return _Synced(8 * size / seconds, busy, landed[0] - start, max(peaks.values()))


def _in_turns(
    what: str, ours: Callable[[], _Synced], peer: tuple[str, Best], target: Path, size: int
) -> Generator[Figure, None, tuple[Timed, Timed]]:
    """Yields the figures of both, and returns their medians."""
    name, best = peer
    mine, theirs = [ours()], [best.first]
    for _ in range(_ROUNDS - 1):
        theirs.append(peers.timed(best.attempt, target, size, _LIMIT))
        mine.append(ours())
    medians = []
    for who, runs, note in (("shotrelay sync", mine, ""), (name, theirs, f"; swept: {best.note}")):
        medians.append(Timed(median(r.bps for r in runs), median(r.cpu_seconds for r in runs)))
        each = ", ".join(f"{run.bps / 1e9:.3f}" for run in runs)
        yield Figure(f"{who}, {what}", medians[-1].bps / 1e9, "Gbps", note=each + note)
        yield Figure("  the machine's processor time", medians[-1].cpu_seconds / size * 1e9, "s/GB")
    first = median(run.first_bytes for run in mine)
    yield Figure("shotrelay: from the start to the first bytes on disk", first, "s", at_most=4)
    peak = max(run.memory for run in mine) / 1e6
    yield Figure("shotrelay: memory of the larger engine", peak, "MB", at_most=512)
    return medians[0], medians[1]


def _directory(
    run: Run, kind: tuple[str, int, int], at_least: float, *, checked: bool = False
) -> Iterator[Figure]:
    name, count, mean = kind
    source, target, what = run.memory / "source", run.disk / "copy", f"files of {name}"
    size = deploy.write_files(source, int(count * run.scale), mean)
    flags = ["-verify-checksum"] if checked else []
    # With more files at once, globus-url-copy runs out of the descriptors that it can watch.
    sweep = [(64, 2), (128, 1), (32, 4) if checked else (256, 1)]
    with Network() as network:
        link = network.link(network.site("near"), network.site("far"), Shape(_RTT_MS))
        with deploy.deployment(link, run) as site, gridftp.server(link, run.disk):
            attempts = [
                Attempt(f"-cc {cc} -p {p}", gridftp.copy(link, source, target, cc, p, *flags))
                for cc, p in sweep
            ]
            peer = (" ".join(["GridFTP", *flags]), peers.best(attempts, target, size, _LIMIT))
            sync = partial(_ours, site, {"url": str(source)}, source, size)
            ours, theirs = yield from _in_turns(what, sync, peer, target, size)
            yield Figure("shotrelay to GridFTP", ours.bps / theirs.bps, "x", at_least)
            if checked:
                return
            if kind == _LARGE:
                ratio = ours.cpu_seconds / theirs.cpu_seconds
                yield Figure("its processor time to GridFTP's", ratio, "x", at_most=1.3)
            near, far = link.near.argv, site.far
            rclone = [
                Attempt(f"{n} transfers", near(*peers.rclone(far, source, target, n)))
                for n in (64, 256)
            ]
            rsync = [Attempt("one stream", near(*peers.rsync(far, source, target)))]
            for tool, attempts, limit in (("rclone", rclone, 24), ("rsync", rsync, 14)):
                found = peers.best(attempts, target, size, limit)
                yield Figure(f"{tool}, {what}", found.bps / 1e9, "Gbps", note=found.note)


def _from_s3(
    run: Run, kind: tuple[str, int, int], at_least: float | None, loss: float = 0
) -> Iterator[Figure]:
    name, count, mean = kind
    source, target = run.disk / "source", run.disk / "copy"
    size = deploy.write_files(source, int(count * run.scale), mean)
    with Network() as network:
        link = network.link(network.site("near"), network.site("far"), Shape(_RTT_MS, loss=loss))
        with deploy.deployment(link, run) as site, deploy.s3_server(link.near, run.memory / "s3"):
            deploy.upload(link.near, source)
            copy = ("--log", "error", "cp", f"s3://{deploy.BUCKET}/*", f"{target}/")
            attempts = [
                Attempt(
                    f"{n} workers",
                    link.far.argv(*deploy.s5cmd(link.near_address, "--numworkers", str(n), *copy)),
                )
                for n in (256, 1024, 4096)
            ]
            peer = ("s5cmd over the link", peers.best(attempts, target, size, _LIMIT))
            sync = partial(_ours, site, deploy.S3_SOURCE, source, size)
            ours, direct = yield from _in_turns(f"objects of {name}", sync, peer, target, size)
    yield Figure("shotrelay to s5cmd", ours.bps / direct.bps, "x", at_least)


_PEERS = ("globus-url-copy", "globus-gridftp-server", "rclone", "rsync", "sshd")


@case("sync-5mb", programs=_PEERS)
def sync_large(run: Run) -> Iterator[Figure]:
    """A directory of 5 MB files at 400 ms, against GridFTP, rclone and rsync."""
    return _directory(run, _LARGE, 1.0)


@case("sync-checked", programs=_PEERS)
def sync_checked(run: Run) -> Iterator[Figure]:
    """The same directory, against GridFTP with -verify-checksum."""
    return _directory(run, _LARGE, 2, checked=True)


@case("sync-50kb", programs=_PEERS)
def sync_small(run: Run) -> Iterator[Figure]:
    """A directory of 50 kB files at 400 ms, against GridFTP, rclone and rsync."""
    return _directory(run, _SMALL, 6)


@case("s3-5mb", programs=("minio", "sshd"))
def s3_large(run: Run) -> Iterator[Figure]:
    """A bucket of 5 MB objects at 400 ms, against s5cmd straight over the link."""
    return _from_s3(run, _LARGE, 0.6)


@case("s3-loss", programs=("minio", "sshd"))
def s3_lossy(run: Run) -> Iterator[Figure]:
    """The same, on a link that loses 0.01% of the packets."""
    return _from_s3(run, _LARGE, None, loss=1e-4)


@case("s3-50kb", programs=("minio", "sshd"))
def s3_small(run: Run) -> Iterator[Figure]:
    """A bucket of 50 kB objects at 400 ms, against s5cmd straight over the link."""
    return _from_s3(run, _SMALL, None)
