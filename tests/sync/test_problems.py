"""Listing, acknowledging and retrying problems."""

import getpass
import os
import re
from datetime import UTC, datetime, timedelta
from zoneinfo import ZoneInfo

import pytest

from shotrelay.catalog.models import Step
from shotrelay.catalog.plan import backfills
from shotrelay.catalog.problems import acknowledgements, problems, retries
from shotrelay.catalog.problems.problems import Counts, Problem
from shotrelay.codes import Code
from shotrelay.steps.scan.scan import scan
from tests import CHECKOUT
from tests.support.pulses import folder, pulse
from tests.support.world import read, write

KNOWN = ("--reason", "ticket 7", "--until", "14d")


@pytest.fixture
def source(world):
    """`big` doesn't fit through the spool."""
    world.site("here", spool_size="1MiB", direct=False)
    files = {"good": b"1", "big": bytes(2_000_000)}
    root = world.directory("here", ["here"], files, layout="plain")
    world.run("sync", status=1)
    return root


def listed(world, *flags):
    return world.json("problems", *flags, status=None)["problems"]


def acknowledge_the_one(world):
    (problem,) = listed(world, "--status", "open")
    world.run("problems", "acknowledge", problem["handle"], *KNOWN)
    return problem["handle"]


def test_an_acknowledged_problem_stays_visible_and_turns_nothing_red(world, source):
    world.run("problems", status=1)
    handle = acknowledge_the_one(world)

    reports = [world.json("sync"), world.json("status"), world.json("problems")]

    for report in reports:
        (problem,) = report["problems"]
        assert (problem["handle"], problem["key"], problem["blocking"]) == (handle, "big", False)
        assert problem["acknowledged"]["reason"] == "ticket 7"
        assert problem["acknowledged"]["by"].startswith(getpass.getuser())
    (row,) = reports[1]["coverage"]
    assert (row["verified_files"], row["wanted_files"]) == (1, 2)
    assert "ticket 7" in world.run("problems").out


@pytest.mark.slow
def test_an_acknowledgement_covers_no_other_file_and_no_other_gap(world, source):
    acknowledge_the_one(world)
    write(source, {"new": b"2"})
    with world.context() as ctx:
        scan(ctx, "lhd")
    world.run("status", status=1)
    world.run("sync")
    world.run("status")

    write(source, {"bigger": bytes(2_000_000)})

    assert [p["key"] for p in world.json("sync", status=1)["problems"]] == ["bigger", "big"]


def test_an_acknowledged_file_explains_the_shot_that_it_holds_back_and_no_other(world):
    world.site("here", spool_size="1MiB", direct=False)
    files = pulse(1) | pulse(2) | {f"{folder(1)}/big.h5": bytes(2_000_000)}
    source = world.directory("here", ["here"], files, layout="imas")
    world.run("sync", status=1)

    acknowledge_the_one(world)

    (row,) = world.json("status")["coverage"]
    assert (row["verified_files"], row["wanted_files"]) == (3, 7)
    write(source, pulse(1, run=2))
    with world.context() as ctx:
        scan(ctx, "lhd")
    world.run("status", status=1)


def test_an_acknowledgement_ends_on_its_date_or_when_it_is_withdrawn(world, source):
    handle = acknowledge_the_one(world)
    world.sql("UPDATE acknowledgement SET ends_at = now()")
    world.run("status", status=1)
    assert "isn't acknowledged" in world.run("problems", "withdraw", handle, status=2).err

    acknowledge_the_one(world)
    world.run("status")
    assert world.json("problems", "withdraw", handle) == {"withdrawn": 1}
    world.run("sync", status=1)


def test_a_retry_fails_until_the_cause_is_mended(world, source):
    handle = acknowledge_the_one(world)
    assert "leaves 1 problem" in world.run("problems", "retry", handle, status=1).err
    world.settings["sites"]["here"]["spool_size"] = "20MB"

    assert world.json("problems", "retry", handle)["files"] == 1

    assert (read(world.store("here")), listed(world)) == (read(source), [])
    (entry,) = world.json("problems", "acknowledgements")["acknowledgements"]
    assert (entry["handle"], entry["standing"]) == (handle, False)
    assert world.json("problems", "retry")["files"] == 0


