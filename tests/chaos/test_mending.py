"""Shots that appear at once, audits and repairs, each with kills in it."""

import shutil
import time

import pytest

from tests.support.loss import lose_catalog
from tests.support.world import flip, shots

pytestmark = pytest.mark.slow

long = pytest.mark.long
FILE = 50_000
REPAIR = ("audit", "rec", "--full", "--repair", "--json")


def filled(rig, *stores):
    rig.lay_out(*stores, rate="40Mbps")
    rig.source(files := rig.files(30, FILE))
    rig.run("sync")
    return sorted(files)


@pytest.mark.parametrize(
    ("victim", "phase"),
    [
        ("agent", "sent"),
        pytest.param("cli", "before", marks=long),
        pytest.param("cli", "after", marks=long),
        pytest.param("postgres", "after", marks=long),
    ],
)
def test_a_shot_over_several_volumes_appears_and_is_replaced_whole(rig, victim, phase):
    rig.lay_out(own_postgres=victim == "postgres", every=0.1)
    rig.shot_source(volume_size="250kB")
    for size, last in (200_000, "equilibrium"), (201_000, "summary"):
        rig.put_shot(7, size, ("master", "magnetics", last))
        run = rig.start("sync", "--yes")
        run.until(phase, "reveal")
        time.sleep(rig.chance.uniform(0, 0.01))
        rig.kill(victim, "rec")
        run.finish(status=None)
        rig.settle()

    assert len({call.volume for call in run.calls.values() if call.op == "publish"}) > 1
    rig.assert_audits_clean()


@pytest.mark.parametrize(
    "victim", ["agent", pytest.param("cli", marks=long), pytest.param(None, marks=long)]
)
def test_a_flipped_bit_and_a_lost_file_in_a_store_are_repaired(rig, victim):
    flipped, lost, *_ = filled(rig)
    rig.damage("rec", flipped)
    rig.damage("rec", lost, remove=True)
    run = rig.start(*REPAIR)
    for phase, op in [("after", "audit_read"), ("before", "lay_out"), ("after", "publish")] * bool(
        victim
    ):
        run.until(phase, op)
        if op == "lay_out":
            assert not {flipped, lost} & {key.decode() for _, _, key, *_ in rig.claims()}
        rig.kill(victim, "rec")
        if victim == "cli":
            run = rig.start(*REPAIR)
    run.finish()

    if not victim:
        assert (run.json["corrupt"], run.json["missing"]) == ([flipped], [lost])
    rig.witness.excused.clear()
    rig.assert_whole()
    rig.settle(twice=2 * FILE)
    rig.assert_audits_clean()


@pytest.mark.parametrize("store_format", ["files", pytest.param("volumes", marks=long)])
def test_what_a_killed_audit_found_damaged_is_not_fresh_and_is_read_first(rig, store_format):
    rig.world.settings["audit"] = {"min_slice": "1B"}
    cycles = [shots([n], folder=f"20{n}-{n}th", diagnostics=["FIR1"]) for n in range(10, 20)]
    rig.lay_out(("rec", store_format), rate="40Mbps")
    rig.source({key: content for files in cycles for key, content in files.items()})
    rig.run("sync")
    read = "SELECT campaign FROM volume JOIN replica ON volume_id = volume.id AND site = 'rec' "
    order = [cycle for (cycle,) in rig.world.sql(f"{read} ORDER BY replica.finished_at")]
    ((key, content),) = cycles[int(order[3]) - 10].items()
    rig.witness.excused.add(("rec", key))
    (path,) = (p for p in rig.store().glob("lhd/**/*.*") if content in p.read_bytes())
    flip(path, path.read_bytes().index(content))

    # It reads 8 volumes at once.
    run = rig.start("audit", "rec", "--full")
    run.until("after", "audit_read")
    run.until("before", "audit_read")
    rig.kill("cli")

    fresh = rig.world.sql(f"{read} JOIN reading ON replica_id = replica.id")
    assert {cycle for (cycle,) in fresh} == set(order[:8]) - {order[3]}
    found = rig.run("audit", "rec", "--json", status=1).json
    assert (found["corrupt"], found["read_files"]) == ([key], 1)


