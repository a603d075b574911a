"""`shotrelay evict`: what goes, what is refused, and that it stays gone."""

import os
import shutil

import pytest

from shotrelay.errors import ShotrelayError
from tests.support import pulses
from tests.support.calls import around
from tests.support.loss import lose_catalog
from tests.support.stores import odd_files
from tests.support.world import flip, read, write
from tests.upkeep.sites import KINDS, NEW, OLD, assert_sound, fetch, has, holders, of_shot, star

EVICT = ("evict", "lhd", "--site", "rec")
KEY = min(OLD)


def refused(report):
    return {one["key"]: one["reason"] for one in report["refused"]}


@pytest.mark.parametrize("kind", KINDS)
def test_a_campaign_goes_with_its_old_revisions_and_stays_gone(world, request, postgres, kind):
    store, source = star(world, request, kind)
    write(source, {KEY: b"revised" * 400})
    world.run("sync")
    world.run("catalog", "backup", "--to", world.root / "before")

    expected = world.json(*EVICT, "--campaigns", 7, "--dry-run")
    assert has(store, OLD[KEY])
    done = world.json(*EVICT, "--campaigns", 7, "--yes")

    assert done == expected
    assert (done["files"], done["bytes"], done["refused"]) == (6, 6 * 2000 + 2800, [])

    def assert_gone():
        assert world.json("sync")["files"] == 0
        assert_sound(world, store=store)
        assert not any(has(store, data) for data in (*OLD.values(), b"revised" * 400))
        assert holders(world, KEY) == ["ipp", "nii"]

    assert_gone()
    assert not store.paths("2003_7th")
    assert fetch(world, "--site", "rec", "--shot", 948600) == NEW
    world.run("catalog", "restore", world.root / "before", "--replace")
    world.run("catalog", "rebuild")
    assert_gone()
    lose_catalog(world, postgres)
    world.run("catalog", "rebuild")
    assert_gone()
    assert world.json("backfill", "lhd", "--to", "rec", "--campaigns", 7)["files"] == 6
    assert fetch(world, "--site", "rec", "--campaigns", 7) == OLD | {KEY: b"revised" * 400}


@pytest.mark.parametrize("kind", ["files", "s3 files"])
def test_part_of_a_volume_goes_and_the_rule_keeps_the_rest(world, request, postgres, kind):
    store, source = star(world, request, kind)
    write(source, {KEY: b"revised" * 400})
    world.run("sync")
    world.run("catalog", "backup", "--to", world.root / "before")

    assert world.json(*EVICT, "--shots", "7000,7002", "--keys", "*/Bol*", "--yes")["files"] == 2

    gone = {key for key in OLD if "/Bolometer/" in key and "-7001-" not in key}
    for forget in (
        lambda: None,
        lambda: world.run("catalog", "restore", world.root / "before", "--replace"),
        lambda: lose_catalog(world, postgres),
    ):
        forget()
        world.run("catalog", "rebuild")
        world.run("sync")
        assert_sound(world, store=store)
        assert fetch(world, "--site", "rec", "--campaigns", 7).keys() == OLD.keys() - gone
        assert not has(store, OLD[KEY])
    write(source, dict.fromkeys(OLD, b"again" * 900))
    world.run("sync")
    assert {key for key in OLD if "rec" not in holders(world, key)} == gone


def test_an_image_that_is_partly_selected_or_lends_bytes_is_kept_and_named(world, request):
    store, source = star(world, request, "volumes")
    moved = KEY.replace("2003_7th", "2025-26th")
    (source / moved).parent.mkdir(parents=True)
    os.link(source / KEY, source / moved)
    world.run("sync")

    part = world.json(*EVICT, "--shots", 7001, "--yes", status=1)
    whole = world.json(*EVICT, "--campaigns", 7, "--yes", status=1)

    assert refused(part).keys() == of_shot(7001).keys()
    assert "also has files that stay" in refused(part)[min(of_shot(7001))]
    assert "borrow bytes from it" in refused(whole)[KEY]
    assert part["files"] == whole["files"] == 0
    assert world.json("rules")["rules"][-1]["sites"] == ["ipp", "nii", "rec"]
    assert_sound(world, store=store)


