"""What the Replication page is told after things really happened. No Airflow runs."""

import shutil

import pytest

from shotrelay.catalog.plan import approvals
from shotrelay.catalog.problems import problems
from shotrelay.catalog.reports import file_search, last_audit, progress
from shotrelay.catalog.sites import space
from shotrelay.plugins import rendering
from shotrelay.plugins.search import search
from tests.support import pulses
from tests.support.world import flip, read, shots, write

FILES = shots(range(10))
KEY = min(FILES)


@pytest.fixture
def synced(world):
    world.pair()
    source = world.directory("tokyo", ["rec"], FILES)
    world.run("sync")
    return source


def ask(world, question):
    with world.context() as ctx, ctx.catalog.transaction() as db:
        return question(db)


def find(world, typed):
    def question(db):
        return search(db, progress.sources(db), space.sites(db), typed, None)

    hits, is_complete = ask(world, question)
    return [file for hit in hits for file in hit.found.files], is_complete


def test_a_file_is_found_by_its_name_without_reading_every_key(world, monkeypatch):
    world.pair()
    memo, padded = (
        "2025-26th/notes/較正メモ 948601.txt",
        "1998_1st/FIR1/7000-7099/FIR1007012-001.dat",
    )
    world.directory("tokyo", ["rec"], shots([948601]) | {memo: b"1", padded: b"2"})
    runs = ("iter/3/134173/106/equilibrium.h5", "iter/3/134173/107/equilibrium.h5")
    world.directory("tokyo", ["rec"], dict.fromkeys(runs, b"3"), name="iter", layout="imas")
    world.run("sync")
    assert [file.key.decode() for file in find(world, "メモ")[0]] == [memo]
    monkeypatch.setattr(file_search.Browser, "containing", lambda *_: None)

    for typed, keys in {
        "equilibrium.h5": runs,
        "較正メモ 948601.txt": [memo],
        "Bolometer-948601": [min(shots([948601]))],
        "FIR1007012": [padded],
        "134173/106": runs[:1],
    }.items():
        assert [file.key.decode() for file in find(world, typed)[0]] == list(keys), typed
    assert find(world, "メモ") == ([], False)


def test_a_repair_ends_the_acknowledgement_and_stays_listed_with_true_counts(world, synced):
    def damage():
        flip(world.store("rec") / KEY, 0)
        world.run("audit", "rec", "--full", status=1)

    damage()
    world.run("problems", "acknowledge", "--all", "--reason", "soon", "--until", "0d", status=2)
    world.run("problems", "acknowledge", "--all", "--reason", "soon", "--until", "7d")
    write(synced, {max(FILES): b"revised" * 400})
    world.run("sync")
    assert world.json("problems", "acknowledgements")["acknowledgements"] == []

    audit = world.json("audit", "rec", "--full")

    assert (audit["read_files"], audit["held_files"]) == (20, 20)
    (repair,) = ask(world, lambda db: last_audit.repairs(db, "rec", ["lhd"]))
    assert (repair.name.decode(), repair.flaw) == (KEY, "corrupt")
    damage()


def test_an_approval_needs_no_run_and_covers_only_what_was_shown(world):
    world.pair()
    source = world.directory("tokyo", ["rec"], FILES, confirm_above="10kB")

    def answer(how):
        (question,) = ask(world, lambda db: problems.read(db, problems.matching()))
        assert question.explanation == [
            f"{len(read(source))} files ({2 * len(read(source))} kB) of campaign 26 to rec"
        ]
        assert KEY.encode() in question.first_keys
        return ask(world, lambda db: how(db, question.plan_id, "aiko"))

    world.run("sync", status=1)
    assert "were not copied" in answer(approvals.reject)
    (noted,) = world.json("problems")["problems"]
    assert "aiko has rejected" in noted["reason"]
    answer(approvals.approve)
    write(source, shots(range(10, 20)))
    world.run("sync", status=1)
    answer(approvals.approve)
    assert world.json("sync")["files"] == 40
    write(source, shots(range(20, 30)))
    world.run("sync", status=1)


def test_an_approval_does_not_cover_a_larger_plan_that_was_asked_about_before(world):
    world.pair()
    source = world.directory("tokyo", ["rec"], FILES, confirm_above="10kB")
    world.run("sync", status=1)
    for key in sorted(FILES)[6:]:
        (source / key).unlink()
    world.sql(
        "UPDATE revision SET gone_at = now() WHERE key > :last", last=sorted(FILES)[5].encode()
    )
    world.run("sync", status=1)
    ask(world, lambda db: approvals.approve(db, 2, "aiko"))

    write(source, shots(range(20, 26)))

    assert world.json("sync", status=1)["files"] == 0


def test_rejecting_one_of_two_equal_backfills_says_that_the_other_goes_on(world):
    world.pair()
    world.directory("tokyo", [], shots([9], folder="2009-13th"), confirm_above="1kB")
    for _ in range(2):
        world.run("backfill", "lhd", "--to", "rec", "--campaigns", "2009-13th", status=1)
    (question,) = world.json("problems", status=1)["problems"]
    assert "campaigns 13 of lhd, at rec" in question["reason"]

    ask(world, lambda db: approvals.approve(db, 1, "aiko"))

    assert "approved meanwhile" in ask(world, lambda db: approvals.reject(db, 2, "ben"))
    assert world.json("sync")["files"] == 2


def test_a_file_that_left_its_shot_has_its_hash_and_its_place(world):
    world.pair()
    source = world.directory("tokyo", ["rec"], pulses.pulse(1), name="iter", layout="imas")
    world.run("sync")
    shutil.rmtree(source / pulses.folder(1))
    write(source, left := pulses.pulse(1, seed=1, names=("master", "summary")))
    world.run("sync", "--yes")
    key = min(pulses.pulse(1).keys() - left.keys())

    (file,), _ = find(world, key)

    assert (len(file.blake3), list(file.kept), file.copies) == (64, ["rec"], {})
    (kept,) = (world.root / "rec/store").glob(f".shotrelay/superseded/iter/*/replaced/{key}")
    assert kept.read_bytes() == pulses.pulse(1)[key]


def test_a_message_shows_no_command_that_a_button_stands_for():
    said = "<b>: accept that (`shotrelay sync --yes`), or run `shotrelay catalog rebuild`"

    shown = "&lt;b&gt;: accept that, or run <code>shotrelay catalog rebuild</code>"
    assert rendering.message(said) == shown
