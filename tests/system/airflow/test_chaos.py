"""A running task is killed, and then cleared. tests/chaos/test_airflow.py has the long faults."""

import os

import pytest

from tests.support.airflow_tasks import ended, task_process
from tests.support.world import eventually, landed_bytes, read, write

pytestmark = pytest.mark.slow

SIZE = 30_000_000


def configure(world, s3):
    world.site("shaken")
    world.link("tokyo", "shaken", rate="2Mbps")
    world.directory("tokyo", ["shaken"], name="shaken", schedule="manual")


def test_a_killed_and_a_cleared_task_stop_their_work_and_the_next_try_resumes(deployment):
    world, dag = deployment.world, "shaken_deliver"
    write(world.root / "shaken-source", files := {"big": os.urandom(SIZE)})
    run = deployment.trigger("shaken_sync")

    def at_work():
        """The task's process and its agents, once it has brought the transfer on."""
        before = landed_bytes(world, "shaken")
        eventually(lambda: landed_bytes(world, "shaken") > before + 2**18, 300)
        task = task_process(deployment, dag, delivery(), "transfer")
        return [task, *task.children()]

    def delivery():
        return next(run for run in deployment.runs(dag) if run.endswith("_at_shaken"))

    killed = at_work()
    assert len(killed) == 3
    killed[0].kill()
    eventually(lambda: all(map(ended, killed)))

    cleared = at_work()
    next(link for link in world.settings["links"] if link["to"] == "shaken")["rate"] = "1Gbps"
    world.save()
    assert world.json("status", "shaken", status=1)["coverage"][0]["verified_files"] == 0
    arrived = landed_bytes(world, "shaken")
    which = {"dag_run_id": delivery(), "task_ids": ["transfer"], "only_failed": False}
    clear = f"/dags/{dag}/clearTaskInstances"
    deployment.airflow.api("POST", clear, json=which | {"dry_run": False})
    # At the old rate they would have work for two minutes.
    eventually(lambda: all(map(ended, cleared)), seconds=60)

    assert deployment.finish("shaken", run) == "success"
    assert read(world.store("shaken", "shaken")) == files
    assert deployment.tasks(dag, delivery())["transfer"]["try_number"] == 3
    ((sent, size),) = world.sql(
        "SELECT sent_bytes, image_size FROM replica JOIN volume ON volume.id = volume_id "
        "WHERE site = 'shaken'"
    )
    assert sent <= size - arrived + 2**18
    assert list(world.spool("shaken").glob("[!.]*")) == []
