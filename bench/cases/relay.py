"""A backfill over one link and over two, against each other and against their forecasts.

Each has a new catalog, so the forecast has no measured steps to go by.
"""

import os
import shutil
from collections.abc import Iterator

from bench import deployment as deploy
from bench.link import Network, Shape
from bench.registry import Run, case
from bench.results import Figure

_RATE_BPS = 0.5e9
_SHAPE = Shape(rtt_ms=200, rate_bps=1e9)
_VOLUMES = 20
_VOLUME_SIZE = 200_000_000
_MEAN_SIZE = 5_000_000


@case("relay", programs=("sshd",))
def relay(run: Run) -> Iterator[Figure]:
    """20 volumes at 0.5 Gbps over two links, against one, and the dry run's forecast of each."""
    # A little less than would fill them, since files don't fit exactly.
    files = int(0.98 * _VOLUMES * run.scale * _VOLUME_SIZE / _MEAN_SIZE)
    deploy.write_files(run.memory / "source", files, _MEAN_SIZE)
    source = {"url": f"{run.memory}/source", "replicate_to": [], "volume_size": f"{_VOLUME_SIZE}B"}
    times = []
    with Network() as network:
        near, far, beyond = map(network.site, ("near", "far", "beyond"))
        first, second = network.link(near, far, _SHAPE), network.link(far, beyond, _SHAPE)
        commands = network.link(near, beyond, _SHAPE)
        with (
            deploy.deployment(first, run) as site,
            deploy.ssh_server(beyond, commands.far_address, run.disk / "sshd2") as ssh,
        ):
            for name, more in (
                ("one link", {}),
                ("two links", {"beyond": ssh.site() | {"address": second.far_address}}),
            ):
                site.configure(source, _RATE_BPS, **more)
                ask = ("backfill", "lhd", "--to", ",".join(["far", *more]))
                expected = site.shotrelay(*ask, "--dry-run")[0]["seconds"]
                os.sync()
                report, seconds = site.shotrelay(*ask)
                shutil.rmtree(site.home)
                times.append(seconds)
                yield Figure(f"over {name}", seconds, "s", note=f"{report['volumes']} volumes")
                yield Figure(
                    f"forecast to the time over {name}", expected / seconds, "x", 0.85, 1.15
                )
    yield Figure("two links to one", times[1] / times[0], "x", at_most=1.2)
