"""Links that lead out of a source, and those from an IMAS run to its MDSplus files."""

import os

import pytest

from shotrelay.cli import foreground
from shotrelay.domain.layouts import LAYOUTS
from shotrelay.steps.plan.plan import plan_live
from shotrelay.steps.scan import watch
from tests.support.pulses import MARKER, age, mark, pulse
from tests.support.world import assert_same_tree, eventually, flip, read, shots, write

pytestmark = pytest.mark.slow

RUN = "ITER/3/134173/106"
TARGETS = {f"ITER/3/0/ids_1341730106.{kind}": kind.encode() for kind in ("tree", "datafile")}


def on_another_disk(world, files, top, **keys):
    world.site("here")
    source = world.directory("here", ["here"], **keys)
    write(world.root / "disk", files)
    (source / top).symlink_to(world.root / "disk" / top)
    return source


@pytest.mark.parametrize(
    ("files", "top", "keys"),
    [
        (shots([1]), "2025-26th", {}),
        (shots([1]), "2025-26th", {"campaigns": 26}),
        (pulse(1), "iter", {"layout": "imas", "campaigns": "iter"}),
    ],
)
def test_a_link_out_of_the_source_is_a_problem_until_one_chooses(world, files, top, keys):
    on_another_disk(world, files, top, **keys)

    (problem,) = world.json("sync", status=1)["problems"]

    assert (problem["code"], problem["key"]) == ("link_outside", top)
    assert '"follow"' in problem["reason"] and '"keep"' in problem["reason"]
    world.settings["sources"]["lhd"]["symlinks"] = "keep"
    world.run("sync")
    world.settings["sources"]["lhd"]["symlinks"] = "follow"
    assert world.json("sync")["problems"] == []
    assert read(world.store("here")) == files
    assert not (world.store("here") / top).is_symlink()


def test_behind_a_followed_link_rot_is_held_and_an_unmounted_disk_loses_nothing(world):
    files = shots([1])
    on_another_disk(world, files, "2025-26th", symlinks="follow", campaigns=26)
    age(disk := world.root / "disk", 7200)
    world.run("sync")
    good, bad = sorted(files)
    before = (disk / bad).stat().st_mtime_ns
    (disk / good).chmod(0o444)
    flip(disk / bad, 0)
    os.utime(disk / bad, ns=(before, before))
    assert [problem["key"] for problem in world.json("sync", status=1)["problems"]] == [bad]

    disk.rename(world.root / "unmounted")

    found = world.json("sync", status=1)["problems"]
    assert [problem["code"] for problem in found] == ["unreadable", "held"]
    assert world.sql("SELECT count(gone_at) FROM revision") == [(0,)]


@pytest.mark.parametrize("target", ["here/store/lhd", "here/spool", "here"])
def test_no_link_is_followed_to_the_origins_own_store_or_spool(world, target):
    world.site("here")
    source = world.directory("here", ["here"], files := shots([1]), symlinks="follow")
    world.run("sync")
    (source / "copies").symlink_to(world.root / target)

    (problem,) = world.json("sync", status=1)["problems"]

    assert (problem["key"], "own store or spool" in problem["reason"]) == ("copies", True)
    assert read(world.store("here")) == files


def test_the_watcher_follows_too(world):
    source = on_another_disk(
        world, pulse(6), "iter", layout="imas", live=True, marker=MARKER, symlinks="follow"
    )
    with world.context() as ctx:
        watcher = watch.Watcher(ctx, "lhd")
        watcher.look()
        write(source, pulse(7))
        mark(source, 7)
        eventually(lambda: watcher.look() or world.sql("SELECT 1 FROM shot WHERE live"), 20)
        foreground.deliver(ctx, [plan_live(ctx, "lhd")])

    assert read(world.store("here")) == pulse(7) | {f"iter/3/7/1/{MARKER}": b""}


def mdsplus(world, targets, **keys):
    world.site("here", spool_size="1MiB", direct=False)
    source = world.directory("here", ["here"], targets, layout="imas", **keys)
    (source / RUN).mkdir(parents=True)
    for key in TARGETS:
        name = os.path.basename(key)
        (source / RUN / f"ids_001.{name.partition('.')[2]}").symlink_to(f"../../0/{name}")
    return source


@pytest.mark.parametrize(
    ("link", "target"),
    [
        (b"a/ITER/3/134173/106/ids_001.tree", b"a/ITER/3/0/ids_1341730106.tree"),
        (b"3/7/20001/ids_001.datafile", b"3/2/ids_70001.datafile"),
    ],
)
def test_a_link_and_its_target_name_each_other(link, target):
    imas = LAYOUTS["imas"]

    assert (imas.target(link), imas.owner(target)) == (target, imas.folder(link))


@pytest.mark.parametrize("store_format", ["files", "volumes"])
def test_get_brings_the_targets_of_a_run(world, store_format):
    source = mdsplus(world, TARGETS)
    world.settings["sites"]["here"]["store_format"] = store_format
    world.run("sync")

    world.run("get", "lhd", "--shot", 134173, "--site", "here", "--into", world.root / "got")

    assert_same_tree(source, world.root / "got")


def test_a_run_appears_only_with_its_targets(world):
    tree, data = TARGETS
    source = mdsplus(world, {tree: b"tree"}, settle="1h")
    age(source, 7200)
    world.run("sync")
    assert "links to isn't there" in world.json("status")["waiting_shots"][0]["reason"]
    write(source, {data: bytes(2_000_000)})
    world.run("sync")
    assert "quiet" in world.json("status")["waiting_shots"][0]["reason"]
    world.settings["sources"]["lhd"]["settle"] = 0
    world.run("sync", status=1)
    assert not (world.store("here") / RUN).exists()

    world.settings["sites"]["here"]["spool_size"] = "20MB"
    world.run("sync")

    assert_same_tree(source, world.store("here"))


def test_a_live_run_goes_when_its_targets_come(world):
    source = mdsplus(world, {}, live=True, settle=0)
    with world.context() as ctx:
        watcher = watch.Watcher(ctx, "lhd")
        watcher.look()
        assert world.sql("SELECT count(*) FROM revision") == [(0,)]
        write(source, TARGETS)
        eventually(lambda: watcher.look() or world.sql("SELECT 1 FROM shot WHERE live"), 20)
        foreground.deliver(ctx, [plan_live(ctx, "lhd")])

    assert_same_tree(source, world.store("here"))
