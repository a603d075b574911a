"""`[[embargoes]]` bind every way in which data can move, until their time is up."""

import grp
import os
import shutil
from datetime import UTC, datetime, timedelta

import pytest

from tests.support import pulses
from tests.support.calls import around
from tests.support.loss import lose_catalog
from tests.support.needs import need_root
from tests.support.world import flip, read, write
from tests.upkeep.sites import NEW, OLD, holders, star

KEY = min(OLD)


def embargo(world, sites, **keys):
    world.settings["embargoes"] = [{"source": "lhd", "campaigns": 7, "sites": sites} | keys]


def in_days(days):
    return datetime.now(UTC) + timedelta(days=days)


def problems(world, code):
    return [one for one in world.json("problems", status=None)["problems"] if one["code"] == code]


def line(world):
    world.site("tokyo", store=False)
    world.site("rec")
    world.site("nii")
    world.link("tokyo", "rec")
    world.link("rec", "nii")
    return world.directory("tokyo", ["rec", "nii"], NEW | OLD)


def test_rules_wait_for_the_end_and_then_the_data_flows(world):
    line(world)
    embargo(world, ["rec"], until=in_days(1))

    world.run("sync")
    world.run("status")

    assert (read(world.store("rec")), read(world.store("nii"))) == (NEW | OLD, NEW)
    assert [(one["site"], one["status"]) for one in problems(world, "withheld")] == [
        ("nii", "noted")
    ]
    for command in (("backfill", "lhd"), ("move", "lhd", "--from", "rec", "--yes")):
        said = world.run(*command, "--to", "nii", "--campaigns", 7, status=2).err
        assert "an embargo keeps campaigns 7 of lhd at rec until" in said
    assert world.json("backfill", "lhd", "--to", "nii", "--dry-run")["files"] == 0
    assert world.json("backfill", "lhd", "--to", "nii")["files"] == 0
    embargo(world, ["rec"], until=in_days(-1).date() - timedelta(days=1))
    world.run("sync")
    assert read(world.store("nii")) == NEW | OLD
    assert problems(world, "withheld") == []


def test_a_route_goes_round_a_site_that_may_not_see_the_data(world):
    line(world)
    embargo(world, ["nii", "side"])
    world.site("side", store=False)

    (problem,) = (one for one in world.json("sync", status=1)["problems"] if one["blocking"])
    assert (problem["code"], problem["site"]) == ("no_route", "nii")
    assert "embargo" in problem["reason"]
    world.link("tokyo", "side")
    world.link("side", "nii")
    sent = {(one["from"], one["to"]): one["sent_bytes"] for one in world.json("sync")["links"]}

    assert (read(world.store("rec")), read(world.store("nii"))) == (NEW, NEW | OLD)
    assert sent["tokyo", "rec"] == 0


def test_copies_that_break_it_are_a_problem_whose_evict_ends_it(world, request, postgres):
    star(world, request)
    embargo(world, ["nii", "ipp"])
    flip(world.store("rec") / KEY, 0)

    world.run("status", status=1)
    world.run("audit", "rec", "--full", "--repair", status=1)
    lose_catalog(world, postgres)
    world.run("catalog", "rebuild", status=None)
    world.run("sync")
    world.run("status", status=1)

    assert holders(world, KEY) == ["ipp", "nii"]
    (problem,) = problems(world, "embargo")
    command = problem["reason"].split("`")[1].removeprefix("shotrelay ")
    assert command == "evict lhd --site rec --campaigns 7"
    world.run(*command.split(), "--yes")
    world.run("status")
    world.run("sync")
    assert read(world.store("rec")) == NEW


def test_a_new_embargo_stops_a_delivery_that_is_under_way(world, monkeypatch):
    line(world)
    world.settings["sources"]["lhd"]["campaigns"] = 7

    def impose():
        embargo(world, ["rec"])
        world.run("status", status=None)

    around(monkeypatch, "engine_receive", "nii", before=impose)
    world.run("sync", status=None)

    assert (read(world.store("rec")), read(world.store("nii"))) == (OLD, {})


def test_no_draft_goes_to_a_site_that_may_not_see_it(world):
    line(world)
    keys = {"layout": "imas", "live": True, "marker": pulses.MARKER}
    world.directory("tokyo", ["rec", "nii"], pulses.pulse(1, 500_000), name="iter", **keys)
    world.settings["embargoes"] = [{"source": "iter", "sites": ["rec"]}]

    world.run("sync", "iter")

    assert world.sql("SELECT DISTINCT site FROM draft_copy") == [("rec",)]
    assert read(world.root / "rec/store/.shotrelay/drafts")
    world.settings["embargoes"] = [{"source": "iter", "sites": ["tokyo"]}]
    world.run("sync", "iter")
    assert not read(world.root / "rec/store/.shotrelay/drafts")


