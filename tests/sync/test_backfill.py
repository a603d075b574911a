"""Backfills: rules, forecasts and approval."""

import json
import os
import re

import pytest

from shotrelay.admin import backfill
from shotrelay.catalog.delivery import admission
from shotrelay.catalog.models import Step
from shotrelay.catalog.totals import timings
from shotrelay.config.units import parse_selection
from shotrelay.domain import selection
from shotrelay.steps.plan.plan import plan
from shotrelay.steps.scan.scan import scan
from tests.support.world import assert_same_tree, eventually, read, shots, write

OLD = shots(range(100, 104), folder="2003_7th")
MIDDLE = shots(range(200, 204), folder="2017-19th")
NEW = shots(range(300, 304))


@pytest.fixture
def source(world):
    world.pair()
    return world.directory("tokyo", [], OLD | MIDDLE | NEW)


def settings(world):
    return world.settings["sources"]["lhd"]


def states(world):
    return [rule["state"] for rule in world.json("rules")["rules"]]


def test_a_backfill_lists_only_its_campaigns_and_then_stands(world, source):
    report = world.json("backfill", "lhd", "--to", "rec", "--campaigns", "7, 19-21")

    assert (report["files"], report["volumes"]) == (16, 2)
    assert read(world.store("rec")) == OLD | MIDDLE
    assert world.sql("SELECT DISTINCT campaign FROM revision ORDER BY 1") == [("19",), ("7",)]
    assert states(world) == ["filled"]

    write(source, {min(OLD): b"revised", min(NEW): b"not wanted"})
    assert world.json("sync")["files"] == 1
    assert read(world.store("rec")) == OLD | MIDDLE | {min(OLD): b"revised"}
    assert world.json("backfill", "lhd", "--to", "rec", "--campaigns", "7,19,20,21")["files"] == 0
    assert states(world) == ["filled"]


def test_shots_and_diagnostics_narrow_it(world, source):
    write(source, {"2003_7th/FIR1/notes.txt": b"no shot"})

    world.run("backfill", "lhd", "--to", "rec", "--shots", "103-200", "--diagnostics", "FIR?")

    assert sorted(path.rpartition("/")[2] for path in read(world.store("rec"))) == [
        "FIR1-103-1.zip",
        "FIR1-200-1.zip",
    ]
    assert [row["wanted_files"] for row in world.json("status")["coverage"]] == [1, 1]


@pytest.mark.parametrize(
    ("glob", "matching"),
    [
        ("FIR*", ["FIR1", "FIR(2"]),
        ("FIR[0-9]", ["FIR1"]),
        ("FIR[!1]*", ["FIR(2"]),
        ("FIR(2", ["FIR(2"]),
        ("a.c", []),
        ("[", []),
        ("[z-a]", []),
        ("分光", ["分光"]),
    ],
)
def test_a_glob_means_the_same_to_postgresql(world, glob, matching):
    regex, names = selection.regex([glob]), ["FIR1", "FIR(2", "abc", "分光"]

    found = world.sql(
        "SELECT n FROM unnest(CAST(:names AS text[])) n WHERE n ~ :r", names=names, r=regex
    )

    assert [name for (name,) in found] == matching == [n for n in names if re.match(regex, n)]


@pytest.mark.parametrize(
    ("flags", "listed"),
    [
        (["--campaigns", "8"], "campaigns 7, 19, 26"),
        (["--campaigns", "7", "--shots", "5-6"], "shots 100-103"),
        (["--diagnostics", "bolo*"], "diagnostics Bolometer, FIR1"),
        (["--shots", "9-5"], "runs backwards"),
        (["--to", "tokyo"], "has no store"),
    ],
)
def test_a_selection_that_matches_nothing_lists_what_exists(world, source, flags, listed):
    assert listed in world.run("backfill", "lhd", "--to", "rec", *flags, status=2).err
    assert states(world) == []


@pytest.mark.slow
def test_a_dry_run_forecasts_and_changes_nothing(world, s3):
    world.pair(rate="16kbps")
    world.bucket(s3, "tokyo", [], OLD | NEW, egress_price="$125 / MB", volume_size="8kB")
    ask = ("backfill", "lhd", "--to", "rec", "--campaigns", 7)

    expected = world.json(*ask, "--dry-run")

    assert (expected["files"], expected["bytes"], expected["volumes"]) == (8, 16_000, 2)
    assert (expected["egress_cost"], expected["currency"]) == (2.0, "$")
    assert expected["limited_by"] == "transfer over tokyo>rec"
    assert 8 < expected["seconds"] < 30
    assert [site["has_room"] for site in expected["sites"]] == [True, True]
    assert "Never measured" in world.run(*ask, "--dry-run").out
    assert (states(world), world.store("rec").parent.exists()) == ([], False)
    world.settings["links"][0]["rate"] = "1Gbps"
    done = world.json(*ask)
    assert [done[key] for key in ("files", "bytes", "volumes")] == [8, 16_000, 2]
    assert world.json(*ask, "--dry-run")["seconds"] == 0


