"""Coverage by diagnostic, lag, and the progress of backfills."""

from datetime import UTC, datetime, timedelta

import pytest

from shotrelay.admin import backfill
from shotrelay.catalog.plan import plans
from shotrelay.catalog.reports import progress
from shotrelay.catalog.totals import coverage, subtotals
from shotrelay.config.units import parse_selection
from shotrelay.domain.selection import Selection
from shotrelay.steps.plan.plan import plan
from shotrelay.steps.scan.scan import scan
from tests.support.steps import admitted, ask, deliver
from tests.support.world import shots, write


@pytest.mark.parametrize("shots_at_once", [1, 2000])
def test_running_subtotals_equal_a_fresh_count(world, monkeypatch, shots_at_once):
    monkeypatch.setattr(subtotals, "_SHOTS_AT_ONCE", shots_at_once)
    world.site("here")
    files = shots(range(100, 104)) | {"2025-26th/index.html": b"12345"}
    world.directory("here", ["here"], files, volume_size="5kB")
    tables = ("coverage", "diagnostic_total", "shot_total", "rule_coverage", "backlog")
    with world.context() as ctx:
        scan(ctx, "lhd")
        wish = backfill.make_rule(
            ctx.config, "lhd", ["here"], parse_selection(shots="100-102", diagnostics="FIR*")
        )
        backfill.add(ctx, wish, approved=True)
        plan(ctx, "lhd")
        for replica in admitted(ctx)[:2]:
            deliver(ctx, replica)
        running = [sorted(world.sql(f"SELECT * FROM {table}")) for table in tables]
        with ctx.catalog.transaction() as db:
            coverage.outdate(db, "lhd", Selection())
        coverage.refresh(ctx.catalog, "lhd")

    assert [sorted(world.sql(f"SELECT * FROM {table}")) for table in tables] == running
    counts = "wanted_files, wanted_bytes, verified_files, verified_bytes"
    assert world.sql(
        f"SELECT diagnostic, {counts} FROM diagnostic_total WHERE site = 'here' ORDER BY 1"
    ) == [
        ("", 1, 5, 0, 0),
        ("Bolometer", 4, 8000, 2, 4000),
        ("FIR1", 4, 8000, 2, 4000),
    ]
    assert world.sql(f"SELECT shot, {counts} FROM shot_total WHERE site = 'here' ORDER BY 1")[
        2:4
    ] == [
        (101, 2, 4000, 2, 4000),
        (102, 2, 4000, 0, 0),
    ]


def test_the_planner_knows_a_large_plan_at_once(world, monkeypatch):
    monkeypatch.setattr(plans, "_FILES_AT_ONCE", 8)
    world.site("here")
    world.directory("here", ["here"], shots(range(100, 104)))
    with world.context() as ctx:
        scan(ctx, "lhd")
        plan(ctx, "lhd")

    known = "SELECT reltuples FROM pg_class WHERE oid = 'shotrelay.member'::regclass"
    assert world.sql(known) == [(8,)]


def test_lag_is_the_wait_of_the_oldest_file_that_is_still_missing(world):
    world.site("here")
    source = world.directory("here", ["here"], shots([100]), volume_size="5kB")
    with world.context() as ctx:
        scan(ctx, "lhd")
        world.sql("UPDATE rule SET created_at = now() - interval '9 hours'")
        world.sql("UPDATE revision SET sequence = sequence - 5 * 3600e6")
        write(source, shots([101]))
        scan(ctx, "lhd")
        plan(ctx, "lhd")

        def lag():
            (at_site,) = ask(world, progress.sources)[0].lags
            return at_site.files, at_site.seconds

        older, newer = admitted(ctx)
        assert lag() == (4, pytest.approx(5 * 3600, abs=600))
        deliver(ctx, older)
        assert lag() == (2, pytest.approx(0, abs=600))
        deliver(ctx, newer)
        assert lag() == (0, 0)


def test_a_file_whose_problem_is_acknowledged_is_no_lag(world):
    world.site("here", spool_size="1MiB", direct=False)
    world.directory("here", ["here"], dict.fromkeys("ab", bytes(2_000_000)), layout="plain")
    left = []
    for problem in world.json("sync", status=1)["problems"]:
        world.run("problems", "acknowledge", problem["handle"], "--reason", "x", "--until", "1d")
        (lag,) = ask(world, progress.sources)[0].lags
        left.append((lag.files, lag.seconds > 0))

    assert left == [(1, True), (0, False)]


def test_a_backfill_shows_its_progress_and_finish_time_and_is_no_lag(world):
    world.site("here")
    world.directory("here", [], shots(range(100, 106)), volume_size="5kB")
    with world.context() as ctx:
        rule = backfill.add(
            ctx, backfill.make_rule(ctx.config, "lhd", ["here"], parse_selection(shots="100-103"))
        )
        scan(ctx, "lhd", rule.selection)
        plan(ctx, "lhd", rule)
        (fresh,) = ask(world, progress.backfills)
        deliver(ctx, admitted(ctx)[0])
    world.sql(
        "UPDATE replica SET admitted_at = now() - interval '10 hours' WHERE verified_files > 0"
    )

    (begun,) = ask(world, progress.backfills)

    assert (fresh.wanted_files, fresh.verified_files, fresh.finish_at) == (8, 0, None)
    assert (begun.wanted_bytes, begun.verified_bytes) == (16_000, 4000)
    assert round((begun.finish_at - datetime.now(UTC)) / timedelta(hours=1)) == 30
    assert ask(world, progress.sources)[0].lags == []
    world.run("pause", "here")
    assert ask(world, progress.backfills)[0].finish_at is None
