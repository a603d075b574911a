"""`doctor` takes one real file to each store."""

import os

import pytest

from tests.support.world import eventually, read, shots, write


def checks(world, status=0):
    return {check["subject"]: check for check in world.json("doctor", status=status)["checks"]}


def chain(world, **rec):
    world.site("tokyo", store=False)
    world.site("rec", **rec)
    world.site("nii", store_format="volumes")
    world.link("tokyo", "rec")
    world.link("rec", "nii")


@pytest.mark.parametrize(
    ("rec", "engine"),
    [
        ({}, {}),
        ({"direct": False}, {}),
        ({}, {"engine": "command", "command": ["cp", "{source}", "{target}"]}),
    ],
)
def test_a_file_reaches_each_store_and_nothing_stays(world, s3, rec, engine):
    chain(world, **rec)
    world.settings["links"][1] |= engine
    world.bucket(s3, "tokyo", ["rec", "nii"], shots([150]))
    world.directory("rec", ["rec", "nii"], {"b": b"b"}, name="own", layout="plain")

    found = checks(world)

    for subject in ("lhd at rec", "lhd at nii", "own at rec", "own at nii"):
        assert "was verified" in found[f"sample of {subject}"]["detail"]
    assert "campaign 26, shot 150, diagnostic FIR1" in found["source lhd"]["detail"]
    assert [os.listdir(world.root / site) for site in ("rec", "nii")] == [["spool"]] * 2
    assert world.spooled() == []


def test_a_store_in_use_stays_as_it_is(world):
    chain(world)
    source = world.directory("tokyo", ["rec"], shots([150]))
    world.run("sync")
    write(source, shots([1], 10))
    before = read(world.root / "rec/store")

    assert "-1-1.zip (10 B) was verified" in checks(world)["sample of lhd at rec"]["detail"]

    assert read(world.root / "rec/store") == before
    assert "sample of lhd at nii" not in checks(world)


def test_a_scratch_folder_of_somebody_else_stays(world):
    world.site("rec")
    world.directory("rec", ["rec"], shots([150]))
    write(world.root / "rec", {".scratch-mine/work": b"mine"})

    checks(world)

    assert read(world.root / "rec/.scratch-mine") == {"work": b"mine"}


def test_a_sample_keeps_an_embargo(world):
    chain(world)
    world.directory("tokyo", ["rec", "nii"], shots([150]))
    world.settings["embargoes"] = [{"source": "lhd", "sites": ["rec"]}]

    found = checks(world)

    assert found["sample of lhd at rec"]["status"] == "ok"
    assert "an embargo" in found["sample of lhd at nii"]["detail"]


def test_a_group_that_a_source_cannot_get_is_found(world):
    chain(world)
    world.directory("tokyo", ["rec"], shots([150]), store_group="no-such-group")

    assert "no group no-such-group" in checks(world, 1)["sample of lhd at rec"]["detail"]


def test_a_layout_that_misreads_the_keys_shows(world):
    world.site("rec")
    files = {f"codes/efit01/00/00/18/57/efit01_{shot}.datafile": b"x" for shot in (185704, 185705)}
    world.directory("rec", ["rec"], files, layout="imas")

    said = checks(world)["source lhd"]["detail"]

    assert "shot 0" in said and "The layout mdsplus may fit better" in said


def test_an_archived_object_is_passed_over_and_a_paused_site_is_spared(world, s3):
    chain(world)
    world.bucket(s3, "tokyo", ["rec", "nii"], shots([150]))
    s3.client.put_object(Bucket=s3.bucket, Key="README", Body=b"x", StorageClass="GLACIER")
    world.run("pause", "nii")

    found = checks(world)

    assert "was verified" in found["sample of lhd at rec"]["detail"]
    assert found["sample of lhd at nii"]["detail"] == "it is paused"


@pytest.mark.slow
def test_a_doctor_that_is_killed_leaves_nothing(world):
    world.pair(rate="20Mbps")
    world.directory("tokyo", ["rec"], {"large": os.urandom(20 * 10**6)})
    doctor = world.start("doctor")
    eventually(lambda: len(world.spooled()) == 2 and list(world.root.glob("rec/.scratch-*/store")))

    doctor.kill()

    doctor.wait()
    eventually(lambda: not world.spooled() and os.listdir(world.root / "rec") == ["spool"], 30)
