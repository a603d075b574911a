"""Two nodes at each end of one link, and what the death of one costs.

The node loses its spool and its engine a third of the way through.
"""

import os
import shutil
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from typing import Any

import psutil
import tomli_w

from bench import deployment as deploy
from bench import usage
from bench.link import Network, Shape
from bench.registry import Run, case
from bench.results import Figure

_RATE_BPS = 0.4e9
_SHAPE = Shape(rtt_ms=200, rate_bps=2e9)
_VOLUMES = 20
_VOLUME_SIZE = 200_000_000
_MEAN_SIZE = 5_000_000
_WINDOW_SECONDS = 3
_SAMPLE_SECONDS = 0.1
_CHATTER = 1_000_000
"""More bytes than the logins and the commands take."""


@case("nodes", programs=("sshd",))
def nodes(run: Run) -> Iterator[Figure]:
    """20 volumes at 0.4 Gbps between two nodes a side, and again while a receiving node dies."""
    size = deploy.write_files(
        run.memory / "source",
        int(0.98 * _VOLUMES * run.scale * _VOLUME_SIZE / _MEAN_SIZE),
        _MEAN_SIZE,
    )
    times = []
    with Network() as network, ExitStack() as stack:
        link = network.link(network.site("near"), network.site("far"), _SHAPE)
        site = stack.enter_context(deploy.deployment(link, run))
        near = stack.enter_context(deploy.ssh_server(link.near, link.near_address, run.disk / "n"))
        for name, dies in (("all nodes", False), ("a node dying", True)):
            _configure(site, near, run)
            with ThreadPoolExecutor(1) as pool:
                sync = pool.submit(site.shotrelay, "sync")
                samples = [(time.monotonic(), usage.received_bytes(link))]
                while not sync.done():
                    time.sleep(_SAMPLE_SECONDS)
                    samples.append((time.monotonic(), usage.received_bytes(link)))
                    if dies and samples[-1][1] - samples[0][1] > size / 3:
                        dies = False
                        _kill_second_receiver(site)
            report, seconds = sync.result()
            shutil.rmtree(site.home)
            times.append(seconds)
            rates = _rates(samples)
            sent = f"{(samples[-1][1] - samples[0][1]) / size:.2f} times the data crossed"
            yield Figure(f"with {name}", seconds, "s", note=f"{report['volumes']} volumes, {sent}")
            yield Figure(f"highest 3 s to the rate, with {name}", rates[-1], "x", at_most=1.05)
            yield Figure(f"median 3 s to the rate, with {name}", rates[len(rates) // 2], "x", 0.9)
    yield Figure("what the death costs", times[1] - times[0], "s")


def _configure(site: deploy.Deployment, near: deploy.SshServer, run: Run) -> None:
    """A site's two nodes are two names for one SSH server, each with its own spool and engine."""
    site.home.mkdir()
    hosts, sites = "", dict[str, Any]()
    for name, server in (("near", near), ("far", site.far)):
        hosts += f"Host {name}-*\nHostName {server.address}\n"
        sites[name] = server.site() | {
            "ssh": [f"root@{name}-{number}" for number in (1, 2)],
            "spool": [f"{site.spools}/{name}-{number}" for number in (1, 2)],
            "ssh_config": str(site.home / "ssh_config"),
        }
    sites["far"]["store"] = f"{site.home}/store"
    source = {"url": f"{run.memory}/source", "origin": "near", "replicate_to": ["far"]}
    settings = {
        "state_dir": str(site.state),
        "sources": {"lhd": source | {"layout": "lhd", "volume_size": f"{_VOLUME_SIZE}B"}},
        "sites": sites,
        "links": [{"from": "near", "to": "far", "rate": f"{_RATE_BPS:.0f}bps"}],
    }
    shutil.rmtree(site.state, ignore_errors=True)
    (site.home / "ssh_config").write_text(hosts)
    (site.home / "shotrelay.toml").write_text(tomli_w.dumps(settings))
    site.shotrelay("doctor")
    os.sync()


def _kill_second_receiver(site: deploy.Deployment) -> None:
    """Its disk goes, and its engine with it. Nothing can be written there any more."""
    spool = site.spools / "far-2"
    spool.rename(site.spools / "dead")
    spool.touch()
    for process in psutil.process_iter(["cmdline"]):
        if (process.info["cmdline"] or [])[-2:] == ["engine", str(spool)]:
            with suppress(psutil.NoSuchProcess):
                process.kill()


def _rates(samples: list[tuple[float, int]]) -> list[float]:
    """Over each window from the first data to the last, as shares of the set rate, rising."""
    first, last = samples[0][1] + _CHATTER, samples[-1][1] - _CHATTER
    busy = [sample for sample in samples if first < sample[1] < last]
    apart = min(int(_WINDOW_SECONDS / _SAMPLE_SECONDS), len(busy) - 1)
    windows = zip(busy, busy[apart:], strict=False)
    return sorted(8 * (b - a) / (end - start) / _RATE_BPS for (start, a), (end, b) in windows)
