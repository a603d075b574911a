"""Kills during evictions, moves and restores. No last copy may go, and what went stays gone."""

import itertools
import shutil
import time

import pytest

from shotrelay.embedded.postgres import Postgres
from tests.support.world import read

pytestmark = pytest.mark.slow

STRUCK = (
    "verify",
    "claim",
    "records_write_rules",
    "remove_copies",
    "remove_superseded",
    "restore",
    "publish",
)
VICTIMS = ("cli", "cli", "agent", "agent", "postgres")


def storm(rig, stores, shots, enough):
    """Returns the number of kills."""
    rig.lay_out(*stores, rate="400Mbps", own_postgres=True, every=3600)
    source, kills = "iter" if shots else "lhd", 0
    if shots:
        rig.source({}, "iter", layout="imas", marker="DONE")
    else:
        rig.source(rig.files(12, 30_000))
    rig.world.settings["sources"][source]["replicate_to"] = []
    for number in (1, 2) * shots:
        rig.put_shot(number, 30_000)

    def contents(site):
        return b"".join(read(rig.store(site)).values())

    def versions():
        every = rig.witness.versions[source].values()
        return [data for some in every for data in some if len(data) > 100]

    def insist(*command):
        """Runs it until one run is left in peace."""
        nonlocal kills
        while True:
            run = rig.start(*command)
            call = not enough(kills) and run.until_any(
                lambda call: (
                    call.op in STRUCK and call.phase != "progress" and rig.chance.random() < 0.12
                )
            )
            if not call:
                return run.finish()
            found = rig.find(rig.chance.choice(VICTIMS), call.site)
            run.let_go()
            time.sleep(rig.chance.uniform(0, 0.01))
            kills += any([process.signal() for process in found])  # noqa: C419
            run.finish(None)
            rig.witness.testify()
            both = contents("rec") + contents("nii")
            assert all(data in both for data in versions())

    with Postgres(rig.root / "state"):
        rig.run("backfill", source, "--to", "rec")
        for turn, (sender, receiver) in enumerate(
            itertools.cycle([("rec", "nii"), ("nii", "rec")])
        ):
            if shots:
                rig.put_shot(1, 31_000 + turn)
            else:
                rig.put({min(rig.witness.versions[source]): rig.chance.randbytes(31_000 + turn)})
            rig.run("sync", "--yes")
            insist("move", source, "--from", sender, "--to", receiver, "--yes")
            rig.run("backfill", source, "--to", sender)
            insist("evict", source, "--site", sender, "--min-copies", "1", "--yes")
            top = rig.root / f"{source}-source"
            had = read(top)
            shutil.rmtree(top)
            insist("restore", source, "--from", receiver, "--yes")

            assert read(top) == had
            assert rig.run("sync", "--json").json["volumes"] == 0
            left, there = contents(sender), contents(receiver)
            assert all(data in there and data not in left for data in versions())
            rig.assert_audits_clean()
            if enough(kills):
                break
    return kills


def test_a_few_kills(rig):
    assert storm(rig, ["rec", ("nii", "volumes")], False, lambda kills: kills >= 6) >= 6


@pytest.mark.long
@pytest.mark.timeout(0)
@pytest.mark.parametrize("shots", [False, True])
def test_random_kills_of_removals(new_rig, shots, pytestconfig, capsys):
    wanted = pytestconfig.getoption("kills") // 2
    with new_rig(f"removals {shots}") as rig:
        kills = storm(rig, ["rec", ("nii", "volumes")], shots, lambda kills: kills >= wanted)
    with capsys.disabled():
        print(f"\nkills: {kills}")
    assert kills >= wanted
