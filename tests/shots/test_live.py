"""The watcher and live plans, without Airflow."""

import os
import shutil
import time

import pytest
import sqlalchemy as sa

from shotrelay.catalog.delivery import admission
from shotrelay.catalog.plan import live
from shotrelay.cli import foreground
from shotrelay.sources.directory import Directory
from shotrelay.steps.plan.plan import plan, plan_live
from shotrelay.steps.scan import watch
from shotrelay.steps.scan.scan import scan
from tests.support.pulses import MARKER, age, folder, mark, pulse
from tests.support.world import assert_same_tree, eventually, read, shots, write


def live_source(world, files=None, **keys):
    keys = {"layout": "imas", "live": True} | (keys or {"marker": MARKER})
    return world.directory("tokyo", ["rec"], files, name="iter", **keys)


def unclaimed(ctx, watcher=None):
    if watcher:
        watcher.look()
    with ctx.catalog.transaction() as db:
        return live.unclaimed(db, "iter")


def deliver_next(ctx, watcher):
    eventually(lambda: unclaimed(ctx, watcher), 30)
    (outcome,) = foreground.deliver(ctx, [plan_live(ctx, "iter")])
    return outcome


def test_a_pulse_is_noticed_without_listing_the_old_ones(world, monkeypatch):
    world.pair()
    source = live_source(world)
    for number in range(100, 200):
        write(source, pulse(number, 1))
        mark(source, number)
    age(source, 10 * 86_400)
    listed, listing = set(), Directory.listing

    def spy(self, folders, cancel):
        listed.update(folders)
        return listing(self, folders, cancel)

    with world.context() as ctx:
        scan(ctx, "iter")
        monkeypatch.setattr(Directory, "listing", spy)
        watcher = watch.Watcher(ctx, "iter")
        assert not unclaimed(ctx, watcher)
        write(source, pulse(7) | pulse(150, run=2))
        eventually(lambda: unclaimed(ctx, watcher) or len(world.sql("SELECT 1 FROM shot")) == 102)
        assert not unclaimed(ctx)
        mark(source, 7)
        mark(source, 150, run=2)
        eventually(lambda: len(unclaimed(ctx, watcher)) == 2)

        assert deliver_next(ctx, watcher).files == 8
        assert not unclaimed(ctx, watcher)

    assert len(listed) < 25
    arrived = {os.path.dirname(key) for key in read(world.store("rec", "iter"))}
    assert arrived == {folder(7), folder(150, 2)}


def test_a_rewrite_and_the_targets_of_symlinks_follow_live(world):
    world.pair()
    source = live_source(world, settle="0.3s")
    with world.context() as ctx:
        watcher = watch.Watcher(ctx, "iter")
        watcher.look()
        write(source, pulse(7) | {"iter/3/0/ids_70001.tree": b"tree"})
        (source / folder(7) / "ids_001.tree").symlink_to("../../0/ids_70001.tree")
        deliver_next(ctx, watcher)
        assert (world.store("rec", "iter") / folder(7) / "ids_001.tree").read_bytes() == b"tree"
        (source / folder(7) / "magnetics.h5").rename(source / folder(7) / "nbi.h5")

        assert deliver_next(ctx, watcher).ok

    assert_same_tree(source, world.store("rec", "iter"))


@pytest.mark.slow
def test_lhd_and_zarr_in_s3_can_be_live_too(world, s3):
    world.pair()
    source = live_source(world, layout="lhd", settle="0.3s")
    with world.context() as ctx:
        watcher = watch.Watcher(ctx, "iter")
        watcher.look()
        write(source, shots([948600]))
        assert deliver_next(ctx, watcher).files == 2
    del world.settings["sources"]["iter"]
    world.bucket(s3, "tokyo", ["rec"], name="mast", layout="zarr", live=True, marker="zarr.json")
    files = {"shots/30421.zarr/ip/c/0": b"1", "shots/30421.zarr/zarr.json": b"{}"}
    with world.context() as ctx:
        watcher = watch.Watcher(ctx, "mast")
        watcher.look()
        for key, content in files.items():
            s3.client.put_object(Bucket=s3.bucket, Key=key, Body=content)
        eventually(lambda: watcher.look() or world.sql("SELECT 1 FROM shot WHERE live"))
        foreground.deliver(ctx, [plan_live(ctx, "mast")])

    assert read(world.store("rec", "mast")) == files


@pytest.mark.slow
def test_a_slow_scan_of_the_whole_does_not_undo_what_the_watcher_found_meanwhile(
    world, monkeypatch
):
    world.pair()
    source = live_source(world, pulse(6) | pulse(7), settle="0s")
    listing = Directory.listing
    with world.context() as ctx:
        watcher = watch.Watcher(ctx, "iter")
        watcher.look()

        def overtaken(self, folders, cancel):
            batches = list(listing(self, folders, cancel))
            if folders is None:
                write(source, pulse(7, seed=1) | pulse(8))
                (source / folder(7) / "master.h5").unlink()
                eventually(
                    lambda: watcher.look() or world.sql("SELECT max(id) FROM revision") == [(11,)]
                )
            return batches

        monkeypatch.setattr(Directory, "listing", overtaken)
        changes = scan(ctx, "iter")

    assert (changes.new, changes.revised, changes.gone) == (0, 0, 0)


