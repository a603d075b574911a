"""`history`, `report` and `catalog sql`."""

from datetime import UTC, datetime

import pytest

from tests.support.world import flip, write
from tests.upkeep.sites import NEW, OLD, star

KEY = min(OLD)


@pytest.fixture
def lived(world, request, monkeypatch):
    monkeypatch.setenv("SUDO_USER", "<b>aiko")
    _, source = star(world, request, others=["nii"])
    write(source, {KEY: b"revised" * 400})
    (source / max(OLD)).unlink()
    world.run("sync")
    flip(world.store("nii") / KEY, 0)
    world.run("audit", "nii", "--full", status=1)
    world.run("problems", "acknowledge", "--all", "--reason", "<i>soon", "--until", "7d")
    world.run("problems", "withdraw", "--all")
    world.run("audit", "nii", "--full", "--repair")
    world.run("restore", "lhd", "--from", "nii")
    world.run("pause", "nii")
    world.run("resume", "nii")
    world.run("evict", "lhd", "--site", "rec", "--shot", 7001, "--min-copies", 1, "--yes")
    world.run("rules", "drop", 2)


def test_the_history_says_who_did_what(world, lived):
    events = world.json("history", "--since", "2020-01-01")["events"]

    assert [event["action"] for event in events] == [
        *("backfill", "acknowledge", "withdraw", "restore", "pause", "resume", "evict", "drop")
    ]
    assert {event["by"].partition("@")[0] for event in events} == {"<b>aiko"}
    assert events[-2]["subject"] == "shots 7001 of lhd at rec: 2 files (4 kB)"
    viewed = world.json("catalog", "sql", "SELECT action FROM v_history ORDER BY at;")["rows"]
    assert viewed == [{"action": event["action"]} for event in events]
    assert world.json("history", "--since", "2999-01-01")["events"] == []
    assert "is not a date" in world.run("history", "--since", "May", status=2).err


def test_the_report_has_the_months_figures_in_one_page(world, lived):
    month = f"{datetime.now(UTC):%Y-%m}"

    figures, page = world.json("report", "--month", month), world.run("report").out

    assert [(row["site"], row["files"]) for row in figures["arrived"]] == [("nii", 8), ("rec", 9)]
    (changes,) = figures["changes"]
    assert [changes[f"{what}_files"] for what in ("new", "revised", "gone")] == [8, 1, 1]
    old, new = figures["campaigns"]
    assert (old["sites"]["rec"]["files"], old["single_copy_files"]) == (4, 2)
    assert (new["sites"]["rec"]["complete"], new["sites"]["nii"]["complete"]) == (True, None)
    nii = figures["stores"][0]
    assert (nii["audits"], nii["damaged_files"], nii["repaired_files"]) == (2, 2, 1)
    assert nii["oldest_read_at"].startswith(month)
    assert page.count("<svg") == 2
    assert "&lt;b&gt;aiko" in page
    assert not any(part in page for part in ("<b>", "<i>soon", "<script", "http", "src="))
    assert world.json("report", "--month", "2020-01")["arrived"] == []
    assert "Nothing arrived" in world.run("report", "--month", "2020-01").out


def test_sql_reads_the_views_and_changes_nothing(world, request):
    star(world, request, others=(), backfill=False)
    query = "SELECT sum(bytes) AS total FROM v_copies WHERE key LIKE '%:x%' OR key LIKE '%.zip'"

    assert world.json("catalog", "sql", query) == {"rows": [{"total": 2000 * len(NEW)}]}
    assert world.run("catalog", "sql", query).out == "total\n4000\n"
    assert "v_files" in world.run("catalog", "sql").out
    for bad in (
        "DELETE FROM member",
        "SELECT 1; COMMIT; DELETE FROM shotrelay.member",
        "WITH gone AS (DELETE FROM member RETURNING 1) SELECT * FROM gone",
        "SELECT nextval('plan_id_seq')",
        "SELECT nothing FROM v_files",
    ):
        assert "Write one SELECT" in world.run("catalog", "sql", bad, status=2).err
    assert world.sql("SELECT count(*) FROM member") == [(2,)]
