"""Old runs and logs are removed, but never those of a run that is still going."""

import os
import time
from datetime import UTC, datetime, timedelta

import psycopg
import pytest

from shotrelay.embedded import housekeeping
from tests.support.world import eventually

pytestmark = pytest.mark.slow
YEAR = timedelta(days=365)


def configure(world, s3):
    for name in ("aged", "lasting"):
        world.directory("tokyo", [], {"a": b"a"}, name=name, schedule="manual")


def test_only_old_runs_that_have_ended_go(deployment):
    env, logs = deployment.airflow.env, deployment.airflow.home / "logs"
    runs = [(dag, deployment.trigger(dag)) for dag in ("aged_sync", "aged_sync", "lasting_sync")]
    for dag, run in runs:
        eventually(lambda dag=dag, run=run: deployment.runs(dag)[run] == "success", 300, 1)
    old, new, lasting = runs
    deployment.airflow.api("PATCH", "/dags/lasting_sync", json={"is_paused": True})
    url = env["AIRFLOW__DATABASE__SQL_ALCHEMY_CONN"].replace("+psycopg", "")
    with psycopg.connect(url) as db:
        for dag, run in (old, lasting):
            for table in ("dag_run", "task_instance"):
                query = f"UPDATE {table} SET start_date = start_date - %s"
                db.execute(f"{query} WHERE (dag_id, run_id) = (%s, %s)", [YEAR, dag, run])
            for path in (logs / f"dag_id={dag}/run_id={run}").rglob("*"):
                os.utime(path, (time.time() - YEAR.total_seconds(),) * 2)
        # Without a last task that has ended, the scheduler leaves it running.
        db.execute("UPDATE task_instance SET state = NULL WHERE dag_id = 'lasting_sync'")
        db.execute("UPDATE dag_run SET state = 'running' WHERE dag_id = 'lasting_sync'")

    housekeeping.clean(env, datetime.now(UTC) - timedelta(days=90))

    assert list(deployment.runs("aged_sync")) == [new[1]]
    assert deployment.runs("lasting_sync") == {lasting[1]: "running"}
    assert os.listdir(logs / "dag_id=aged_sync") == [f"run_id={new[1]}"]
    assert deployment.log(*lasting, "scan")
    with psycopg.connect(url) as db:
        db.execute("UPDATE dag_run SET state = 'failed' WHERE dag_id = 'lasting_sync'")
    housekeeping.clean(env, datetime.now(UTC) - timedelta(days=90))
    assert deployment.runs("lasting_sync") == {}
