"""`<source>_live` on a real scheduler."""

import pytest

from tests.support.pulses import MARKER, folder, mark, pulse
from tests.support.world import assert_same_tree, eventually, write
from tests.system.airflow.browser import Server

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


def test_a_pulse_goes_ahead_in_one_run_and_the_page_shows_it(deployment):
    world, source = deployment.world, deployment.world.root / "iter-source"
    for size in (500_000, 1_000_000, 1_500_000):
        write(source, {key: data[:size] for key, data in pulse(8, 1_500_000).items()})
        there = "SELECT 1 FROM draft_copy HAVING sum(size) = :size"
        eventually(lambda: world.sql(there, size=3 * size), every=0.5)  # noqa: B023

    with Server(deployment.airflow.url, deployment.airflow.password).client("admin") as client:
        page = client.get("parts/transfers").text
    assert "Under way" in page
    assert "4.5 MB of 4.5 MB sent ahead, not verified" in page
    assert not (world.store("rec", "iter") / folder(8)).exists()

    mark(source, 8)
    eventually((world.store("rec", "iter") / folder(8)).exists, every=0.5)

    assert_same_tree(source, world.store("rec", "iter"))
    assert world.sql("SELECT max(reused_bytes) FROM volume WHERE source = 'iter'") == [(4_500_000,)]
    assert len(deployment.runs("iter_drafts")) == 1
