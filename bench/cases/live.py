"""Live pulses through Airflow, over a link that a backfill keeps full, and on to a further site.

The delays are the catalog's, from the marker's mtime. The stores are on disk, and the spools and
databases in memory, because one disk can't carry all three sites.
"""

import os
import time
from collections.abc import Iterator
from datetime import datetime
from pathlib import Path
from typing import Any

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
_INTERVAL = 60
_FILES_IN_A_PULSE = 16
_PULSE_SIZE = 2_000_000_000
_LEAD_IN = 30
_MARKER = "DONE"


@case("live", programs=("sshd",))
def live(run: Run) -> Iterator[Figure]:
    """Pulses of 2 GB, one a minute, at 1 Gbps and 200 ms, while a backfill fills the first link."""
    pulses = max(1, round(_PULSES * run.scale))
    entries, past = run.memory / "imasdb", run.memory / "past"
    (entries / "iter/3").mkdir(parents=True)
    seconds = _LEAD_IN + pulses * _INTERVAL
    _write_backfill(past, seconds * _RATE_BPS / 8)
    _write_pulses(run.memory / "pulses", pulses)
    with Network() as network:
        near, far, beyond = map(network.site, ("near", "far", "beyond"))
        first, second = network.link(near, far, _SHAPE), network.link(far, beyond, _SHAPE)
        commands = network.link(near, beyond, _SHAPE)
        with (
            deploy.deployment(first, run) as site,
            deploy.ssh_server(beyond, commands.far_address, run.disk / "sshd2") as ssh,
        ):
            manual = {"origin": "near", "schedule": "manual"}
            iter_ = {"url": str(entries), "layout": "imas", "live": True, "marker": _MARKER}
            iter_ |= manual | {"replicate_to": ["far", "beyond"], "deadline": "2min"}
            path = site.configure(
                manual | {"url": str(past), "replicate_to": [], "volume_size": "1.3GB"},
                _RATE_BPS,
                {"iter": iter_},
                {"spool_size": "6.5GB", "live_spool": "2.5GB"},
                beyond=ssh.site() | {"address": second.far_address},
            )
            # As last night's run has, this finds the sites in order.
            (entries / "README").write_text("Synthetic pulses.")
            site.shotrelay("sync", "iter")
            with deploy.inside(near), airflow.run(path) as running:
                form = {"logical_date": None, "conf": {"to": ["far"]}}
                running.api("POST", "/dags/lhd_backfill/dagRuns", json=form)
                time.sleep(_LEAD_IN)
                before, start = usage.received_bytes(first), time.monotonic()
                psutil.cpu_percent()
                for number in range(1, pulses + 1):
                    pulse = (run.memory / f"pulses/{number}").rename(entries / f"iter/3/{number}")
                    (pulse / "1" / _MARKER).touch()
                    time.sleep(max(0, start + number * _INTERVAL - time.monotonic()))
                    running.check()
                busy = psutil.cpu_percent()
                received = usage.received_bytes(first) - before
                full = 8 * received / (time.monotonic() - start) / _RATE_BPS
                shots = _await_all(site, pulses)
                deploy.keep_logs(running.home / "logs", "live")
    wire = 8 * _PULSE_SIZE / _RATE_BPS
    delays = {(shot["shot"], shot["site"]): shot["delay_s"] for shot in shots}
    direct = [delays[number, "far"] - wire for number in range(1, pulses + 1)]
    relayed = [delays[n, "beyond"] - delays[n, "far"] for n in range(1, pulses + 1)]
    for name, times, most in (
        (f"marker to verified, beyond the wire's {wire:.0f} s: the slowest", direct, 20),
        ("at the relayed site, after that: the slowest", relayed, 15),
    ):
        yield Figure(name, max(times), "s", None, most, ", ".join(f"{t:.1f}" for t in times))
    yield Figure("the first link's use, with the backfill", 100 * full, "%")
    yield Figure("the cores' use", busy, "%")


def _write_backfill(root: Path, size: float) -> None:
    """One synthetic gigabyte, linked under many names."""
    one = deploy.write_files(root / "0", 20, 50_000_000)
    for copy in range(1, int(size // one) + 2):
        (root / str(copy)).mkdir()
        for file in (root / "0").iterdir():
            os.link(file, root / str(copy) / file.name)


def _write_pulses(root: Path, pulses: int) -> None:
    """Ahead of time, so that writing them takes none of the two cores."""
    for number in range(1, pulses + 1):
        deploy.write_files(
            root / f"{number}/1", _FILES_IN_A_PULSE, _PULSE_SIZE // _FILES_IN_A_PULSE
        )


def _await_all(site: deploy.Deployment, pulses: int) -> list[dict[str, Any]]:
    for _ in range(20):
        shots = site.shotrelay("status", "iter", may_fail=True)[0]["shots"]
        if sum(bool(shot["verified_at"]) for shot in shots) == 2 * pulses:
            return shots
        time.sleep(5)
    raise RuntimeError(f"not every pulse arrived by {datetime.now().astimezone()}: {shots}")
