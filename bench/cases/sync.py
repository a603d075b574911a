"""A whole `shotrelay sync`, verified, against tools that only copy.

The command is timed from its start to its exit, which includes the SSH login and the scan. Each
byte is hashed twice, encrypted, and passes through two spools, so the processor is the limit. The
source, the spools and the catalog are in memory, and the store is on disk. A peer that isn't done
within 14 to 36 s is given the rate of its second half.

The S3 server is MinIO beside the origin, on the same cores, so AWS may give other ratios. It comes
from conda-forge's `minio-server`, and the peers from Debian's `globus-gass-copy-progs`,
`globus-gridftp-server-progs`, `rclone` and `rsync`.
"""

import os
import shutil
import subprocess
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import psutil
import sqlalchemy as sa

from bench import deployment as deploy
from bench import gridftp, peers
from bench.deployment import Deployment
from bench.link import Network, Shape
from bench.peers import Attempt
from bench.registry import Run, case
from bench.results import Figure
from shotrelay.catalog.models import Replica
from shotrelay.config import load
from shotrelay.embedded.catalog import open_catalog

_RTT_MS = 400
_RATE_BPS = 8e9
# Name, files, mean size.
_LARGE = ("5 MB", 1600, 5_000_000)
_SMALL = ("50 kB", 40_000, 50_000)


def _ours(site: Deployment, source: dict[str, Any], files: Path, size: int) -> tuple[float, str]:
    path = site.configure(source, _RATE_BPS)
    os.sync()
    before, start = psutil.cpu_times(), time.time()
    report, seconds = site.shotrelay("sync")
    spent = psutil.cpu_times()
    user, system, idle, waiting = (
        getattr(spent, kind) - getattr(before, kind)
        for kind in ("user", "system", "idle", "iowait")
    )
    with open_catalog(load(path)) as catalog, catalog.transaction() as db:
        first = db.execute(sa.select(sa.func.min(Replica.admitted_at))).scalar_one()
    subprocess.run(["diff", "-rq", files, site.home / "far/store/lhd"], check=True)
    shutil.rmtree(site.home)
    return 8 * size / seconds, (
        f"{seconds:.1f} s, {report['volumes']} volumes, the first after "
        f"{first.timestamp() - start:.1f} s; the cores' seconds: {user:.0f} user, {system:.0f} "
        f"system, {idle:.0f} idle, {waiting:.0f} waiting for the disk"
    )


def _directory(run: Run, kind: tuple[str, int, int], at_least: float) -> Iterator[Figure]:
    name, count, mean = kind
    source, target = run.memory / "source", run.disk / "copy"
    size = deploy.write_files(source, int(count * run.scale), mean)
    with Network() as network:
        link = network.link(network.site("near"), network.site("far"), Shape(_RTT_MS))
        with deploy.deployment(link, run) as site:
            ours, note = _ours(site, {"url": str(source)}, source, size)
            yield Figure(f"shotrelay sync, files of {name}", ours / 1e9, "Gbps", note=note)
            near, far = link.near.argv, site.far
            # At 512 files at once, globus-url-copy runs out of the descriptors that it can watch.
            sweep = ((64, 2), (128, 1), (256, 1))
            with gridftp.server(link, run.disk):
                grid = [
                    Attempt(f"-cc {cc} -p {p}", gridftp.copy(link, source, target, cc, p))
                    for cc, p in sweep
                ]
                tools = {"GridFTP": peers.best(grid, target, size, 36)}
            rclone = [
                Attempt(f"{n} transfers", near(*peers.rclone(far, source, target, n)))
                for n in (64, 256)
            ]
            tools["rclone"] = peers.best(rclone, target, size, 24)
            rsync = [Attempt("one stream", near(*peers.rsync(far, source, target)))]
            tools["rsync"] = peers.best(rsync, target, size, 14)
    for tool, found in tools.items():
        yield Figure(f"{tool}, files of {name}", found.bps / 1e9, "Gbps", note=found.note)
    ratio = ours / max(found.bps for found in tools.values())
    yield Figure(f"shotrelay to the best peer, files of {name}", ratio, "x", at_least)


def _from_s3(run: Run, kind: tuple[str, int, int], at_least: float | None) -> Iterator[Figure]:
    name, count, mean = kind
    source, target = run.disk / "source", run.disk / "copy"
    size = deploy.write_files(source, int(count * run.scale), mean)
    with Network() as network:
        link = network.link(network.site("near"), network.site("far"), Shape(_RTT_MS))
        with deploy.deployment(link, run) as site, deploy.s3_server(link.near, run.memory / "s3"):
            deploy.upload(link.near, source)
            ours, note = _ours(site, deploy.S3_SOURCE, source, size)
            yield Figure(f"shotrelay sync from S3, files of {name}", ours / 1e9, "Gbps", note=note)
            copy = ("--log", "error", "cp", f"s3://{deploy.BUCKET}/*", f"{target}/")
            attempts = [
                Attempt(
                    f"{n} workers",
                    link.far.argv(*deploy.s5cmd(link.near_address, "--numworkers", str(n), *copy)),
                )
                for n in (256, 1024, 4096)
            ]
            direct = peers.best(attempts, target, size, 36)
    yield Figure(
        f"s5cmd over the link, files of {name}", direct.bps / 1e9, "Gbps", note=direct.note
    )
    yield Figure(f"shotrelay to s5cmd, files of {name}", ours / direct.bps, "x", at_least)


_PEERS = ("globus-url-copy", "globus-gridftp-server", "rclone", "rsync", "sshd")


@case("sync-5mb", programs=_PEERS)
def sync_large(run: Run) -> Iterator[Figure]:
    """A directory of 5 MB files at 400 ms, against GridFTP, rclone and rsync."""
    return _directory(run, _LARGE, 1.2)


@case("sync-50kb", programs=_PEERS)
def sync_small(run: Run) -> Iterator[Figure]:
    """A directory of 50 kB files at 400 ms, against GridFTP, rclone and rsync."""
    return _directory(run, _SMALL, 10)


@case("s3-5mb", programs=("minio", "sshd"))
def s3_large(run: Run) -> Iterator[Figure]:
    """A bucket of 5 MB objects at 400 ms, against s5cmd straight over the link."""
    return _from_s3(run, _LARGE, None)


@case("s3-50kb", programs=("minio", "sshd"))
def s3_small(run: Run) -> Iterator[Figure]:
    """A bucket of 50 kB objects at 400 ms, against s5cmd straight over the link."""
    return _from_s3(run, _SMALL, 3)
