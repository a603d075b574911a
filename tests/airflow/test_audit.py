"""`shotrelay_audit` on a real scheduler."""

import shutil

from tests.support.deployment import ENDED
from tests.support.world import eventually, flip, read, shots

ARCHIVE = shots(range(6))
DAG = "shotrelay_audit"


def configure(world, s3):
    world.settings["audit"] = {"schedule": "manual"}
    for site in ("worn", "sound"):
        world.site(site)
        world.directory(site, [site], ARCHIVE, name=site, schedule="manual")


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
