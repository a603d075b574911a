"""`shotrelay_audit` on a real scheduler."""

import shutil

import pytest

from tests.support.deployment import ENDED
from tests.support.world import eventually, flip, read, shots

pytestmark = pytest.mark.slow

ARCHIVE = shots(range(6))
DAG = "shotrelay_audit"


def configure(world, s3):
    world.settings["audit"] = {"schedule": "manual"}
    for site in ("worn", "sound", "doubted", "resting"):
        world.site(site)
        world.directory(site, [site], ARCHIVE, name=site, schedule="manual")
    world.site("narrow", spool_size="1MiB", direct=False)
    world.directory("narrow", ["narrow"], {"big": bytes(2_000_000)}, "narrow", schedule="manual")


def test_a_large_loss_is_approved_and_repaired_while_a_sound_store_just_passes(deployment):
    world = deployment.world
    for source in ("worn", "sound"):
        world.run("sync", source)
    copy = world.store("worn", "worn")
    shutil.rmtree(copy / "2025-26th/FIR1")
    flip(copy / min(ARCHIVE), 0)

    run = deployment.trigger(DAG, sites=["worn", "sound"], full=True)
    assert "6 of the 12 files" in deployment.answer(DAG, run, "audit_worn.approve", "Approve")
    eventually(lambda: deployment.runs(DAG)[run] in ENDED, seconds=400, every=1)

    states = deployment.states(DAG, run)
    assert deployment.runs(DAG)[run] == "success", states
    assert {task for task, state in states.items() if state == "success"} == {
        "choose",
        "audit_sound.audit",
        *(
            f"audit_worn.{t}"
            for t in ("audit", "approve", "repair", "deliver", "report", "conclude")
        ),
    }
    assert read(copy) == ARCHIVE
    assert "6 missing, 1 corrupt" in deployment.log(DAG, run, "audit_worn.approve")
    assert "nothing is wrong" in deployment.log(DAG, run, "audit_sound.audit")


def test_a_rejected_loss_is_red_and_moves_nothing_and_a_paused_site_is_left_alone(deployment):
    world = deployment.world
    for site in ("doubted", "resting"):
        world.run("sync", site)
        shutil.rmtree(world.store(site, site) / "2025-26th/FIR1")
    world.run("pause", "resting")

    run = deployment.trigger(DAG, sites=["doubted", "resting"])
    deployment.answer(DAG, run, "audit_doubted.approve", "Reject")
    eventually(lambda: deployment.runs(DAG)[run] in ENDED, seconds=400, every=1)

    states = deployment.states(DAG, run)
    assert (deployment.runs(DAG)[run], states["audit_doubted.approve"]) == ("failed", "failed")
    assert {state for task, state in states.items() if "resting" in task} == {"skipped"}
    for site, blocked in ("doubted", True), ("resting", False):
        status = world.json("status", site, status=None)
        assert len(read(world.store(site, site))) == 6
        assert status["coverage"][0]["verified_files"] == 12
        assert any(problem["blocking"] for problem in status["problems"]) == blocked


def test_an_acknowledged_problem_leaves_the_night_green(deployment):
    world = deployment.world
    (problem,) = world.json("sync", "narrow", status=1)["problems"]
    world.run("problems", "acknowledge", problem["handle"], "--reason", "known", "--until", "14d")

    run, state = deployment.sync("narrow")

    assert state == "success"
    assert "big" in deployment.log("narrow_sync", run, "report")
