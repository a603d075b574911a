"""`<source>_live` on a real scheduler."""

import pytest

from tests.support.pulses import MARKER, mark, pulse
from tests.support.world import assert_same_tree, eventually, write

pytestmark = pytest.mark.slow


def configure(world, s3):
    keys = {"layout": "imas", "live": True, "marker": MARKER, "schedule": "manual"}
    world.directory("tokyo", ["rec"], name="iter", deadline="1h", **keys)
    # Its watcher logs in with Airflow's connection.
    world.directory("rec", ["rec"], name="tardy", deadline="1ms", **keys)


def test_a_marker_starts_a_run_in_its_own_pool_and_a_missed_deadline_fails_it(deployment):
    world, ends = deployment.world, {}
    for name in ("iter", "tardy"):
        write(world.root / f"{name}-source", pulse(7))
        eventually(lambda: world.sql("SELECT 1 FROM shot WHERE source = :name", name=name))  # noqa: B023
        assert deployment.runs(f"{name}_live") == {}
        mark(world.root / f"{name}-source", 7)

    for name in ("iter", "tardy"):
        run = min(eventually(lambda: deployment.runs(f"{name}_live"), every=1))  # noqa: B023
        ends[name] = deployment.finish(name, run, "live"), deployment.states(f"{name}_live", run)
        assert_same_tree(world.root / f"{name}-source", world.store("rec", name))

    green = dict.fromkeys(("plan", "deliver", "report", "deadline"), "success")
    assert ends == {"iter": ("success", green), "tardy": ("failed", green | {"deadline": "failed"})}
    assert "missed its deadline" in world.run("status", "tardy", status=None).out
    delivery = min(deployment.runs("iter_live_deliver"))
    tasks = deployment.tasks("iter_live_deliver", delivery).values()
    assert {task["pool"] for task in tasks} == {"shotrelay_live"}
    pools = deployment.airflow.api("GET", "/pools")["pools"]
    assert sum(pool["slots"] for pool in pools) <= int(
        deployment.airflow.env["AIRFLOW__CORE__PARALLELISM"]
    )