@pytest.mark.slow
def test_a_forecast_takes_measured_rates_and_says_when_a_store_is_too_small(world, source):
    world.settings["sites"]["rec"]["spool_size"] = world.settings["sites"]["tokyo"][
        "spool_size"
    ] = "99TB"
    with open(source / "2003_7th/huge", "wb") as sparse:
        sparse.truncate(8 * 10**12)
    with world.context() as ctx, ctx.catalog.transaction() as db:
        # Two volumes at once, in the same 10 s.
        for _ in range(2):
            timings.record(db, Step.PUBLISH, "rec", 500 * 10**6, 10, None)

    expected = world.json("backfill", "lhd", "--to", "rec", "--campaigns", 7, "--dry-run", status=1)

    assert expected["limited_by"] == "publish at rec"
    assert {step["step"]: step["seconds"] for step in expected["steps"]}[
        "publish"
    ] == pytest.approx(80_000)
    assert {site["site"]: site["has_room"] for site in expected["sites"]} == {
        "rec": False,
        "tokyo": True,
    }


def test_a_large_backfill_waits_and_no_other_run_picks_it_up(world, source):
    settings(world)["confirm_above"] = "20kB"
    ask = ("backfill", "lhd", "--to", "rec", "--campaigns", "7,19")

    assert "--yes" in world.run(*ask, status=1).err
    assert world.json("sync")["files"] == 0
    assert world.sql("SELECT count(*) FROM volume") == [(0,)]
    assert states(world) == ["waiting for approval"]

    assert world.json(*ask, "--yes")["files"] == 16
    assert (states(world), world.json("status")["problems"]) == (["filled"], [])


@pytest.mark.slow
def test_a_large_sync_waits_too(world, source):
    settings(world).update(confirm_above="20kB", replicate_to=["rec"])

    assert "48 kB" in world.run("sync", status=1).err
    assert read(world.store("rec")) == {}
    assert world.json("sync", "--yes")["files"] == 24
    write(source, {"small": b"x"})
    assert world.json("sync")["files"] == 1


def test_a_detached_rule_moves_nothing_until_a_run_takes_it_up(world, source):
    assert (
        world.json("backfill", "lhd", "--to", "rec", "--campaigns", 7, "--detach", "--yes")["files"]
        == 0
    )
    assert (states(world), read(world.store("rec"))) == (["filling"], {})

    assert world.json("sync")["files"] == 8
    assert states(world) == ["filled"]


@pytest.fixture
def running(world):
    """A backfill that would take minutes, of which one volume has arrived."""
    world.pair(rate="8Mbps")
    files = shots(range(100), size=300_000, folder="2003_7th")
    source = world.directory("tokyo", ["rec"], files, campaigns=26, volume_size="600kB")
    process = world.start("backfill", "lhd", "--to", "rec", "--campaigns", "7", "--json")
    eventually(lambda: world.sql("SELECT 1 FROM replica WHERE state = 'verified'"), every=0.3)
    yield process, source
    process.kill()
    process.communicate()


@pytest.mark.slow
def test_the_nightly_sync_overtakes_a_backfill_and_a_drop_ends_it(world, running):
    process, source = running
    write(source, NEW)

    assert world.json("sync")["files"] == 8
    assert process.poll() is None

    configured, rule = world.json("rules")["rules"]
    assert "replicate_to" in world.run("rules", "drop", configured["id"], status=2).err
    world.run("rules", "drop", rule["id"])
    out, _ = process.communicate()
    assert (process.returncode, "dropped" in json.loads(out)["problems"][0]["reason"]) == (1, True)
    kept = read(world.store("rec"))
    assert 8 < len(kept) < 200
    assert world.json("sync")["files"] == 0
    assert world.json("locate", "lhd", "--key", min(kept))["files"][0]["sites"] == ["rec"]
    assert world.spooled() == []


