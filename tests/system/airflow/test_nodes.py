"""One of a site's nodes dies under Airflow."""

import contextlib
import shutil

import pytest

from tests.support import nodes
from tests.support.world import eventually, read, shots, write

pytestmark = pytest.mark.slow

UNDO = contextlib.ExitStack()
MACHINES = []


def configure(world, s3):
    MACHINES[:] = nodes.spread(world, UNDO, "several")
    world.link("tokyo", "several", rate="1Mbps")
    world.directory("tokyo", ["several"], name="several", schedule="manual", volume_size="2MB")


@pytest.fixture
def doomed(deployment):
    with UNDO:
        yield MACHINES[0]
    # The tests that follow share this Airflow, and must not meet dead nodes or their litter.
    shutil.rmtree(MACHINES[0].spool)
    deployment.world.site("several")
    deployment.world.save()


def test_the_run_and_its_deliveries_stay_green_when_a_node_dies(deployment, doomed):
    world = deployment.world
    write(world.root / "several-source", files := shots(range(2), 1_000_000))
    run = deployment.trigger("several_sync")

    eventually(lambda: list(doomed.spool.glob("*/journal")), 300)
    doomed.die()
    next(link for link in world.settings["links"] if link["to"] == "several")["rate"] = "1Gbps"
    world.save()

    assert deployment.finish("several", run) == "success"
    assert read(world.store("several", "several")) == files
    assert set(deployment.runs("several_deliver").values()) == {"success"}
    (problem,) = world.json("status", "several")["problems"]
    assert (problem["status"], doomed.name in problem["reason"]) == ("noted", True)
