"""MDSplus trees, and IMAS's flat and netCDF entries. The trees' bytes are synthetic."""

import os
import time
from types import SimpleNamespace

import pytest

from shotrelay.agent.spool import LayOut
from shotrelay.catalog.plan import live
from shotrelay.cli import foreground
from shotrelay.domain.layouts import LAYOUTS
from shotrelay.sources.directory import Directory
from shotrelay.steps.plan.plan import plan_live
from shotrelay.steps.scan import leaves, watch
from shotrelay.steps.scan.scan import scan
from tests.reuse.chain import PIECE, most_sent
from tests.reuse.test_changed_bytes import append
from tests.support import s3_proxy
from tests.support.pulses import age
from tests.support.trees import located, stored, tree, trees
from tests.support.world import assert_same_tree, eventually, write


@pytest.mark.parametrize(
    ("layout", "key", "place"),
    [
        ("mdsplus", "codes/efit01/00/00/18/57/efit01_185704.datafile", ("", 185704, "efit01")),
        ("mdsplus", "archives/10/80/32/cmod/cmod_1080326005.tree", ("", 1080326005, "cmod")),
        ("mdsplus", "efit_rt1_007.characteristics", ("", 7, "efit_rt1")),
        ("mdsplus", "models/cmod_model.tree", ("", None, "cmod")),
        ("mdsplus", "cmod_7.tree.bak", ("", None, None)),
        ("imas", "jet/3/0/ids_948750001.datafile", ("jet", 94875, None)),
        ("imas", "jt-60sa/101154_0.nc", ("", 101154, None)),
    ],
)
def test_a_key_gives_its_shot(layout, key, place):
    assert LAYOUTS[layout].place(key.encode()) == place


def test_a_shot_waits_until_all_its_trees_are_quiet_and_have_their_files(world):
    files = tree("a/efit_1") | tree("a/efit_2") | tree("b/mag_2") | tree("a/efit_3")
    del files["a/efit_3.datafile"]
    source = trees(world, files, settle="10min")
    age(source, 3600)
    os.utime(source / "b/mag_2.datafile")

    world.run("sync")

    assert stored(world) == tree("a/efit_1")
    assert "lacks a file" in world.run("status").out
    write(source, tree("a/efit_3") | tree("b/mag_2"))
    age(source, 3600)
    world.run("sync")
    assert_same_tree(source, world.store("rec", "d3d"))
    assert located(world, "--shot", 2, "--diagnostics", "mag") == list(tree("b/mag_2"))


def test_an_old_tree_that_lacks_a_file_is_copied_as_it_is(world):
    age(trees(world, {"efit_1.tree": b"x"}), 2 * 86_400)

    assert world.json("sync")["files"] == 1


def test_a_tree_stays_in_one_volume(world):
    trees(world, tree("efit_1", 200_000) | tree("mag_1", 200_000), volume_size="300kB")

    world.run("sync")

    assert world.sql("SELECT files FROM volume") == [(3,), (3,)]


@pytest.mark.parametrize("direct", [True, False])
def test_a_file_that_changes_while_it_is_read_keeps_its_tree_back(world, monkeypatch, direct):
    old = tree("efit_1")
    source = trees(world, old)
    world.settings["sites"]["tokyo"]["direct"] = direct
    world.run("sync")
    write(source, tree("efit_1", 3000) | tree("mag_2"))
    call = LayOut.call

    def rewrite_first(*args):
        write(source, {"efit_1.datafile": os.urandom(3000)})
        return call(*args)

    with monkeypatch.context() as patch:
        patch.setattr(LayOut, "call", rewrite_first)
        world.run("sync", status=None)

    assert stored(world) == old | tree("mag_2")
    world.run("sync")
    assert_same_tree(source, world.store("rec", "d3d"))


def test_an_object_that_cannot_be_downloaded_keeps_its_tree_back(world, s3):
    def deny(request):
        denied = request.downloads and request.key == "efit_1.datafile"
        return s3_proxy.error(403, "AccessDenied") if denied else proxy.forward(request)

    with s3_proxy.serve(s3.endpoint) as proxy:
        world.pair()
        keys = {"name": "d3d", "layout": "mdsplus", "settle": "0s", "endpoint_url": proxy.endpoint}
        world.bucket(s3, "tokyo", ["rec"], tree("efit_1") | tree("mag_2"), **keys)
        proxy.tamper = deny
        world.run("sync", status=1)
        assert stored(world) == tree("mag_2")
        proxy.mend()
        world.run("sync")

    assert stored(world) == tree("efit_1") | tree("mag_2")


