"""Relays, sites that come late or go away, and timetables."""

import json
import os
import shutil
from datetime import UTC, datetime

import pytest

from shotrelay.config import Link
from tests.support.world import assert_same_tree, eventually, flip, read, shots, write

FILES = shots(range(6), size=100_000)


def chain(world, relay_store=True, **link):
    world.site("tokyo", store=False)
    world.site("rec", store=relay_store)
    world.site("nii")
    world.link("tokyo", "rec", **link)
    world.link("rec", "nii", **link)


def sent(report):
    return {f"{link['from']}>{link['to']}": link["sent_bytes"] for link in report["links"]}


def used(report):
    return [link for link, size in sent(report).items() if size]


def want(world, *sites):
    world.settings["sources"]["lhd"]["replicate_to"] = list(sites)


@pytest.mark.parametrize("relay_store", [True, False])
def test_each_link_carries_a_volume_once_however_many_lie_beyond(world, relay_store):
    chain(world, relay_store)
    world.site("qst")
    world.link("rec", "qst")
    sites = ["nii", "qst"] + ["rec"] * relay_store
    source = world.directory("tokyo", sites, FILES, volume_size="400kB")

    report = world.json("sync")

    assert (report["files"], report["volumes"]) == (12, 3)
    assert len(set(sent(report).values())) == 1
    assert sent(report)["tokyo>rec"] < 1_400_000
    for site in sites:
        assert_same_tree(source, world.store(site))
    assert world.spooled() == []


@pytest.mark.slow
@pytest.mark.parametrize("store_format", ["files", "volumes"])
def test_a_site_added_later_is_filled_from_the_nearest_store(world, s3, store_format, monkeypatch):
    chain(world)
    world.settings["sites"]["rec"]["store_format"] = store_format
    files = FILES | {"a": b"1", "a/b": b"2"}
    world.bucket(s3, "tokyo", ["rec"], files)
    world.run("sync")
    want(world, "rec", "nii")
    monkeypatch.setattr("shotrelay.sources.s3.Bucket.staging", lambda *_: pytest.fail("fetched"))

    report = world.json("sync")

    assert (report["files"], used(report)) == (14, ["rec>nii"])
    assert sorted(read(world.store("nii")).values()) == sorted(files.values())


def test_a_bad_copy_is_not_passed_on_but_replaced_from_the_source(world):
    chain(world)
    source = world.directory("tokyo", ["rec"], FILES)
    world.run("sync")
    flip(world.store("rec") / min(FILES), 5)
    (world.store("rec") / max(FILES)).unlink()
    want(world, "rec", "nii")

    report = world.json("sync")

    assert 200_000 <= sent(report)["tokyo>rec"] < 300_000
    assert_same_tree(source, world.store("nii"))
    assert_same_tree(source, world.store("rec"))
    assert [row["verified_files"] for row in world.json("status")["coverage"]] == [12, 12]


@pytest.mark.slow
def test_a_paused_site_holds_up_nobody_and_is_filled_later(world):
    chain(world)
    for site in world.settings["sites"].values():
        site["spool_size"] = "1MiB"
    source = world.directory("tokyo", ["rec", "nii"], FILES)
    world.run("pause", "nii")

    night = world.json("sync")

    assert (used(night), world.spooled()) == (["tokyo>rec"], [])
    assert [(p["site"], p["blocking"]) for p in night["problems"]] == [("nii", False)]
    assert world.json("status", status=1)["paused"] == ["nii"]
    assert (
        "paused" in world.json("locate", "lhd", "--shot", 1, status=1)["files"][0]["absent"]["nii"]
    )
    world.run("resume", "nii")
    assert used(world.json("sync")) == ["rec>nii"]
    assert_same_tree(source, world.store("nii"))


def with_detour(world, **link):
    chain(world, relay_store=False, **link)
    world.site("eu", store=False)
    world.link("tokyo", "eu")
    world.link("eu", "nii")
    return world.directory("tokyo", ["nii"], FILES, volume_size="200kB")