def test_a_move_leaves_it_out_even_at_the_origin(world):
    world.site("tokyo")
    world.site("rec")
    world.link("tokyo", "rec")
    source = world.directory("tokyo", [], NEW | OLD)
    embargo(world, ["rec"])
    world.run("backfill", "lhd", "--to", "rec")
    write(source, {KEY: b"revised" * 400})
    world.run("sync")
    move = ("move", "lhd", "--from", "rec", "--to", "tokyo")

    expected = world.json(*move, "--dry-run", status=1)

    assert world.json(*move, "--yes", status=1) == expected
    assert (expected["files"], expected["refused_files"]) == (2, 6)
    assert not any("2003_7th" in path for path in read(world.root / "tokyo/store"))


def test_it_knows_campaigns_that_look_like_ranges(world):
    world.pair()
    files = {f"{name}/E1": b"data" for name in ("2024-2025", "C9", "C10", "C11")}
    world.directory("tokyo", ["rec"], files, layout="pattern", pattern="(?P<campaign>[^/]+)/E")
    world.settings["sources"]["lhd"]["timezone"] = "America/Chicago"
    embargo(world, ["tokyo"], campaigns="2024-2025, C9-C10", until="9999-12-31")

    world.run("sync")

    assert list(read(world.store("rec"))) == ["C11/E1"]


@pytest.mark.parametrize("store_format", ["files", "volumes"])
@pytest.mark.parametrize("is_late", [False, True])
def test_only_its_group_may_read_until_it_ends(world, store_format, is_late):
    need_root("to give files any group")
    group = grp.getgrnam("nogroup")
    world.site("rec", store_format=store_format)
    world.directory("rec", ["rec"], NEW | OLD)
    if is_late:
        world.run("sync")
    embargo(world, ["rec"], group=group.gr_name, until=in_days(1))

    def access(key):
        (file,) = world.json("locate", "lhd", "--key", key)["files"]
        path = file["paths"]["rec"]
        folders = (os.path.dirname(path), world.store("rec"))
        modes = [os.stat(one).st_mode & 0o777 for one in (path, *folders)]
        return modes, os.stat(path).st_gid == group.gr_gid

    def open_receipts():
        receipts = (world.root / "rec/store/.shotrelay/receipts/lhd").iterdir()
        return sorted(b"2003_7th" in one.read_bytes() for one in receipts if one.stat().st_mode & 4)

    world.run("sync")
    assert access(KEY)[0][::2] == [0o640, 0o755]
    assert access(KEY)[1]
    assert store_format == "volumes" or access(KEY)[0][1] == 0o750
    assert access(min(NEW)) == ([0o644, 0o755, 0o755], False)
    assert open_receipts() == [False]
    assert world.json("audit", "rec")["findings"] == []

    embargo(world, ["rec"], group=group.gr_name, until=in_days(-1))
    world.run("sync")
    assert access(KEY)[0] == [0o644, 0o755, 0o755]
    assert open_receipts() == [False, True]


def test_a_restore_does_not_pass_a_site_that_may_not_see_it(world):
    source = line(world)
    world.run("sync")
    shutil.rmtree(source / "2003_7th")
    embargo(world, ["nii"])

    (problem,) = world.json("restore", "lhd", "--from", "nii", "--yes", status=1)["problems"]

    assert (problem["code"], read(source)) == ("no_route", NEW)


@pytest.mark.parametrize(
    ("keys", "said"),
    [
        ({"source": "ldh"}, "embargoes[0].source: there is no source ldh; did you mean lhd?"),
        ({"sites": ["rek"]}, "embargoes[0].sites: there is no site rek"),
        ({"until": "next year"}, "embargoes[0].until: 'next year' is not a date"),
        ({"campaigns": "2*"}, "embargoes[0].campaigns: '2*' has a wildcard"),
        ({"campaigns": "seven"}, "embargoes[0].campaigns: LHD's campaigns are cycle numbers"),
    ],
)
def test_a_mistake_in_an_embargo_is_named(world, keys, said):
    line(world)
    embargo(world, ["rec"])
    world.settings["embargoes"][0] |= keys

    assert said in world.run("sync", status=2).err