@pytest.mark.parametrize("kind", KINDS)
def test_the_other_copies_are_read_and_a_rotten_one_keeps_the_file(world, request, kind):
    store, _ = star(world, request, kind)
    store.spoil(OLD[KEY])

    done = world.json("evict", "lhd", "--site", "nii", "--campaigns", 7, "--yes", status=1)

    assert refused(done) == {KEY: "1 other store would have a good copy, but 2 must remain"}
    assert read(world.store("nii")) == {KEY: OLD[KEY]}
    assert holders(world, KEY) == ["ipp", "nii"]
    world.run("sync")
    assert holders(world, KEY) == ["ipp", "nii", "rec"]


def test_a_store_that_is_unmounted_is_no_witness(world, request, no_waits):
    star(world, request)
    shutil.move(world.root / "nii/store", world.root / "nii/away")

    assert refused(world.json(*EVICT, "--campaigns", 7, "--yes", status=1)).keys() == OLD.keys()


def test_an_old_revision_that_only_this_site_has_keeps_its_key(world, request):
    _, source = star(world, request, backfill=False)
    world.run("backfill", "lhd", "--to", "rec", "--campaigns", 7)
    write(source, {KEY: b"revised" * 400})
    world.run("sync")
    world.run("backfill", "lhd", "--to", "nii,ipp", "--campaigns", 7)

    done = world.json(*EVICT, "--campaigns", 7, "--yes", status=1)

    assert (done["files"], list(refused(done))) == (5, [KEY])
    assert refused(done)[KEY].startswith("an older revision")
    assert_sound(world)


def test_without_other_copies_only_what_the_source_still_has_goes(world, request):
    _, source = star(world, request, others=())
    lost, rotten = sorted(OLD)[:2]
    (source / lost).unlink()
    flip(source / rotten, 5)

    assert world.json(*EVICT, "--campaigns", 7, "--yes", status=1)["files"] == 0
    done = world.json(*EVICT, "--campaigns", 7, "--min-copies", 0, "--yes", status=1)

    assert (done["files"], refused(done).keys()) == (4, {lost, rotten})
    assert read(world.store("rec")) == NEW | {key: OLD[key] for key in (lost, rotten)}


def test_two_evictions_cannot_remove_each_others_last_copy(world, request, monkeypatch):
    star(world, request, others=["nii"])
    flags = ("--campaigns", 7, "--min-copies", 1, "--yes")
    other = lambda: world.run("evict", "lhd", "--site", "nii", *flags)  # noqa: E731
    around(monkeypatch, "verify", "nii", after=other)

    assert refused(world.json(*EVICT, *flags, status=1)).keys() == OLD.keys()

    assert (read(world.store("rec")), read(world.store("nii"))) == (NEW | OLD, {})


def test_it_asks_first_and_a_configured_rule_stops_it(world, request):
    star(world, request)

    asked = world.run(*EVICT, "--campaigns", 7, status=1)
    stopped = world.run(*EVICT, "--min-copies", 0, "--yes", status=2)

    assert "would delete 6 files (12 kB)" in asked.out
    assert "add --yes" in asked.err
    assert "sources.lhd.replicate_to" in stopped.err
    assert "write replicate_to = []" in stopped.err
    assert read(world.store("rec")) == NEW | OLD


def test_a_deletion_that_was_cut_short_spares_the_files_that_come_back(world, request, monkeypatch):
    def fail():
        raise ShotrelayError("the node died")

    star(world, request)
    around(monkeypatch, "remove_copies", "rec", before=fail)
    world.run(*EVICT, "--campaigns", 7, "--yes", status=1)
    assert (holders(world, KEY), read(world.store("rec"))) == (["ipp", "nii"], NEW | OLD)
    assert world.json("audit", "rec", "--full")["findings"] == []
    # Now the plan fails to finish it too, and so publish must.
    around(monkeypatch, "remove_copies", "rec", before=fail)

    world.run("backfill", "lhd", "--to", "rec", "--shots", 7000)
    world.run("sync")

    assert read(world.store("rec")) == NEW | of_shot(7000)
    assert_sound(world)