@pytest.mark.slow
def test_a_backfill_survives_a_kill(world, running):
    process, source = running
    process.kill()
    process.wait()
    world.settings["links"][0]["rate"] = "4Gbps"
    settings(world)["volume_size"] = "20MB"

    assert 0 < world.json("sync")["files"] < 200

    assert_same_tree(source, world.store("rec"))
    assert states(world) == ["configured", "filled"]


def test_a_backfill_leaves_the_spool_to_waiting_nightly_work(world):
    world.site("here", spool_size="1MiB", direct=False)
    files = shots(range(9), 100_000, "2003_7th") | shots([50], 600_000, diagnostics=["FIR1"])
    world.directory("here", ["here"], files, campaigns=26)
    with world.context() as ctx:
        rule = backfill.add(
            ctx,
            backfill.make_rule(ctx.config, "lhd", ["here"], parse_selection("7")),
            approved=True,
        )
        scan(ctx, "lhd")
        slow, _ = plan(ctx, "lhd", rule), plan(ctx, "lhd")
        with ctx.catalog.transaction() as db:
            # As the backfill's own process would, before the nightly one's gets its turn.
            first = admission.admit(db, admission.Volume.plan_id == slow)
            then = admission.admit(db, admission.Volume.plan_id != slow)

    assert (len(first), len(then)) == (1, 1)


@pytest.mark.slow
def test_a_rule_for_a_site_without_a_store_says_how_to_fix_or_drop_it(world, source):
    world.run("backfill", "lhd", "--to", "rec", "--campaigns", 7, "--detach", "--yes")
    ((rule,),) = world.sql("SELECT id FROM rule WHERE NOT configured")

    def reasons():
        return [problem["reason"] for problem in world.json("sync", status=1)["problems"]]

    wants, drop = (
        f"backfill {rule} wants lhd at rec",
        f"or drop the rule (`shotrelay rules drop {rule}`)",
    )
    del world.settings["sites"]["rec"]["store"]
    assert reasons() == [f"{wants}, which has no store. Set sites.rec.store, {drop}"]
    del world.settings["sites"]["rec"], world.settings["links"]
    assert reasons() == [f"{wants}, which is not in shotrelay.toml. Add the site, {drop}"]


def test_overlapping_rules_deliver_a_file_once(world, source):
    for flags in (["--campaigns", 7], ["--shots", "100-101"]):
        world.run("backfill", "lhd", "--to", "rec", *flags, "--detach", "--yes")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(admission, "_Capacity", _one_at_a_time(admission._Capacity))
        report = world.json("sync")

    assert (report["files"], states(world)) == (8, ["filled", "filled"])


def _one_at_a_time(capacity):
    class OneAtATime(capacity):
        def start(self, *args):
            return all(work.finished for work in self._started) and super().start(*args)

    return OneAtATime


def test_the_nightly_sync_inherits_a_backfills_bad_file(world, source):
    write(source, {"2003_7th/big": bytes(2**21)})
    world.settings["sites"]["rec"] |= {"spool_size": "1MiB", "direct": False}
    world.run("backfill", "lhd", "--to", "rec", "--campaigns", 7, status=1)
    del world.settings["sites"]["rec"]["spool_size"]

    assert world.json("sync")["files"] == 1
    assert world.json("status")["problems"] == []


def test_a_scan_answers_only_for_its_own_campaigns(world, source):
    settings(world).update(replicate_to=["rec"], campaigns=26)
    os.mkfifo(source / "2025-26th/pipe")
    os.mkfifo(source / "2003_7th/pipe")
    world.run("sync")

    world.run("backfill", "lhd", "--to", "rec", "--campaigns", 7, "--dry-run")

    assert len(world.json("status")["problems"]) == 2
    assert [problem["key"] for problem in world.json("sync")["problems"]] == ["2025-26th/pipe"]


def test_a_rule_whose_site_lost_its_store_is_a_problem(world, source):
    world.run("backfill", "lhd", "--to", "rec", "--campaigns", 7)
    del world.settings["sites"]["rec"]["store"]

    assert "sites.rec.store" in world.run("sync", status=1).err


@pytest.mark.slow
def test_a_small_backfill_to_a_paused_site_is_finished_after_the_resume(world, source):
    settings(world)["confirm_above"] = "1GB"
    world.run("pause", "rec")
    assert "paused" in world.run("backfill", "lhd", "--to", "rec", "--campaigns", 7, status=1).err

    world.run("resume", "rec")

    assert world.json("sync")["files"] == 8
