"""What the Replication page reads and how it writes it, with no Airflow."""

import os
import re
from contextlib import closing

import pytest
import sqlalchemy as sa
from hypothesis import given
from hypothesis import strategies as st

from bench import synthetic_catalog as synthetic
from shotrelay import text
from shotrelay.catalog import Catalog, database
from shotrelay.catalog.audit import findings
from shotrelay.catalog.models.audit import Flaw
from shotrelay.catalog.problems import problems
from shotrelay.catalog.reports import (
    coverage_grid,
    file_search,
    last_audit,
    last_sync,
    progress,
    shot_delays,
)
from shotrelay.catalog.reports.coverage_grid import Fill
from shotrelay.catalog.reports.last_sync import Verdict
from shotrelay.catalog.sites import space
from shotrelay.config.units import parse_globs
from shotrelay.domain.selection import regex
from shotrelay.errors import TemporaryError
from shotrelay.plugins import rendering, spreadsheets
from shotrelay.plugins.search import search
from tests.support.world import shots, write


@pytest.fixture(scope="module")
def catalog(postgres):
    with closing(Catalog(postgres.new_catalog())) as catalog:
        catalog.prepare()
        synthetic.fill(catalog, scale=0.001)
        yield catalog


@pytest.fixture
def db(catalog):
    """What a test changes is rolled back."""
    with catalog.connection() as db:
        db.execute(sa.text("SET search_path = shotrelay"))
        yield db


def column(db, query):
    return db.scalars(sa.text(query)).all()


def pages(read):
    after, found = None, []
    while True:
        found.append(page := read(after))
        if (after := page.more_after) is None:
            return found


def source(db, name):
    return next(one for one in progress.sources(db) if one.name == name)


def test_a_cell_is_complete_only_when_the_site_has_all_of_it(db):
    rows = {row.name: row for row in coverage_grid.campaigns(db, "lhd")}
    fills = {name: rows[name].at("nii").fill for name in ("7", "15", "20", "22", "23", "28")}
    assert fills == {
        "7": Fill.UNWANTED,
        "15": Fill.PART,
        "20": Fill.COMPLETE,
        **dict.fromkeys(("22", "23", "28"), Fill.INCOMPLETE),
    }
    others = "SELECT count(*) FROM revision WHERE campaign = '15' AND diagnostic !~ '^Bolometer'"
    assert [rows["15"].at("nii").gap_files] == column(db, others)
    assert list(rows)[:3] == ["1", "2", "3"]


def test_a_missing_empty_folder_keeps_a_campaign_from_being_complete(db):
    db.execute(sa.text("UPDATE coverage SET wanted_directories = 1 WHERE campaign = '1'"))
    assert coverage_grid.campaigns(db, "lhd")[0].at("rec").fill == Fill.INCOMPLETE


@pytest.mark.parametrize("incomplete", [False, True])
def test_the_pages_of_each_level_hold_every_row_once(db, monkeypatch, incomplete):
    monkeypatch.setattr(coverage_grid, "SHOTS_A_PAGE", 2)
    monkeypatch.setattr(coverage_grid, "DIAGNOSTICS_A_PAGE", 40)
    failed = (
        "id IN (SELECT revision_id FROM member JOIN replica USING (volume_id) "
        "WHERE state = 'failed')"
    )
    files = f"FROM revision WHERE campaign = '28' AND {failed if incomplete else 'true'} ORDER BY 1"

    def names(read, *place):
        found = pages(lambda a: read(db, "lhd", "28", *place, after=a, incomplete=incomplete))
        return [row.name for page in found for row in page.rows]

    assert names(coverage_grid.diagnostics) == column(db, f"SELECT DISTINCT diagnostic {files}")
    its_shots = column(db, f"SELECT DISTINCT shot {files}")
    assert len(its_shots) == (2 if incomplete else 8)
    assert (
        names(coverage_grid.shots) == names(coverage_grid.shots_of_diagnostic, "ECE") == its_shots
    )


def test_a_rare_diagnostic_is_followed_through_pages_that_end_early(db, monkeypatch):
    monkeypatch.setattr(coverage_grid, "_MOST_FILES_COUNTED", 400)

    def read(name):
        place = ("lhd", synthetic.LARGEST, name)
        return pages(
            lambda a: coverage_grid.shots_of_diagnostic(db, *place, after=a, incomplete=False)
        )

    found = read(synthetic.RARE_DIAGNOSTIC)
    assert [len(page.rows) for page in found] == [1, 0, 0, 1]
    assert read("Bolometer")[0].rows[0].name == coverage_grid.NO_SHOT


