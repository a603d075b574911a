"""The nightly DAG on a real scheduler, against the time that the link alone needs."""

import os
import time
from collections.abc import Iterator
from datetime import datetime
from typing import Any
from unittest import mock

from bench import deployment as deploy
from bench.link import Network, Shape
from bench.registry import Run, case
from bench.results import Figure
from shotrelay.embedded import airflow

_RATE_BPS = 1e9
_RTT_MS = 250
_VOLUMES = 30
_FILES_IN_A_VOLUME = 200
_MEAN_SIZE = 5_000_000


@case("dag", programs=("minio", "sshd"))
def dag(run: Run) -> Iterator[Figure]:
    """A whole run of the sync DAG from S3: 30 volumes of 1 GB at 1 Gbps.

    The run is timed from queued to finished. The link is idle while the source is scanned and
    planned, and while the last volume is published.
    """
    volumes = max(1, round(_VOLUMES * run.scale))
    size = volumes * deploy.write_files(run.memory / "files", _FILES_IN_A_VOLUME, _MEAN_SIZE)
    with Network() as network:
        link = network.link(network.site("near"), network.site("far"), Shape(_RTT_MS))
        with (
            deploy.deployment(link, run) as site,
            deploy.s3_server(link.near, run.disk / "s3"),
        ):
            for number in range(volumes):
                deploy.upload(link.near, run.memory / "files", f"{number:02}/")
            source = {"layout": "plain", "volume_size": "1GB", "schedule": "manual"}
            path = site.configure(deploy.S3_SOURCE | source, _RATE_BPS)
            with (
                deploy.inside(link.near),
                mock.patch.dict(os.environ, deploy.S3_ENV),
                airflow.run(path) as running,
            ):
                os.sync()
                finished = _run(running)
                deploy.keep_logs(running.home / "logs", "dag")
            (coverage,) = site.shotrelay("status")[0]["coverage"]
    if finished["state"] != "success" or coverage["verified_bytes"] != size:
        raise RuntimeError(f"the run ended as {finished['state']}, with {coverage}")
    start, end = (datetime.fromisoformat(finished[key]) for key in ("queued_at", "end_date"))
    seconds, alone = (end - start).total_seconds(), 8 * size / _RATE_BPS
    note = f"{seconds:.0f} s against {alone:.0f} s"
    yield Figure("the sync DAG to the link's time alone", seconds / alone, "x", None, 1.1, note)


def _run(running: airflow.Airflow) -> Any:
    runs = "/dags/lhd_sync/dagRuns"
    run = running.api("POST", runs, json={"logical_date": None})
    while run["state"] not in ("success", "failed"):
        time.sleep(5)
        running.check()
        run = running.api("GET", f"{runs}/{run['dag_run_id']}")
    return run
