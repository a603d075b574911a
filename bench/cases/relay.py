"""Data over two links in a row, against the same over one link."""

import os
import shutil
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from statistics import median

from bench import deployment as deploy
from bench import usage
from bench.deployment import Deployment
from bench.link import Network, Shape
from bench.registry import Run, case
from bench.results import Figure

_RATE_BPS = 0.5e9
_SHAPE = Shape(rtt_ms=200, rate_bps=1e9)
_VOLUMES = 20
_VOLUME_SIZE = 200_000_000
_MEAN_SIZE = 5_000_000


_Routes = dict[str, dict[str, dict[str, str]]]


@contextmanager
def _chain(run: Run, shape: Shape) -> Iterator[tuple[Deployment, _Routes]]:
    """Also gives the sites that each route has beyond `far`."""
    with Network() as network:
        near, far, beyond = map(network.site, ("near", "far", "beyond"))
        first, second = network.link(near, far, shape), network.link(far, beyond, shape)
        commands = network.link(near, beyond, shape)
        with (
            deploy.deployment(first, run) as site,
            deploy.ssh_server(beyond, commands.far_address, run.disk / "sshd2") as ssh,
        ):
            last = ssh.site() | {"address": second.far_address}
            yield site, {"one link": {}, "two links": {"beyond": last}}


@case("relay", programs=("sshd",))
def relay(run: Run) -> Iterator[Figure]:
    """20 volumes at 0.5 Gbps over two links, against one, and the dry run's forecast of each.

    Each has a new catalog, so the forecast has no measured steps to go by.
    """
    # A little less than would fill them, since files don't fit exactly.
    files = int(0.98 * _VOLUMES * run.scale * _VOLUME_SIZE / _MEAN_SIZE)
    deploy.write_files(run.memory / "source", files, _MEAN_SIZE)
    source = {"url": f"{run.memory}/source", "replicate_to": [], "volume_size": f"{_VOLUME_SIZE}B"}
    times = []
    with _chain(run, _SHAPE) as (site, routes):
        for name, more in routes.items():
            site.configure(source, _RATE_BPS, **more)
            ask = ("backfill", "lhd", "--to", ",".join(["far", *more]))
            expected = site.shotrelay(*ask, "--dry-run")[0]["seconds"]
            os.sync()
            report, seconds = site.shotrelay(*ask)
            shutil.rmtree(site.home)
            times.append(seconds)
            yield Figure(f"over {name}", seconds, "s", note=f"{report['volumes']} volumes")
            yield Figure(f"forecast to the time over {name}", expected / seconds, "x", 0.85, 1.15)
    yield Figure("two links to one", times[1] / times[0], "x", at_most=1.2)


@case("relay-file", programs=("sshd",))
def relay_file(run: Run) -> Iterator[Figure]:
    """A sync of one file of 8 GB at 1 Gbps and 400 ms, over two links and over one.

    The file is larger than every spool. Each time is the median of three runs.
    """
    (file := run.memory / "source/large").parent.mkdir()
    with file.open("wb") as out:
        size = sum(out.write(os.urandom(10**7)) for _ in range(int(800 * run.scale)))
    times: dict[str, list[float]] = {}
    memory = 0
    with _chain(run, Shape(rtt_ms=400)) as (site, routes):
        for name, more in [*routes.items()] * 3:
            small = {"spool_size": f"{size // 8}B"}
            site.configure({"url": str(file.parent), "layout": "plain"}, 1e9, None, small, **more)
            os.sync()
            with usage.engine_peaks(site.spools) as peaks:
                times.setdefault(name, []).append(site.shotrelay("sync")[1])
            memory = max(memory, *peaks.values())
            last = ["far", *more][-1]
            subprocess.run(["cmp", file, site.home / last / "store/lhd/large"], check=True)
            shutil.rmtree(site.home)
    for name, runs in times.items():
        yield Figure(f"over {name}", median(runs), "s", note=", ".join(f"{t:.1f}" for t in runs))
    one, two = map(median, times.values())
    yield Figure("two links to one", two / one, "x", at_most=1.15)
    yield Figure("two links to the time of the bytes on one", two / (8 * size / 1e9), "x")
    yield Figure("memory of the largest engine", memory / 1e6, "MB", at_most=512)