def test_the_files_of_a_shot_come_in_pages(db):
    [shot] = column(db, "SELECT max(shot) FROM revision WHERE campaign = '20'")

    def read(**options):
        browse = lambda a: file_search.Browser(db, "lhd", ["rec", "nii"], a)  # noqa: E731
        return [f.key for p in pages(lambda a: browse(a).of_shot(shot, **options)) for f in p.files]

    keys = column(db, f"SELECT key FROM revision WHERE shot = {shot} ORDER BY key")
    assert len(keys) == 150 and read() == keys
    assert read(incomplete=True) == read(campaign="21") == []
    assert read(diagnostic="FIR1") == [key for key in keys if b"/FIR1/" in key]


@pytest.mark.parametrize(
    ("typed", "files"),
    [
        ("1998-1st/ECE/000-099/ECE-1-1.zip", 1),
        (" 1998-1st/ECE/000-099/ECE-1-1.zip\n", 1),
        ("s3://synthetic-lhd/1998-1st/ECE/000-099/ECE-1-1.zip", 1),
        ("/archive/lhd/1998-1st/ECE/000-099/ECE-1-1.zip", 1),
        ("ECE-1-1.zip", 1),
        ("1998-1st/ECE/", 2),
        ("1", 17),
        ("shot #1", 17),
        ("1998-1st", 34),
        (r"2021-23rd/Bolometer/README.txt\r", 1),
        ("ECE-1-1", 1),
        ("000-099/ECE-1-", 1),
        *((nothing, 0) for nothing in ("", "%", "_998", "9" * 30, r"\xff", r"\udc80")),
    ],
)
def test_search_takes_whatever_names_a_file(db, typed, files):
    stores = [site for site in space.sites(db) if site.store]
    hits, _ = search(db, [source(db, "lhd")], stores, typed, None)
    assert sum(len(hit.found.files) for hit in hits) == files


def test_a_night_is_verified_only_when_nothing_speaks_against_it(db):
    def verdict(*changes):
        with db.begin_nested() as trial:
            for change in changes:
                db.execute(sa.text(change))
            night = last_sync.last(db, source(db, "lhd"))
            trial.rollback()
        return night.verdict

    mended, whole = "DELETE FROM problem", "DELETE FROM backlog"
    assert verdict() == Verdict.FAILED
    assert verdict(mended) == Verdict.BEHIND
    assert verdict(mended, whole) == Verdict.VERIFIED
    for change, expected in {
        "UPDATE replica SET finished_at = NULL WHERE state = 'failed'": Verdict.STOPPED,
        "UPDATE replica SET finished_at = NULL, lease_until = 'infinity'": Verdict.RUNNING,
        "UPDATE campaign SET stale = true": Verdict.COUNTING,
        "UPDATE source SET scanned_at = NULL": Verdict.NEVER,
    }.items():
        assert verdict(mended, whole, change) == expected
    asks = "UPDATE problem SET code = 'approval', plan_id = (SELECT max(id) FROM plan WHERE "
    asks += "source = 'lhd' AND work = 'sync')"
    assert verdict("UPDATE plan SET awaits = 'large'", asks) == Verdict.APPROVAL
    long_ago = (
        "UPDATE plan SET created_at = now() - interval '2 days'",
        "UPDATE source_setting SET scheduled_at = now() - interval '9 days'",
    )
    assert verdict(mended, whole, *long_ago) == Verdict.OVERDUE
    unscanned = ("UPDATE source SET scanned_at = now() - interval '3 days'", long_ago[1])
    assert verdict(mended, whole, *unscanned, "UPDATE plan SET created_at = now()") == "unscanned"
    known = """INSERT INTO acknowledgement
        (handle, source, step, code, problem, reason, person, ends_at)
        SELECT handle, source, step, code, reason, '', '', now() + interval '1 day' FROM problem"""
    assert verdict(whole, known) == Verdict.ACKNOWLEDGED
    of_backfill = "UPDATE problem SET plan_id = (SELECT max(id) FROM plan WHERE rule_id > 0)"
    assert verdict(whole, of_backfill) == Verdict.VERIFIED


def test_a_live_shot_is_late_once_its_deadline_has_passed(db):
    newest = shot_delays.newest_shots(db, "iter", 48)
    assert [shot.number for shot in newest if shot.late] == [104386]
    assert shot_delays.newest_shots(db, "iter", 2, before=newest[9].id) == newest[10:12]
    db.execute(sa.text("UPDATE shot SET sequence = 2 WHERE number = 104390"))
    rewritten = shot_delays.newest_shots(db, "iter", 11)[-1]
    assert rewritten.late and not rewritten.verified and rewritten.seconds > 30 * 60


