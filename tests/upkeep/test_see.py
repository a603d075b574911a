"""`ls`, `get` and `locate` with any selection."""

import shutil

import pytest

from shotrelay.admin import get
from tests.support import pulses
from tests.support.world import flip, read, shots, write
from tests.upkeep.sites import KINDS, NEW, OLD, fetch, of_shot, star
from tests.upkeep.test_move import moment

KEY = min(OLD)


def listed(world, *flags):
    found = world.json("ls", "lhd", *flags)["campaigns"]
    return {c["campaign"]: (c["files"], c["sites"], c["single_copy_files"]) for c in found}


def test_ls_shows_what_exists_and_who_has_it_whatever_the_rules_say(world, request):
    _, source = star(world, request, others=["nii"], backfill=False)
    only_new = {"26": (2, {"rec": 2, "nii": 0}, 2)}
    assert listed(world) == only_new
    assert listed(world, "--scan") == only_new | {"7": (6, {"rec": 0, "nii": 0}, 0)}

    world.run("backfill", "lhd", "--to", "rec", "--shots", "7000-7001")
    rule = world.json("backfill", "lhd", "--to", "nii", "--shots", "7001-7002")["rule"]
    world.run("rules", "drop", rule)
    world.run("backfill", "lhd", "--to", "nii", "--key", KEY)
    expected = only_new | {"7": (6, {"rec": 4, "nii": 5}, 3)}
    assert listed(world) == listed(world, "--keys", "*") == expected

    (source / KEY).unlink()
    world.run("sync")
    assert listed(world) == listed(world, "--keys", "*") == expected
    assert listed(world, "--shots", 7002, "--diagnostics", "F*") == {
        "7": (1, {"rec": 0, "nii": 1}, 1)
    }
    assert " ".join(world.run("ls", "lhd").out.split()).endswith("all 8 16 kB 6 5 5 0 1")
    assert (
        "no file of lhd in: campaigns 9" in world.run("ls", "lhd", "--campaigns", 9, status=1).err
    )


@pytest.mark.parametrize("kind", KINDS)
def test_get_and_locate_take_the_same_selections(world, request, monkeypatch, kind):
    store, _ = star(world, request, kind, others=())
    fir = {key: data for key, data in OLD.items() if "FIR1" in key and "-7001-" not in key}
    monkeypatch.setattr(get, "_FILES_AT_ONCE", 3)

    for flags, expected in (
        (("--shots", "7000,7002-7050", "--diagnostics", "F?R*"), fir),
        (("--shot", 7000, "--shots", 7002, "--keys", "2003*/FIR1/*"), fir),
        (("--campaigns", "7,26"), NEW | OLD),
        (("--key", KEY, "--keys", "2025*"), NEW | {KEY: OLD[KEY]}),
    ):
        assert fetch(world, "--store", store.top, *flags) == expected
        assert {f["key"] for f in world.json("locate", "lhd", *flags)["files"]} == expected.keys()
    assert fetch(world, "--shots", "7001,7004", status=1) == of_shot(7001)
    assert "choose files" in world.run("get", "lhd", "--into", world.root, status=2).err


def test_get_takes_each_file_from_the_nearest_site_that_has_it(world, request, no_waits):
    _, source = star(world, request, "s3 files", others=["nii"], backfill=False)
    world.run("backfill", "lhd", "--to", "rec", "--campaigns", 7)
    rule = world.json("backfill", "lhd", "--to", "nii", "--campaigns", 7)["rule"]
    world.run("rules", "drop", rule)
    write(source, {KEY: b"revised" * 400})
    world.run("sync")

    said = world.run("get", "lhd", "--shot", 7001, "--into", world.root / "near").err
    assert ("Reading from nii" in said, "Reading from rec" in said) == (True, False)
    flip(world.store("nii") / min(of_shot(7002)), 0)
    assert fetch(world, "--campaigns", 7) == OLD | {KEY: b"revised" * 400}

    other = max(of_shot(7000))
    world.run("evict", "lhd", "--site", "rec", "--key", other, "--min-copies", 1, "--yes")
    assert fetch(world, "--shot", 7000) == of_shot(7000) | {KEY: b"revised" * 400}
    shutil.move(world.root / "nii/store", world.root / "nii/away")
    assert fetch(world, "--shot", 7001) == of_shot(7001)


@pytest.mark.parametrize("kind", KINDS)
def test_a_shot_is_given_as_it_was(world, request, kind):
    star(world, request, kind, others=(), backfill=False)
    before = moment()
    first, second = pulses.pulse(1), pulses.pulse(1, seed=1, names=("master", "summary"))
    source = world.directory("tokyo", ["rec"], first, name="iter", layout="imas")
    world.run("sync", "iter")
    between = moment()
    shutil.rmtree(source / pulses.folder(1))
    write(source, second)
    world.run("sync", "iter", "--yes")

    def as_of(when, status=0):
        return fetch(
            world, "--site", "rec", "--shot", 1, "--as-of", when, source="iter", status=status
        )

    assert (as_of(before, 1), as_of(between), as_of("2999-01-01")) == ({}, first, second)


def test_a_campaign_that_no_store_has_is_named_beside_one_that_is_there(world, request):
    star(world, request, others=())

    for command in (("get", "--into", world.root / "got"), ("locate",)):
        said = world.run(*command, "lhd", "--campaigns", "7,9", status=1).err
        assert "campaign 9 " in said and "campaign 7" not in said

    assert read(world.root / "got") == OLD == fetch(world, "--campaigns", "7-9")


def test_the_history_has_each_revision_and_when_it_was_last_read(world, request):
    _, source = star(world, request, others=["nii"])
    write(source, {KEY: b"revised" * 400} | shots([7003], folder="2003_7th"))
    world.run("sync")
    world.run("evict", "lhd", "--site", "nii", "--key", KEY, "--min-copies", 1, "--yes")
    before_audit = moment()
    world.run("audit", "rec", "--full")

    (file,) = world.json("locate", "lhd", "--key", KEY, "--history")["files"]

    states = [{site: c["state"] for site, c in one["copies"].items()} for one in file["history"]]
    assert states == [
        {"rec": "superseded", "nii": "removed"},
        {"rec": "verified", "nii": "removed"},
    ]
    assert [one["size"] for one in file["history"]] == [2000, 2800]
    assert all(one["copies"]["rec"]["read_at"] > before_audit for one in file["history"])
    assert "rec: superseded, last read" in world.run("locate", "lhd", "--key", KEY, "--history").out


def test_an_older_revision_is_never_given_for_the_one_of_that_time(world, request):
    _, source = star(world, request, others=["nii"])
    other, moments = min(of_shot(7001)), {}
    for site, key in ("rec", KEY), ("nii", other):
        world.run("pause", site)
        write(source, {key: b"second" * 400})
        world.run("sync")
        moments[key] = moment()
        write(source, {key: b"third" * 500})
        world.run("resume", site)
        world.run("sync")

    for key, then in moments.items():
        assert fetch(world, "--campaigns", 7, "--as-of", then)[key] == b"second" * 400
    world.run("pause", "nii")
    assert fetch(world, "--key", KEY, "--as-of", moments[KEY], status=1) == {}
