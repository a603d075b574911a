"""`shotrelay restore` refills a directory source, and replaces nothing."""

import os
import shutil
import subprocess

import pytest

from tests.reuse.chain import chain
from tests.support import pulses
from tests.support.calls import around
from tests.support.loss import lose_catalog
from tests.support.stores import odd_files
from tests.support.world import assert_same_tree, flip, read, write
from tests.upkeep.sites import KINDS, NEW, OLD, star

KEY = min(OLD)


def looks(root):
    """Each path's mode and, unless it is a folder with files, its mtime."""
    return {
        os.path.relpath(path, root): (
            path.lstat().st_mode,
            (path.is_dir() and any(path.iterdir())) or path.lstat().st_mtime_ns,
        )
        for path in (root, *root.rglob("*"))
    }


def assert_nothing_is_sent(world, source="lhd"):
    revisions = world.sql("SELECT count(*) FROM revision")
    done = world.json("sync", source)
    assert (done["volumes"], done["problems"]) == (0, [])
    assert world.sql("SELECT count(*) FROM revision") == revisions


@pytest.mark.parametrize("kind", KINDS)
def test_a_dead_origin_comes_back_through_a_relay(world, request, postgres, kind):
    chain(world, request, kind, relay_store=False)
    source = world.directory("tokyo", ["nii"], OLD | {"private/a": b"a" * 300_000}, layout="plain")
    odd_files(source)
    (source / "a b").chmod(0o750)
    (source / "private/a").chmod(0o600)
    (source / "private").chmod(0o700)
    world.run("sync")
    before, copy = looks(source), world.root / "copy"
    subprocess.run(["cp", "-a", source, copy], check=True)
    shutil.rmtree(source)
    if kind == "files":
        lose_catalog(world, postgres)
        world.run("catalog", "rebuild")

    expected = world.json("restore", "lhd", "--from", "nii", "--dry-run")
    assert not source.exists()
    done = world.json("restore", "lhd", "--from", "nii")

    assert (done["files"], done["bytes"]) == (expected["files"], expected["bytes"])
    assert_same_tree(copy, source)
    assert looks(source) == before
    assert_nothing_is_sent(world)
    assert world.spooled() == []


def test_it_replaces_nothing_and_keeps_to_the_selection(world, request, monkeypatch):
    _, source = star(world, request, others=())
    racing, changed = sorted(OLD)[1:3]
    for key in (KEY, racing, min(NEW)):
        (source / key).unlink()
    write(source, {changed: b"newer"})
    around(monkeypatch, "restore", "tokyo", before=lambda: write(source, {racing: b"just now"}))

    assert world.json("restore", "lhd", "--from", "rec", "--campaigns", 7, "--yes")["files"] == 1

    assert read(source) == OLD | {max(NEW): NEW[max(NEW)], changed: b"newer", racing: b"just now"}


def test_a_rotten_copy_is_not_restored_and_another_site_is_named(world, request):
    _, source = star(world, request, others=["nii"])
    shutil.rmtree(source / "2003_7th")
    flip(world.store("rec") / KEY, 0)

    assert world.json("restore", "lhd", "--from", "rec", status=1)["files"] == 5
    (problem,) = world.json("restore", "lhd", "--from", "rec", status=1)["problems"]

    assert (problem["key"], (source / KEY).exists()) == (KEY, False)
    assert problem["reason"].endswith("restore it from nii")
    world.run("restore", "lhd", "--from", "nii")
    assert read(source) == NEW | OLD


def test_shots_whose_loss_was_accepted_come_back_from_the_origins_own_store(world):
    world.site("rec")
    files = pulses.pulse(1) | pulses.pulse(2)
    source = world.directory("rec", ["rec"], files, name="iter", layout="imas")
    world.run("sync")
    shutil.rmtree(source / pulses.folder(2))
    world.run("sync", "--yes")

    world.run("restore", "iter", "--from", "rec")

    assert read(source) == read(world.store("rec", "iter")) == files
    assert_nothing_is_sent(world, "iter")
    assert world.json("audit", "rec", "--full")["findings"] == []


def test_a_source_in_s3_is_never_written(world, s3):
    world.site("rec")
    world.bucket(s3, "rec", ["rec"], NEW)

    assert "never writes" in world.run("restore", "lhd", "--from", "rec", status=2).err


def test_a_lost_file_that_only_another_store_can_give_back_is_named(world, request):
    _, source = star(world, request)
    (source / min(OLD)).unlink()
    world.run("sync")
    flip(world.store("rec") / min(OLD), 0)
    world.run("audit", "rec", "--full", status=1)

    (problem,) = world.json("restore", "lhd", "--from", "rec", "--yes", status=1)["problems"]

    assert (problem["key"], "restore it from" in problem["reason"]) == (min(OLD), True)
