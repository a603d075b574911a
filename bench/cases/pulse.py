"""A pulse that travels while it is written, through Airflow, and on to a further site.

The delays are the catalog's, from the marker's mtime. The stores are on disk, and the source, the
spools and the databases in memory, because one disk can't carry all three sites.
"""

import os
import shutil
import time
from collections.abc import Iterator
from pathlib import Path

import psutil

from bench import deployment as deploy
from bench import usage
from bench.link import Network, Shape
from bench.registry import Run, case
from bench.results import Figure
from shotrelay.embedded import airflow

_RATE_BPS = 1e9
_SHAPE = Shape(rtt_ms=200, rate_bps=2 * _RATE_BPS)
_PULSES = 3
_SECONDS = 60
_SHARE_OF_THE_LINK = 0.8
_FILES = 16
_WRITES_A_SECOND = 5
_LEAD_IN = 20
_MARKER = "DONE"
_SITES = ("far", "beyond")


@case("pulse", programs=("sshd",))
def pulse(run: Run) -> Iterator[Figure]:
    """Pulses that are written for 60 s at 80% of a link of 1 Gbps and 200 ms."""
    entries = run.memory / "imasdb"
    (entries / "iter/3").mkdir(parents=True)
    delays, carried, busy = [], [], []
    with Network() as network:
        near, far, beyond = map(network.site, ("near", *_SITES))
        first, second = network.link(near, far, _SHAPE), network.link(far, beyond, _SHAPE)
        commands = network.link(near, beyond, _SHAPE)
        with (
            deploy.deployment(first, run) as site,
            deploy.ssh_server(beyond, commands.far_address, run.disk / "sshd2") as ssh,
        ):
            path = site.configure(
                {"url": str(entries), "layout": "imas", "schedule": "manual"}
                | {"live": True, "marker": _MARKER, "deadline": "2min"},
                _RATE_BPS,
                every_site={"spool_size": "16GB", "live_spool": "14GB"},
                beyond=ssh.site() | {"address": second.far_address},
            )
            # As last night's run has, this finds the sites in order.
            (entries / "README").write_text("Synthetic pulses.")
            site.shotrelay("sync")
            with deploy.inside(near), airflow.run(path) as running:
                for number in range(1, max(1, round(_PULSES * run.scale)) + 1):
                    time.sleep(_LEAD_IN)
                    before = [usage.received_bytes(link) for link in (first, second)]
                    psutil.cpu_percent()
                    size = _write(entries / f"iter/3/{number}/1")
                    busy.append(psutil.cpu_percent())
                    delays.append(_await(site, number))
                    running.check()
                    after = [usage.received_bytes(link) for link in (first, second)]
                    carried.append(max(b - a for a, b in zip(before, after, strict=True)) / size)
                    shutil.rmtree(entries / f"iter/3/{number}")
                deploy.keep_logs(running.home / "logs", "pulse")
    for name, values, unit, most in (
        ("marker to verified: the slowest", [far for far, _ in delays], "s", 20),
        ("at the relayed site, after that: the slowest", [b - a for a, b in delays], "s", 5),
        ("what a link carried, with all headers, over the size: the most", carried, "x", 1.1),
    ):
        yield Figure(name, max(values), unit, None, most, ", ".join(f"{v:.3g}" for v in values))
    yield Figure("the cores' use while a pulse is written", max(busy), "%")


def _write(folder: Path) -> int:
    """Synthetic files that grow, and get a new header with each write. Returns their bytes."""
    folder.mkdir(parents=True)
    step = int(_SHARE_OF_THE_LINK * _RATE_BPS / 8 / _FILES / _WRITES_A_SECOND)
    noise, writes = memoryview(os.urandom(2 * step)), _SECONDS * _WRITES_A_SECOND
    files = [os.open(folder / f"ids{n}.h5", os.O_CREAT | os.O_WRONLY, 0o644) for n in range(_FILES)]
    start = time.monotonic()
    for count in range(writes):
        for number, file in enumerate(files):
            os.pwrite(file, noise[(count * _FILES + number) * 61 % step :][:step], count * step)
            os.pwrite(file, os.urandom(2048), 0)
        time.sleep(max(0, start + (count + 1) / _WRITES_A_SECOND - time.monotonic()))
    for file in files:
        os.close(file)
    (folder / _MARKER).touch()
    return writes * step * _FILES


def _await(site: deploy.Deployment, number: int) -> list[float]:
    """The delay at each site. Asking takes processor time, so it waits for the files first."""
    last = site.home / f"{_SITES[-1]}/store/lhd/iter/3/{number}/1"
    deadline = time.monotonic() + 180
    while time.monotonic() < deadline:
        time.sleep(3)
        shots = site.shotrelay("status", may_fail=True)[0]["shots"] if last.exists() else []
        found = {s["site"]: s["delay_s"] for s in shots if s["shot"] == number and s["verified_at"]}
        if len(found) == len(_SITES):
            return [found[name] for name in _SITES]
    raise RuntimeError(f"pulse {number} did not arrive")
