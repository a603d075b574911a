"""What has happened to a store's copies since their receipts were written survives a rebuild."""

from pathlib import Path

import pytest

from tests.support.loss import lose_catalog
from tests.support.world import flip, read, write

SECRET = "secret/file"


@pytest.mark.parametrize("receipt_lost", [False, True])
def test_a_file_whose_name_a_folder_took_is_found_under_its_new_name(world, receipt_lost):
    world.site("rec")
    source = world.directory("rec", ["rec"], {"a": b"a file", "c": b"other"}, layout="plain")
    world.run("sync")
    backup = world.json("catalog", "backup")["path"]
    (source / "a").unlink()
    write(source, {"a/b": b"in a folder"})
    world.run("sync", "--yes")

    world.run("catalog", "restore", backup, "--replace")
    if receipt_lost:
        min(world.root.glob("rec/store/.shotrelay/receipts/lhd/*")).unlink()
    world.run("catalog", "rebuild", status=None)
    if receipt_lost:
        world.run("audit", "rec", "--full", status=None)

    (file,) = world.json("locate", "lhd", "--key", "a")["files"]
    assert Path(file["paths"]["rec"]).read_bytes() == b"a file"


def test_a_damaged_receipt_becomes_private_since_it_cannot_follow_its_files(world, postgres):
    world.site("rec")
    world.directory("rec", ["rec"], {SECRET: b"secret"}, layout="plain")
    world.run("sync")
    (receipt,) = world.root.glob("rec/store/.shotrelay/receipts/lhd/*")
    flip(receipt, receipt.stat().st_size - 9)
    assert receipt.stat().st_mode & 0o077
    lose_catalog(world, postgres)

    world.run("catalog", "rebuild", status=1)

    assert receipt.stat().st_mode & 0o077 == 0


@pytest.mark.parametrize("restored", [False, True])
def test_a_file_that_was_closed_and_then_left_the_source_stays_closed(world, postgres, restored):
    world.site("rec")
    world.site("far")
    world.link("rec", "far")
    files = {f"f{n}": b"synthetic %d" % n for n in range(30)} | {SECRET: b"closed later"}
    source = world.directory("rec", ["rec", "far"], files, layout="plain")
    world.run("sync")
    backup = world.json("catalog", "backup")["path"]
    (source / "secret").chmod(0o700)
    world.run("sync")
    (source / SECRET).unlink()
    (source / "f1").unlink()
    if restored:
        world.run("catalog", "restore", backup, "--replace")
    else:
        lose_catalog(world, postgres)
    world.run("catalog", "rebuild")
    world.run("sync")
    for key in (SECRET, "f1"):
        (world.store("far") / key).unlink()

    world.run("audit", "far", "--repair")

    assert read(world.store("far")) == files
    modes = [(world.store("far") / key).stat().st_mode & 0o777 for key in (SECRET, "f1")]
    assert modes == [0o600, 0o644]


def test_a_volume_without_a_receipt_is_not_taken_on_a_backups_word(world):
    world.site("rec")
    files = {"old/a": b"moved", "kept": b"stays"}
    source = world.directory("rec", ["rec"], files, layout="plain")
    world.run("sync")
    backup = world.json("catalog", "backup")["path"]
    (receipt,) = (world.root / "rec/store/.shotrelay/receipts/lhd").iterdir()
    (source / "old").rename(source / "new")
    (source / "old").symlink_to("new")
    world.run("sync", "--yes")
    receipt.unlink()

    world.run("catalog", "restore", backup, "--replace")
    world.run("catalog", "rebuild", status=1)

    def sites(key):
        return world.json("locate", "lhd", "--key", key, status=None)["files"][0]["sites"]

    assert (sites("old/a"), sites("kept")) == ([], [])
    world.run("sync", "--yes")
    assert (sites("old/a"), sites("kept")) == ([], ["rec"])
    world.run("audit", "rec", "--full", "--repair")
