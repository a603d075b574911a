"""`site rename`, `site retire`, and a relay that leaves the configuration."""

import shutil

import pytest

from tests.support.calls import around
from tests.support.loss import lose_catalog
from tests.support.world import flip, read
from tests.upkeep.sites import KINDS, NEW, OLD, assert_sound, holders, star

KEY = min(OLD)


def leave(world, site):
    del world.settings["sites"][site]
    world.settings["links"] = [one for one in world.settings["links"] if site not in one.values()]


@pytest.mark.parametrize("kind", KINDS)
def test_a_renamed_site_keeps_its_copies_and_rules(world, request, postgres, kind):
    store, _ = star(world, request, kind, others=["nii"])
    assert "first change rec to naka" in world.run("site", "rename", "rec", "naka", status=2).err
    settings = world.settings
    settings["sites"]["naka"] = settings["sites"].pop("rec")
    settings["links"][0]["to"], settings["sources"]["lhd"]["replicate_to"] = "naka", ["naka"]
    world.run("sync", status=1)

    world.run("site", "rename", "rec", "naka")

    for _ in range(2):
        assert world.json("sync")["volumes"] == 0
        assert holders(world, KEY) == ["naka", "nii"]
        assert [
            rule["sites"] for rule in world.json("rules")["rules"] if rule["campaigns"] == ["7"]
        ] == [["naka", "nii"]]
        assert_sound(world, "naka", store)
        lose_catalog(world, postgres)
        world.run("catalog", "rebuild")


def test_a_site_is_retired_only_after_the_other_copies_were_read(world, request):
    star(world, request, others=["nii"])
    flip(world.store("rec") / KEY, 0)
    assert "replicate_to = []" in world.run("site", "retire", "rec", "--yes", status=2).err

    done = world.json("site", "retire", "nii", "--yes", status=1)
    assert [one["key"] for one in done["refused"]] == [KEY]
    world.run("sync")
    assert world.json("site", "retire", "nii", "--yes")["files"] == 6

    assert (holders(world, KEY), read(world.store("nii"))) == (["rec"], OLD)
    leave(world, "nii")
    assert world.json("sync")["problems"] == []


def test_a_dead_site_with_last_copies_is_retired_only_on_purpose(world, request):
    star(world, request, others=["nii"], backfill=False)
    world.run("backfill", "lhd", "--to", "nii", "--campaigns", 7)
    shutil.rmtree(world.root / "nii")
    leave(world, "nii")
    world.run("sync", status=1)

    assert "--min-copies 0" in world.run("site", "retire", "nii", "--yes", status=1).err
    world.run("site", "retire", "nii", "--min-copies", 0, "--yes")

    assert world.json("sync")["problems"] == []


def test_a_sync_plans_again_without_a_relay_that_was_removed(world, monkeypatch):
    def interrupt():
        raise KeyboardInterrupt

    world.pair()
    world.site("relay", store=False)
    world.settings["links"].clear()
    world.link("tokyo", "relay")
    world.link("relay", "rec")
    world.directory("tokyo", ["rec"], NEW)
    around(monkeypatch, "engine_receive", "rec", before=interrupt)
    world.run("sync", status=130)
    leave(world, "relay")
    world.link("tokyo", "rec")

    (note,) = world.json("sync")["problems"]

    assert read(world.store("rec")) == NEW
    assert (note["code"], note["site"], note["status"]) == ("spool_left", "relay", "noted")
    world.run("site", "retire", "relay")
    assert world.json("sync")["problems"] == []
