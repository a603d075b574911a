"""A real scheduler with thousands of volumes planned: does it answer, and is the link kept busy?"""

import os
import statistics
import time
from collections.abc import Iterator
from datetime import UTC, datetime
from pathlib import Path

import psutil
import sqlalchemy as sa

from bench import deployment as deploy
from bench import usage
from bench.link import Network, Shape
from bench.registry import Run, case
from bench.results import Figure
from shotrelay.catalog.models import Replica, State, Volume
from shotrelay.config import load
from shotrelay.embedded import airflow
from shotrelay.embedded.catalog import open_catalog

_VOLUMES = 5000
_RATE_BPS = 0.5e9
_RTT_MS = 200
_FILES_IN_A_VOLUME = 10
_VOLUME_SIZE = 500_000_000
_WINDOW = 600
_STEP = 10
_PROBE_DAG = "/dags/shotrelay_monitor/dagRuns"


@case("backlog", programs=("sshd",))
def backlog(run: Run) -> Iterator[Figure]:
    """Ten minutes of a sync with 5,000 volumes of 500 MB planned, at 0.5 Gbps and 200 ms."""
    _write_source(run.memory / "source")
    with Network() as network:
        link = network.link(network.site("near"), network.site("far"), Shape(_RTT_MS))
        with deploy.deployment(link, run) as site:
            source = {"url": str(run.memory / "source"), "layout": "plain", "schedule": "manual"}
            path = site.configure(source | {"volume_size": f"{_VOLUME_SIZE}B"}, _RATE_BPS)
            with deploy.inside(link.near), airflow.run(path) as running:
                idle = [_probe(running) for _ in range(4)][1:]
                running.api("POST", "/dags/lhd_sync/dagRuns", json={"logical_date": None})
                before = usage.received_bytes(link)
                while usage.received_bytes(link) - before < _VOLUME_SIZE / 10:
                    time.sleep(0.5)
                    running.check()
                psutil.cpu_percent()
                busy, beats = [], []
                marks = [(time.monotonic(), usage.received_bytes(link))]
                for step in range(1, round(_WINDOW * run.scale / _STEP) + 1):
                    beats.append(_heartbeat_age(running))
                    if step % 3 == 1:
                        busy.append(_probe(running))
                    time.sleep(max(0, marks[0][0] + step * _STEP - time.monotonic()))
                    marks.append((time.monotonic(), usage.received_bytes(link)))
                cores = psutil.cpu_percent()
                planned, verified = _count(path)
                deploy.keep_logs(running.home / "logs", "backlog")
    if planned < _VOLUMES:
        raise RuntimeError(f"only {planned} volumes were planned")
    uses = [
        800 * (marks[end][1] - marks[start][1]) / (marks[end][0] - marks[start][0]) / _RATE_BPS
        for start, end in [(0, -1), *((n, n + 1) for n in range(len(marks) - 1))]
    ]
    note = f"{verified} of {planned:,} volumes verified"
    yield Figure("the link's use, headers included", uses[0], "%", 90, note=note)
    yield Figure(f"its use in the worst {_STEP} s", min(uses[1:]), "%")
    note = f"median {statistics.median(busy):.1f}; without the sync {statistics.median(idle):.1f}"
    yield Figure("from triggering another DAG to its task: the slowest", max(busy), "s", note=note)
    yield Figure("the scheduler's heartbeat: the oldest seen", max(beats), "s", None, 30)
    yield Figure("the cores' use", cores, "%")


def _write_source(root: Path) -> None:
    """One volume's synthetic files, linked under many names."""
    root.mkdir()
    for number in range(_FILES_IN_A_VOLUME):
        first = root / f"0000-{number}.zip"
        first.write_bytes(os.urandom(_VOLUME_SIZE // _FILES_IN_A_VOLUME))
        for volume in range(1, _VOLUMES):
            os.link(first, root / f"{volume:04}-{number}.zip")


def _probe(running: airflow.Airflow) -> float:
    """It returns when the run has ended, since that DAG has one run at a time."""
    asked = datetime.now(UTC)
    run = running.api("POST", _PROBE_DAG, json={"logical_date": None})
    while run["state"] not in ("success", "failed"):
        time.sleep(1)
        running.check()
        run = running.api("GET", f"{_PROBE_DAG}/{run['dag_run_id']}")
    task = running.api("GET", f"{_PROBE_DAG}/{run['dag_run_id']}/taskInstances/survey")
    return (datetime.fromisoformat(task["start_date"]) - asked).total_seconds()


def _heartbeat_age(running: airflow.Airflow) -> float:
    beat = running.api("GET", "/monitor/health")["scheduler"]["latest_scheduler_heartbeat"]
    return (datetime.now(UTC) - datetime.fromisoformat(beat)).total_seconds()


def _count(path: Path) -> tuple[int, int]:
    with open_catalog(load(path)) as catalog, catalog.transaction() as db:
        verified = sa.select(sa.func.count()).where(Replica.state == State.VERIFIED)
        planned = sa.select(sa.func.count()).select_from(Volume)
        return db.execute(planned).scalar_one(), db.execute(verified).scalar_one()