@pytest.mark.slow
def test_work_goes_round_a_relay_that_is_down(world, no_waits):
    source = with_detour(world)
    world.settings["sites"]["rec"]["agent_path"] = "/no/agent"

    report = world.json("sync")

    assert used(report) == ["tokyo>eu", "eu>nii"]
    assert [(p["site"], p["blocking"]) for p in report["problems"]] == [("rec", False)]
    assert_same_tree(source, world.store("nii"))


@pytest.mark.slow
def test_work_goes_round_a_link_that_breaks(world, no_waits):
    source = with_detour(world, engine="command", command=["false", "{source}", "{target}"])

    report = world.json("sync")

    assert used(report) == ["tokyo>eu", "eu>nii"]
    assert_same_tree(source, world.store("nii"))
    assert world.spooled() == []


@pytest.mark.slow
def test_a_pause_reroutes_a_run_that_is_under_way(world):
    source = with_detour(world, rate="8kbps")
    run = world.start("sync", "--json")
    eventually(lambda: list(world.spool("rec").glob("lhd-*")))

    world.run("pause", "rec")
    out, err = run.communicate()

    assert run.returncode == 0, err
    assert used(json.loads(out)) == ["tokyo>eu", "eu>nii"]
    assert_same_tree(source, world.store("nii"))
    world.run("resume", "rec")
    world.run("sync")
    assert world.spooled() == []


@pytest.mark.slow
def test_a_relay_whose_store_is_unmounted_still_relays(world):
    chain(world)
    source = world.directory("tokyo", ["rec", "nii"], {"a": b"a"})
    world.run("sync")
    shutil.rmtree(world.store("rec").parent)
    write(source, FILES)

    report = world.json("sync", status=1)

    assert [problem["site"] for problem in report["problems"]] == ["rec"]
    assert_same_tree(source, world.store("nii"))


OFFICE = {
    "from": "a",
    "to": "b",
    "rate": "8Gbps",
    "timezone": "Europe/Paris",
    "timetable": [
        {"days": "Mon-Fri", "from": "8:00", "to": "18:00", "rate": "2Gbps"},
        {"days": "Saturday", "from": "22:00", "to": "02:00", "rate": "1Gbps"},
    ],
}


@pytest.mark.parametrize(
    ("utc", "gbps"),
    [
        ("2026-01-05 06:59", 8),
        ("2026-01-05 07:00", 2),
        ("2026-01-05 17:00", 8),
        ("2026-07-06 06:00", 2),
        ("2026-01-10 12:00", 8),
        ("2026-01-11 00:30", 1),
        ("2026-01-10 00:30", 8),
    ],
)
def test_a_timetable_keeps_local_time(utc, gbps):
    assert Link(**OFFICE).rate_at(datetime.fromisoformat(f"{utc}Z")) == gbps * 10**9


def test_a_forecast_follows_the_timetable():
    monday_at_five = datetime(2026, 1, 5, 16, tzinfo=UTC)

    seconds = Link(**OFFICE).seconds_for(3600 * (2 + 4) * 10**9, monday_at_five, float)

    assert seconds == pytest.approx(5400)


@pytest.mark.slow
def test_a_timetable_changes_the_rate_of_a_running_transfer(world, monkeypatch):
    # At the office's rate it would take a day.
    office = [{"from": "08:00", "to": "18:00", "rate": "8kbps"}]
    world.pair(timezone="UTC", timetable=office)
    source = world.directory("tokyo", ["rec"], {"big": os.urandom(10**8)})
    hours = iter([17, 17, 17])
    monkeypatch.setattr(
        "shotrelay.steps.deliver.transfer._now",
        lambda: datetime(2026, 1, 5, next(hours, 18), tzinfo=UTC),
    )

    assert "timetable sets tokyo>rec to 4 Gbps" in world.run("sync").err
    assert_same_tree(source, world.store("rec"))