@pytest.mark.parametrize("store_format", ["files", pytest.param("volumes", marks=long)])
def test_audit_repair_and_rebuild_work_over_ssh_and_outlive_its_cuts(rig, store_format):
    rig.lay_out(("rec", store_format), rate="40Mbps", ssh=["tokyo", "rec"])
    rig.source(files := rig.files(8, FILE))
    rig.run("sync")
    rig.witness.excused.add(("rec", key := min(files)))
    (path,) = (p for p in rig.store().glob("lhd/**/*.*") if files[key] in p.read_bytes())
    flip(path, path.read_bytes().index(files[key]))

    def despite_a_cut(op, *command):
        run = rig.start(*command)
        call = run.until("before", op)
        rig.ssh["rec"].cut()
        rig.ssh["rec"].mend()
        run.finish()
        assert call.phase == "failed"
        return run.json

    assert despite_a_cut("audit_read", *REPAIR)["repaired"] == [key]
    carried = rig.links["rec"].forth
    lose_catalog(rig.world, rig.servers.postgres)
    despite_a_cut("records_holdings", "catalog", "rebuild", "--json")

    assert rig.run("sync", "--json").json["files"] == 0
    # Only the link's handshakes.
    assert rig.links["rec"].forth < carried + FILE / 2
    assert rig.run("status", "--json").json["coverage"][0]["verified_files"] == len(files)
    rig.assert_audits_clean()


@long
def test_a_flipped_bit_in_a_stored_image_is_repaired(rig):
    keys = filled(rig, ("rec", "volumes"))
    (image,) = rig.store().glob("lhd/*/*")
    rig.witness.excused.add(("rec", keys[0]))
    flip(image, 4100)

    assert rig.run(*REPAIR).json["repaired"] == keys[:1]

    # The old image keeps its bad file, which the catalog no longer counts.
    assert len(rig.claims()) == 30
    (new,) = set(rig.store().glob("lhd/*/*")) - {image}
    assert rig.witness.versions["lhd"][keys[0]][0] in new.read_bytes()
    rig.assert_tidy()


@long
@pytest.mark.parametrize(("wiped", "answer"), [("lhd", "--yes"), ("", "--accept-new-store")])
def test_a_wiped_store_is_filled_again_once_a_person_says_so(rig, wiped, answer):
    filled(rig, "rec", "nii")
    rig.witness.excused.add(("rec", None))
    shutil.rmtree(rig.store() / wiped)
    carried = rig.links["rec"].forth

    refusal = rig.run(*REPAIR, status=1)
    assert answer in refusal.said
    assert rig.links["rec"].forth == carried
    rig.run(*REPAIR, answer)

    rig.witness.excused.clear()
    rig.assert_whole()
    rig.settle(twice=1.1 * rig.needed())
    rig.assert_audits_clean()


@long
@pytest.mark.parametrize("store_format", ["files", "volumes"])
def test_an_audit_finds_no_fault_with_a_publish_that_was_never_recorded(rig, store_format):
    filled(rig, ("rec", store_format))
    rig.put(rig.files(4, FILE + 1, first=128))
    rig.start().until("after", "publish")
    rig.kill("cli")

    rig.assert_audits_clean()
    rig.settle()


@long
def test_the_next_sync_finishes_a_repair_whose_run_was_killed(rig):
    """A second audit finds the files good, and so plans no repair that would take it up."""
    rig.damage("rec", filled(rig)[0])
    rig.start(*REPAIR).until("after", "publish")
    rig.kill("cli")
    rig.run(*REPAIR)

    rig.settle(twice=FILE)
