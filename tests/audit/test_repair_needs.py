"""A repair brings all that it takes, from wherever good bytes are left."""

import pytest

from tests.support.pulses import pulse
from tests.support.world import flip, read, write

pytestmark = pytest.mark.slow


def adopted(world, files, key, layout):
    """No rule wants the source at far, which has one of its files."""
    world.site("rec")
    world.site("far")
    world.link("rec", "far")
    source = world.directory("rec", ["rec"], files, layout=layout)
    write(world.store("far"), {key: files[key]})
    world.run("sync")
    world.run("adopt", "lhd", "--site", "far", status=None)
    flip(world.store("far") / key, 0)
    return source


@pytest.mark.parametrize("command", [("sync",), ("audit", "far", "--repair", "--yes")])
def test_a_damaged_file_of_a_whole_shot_brings_that_shot_alone(world, command):
    adopted(world, pulse(7) | pulse(8), min(pulse(7)), "imas")
    world.run("audit", "far", "--yes", "--repair" if "audit" in command else "--full", status=None)

    world.run(*command)

    assert read(world.store("far")) == pulse(7)
    assert world.sql("SELECT code FROM problem") == []


def test_a_damaged_older_revision_is_repaired_with_the_newer_one_once(world):
    source = adopted(world, {"a": b"old", "b": b"other"}, "a", "plain")
    write(source, {"a": b"newer"})
    world.run("sync")

    assert world.json("audit", "far", "--repair", "--yes")["repaired"] == ["a"]

    write(source, {"a": b"the newest"})
    world.run("sync")
    assert read(world.store("far")) == {"a": b"newer"}


def test_a_lost_file_is_taken_from_an_image_that_is_damaged_elsewhere(world):
    world.site("rec", store_format="volumes")
    files = {f"f{n}": b"synthetic %d" % n for n in range(12)}
    source = world.directory("rec", ["rec"], files, layout="plain")
    world.run("sync")
    (source / "f0").unlink()
    world.run("sync")
    (image,) = world.store("rec").rglob("*.erofs")
    flip(image, 1024)

    assert sorted(world.json("audit", "rec", "--repair", "--yes")["repaired"]) == sorted(files)

    (path,) = world.json("locate", "lhd", "--key", "f0")["files"][0]["paths"].values()
    assert path != str(image)
    assert files["f0"] in read(world.store("rec"))[path.removeprefix(f"{world.store('rec')}/")]