@pytest.mark.slow
def test_a_broken_link_keeps_its_handle_from_volume_to_volume(world, no_waits):
    world.pair(engine="command", command=["false", "{source}", "{target}"])
    world.directory("tokyo", ["rec"], {"a": b"1"}, layout="plain")
    (first,) = world.json("sync", status=1)["problems"]
    acknowledge_the_one(world)

    (second,) = world.json("sync")["problems"]

    assert second["volume"] != first["volume"]
    world.run("status")
    world.settings["links"][0]["command"][0] = "no-such-tool"
    world.run("sync", status=1)


@pytest.mark.slow
def test_a_store_that_is_down_can_be_acknowledged(world, no_waits):
    world.site("here")
    source = world.directory("here", ["here"], {"a": b"1"}, layout="plain")
    world.run("sync")
    (world.root / "here/store").rename(world.root / "unmounted")
    write(source, {"b": b"2"})
    world.run("sync", status=1)

    acknowledge_the_one(world)

    world.run("sync")
    world.run("status")
    world.run("backfill", "lhd", "--to", "here", status=1)
    assert world.json("rules")["rules"][-1]["state"] == "filling"


@pytest.mark.slow
def test_what_an_audit_found_holds_up_no_backfill_and_no_night_while_its_site_is_paused(world):
    world.site("here")
    world.directory("here", ["here"], {"a": b"1"}, layout="plain")
    world.run("sync")
    with world.context() as ctx, ctx.catalog.transaction() as db:
        problems.record(db, [Problem("lhd", Step.AUDIT, Code.RECEIPT, "a bad receipt", "here")])

    world.run("backfill", "lhd", "--to", "here")

    assert "audit here --repair" in world.run("problems", "retry", status=1).err
    world.run("pause", "here")
    world.run("sync")


@pytest.mark.slow
def test_the_loss_of_much_of_a_source_or_a_store_cannot_be_acknowledged(world):
    world.site("here")
    files = {f"{n}": b"1" for n in range(10)}
    source = world.directory("here", ["here"], files, layout="plain")
    world.run("sync")
    for key in list(files)[:6]:
        (source / key).unlink()
        (world.store("here") / key).unlink()

    for step, command in (("scan", ["sync"]), ("audit", ["audit", "here"])):
        world.run(*command, status=1)
        refusal = world.run("problems", "acknowledge", "--all", "--step", step, *KNOWN, status=2)
        assert "is a question" in refusal.err


@pytest.mark.slow
def test_a_source_that_is_down_can_be_acknowledged(world, no_waits):
    world.site("here")
    source = world.directory("here", ["here"], {"a": b"1"}, layout="plain")
    world.run("sync")
    source.rename(world.root / "unmounted")
    world.run("sync", status=1)

    handle = acknowledge_the_one(world)

    assert [problem["handle"] for problem in world.json("sync")["problems"]] == [handle]


def test_a_retry_through_the_catalog_makes_a_postponed_backfill_due(world, no_waits):
    world.pair(engine="command", command=["false", "{source}", "{target}"])
    world.directory("tokyo", [], {"a": b"1"}, layout="plain")
    world.run("backfill", "lhd", "--to", "rec", status=1)

    with world.context() as ctx, ctx.catalog.transaction() as db:
        assert backfills.claim_due(db, "lhd", expired_too=True) is None
        assert retries.ask(db, problems.matching(["lhd"])) == retries.Retry(1, ["lhd"])
        assert backfills.claim_due(db, "lhd", expired_too=True)

    assert listed(world)[0]["retried_at"]