def test_live_work_overtakes_and_has_spool_space_that_other_work_cannot_take(world):
    world.site("tokyo", store=False, spool_size="4.1MB", live_spool="3MB")
    world.site("rec")
    world.link("tokyo", "rec")
    world.directory("tokyo", ["rec"], shots(range(3), 600_000), volume_size="600kB")
    source = live_source(world, pulse(7, 900_000, names=["a", "b"]))
    mark(source, 7)
    with world.context() as ctx:

        def admit():
            with ctx.catalog.transaction() as db:
                return [(r.source, r.site) for r in admission.admit(db, sa.true())]

        scan(ctx, "lhd")
        plan(ctx, "lhd")
        assert admit() == [("lhd", "tokyo")]
        watch.Watcher(ctx, "iter").look()
        plan_live(ctx, "iter")

        assert admit() == [("iter", "tokyo")] * 2 + [("iter", "rec")] * 2
    priorities = dict(world.sql("SELECT source, priority FROM plan"))
    assert priorities["iter"] > priorities["lhd"]


def test_a_shot_that_did_not_arrive_is_tried_again_and_shows_its_missed_deadline(world, no_waits):
    world.pair(engine="command", command=["false", "{source}", "{target}"])
    source = live_source(world, pulse(7), marker=MARKER, deadline="1ms")
    mark(source, 7)
    with world.context() as ctx:
        assert not deliver_next(ctx, watch.Watcher(ctx, "iter")).ok
        assert not unclaimed(ctx)
    assert "not verified after" in world.run("status", status=1).out
    world.settings["links"][0]["command"][0] = "cp"
    world.sql("UPDATE plan SET created_at = created_at - interval '3 minutes'")

    with world.context("the next run") as ctx:
        assert deliver_next(ctx, None).ok

    report = world.json("status", status=None)
    (shot,) = report["shots"]
    assert (shot["shot"], shot["site"], shot["missed_deadline"]) == (7, "rec", True)
    assert 0 < shot["delay_s"] <= time.time() - (source / folder(7) / MARKER).stat().st_mtime
    assert report["problems"] == []
    assert "missed its deadline" in world.run("status", status=None).out


@pytest.mark.slow
@pytest.mark.usefixtures("no_waits")
def test_a_blind_watcher_says_so_once_and_recovers(world):
    world.pair()
    source = live_source(world, pulse(7))
    mark(source, 7)
    away = source.rename(source.with_name("away"))
    events, looks = [], iter(range(12))

    def until():
        if (look := next(looks)) == 6:
            (problem,) = world.json("status", status=1)["problems"]
            assert "live watcher cannot read" in problem["reason"]
            away.rename(source)
        return look == 11

    with world.context() as ctx:
        watch.watch(ctx, "iter", events.append, until)

    assert [next(iter(event)) for event in events] == ["fault", "shots"]
    assert world.json("status", status=1)["problems"] == []


@pytest.mark.slow
def test_a_transfer_that_started_early_ends_when_its_image_is_never_made(world, no_waits):
    world.pair()
    source = live_source(world, pulse(7))
    mark(source, 7)
    with world.context() as ctx:
        watch.Watcher(ctx, "iter").look()
        plan_id = plan_live(ctx, "iter")
        shutil.rmtree(source)

        (outcome,) = foreground.deliver(ctx, [plan_id])

    assert not outcome.ok
    assert world.sql("SELECT state FROM replica") == [("failed",)] * 2


@pytest.mark.slow
def test_a_shot_whose_diagnostics_come_one_by_one_waits_for_the_last(world):
    world.pair()
    source = live_source(world, layout="lhd", settle="1s")
    with world.context() as ctx:
        watcher = watch.Watcher(ctx, "iter")
        watcher.look()
        for name in ("Bolometer", "FIR1"):
            write(source, shots([948600], diagnostics=[name]))
            watcher.look()
            time.sleep(0.4)
        deliver_next(ctx, watcher)
        # On a slow machine the first may have settled by itself.
        if len(read(world.store("rec", "iter"))) == 1:
            deliver_next(ctx, watcher)

    assert_same_tree(source, world.store("rec", "iter"))


def test_a_scan_that_fails_loses_no_pulse(world, monkeypatch):
    world.pair()
    source = live_source(world, pulse(7))
    mark(source, 7)
    with world.context() as ctx:
        watcher = watch.Watcher(ctx, "iter")
        with monkeypatch.context() as patch, pytest.raises(TypeError):
            patch.setattr(watch, "scan_folders", None)
            watcher.look()

        assert deliver_next(ctx, watcher).files == 4


@pytest.mark.slow
def test_a_pulse_that_changes_under_pack_comes_again_by_itself(world):
    world.pair()
    source = live_source(world, pulse(7), settle="0.3s")
    with world.context() as ctx:
        watcher = watch.Watcher(ctx, "iter")
        eventually(lambda: unclaimed(ctx, watcher))
        plan_id = plan_live(ctx, "iter")
        write(source, pulse(7, seed=1, names=["magnetics"]))
        (outcome,) = foreground.deliver(ctx, [plan_id])
        assert (outcome.ok, read(world.store("rec", "iter"))) == (True, {})

        deliver_next(ctx, watcher)

    assert_same_tree(source, world.store("rec", "iter"))


def test_a_paused_site_misses_no_deadline(world):
    world.pair()
    mark(live_source(world, pulse(7), marker=MARKER, deadline="1ms"), 7)
    for command in (["pause", "rec"], ["sync"], ["resume", "rec"], ["sync"]):
        world.run(*command)
        assert not any(
            shot["missed_deadline"] for shot in world.json("status", status=None)["shots"]
        )
