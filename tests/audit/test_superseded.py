"""What a store has replaced is audited like the rest."""

import shutil

import pytest

from tests.support import stores
from tests.support.world import flip, read, shots, write

pytestmark = pytest.mark.slow

OLD = shots(range(948600, 948606))
KEY = min(OLD)
KINDS = ["files", "volumes", "s3 files"]


def revised(world, request, kind):
    store = stores.configure(world, request, kind)
    source = world.directory("rec", ["rec"], OLD)
    world.run("sync")
    write(source, {KEY: b"n" * 2000})
    world.run("sync")
    (path,) = (path for path, data in store.contents().items() if OLD[KEY] in data)
    return store, path


def lost(world, *flags, status):
    return world.json("audit", "rec", *flags, status=status)["superseded"]


@pytest.mark.parametrize("kind", KINDS)
def test_rot_in_a_replaced_revision_stands_until_it_is_restored(world, request, kind):
    store, path = revised(world, request, kind)
    assert lost(world, status=0) == []
    good = store.contents()[path]
    store.flip(path, good.index(OLD[KEY]) + 5)

    assert lost(world, "--repair", status=1) == [KEY]
    # The slice now has only the other volume.
    world.settings["audit"] = {"min_slice": "1B"}
    world.sql("UPDATE reading SET read_at = now() - replica_id * interval '1 hour'")
    assert lost(world, status=1) == [KEY]
    assert world.sql("SELECT code, key FROM problem") == [("superseded", KEY.encode())]
    assert world.sql("SELECT * FROM exception") == []

    store.put(path, good)
    assert lost(world, status=0) == []


def test_its_loss_shows_without_reading_and_can_be_acknowledged(world, request):
    store, path = revised(world, request, "files")
    world.run("audit", "rec")
    world.settings["audit"] = {"min_slice": "1B"}
    world.sql("UPDATE reading SET read_at = now() - replica_id * interval '1 hour'")
    store.remove(path)

    assert lost(world, status=1) == [KEY]
    assert world.json("audit", "--store", store.top, status=None)["superseded"] == [KEY]
    ((handle,),) = world.sql("SELECT handle FROM problem")
    world.run("problems", "acknowledge", handle, "--reason", "It is of no use", "--until", "30d")
    assert lost(world, status=0) == [KEY]


def test_damaged_and_identical_copies_are_not_expected_there(world, request):
    store = stores.configure(world, request, "files")
    source = world.directory("rec", ["rec"], OLD)
    world.run("sync")
    repaired, replaced, touched = sorted(OLD)[:3]
    for key in (repaired, replaced):
        store.flip(f"lhd/{key}", 7)
    world.run("audit", "rec", "--full", status=1)
    write(source, {replaced: b"r" * 2001})
    world.run("sync")
    write(source, {repaired: b"n" * 2000, touched: OLD[touched]})
    world.run("sync")

    assert len(store.paths("/superseded/")) == 3
    assert world.json("audit", "rec", "--full")["findings"] == []


def test_a_new_volume_is_read_before_those_that_were_read_long_ago(world):
    world.site("rec")
    source = world.directory("rec", ["rec"], OLD)
    world.run("sync")
    world.run("audit", "rec")
    world.sql("UPDATE reading SET read_at = now() - interval '30 days'")
    world.settings["audit"] = {"min_slice": "1B"}
    new = shots([948700])
    write(source, new)
    world.run("sync")
    (world.store("rec") / min(new)).write_bytes(bytes(2000))

    assert world.json("audit", "rec", status=1)["corrupt"] == [min(new)]


def test_a_rebuilt_catalog_still_expects_it(world, request):
    store, path = revised(world, request, "files")
    world.sql("TRUNCATE source, site, revision, member CASCADE")
    world.run("catalog", "rebuild")
    assert lost(world, status=0) == []

    store.remove(path)
    assert lost(world, status=1) == [KEY]


def test_a_file_that_its_shot_has_dropped_is_expected_too(world):
    world.site("rec")
    run = "iter/3/105027/1"
    files = {f"{run}/{name}": name.encode() for name in ("master.h5", "dropped.h5")}
    source = world.directory("rec", ["rec"], files, layout="imas", settle="0s")
    world.run("sync")
    (source / run / "dropped.h5").unlink()
    write(source, {f"{run}/master.h5": b"a longer master"})
    world.run("sync", "--yes")
    assert lost(world, status=0) == []

    for path in (world.root / "rec/store/.shotrelay/superseded").rglob("*.h5"):
        path.unlink()
    assert lost(world, status=1) == sorted(files)


def lose_a_displaced_file(world):
    """`a/b` has left the source, is damaged at far, and is only in superseded/ at rec."""
    world.site("rec")
    world.site("far", store_format="volumes")
    world.link("rec", "far")
    files = {"a/b": b"the last copy", "c": b"other"}
    source = world.directory("rec", ["rec", "far"], files, layout="plain")
    world.run("sync")
    shutil.rmtree(source / "a")
    write(source, {"a": b"a file now"})
    world.run("sync", "--yes")
    (image,) = (i for i in world.store("far").rglob("*.erofs") if files["a/b"] in i.read_bytes())
    image.chmod(0o644)
    flip(image, image.read_bytes().index(files["a/b"]))
    (kept,) = (world.root / "rec/store/.shotrelay/superseded").glob("lhd/*/replaced/a/b")
    return kept


def test_a_repair_takes_the_last_copy_from_there(world):
    lose_a_displaced_file(world)

    assert world.json("audit", "far", "--full", "--repair", "--yes")["repaired"] == ["a/b"]

    assert any(b"the last copy" in image for image in read(world.store("far")).values())
    assert world.json("sync")["problems"] == []
    world.run("audit", "far", "--full")


def test_a_repair_takes_no_rotten_copy_from_there(world):
    flip(lose_a_displaced_file(world), 0)

    world.run("audit", "far", "--full", "--repair", "--yes", status=1)

    codes = {(one["code"], one["key"]) for one in world.json("sync", status=1)["problems"]}
    assert ("no_good_copy", "a/b") in codes