@pytest.mark.slow
def test_many_problems_are_counted_paged_and_acknowledged_together(world):
    world.site("here")
    source = world.directory("here", ["here"], {"a": b"1"}, layout="plain")
    os.mkfifo(source / "pipe")
    world.run("sync")
    keys = [b"%d\xff_%s" % (n, b"odd" if n % 2 else b"even") for n in range(10_050)]
    with world.context() as ctx, ctx.catalog.transaction() as db:
        problems.record(
            db, (Problem("lhd", Step.AUDIT, Code.CORRUPT, "bad", key=key) for key in keys)
        )

    last = world.json("problems", "--limit", 5000, "--page", 3, status=1)
    assert (len(last["problems"]), last["pages"], last["problems"][-1]["key"]) == (51, 3, "pipe")
    assert listed(world, "--containing", "%") == []
    report = world.run("sync", status=1)
    assert "10,050 problems" in report.err
    assert "10,051 problems" in report.out

    done = world.json("problems", "acknowledge", "--all", "--containing", "\udcff_odd", *KNOWN)

    assert done["acknowledged"] == 5025
    with world.context() as ctx, ctx.catalog.snapshot() as db:
        assert problems.count_by_place(db) == {
            ("lhd", None, Step.AUDIT): Counts(open=5025, acknowledged=5025),
            ("lhd", None, Step.SCAN): Counts(noted=1),
        }
    assert world.json("problems", "withdraw", "--all") == {"withdrawn": 5025}


def test_bad_requests_get_one_line_and_change_nothing(world, source):
    (handle,) = (problem["handle"] for problem in listed(world))
    for args, complaint in [
        (("acknowledge", *KNOWN), "either handles"),
        (("acknowledge", handle, "nothing", *KNOWN), "no problem nothing"),
        (("acknowledge", handle, "--reason", " ", "--until", "1d"), "reason: say why"),
        (("acknowledge", handle, "--reason", "x", "--until", "2020-01-01"), "is in the past"),
        (("acknowledge", handle, "--reason", "x", "--until", "3/4/31"), "is not a date"),
        (("acknowledge", handle, "--reason", "x", "--until", "9" * 20 + "d"), "is not a date"),
        (("--site", "here", "acknowledge", "--all", *KNOWN), "after `acknowledge`"),
        (("retry", "nothing"), "no problem nothing"),
        (("--step", "pakc"), "did you mean pack?"),
    ]:
        (line,) = world.run("problems", *args, status=2).err.splitlines()
        assert complaint in line
    assert world.sql("SELECT * FROM acknowledgement") == []


def test_a_plan_that_waits_for_approval_cannot_be_acknowledged(world):
    world.site("here")
    world.directory("here", ["here"], {"a": bytes(2000)}, layout="plain", confirm_above="1kB")
    world.run("sync", status=1)

    assert (
        "needs your approval" in world.run("problems", "acknowledge", "--all", *KNOWN, status=2).err
    )


def test_an_end_date_includes_its_day():
    end = acknowledgements.parse_end("2031-03-31", ZoneInfo("Asia/Tokyo"))

    assert end == datetime(2031, 3, 31, 14, 59, 59, tzinfo=UTC)
    assert acknowledgements.parse_end("2 weeks") - datetime.now(UTC) > timedelta(days=13.9)


def test_a_handle_goes_by_the_code_and_not_by_the_words():
    def handle(code, reason):
        return Problem("lhd", Step.PACK, code, reason, "rec").handle

    assert handle(Code.DISK_FULL, "no space") == handle(Code.DISK_FULL, "over the quota")
    assert handle(Code.DISK_FULL, "it failed") != handle(Code.DENIED, "it failed")


def test_the_agent_and_the_manual_have_the_codes_of_the_core():
    declared = re.search(
        r"enum Code \{(.*?)\}", (CHECKOUT / "agent/src/error.rs").read_text(), re.S
    )
    agents = {
        re.sub(r"\B([A-Z])", r"_\1", name).lower() for name in re.findall(r"\w+", declared[1])
    }
    page = (CHECKOUT / "docs/reference/problems.md").read_text()
    section = page.partition("## Codes")[2].partition("\n## ")[0]
    rows = (line.split("|")[1] for line in section.splitlines() if line.startswith("| `"))

    assert "disk_full" in agents and agents <= set(Code)
    assert {code for row in rows for code in re.findall(r"`(\w+)`", row)} == set(Code)