def test_a_datafile_that_outgrows_a_spool_keeps_its_tree_back(world):
    source = trees(world, old := tree("efit_1"))
    world.settings["sites"]["rec"] |= {"direct": False, "spool_size": "2MiB"}
    world.run("sync")
    write(source, tree("efit_1", 3000) | {"efit_1.datafile": os.urandom(5_000_000)})

    world.run("sync", status=1)

    assert stored(world) == old


def test_an_eviction_leaves_a_tree_whole(world):
    trees(world, files := tree("efit_1"))
    world.site("nii")
    world.link("rec", "nii")
    world.settings["sources"]["d3d"]["replicate_to"] = ["rec", "nii"]
    world.run("sync")
    (world.store("nii", "d3d") / "efit_1.datafile").unlink()
    world.settings["sources"]["d3d"]["replicate_to"] = ["nii"]

    world.run("evict", "d3d", "--site", "rec", "--shots", 1, "--min-copies", 1, "--yes", status=1)

    assert stored(world) == files


@pytest.mark.parametrize(("layout", "stem"), [("mdsplus", "efit_1"), ("imas", "jet/3/0/ids_10001")])
def test_an_emptied_datafile_holds_its_tree_back(world, layout, stem):
    source = trees(world, old := tree(stem), layout=layout)
    world.run("sync")
    write(source, tree(stem, 3000) | {f"{stem}.datafile": b""})

    world.run("sync", status=1)

    assert stored(world) == old
    world.run("sync", "--yes")
    assert_same_tree(source, world.store("rec", "d3d"))


def test_a_backfill_selects_shots_and_trees(world):
    trees(world, tree("a/efit_1") | tree("a/efit_2") | tree("b/mag_2") | tree("b/mag_3"))
    world.settings["sources"]["d3d"]["replicate_to"] = []

    world.run("backfill", "d3d", "--to", "rec", "--shots", "2-3", "--diagnostics", "mag", "--yes")

    assert stored(world) == tree("b/mag_2") | tree("b/mag_3")


def test_a_growing_datafile_goes_ahead_and_its_shot_meets_a_deadline(world):
    files = tree("a/efit_7") | {"a/efit_7.datafile": os.urandom(8 * PIECE)}
    source = trees(world, files, live=True, settle="10min", deadline="1h")

    assert most_sent(world.json("sync")) >= 8 * PIECE

    (waiting,) = world.json("status")["waiting_shots"]
    assert (waiting["shot"], stored(world)) == (7, {})
    append(source / "a/efit_7.datafile", b"more")
    age(source, 700)
    assert most_sent(world.json("sync")) < 2 * PIECE
    assert_same_tree(source, world.store("rec", "d3d"))
    (shot,) = world.json("status")["shots"]
    assert (shot["shot"], shot["site"], bool(shot["verified_at"])) == (7, "rec", True)


def deliver_next(ctx, watcher):
    def found():
        watcher.look()
        with ctx.catalog.transaction() as db:
            return live.unclaimed(db, "d3d")

    eventually(found, 30)
    (outcome,) = foreground.deliver(ctx, [plan_live(ctx, "d3d")])
    return outcome.files