def test_odd_names_go_and_a_strangers_file_stays(world):
    world.site("rec")
    world.site("nii")
    world.link("rec", "nii")
    names = odd_files(world.directory("rec", [], layout="plain"))
    world.run("backfill", "lhd", "--to", "rec,nii")
    write(world.store("rec"), {"hollow/mine": b"not shotrelay's"})

    world.run(*EVICT, "--key", names[-1], "--min-copies", 1, "--yes")
    assert names[-1] not in read(world.store("rec"))
    assert world.json("sync")["files"] == 0
    world.run(*EVICT, "--min-copies", 1, "--yes")

    assert read(world.store("rec")) == {"hollow/mine": b"not shotrelay's"}
    assert world.json("sync")["files"] == 0


@pytest.mark.parametrize("kind", KINDS)
def test_a_whole_shot_goes_at_once_or_not_at_all(world, request, kind):
    store, _ = star(world, request, kind, others=["nii"], backfill=False)
    files = pulses.pulse(1) | pulses.pulse(2)
    world.directory("tokyo", [], files, name="iter", layout="imas")
    for shot in (1, 2):
        world.run("backfill", "iter", "--to", "rec,nii", "--shot", shot)
    flip(world.store("nii", "iter") / min(pulses.pulse(2)), 1)
    evict = ("evict", "iter", "--site", "rec", "--min-copies", 1, "--yes")

    assert "may select part" in world.run(*evict, "--keys", "*.h5", status=2).err
    done = world.json(*evict, status=1)

    assert (done["files"], refused(done).keys()) == (3, pulses.pulse(2).keys())
    assert not any(has(store, data) for data in pulses.pulse(1).values())
    world.run("sync")
    assert_sound(world, store=store)
    assert fetch(world, "--site", "rec", "--shots", "1-2", source="iter") == pulses.pulse(2)
    world.run("backfill", "iter", "--to", "rec", "--shot", 1)
    assert fetch(world, "--site", "rec", "--shots", "1-2", source="iter") == files


@pytest.mark.parametrize("linked", ["2003_7th", ""])
def test_a_source_that_leads_into_the_store_is_no_second_copy(world, linked):
    world.site("rec")
    source = world.directory("rec", [], OLD, symlinks="follow")
    world.run("backfill", "lhd", "--to", "rec")
    shutil.rmtree(source / linked)
    (source / linked).symlink_to(world.store("rec") / linked)

    done = world.json(*EVICT, "--min-copies", 0, "--yes", status=1)

    assert (refused(done).keys(), read(world.store("rec"))) == (OLD.keys(), OLD)


@pytest.mark.parametrize("kind", ["files", "volumes"])
def test_a_folder_that_was_once_empty_keeps_nothing_back(world, request, kind):
    _, source = star(world, request, kind, backfill=False)
    (source / "2003_7th/ECE").mkdir()
    world.run("backfill", "lhd", "--to", "rec", "--campaigns", 7)
    write(source, {"2003_7th/ECE/new": b"new"})
    world.run("sync")
    world.run("backfill", "lhd", "--to", "nii,ipp", "--campaigns", 7)

    assert world.json(*EVICT, "--campaigns", 7, "--yes")["files"] == 7


def test_what_may_be_a_slip_is_refused_and_changes_nothing(world, request):
    star(world, request)
    world.directory("tokyo", ["ipp"], pulses.pulse(1), name="iter", layout="imas")
    world.run("sync")
    rules = world.json("rules")

    for command, said in {
        (*EVICT, "--diagnostics", "bolometer"): "the diagnostics Bolometer",
        ("move", "lhd", "--from", "rec", "--to", "nii", "--campaigns", 8): "campaigns 7, 26",
        ("restore", "lhd", "--from", "rec", "--campaigns", 70): "campaigns 7, 26",
        ("evict", "iter", "--site", "ipp", "--key", "iter/3/1/1/"): "may select part",
        ("prune", "rec", "--older-than", "6m"): "months or minutes",
    }.items():
        assert said in world.run(*command, "--yes", status=2).err
    assert world.json("rules") == rules
    del world.settings["sources"]["iter"]
    assert "copies of iter" in world.run("site", "retire", "ipp", "--yes", status=2).err