def test_an_audit_that_stopped_is_shown_beside_the_last_that_finished(db):
    stopped = (
        """INSERT INTO audit (site, holder, "full", error) VALUES ('rec', '', false, 'gone')"""
    )
    db.execute(sa.text(stopped))
    rec, nii = last_audit.of_sites(db, ["rec", "nii"])
    assert (rec.unfinished.stopped, rec.finished.unknown, nii.unfinished) == ("gone", 1, None)
    assert len(last_audit.findings(db, rec.finished.id, ["lhd"])) == 1
    assert last_audit.findings(db, rec.finished.id, ["iter"]) == []


def test_a_retry_audits_again_only_where_a_sync_is_no_cure(db):
    def found(site, flaw):
        return findings.Found("lhd", flaw, b"name", "wrong").problem(site)

    problems.record(db, [found("rec", Flaw.CORRUPT), found("nii", Flaw.RECEIPT)])
    assert last_audit.to_repeat(db, problems.matching()) == ["nii"]


def test_a_statement_that_waits_too_long_ends_in_one_line(db):
    with pytest.raises(TemporaryError, match="was busy"), database.time_limit(db, 0.01):
        db.execute(sa.text("SELECT pg_sleep(60)"))


def test_a_real_sync_shows_as_it_went(world, monkeypatch):
    world.pair()
    root = world.directory("tokyo", ["rec"], shots(range(2)), campaigns="26")
    write(root, {os.fsdecode(b"2025-26th/odd/\xff\r"): b"odd"})
    for number in range(5):
        os.mkfifo(root / f"2025-26th/pipe{number}")
    world.run("sync")
    monkeypatch.setattr(problems, "_BATCH", 2)
    with world.context() as ctx, ctx.catalog.snapshot() as db:
        night = last_sync.last(db, source(db, "lhd"))
        assert (night.verdict, night.arrivals) == (
            Verdict.VERIFIED,
            [last_sync.Arrival("rec", 5, 8003)],
        )
        [row] = coverage_grid.campaigns(db, "lhd")
        assert (row.files, row.at("rec").fill) == (5, Fill.COMPLETE)
        stores = [site for site in space.sites(db) if site.store]
        [file] = search(db, [night.source], stores, r"2025-26th/odd/\xff\r", None)[0][0].found.files
        assert list(file.copies) == ["rec"]
        every = list(problems.every(ctx.catalog, problems.matching()))
        assert len(every) == len({problem.key for problem in every}) == 5


@pytest.mark.parametrize("dag", ["iter_deliver", "iter_live_deliver"])
def test_a_delivery_links_to_its_log_unless_the_command_line_made_it(dag):
    link = rendering.delivery_url(f"{dag}/v_at_rec", "iter", "pack")

    assert link == f"../dags/{dag}/runs/v_at_rec/tasks/pack"
    assert rendering.delivery_url("sync/4711", "iter", "pack") is None


@given(st.binary())
def test_a_key_shows_as_text_and_nothing_else(key):
    html = rendering.key(key)
    bare = html.replace(type(html)('<span class="spelt">'), "").replace(type(html)("</span>"), "")
    assert not set(bare) & set("<>\"'")
    assert bare.unescape() == text.printable(key)


@given(st.integers(1, 10**16), st.integers(1, 10**16))
def test_a_share_is_never_rounded_to_all_or_nothing(there, missing):
    assert rendering.percent(there, there + missing) not in ("100%", "0%")


@given(st.text(min_size=1))
def test_the_glob_for_a_diagnostic_selects_it(name):
    assert re.fullmatch(regex(parse_globs(rendering.glob(name))), name, re.DOTALL)


@pytest.mark.parametrize(
    "key",
    ["=1+1", "+A1", "-2", "@SUM(A1)", " =1", "'x", "007", "1e5", "2025-01", "MAR1", "true", "1/2"],
)
def test_csv_guards_what_a_spreadsheet_would_turn_into_something_else(key):
    assert spreadsheets.as_text(key.encode()) == f"'{key}"


def test_csv_leaves_other_keys_as_they_show():
    for key in (b"2025-26th/FIR1/0-99/FIR1-7-1.zip", b"a=b", b"\t=1", b"\xff\r", "日本".encode()):
        assert spreadsheets.as_text(key) == text.printable(key)