@pytest.mark.parametrize("in_s3", [False, True])
@pytest.mark.parametrize("folders", [("", ""), ("efit/", "mag/"), ("10/80/efit/", "10/81/01/mag/")])
def test_live_shots_are_found_in_any_folder(world, s3, in_s3, folders):
    first, second = folders
    old = tree(f"{first}efit_1") | {f"{first}below/notes": b"stay"}
    keys = {"name": "d3d", "layout": "mdsplus", "live": True, "settle": "1s"}
    world.pair()
    source = (
        world.bucket(s3, "tokyo", ["rec"], old, **keys)
        if in_s3
        else world.directory("tokyo", ["rec"], old, **keys)
    )

    def add(files):
        world.bucket(s3, "tokyo", ["rec"], files, **keys) if in_s3 else write(source, files)
        return files

    world.run("sync")
    with world.context() as ctx:
        watcher = watch.Watcher(ctx, "d3d")
        deliver_next(ctx, watcher)
        new = add(tree(f"{first}efit_2") | tree(f"{second}mag_2"))
        eventually(lambda: deliver_next(ctx, watcher) and stored(world) == old | new, 30)
        key = f"{first}efit_2.datafile"
        new |= add({key: new[key] + b"appended"})

        assert deliver_next(ctx, watcher) == 1

    assert stored(world) == old | new
    assert world.sql("SELECT key FROM revision WHERE gone_at IS NOT NULL") == []


def test_the_watcher_follows_the_latest_shots_and_leaves_old_folders_alone(world, monkeypatch):
    old = {
        k: v for n in range(100) for k, v in tree(f"efit/{n // 10}/{n % 10}/efit_{n}", 1).items()
    }
    source = trees(world, old, live=True)
    age(source, 10 * 86_400)
    # The folders' ctimes can't be set back, so the watcher's clock is days ahead.
    clock = SimpleNamespace(monotonic=time.monotonic, time_ns=lambda: time.time_ns() + 10**15)
    monkeypatch.setattr(leaves, "time", clock)
    monkeypatch.setattr(leaves, "_LATEST_SHOTS", 1)
    write(source, tree("efit/3/3/efit_1033"))
    (source / "efit/9/10").mkdir()
    (source / "efit/3/8/new").mkdir()
    read_folders, children = set(), Directory.children
    monkeypatch.setattr(Directory, "children", lambda *a: read_folders.add(a[1]) or children(*a))

    with world.context() as ctx:
        scan(ctx, "d3d")
        watcher = watch.Watcher(ctx, "d3d")
        assert deliver_next(ctx, watcher) == 3
        watcher.look()
        write(source, tree("efit/3/3/efit_1034"))

        assert deliver_next(ctx, watcher) == 3

    assert len(read_folders) < 25


def test_the_watcher_does_not_take_an_old_archive_for_live_shots(world):
    source = trees(world, tree("efit_1"), live=True)
    age(source, 400 * 86_400)
    write(source, tree("efit_2"))

    with world.context() as ctx:
        assert deliver_next(ctx, watch.Watcher(ctx, "d3d")) == 3


def test_the_watcher_holds_a_damaged_shot_when_another_of_its_trees_changes(world):
    source = trees(world, tree("a/efit_1") | tree("b/mag_1"), live=True)
    with world.context() as ctx:
        deliver_next(ctx, watcher := watch.Watcher(ctx, "d3d"))
        write(source, {"a/efit_1.datafile": b""})
        eventually(lambda: watcher.look() or world.sql("SELECT 1 FROM problem"))
        write(source, tree("b/mag_1", 3000) | tree("b/mag_2"))

        assert deliver_next(ctx, watcher) == 3


def test_the_files_of_a_flat_entry_settle_together(world):
    source = trees(world, tree("jet/3/0/ids_948750001"), layout="imas", settle="10min")
    age(source, 3600)
    os.utime(source / "jet/3/0/ids_948750001.datafile")

    assert world.json("sync")["files"] == 0


@pytest.mark.slow
def test_a_netcdf_entry_opens_with_imas_at_the_far_site(world, tmp_path):
    import imas
    import numpy

    source, values = trees(world, {}, layout="imas"), numpy.random.default_rng(1).random(5000)
    with imas.DBEntry(str(source / "101154_0.nc"), "w") as entry:
        ids = entry.factory.magnetics()
        ids.ids_properties.homogeneous_time = imas.ids_defs.IDS_TIME_MODE_HOMOGENEOUS
        ids.time = values
        entry.put(ids)
    world.run("sync")

    world.run("get", "d3d", "--shot", 101154, "--into", tmp_path / "got")

    for folder in (world.store("rec", "d3d"), tmp_path / "got"):
        with imas.DBEntry(str(folder / "101154_0.nc"), "r") as entry:
            assert (entry.get("magnetics").time == values).all()
