"""Audit and repair, through the command line."""

import os
import pty
import shutil
import subprocess
from datetime import UTC, datetime, timedelta

import pytest

from shotrelay.catalog.audit import findings
from shotrelay.catalog.delivery import replicas
from shotrelay.config.audit import Audit
from shotrelay.errors import TemporaryError
from shotrelay.steps.audit import audit as step
from shotrelay.steps.audit import read_store
from shotrelay.steps.audit.audit import reason_to_ask
from tests.audit.auditing import ARCHIVE, audit, fill, problems
from tests.support import stores
from tests.support.world import SHOTRELAY, assert_same_tree, flip, read, shots, write

KEYS = sorted(ARCHIVE)


def verified(world, site="rec"):
    coverage = world.run("status", "--json", status=None).json["coverage"]
    return sum(row["verified_files"] for row in coverage if row["site"] == site)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["files", "s3 files"])
def test_only_the_damaged_files_move_and_the_bad_copies_are_kept(world, request, kind):
    _, store = fill(world, request, kind)
    lost, flipped, cut = KEYS[:3]
    store.remove(f"lhd/{lost}")
    store.flip(f"lhd/{flipped}", 1000)
    store.put(f"lhd/{cut}", b"short")
    store.put("lhd/2025-26th/stray\tfile", b"mine")
    store.put("notes.txt", b"mine")
    bad = store.contents()[f"lhd/{flipped}"]
    unknown = [f"{store.top}/lhd/2025-26th/stray\tfile", f"{store.top}/notes.txt"]
    damage = {"missing": [lost], "corrupt": [flipped, cut], "unknown": unknown}

    assert audit(world, "--full", status=1) == damage
    assert verified(world) == 9
    assert [blocking for _, blocking in problems(world)] == [True, True, True, False]

    found = world.json("audit", "rec", "--repair")

    assert {name: found[name] for name in damage} == damage
    assert (found["repaired"], found["moved_files"], found["moved_bytes"]) == (KEYS[:3], 3, 6000)
    contents = store.contents()
    assert all(contents[f"lhd/{key}"] == data for key, data in ARCHIVE.items())
    assert {contents[path] for path in store.paths("/superseded/")} == {bad, b"short"}
    assert problems(world) == [(b"lhd/2025-26th/stray\tfile", False)]
    assert verified(world) == 12
    assert audit(world, "--full") == {"unknown": unknown}


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["volumes", "s3 volumes"])
def test_a_damaged_image_is_not_reported_again_once_its_file_is_repaired(world, request, kind):
    _, store = fill(world, request, kind)
    store.spoil(ARCHIVE[KEYS[0]])
    store.put("lhd/26/lhd-000099-abcdef.erofs", b"no volume of ours")
    unknown = {"unknown": [f"{store.top}/lhd/26/lhd-000099-abcdef.erofs"]}

    found = world.json("audit", "rec", "--full", "--repair")

    assert (found["corrupt"], found["repaired"], found["moved_files"]) == (KEYS[:1], KEYS[:1], 1)
    assert audit(world, "--full") == unknown
    assert world.json("audit", "--store", store.top)["corrupt"] == []
    world.run("get", "lhd", "--shot", 948600, "--site", "rec", "--into", world.root / "got")
    assert read(world.root / "got")[KEYS[0]] == ARCHIVE[KEYS[0]]


@pytest.mark.slow
def test_every_byte_of_an_image_counts_and_a_copy_found_good_is_verified_again(world):
    _, store = fill(world, kind="volumes")
    [image] = store.paths(".erofs")
    whole = store.contents()[image]
    padding, manifest = 4096 + 2000, whole.index(b'{"format"') + 20

    for offset in (1024, padding, manifest, len(whole) - 1):
        store.flip(image, offset)
        assert audit(world, "--full", status=1) == {"corrupt": KEYS}, offset
        store.put(image, whole)
        assert audit(world) == {}
    assert (verified(world), problems(world)) == (12, [])

    store.put(image, whole + b"\0")
    assert audit(world, "--repair") == {"corrupt": KEYS, "repaired": KEYS}
    assert audit(world, "--full") == {}


def test_a_lost_image_shows_without_reading_and_comes_back_in_a_new_volume(world):
    world.settings["audit"] = {"min_slice": "1B"}
    source, store = fill(world, kind="volumes")
    write(source, {"2025-26th/new": b"new"})
    world.run("sync")
    store.remove(store.paths(".erofs")[1])

    new = ["2025-26th/new"]
    assert audit(world, "--repair") == {"missing": new, "repaired": new}
    assert audit(world, "--full") == {}


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["files", "volumes", "s3 files"])
def test_odd_names_raise_no_false_alarm_and_receipts_are_written_anew(world, request, kind):
    store = stores.configure(world, request, kind)
    source = world.directory("rec", ["rec"], {"clash": b"a file"}, layout="plain")
    stores.odd_files(source)
    world.run("sync")
    (source / "clash").unlink()
    write(source, {"clash/within": b"a directory now", "a b": b"revised"})
    world.run("sync", "--yes")
    first, second = store.paths("/receipts/")
    before = store.contents()
    store.flip(first, -50)
    store.remove(second)
    bad = store.contents()[first]
    if kind == "volumes":
        # Now only the images can give the manifests as they were.
        world.settings["sources"]["lhd"]["url"] = str(source.rename(world.root / "moved"))

    found = audit(world, "--full", "--repair")

    assert list(found) == ["receipts"]
    assert f"{store.top}/{first}" in found["receipts"] and len(found["receipts"]) == 2
    after = store.contents()
    for receipt in (first, second):
        assert after[receipt].split(b"\n")[1] == before[receipt].split(b"\n")[1]
    assert [after[path] for path in store.paths("/superseded/") if "receipt" in path] == [bad]
    alone = world.json("audit", "--store", store.top)
    assert (alone["findings"], alone["read_files"]) == ([], 13)


def test_symlinks_directories_and_escaped_names_are_checked_and_repaired(world):
    world.site("rec")
    source = world.directory("rec", ["rec"], ARCHIVE, layout="plain")
    odd = stores.odd_files(source)[-1]
    world.run("sync")
    copy = world.store("rec")
    (copy / "link").unlink()
    (copy / "link").symlink_to("b a")
    (copy / "hollow").rmdir()
    (copy / "nothing").unlink()
    os.mkfifo(copy / "nothing")
    flip(copy / odd, 0)
    (copy / "%shotrelay%name-%25shotrelay%25x").unlink()

    found = audit(world, "--full", "--repair")

    assert found["missing"] == ["%shotrelay%x", "hollow/"]
    assert found["corrupt"] == ["link", odd, "nothing"]
    assert audit(world, "--full") == {}


@pytest.mark.slow
def test_adopted_copies_are_audited(world):
    world.site("rec")
    world.directory("rec", ["rec"], ARCHIVE)
    write(world.store("rec"), ARCHIVE)
    world.run("adopt", "lhd", "--site", "rec")
    flip(world.store("rec") / KEYS[0], 5)

    assert audit(world, "--full", "--repair") == {"corrupt": KEYS[:1], "repaired": KEYS[:1]}
    assert read(world.store("rec")) == ARCHIVE


def chain(world):
    world.pair()
    world.site("nii", store_format="volumes")
    world.link("rec", "nii")
    source = world.directory("tokyo", ["rec", "nii"], ARCHIVE)
    world.run("sync")
    return source


@pytest.mark.slow
def test_repair_goes_backwards_over_a_link_when_the_source_has_lost_the_file(world):
    source = chain(world)
    (source / KEYS[0]).unlink()
    world.run("sync")
    assert audit(world, "--full") == {}
    flip(world.store("rec") / KEYS[0], 5)
    (world.store("rec") / KEYS[1]).unlink()
    shutil.rmtree(source)

    found = world.json("audit", "rec", "--full", "--repair")

    assert (found["repaired"], found["moved_files"]) == (KEYS[:2], 2)
    assert [(link["from"], link["to"]) for link in found["links"]] == [("nii", "rec")]
    assert read(world.store("rec")) == ARCHIVE


def test_the_next_sync_repairs_from_the_nearest_good_copy(world):
    chain(world)
    stores.DirectoryStore(world.store("nii").parent).spoil(ARCHIVE[KEYS[0]])
    assert audit(world, "--full", site="nii", status=1) == {"corrupt": KEYS[:1]}

    moved = world.json("sync")

    assert moved["files"] == 1
    assert [link["from"] for link in moved["links"] if link["sent_bytes"]] == ["rec"]
    assert problems(world) == []
    assert world.sql("SELECT corrupt, repaired FROM audit") == [(1, 1)]


@pytest.mark.slow
def test_what_has_no_good_copy_stands_as_one_problem_until_it_is_back(world):
    source, store = fill(world)
    (source / KEYS[0]).unlink()
    world.run("sync")
    store.remove(f"lhd/{KEYS[0]}")

    assert audit(world, "--repair", status=1) == {"missing": KEYS[:1]}
    first = world.sql("SELECT id FROM problem WHERE step = 'audit'")
    assert "missing lhd/2025-26th" in world.run("audit", "rec", status=1).out
    assert world.sql("SELECT id FROM problem WHERE step = 'audit'") == first != []

    store.put(f"lhd/{KEYS[0]}", ARCHIVE[KEYS[0]])
    assert audit(world) == {}
    assert world.json("locate", "lhd", "--key", KEYS[0])["files"][0]["sites"] == ["rec"]
    world.run("sync")


@pytest.mark.slow
def test_an_older_revision_is_held_until_the_newer_one_arrives(world):
    source, _ = fill(world)
    write(source, {KEYS[0]: b"revised"})
    world.settings["sources"]["lhd"]["confirm_above"] = "1B"
    world.run("sync", status=1)
    assert audit(world, "--full") == {}

    flip(world.store("rec") / KEYS[0], 5)
    assert audit(world, "--full", status=1) == {"corrupt": KEYS[:1]}
    world.run("sync", "--yes")
    assert problems(world) == []
    assert audit(world, "--full") == {}


@pytest.mark.slow
@pytest.mark.parametrize("moment", ["_list", "_read"])
def test_a_sync_in_the_middle_of_an_audit_raises_no_false_alarm(world, monkeypatch, moment):
    source, _ = fill(world)
    work, waiting = getattr(read_store.StoreReader, moment), [world]

    def after_a_sync(*args):
        if waiting:
            write(source, {KEYS[0]: bytes(2000), KEYS[1]: b"shorter", "2025-26th/new": b"new"})
            waiting.pop().run("sync")
        return work(*args)

    monkeypatch.setattr(read_store.StoreReader, moment, after_a_sync)

    assert audit(world, "--full") == {}
    assert not waiting


@pytest.mark.slow
def test_a_publish_that_the_catalog_never_heard_of_raises_no_false_alarm(world, monkeypatch):
    source, _ = fill(world)
    write(source, {KEYS[0]: b"revised", KEYS[1]: b"revised", "2025-26th/new": b"new"})

    def die(*_, **__):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(replicas, "record_verified", die)
        world.run("sync", status=None)
    assert read(world.store("rec"))[KEYS[0]] == b"revised"
    assert audit(world, "--full") == {}

    world.sql("UPDATE replica SET state = 'failed', finished_at = now() WHERE state = 'spooled'")
    flip(world.store("rec") / KEYS[1], 0)
    assert audit(world, "--full", status=1) == {"corrupt": KEYS[1:2]}


@pytest.mark.slow
def test_each_night_reads_the_oldest_slice_and_missed_nights_are_made_up_for(world):
    world.settings["audit"] = {"period": "6 days", "min_slice": "1B"}
    world.site("rec")
    cycles = [shots([n], folder=f"200{n}-{n}th") for n in range(4, 10)]
    world.directory("rec", ["rec"], {k: v for files in cycles for k, v in files.items()})
    world.run("sync")

    def night(days=1, status=0):
        for table, column in (("audit", "started"), ("reading", "read"), ("replica", "finished")):
            world.sql(
                f"UPDATE {table} SET {column}_at = {column}_at - :d", d=timedelta(days - 0.01)
            )
        return world.json("audit", "rec", status=status)

    assert [night(days)["read_files"] for days in (0.01, 1, 3, 1)] == [2, 2, 6, 2]
    assert world.sql("SELECT count(*) FROM reading") == [(6,)]
    assert night(10)["read_files"] == 12

    [(last,)] = world.sql(
        "SELECT campaign FROM volume JOIN replica ON volume_id = volume.id "
        "JOIN reading ON replica_id = replica.id ORDER BY read_at DESC, replica.id DESC LIMIT 1"
    )
    flipped, cut = sorted(cycles[int(last) - 4])
    flip(world.store("rec") / flipped, 0)
    os.truncate(world.store("rec") / cut, 10)
    assert [night(days, status=1)["corrupt"] for days in (4, 2)] == [[cut], [flipped, cut]]


@pytest.mark.slow
def test_a_retry_keeps_what_was_read_and_a_second_auditor_is_refused(world, monkeypatch):
    world.settings["audit"] = {"read_rate": "1Gbps"}
    fill(world, files=shots([1], folder="2004-4th") | shots([2], folder="2005-5th"))
    monkeypatch.setattr(read_store, "_VOLUMES_AT_ONCE", 1)
    work, asked = read_store.StoreReader._read, []

    def break_once(examiner, source, replicas, *rest):
        asked.extend(replica.campaign for replica in replicas)
        if len(asked) == 2:
            with (
                world.context("another") as ctx,
                pytest.raises(TemporaryError, match="another audit"),
            ):
                step.audit(ctx, "rec")
            raise TemporaryError("the connection broke")
        return work(examiner, source, replicas, *rest)

    monkeypatch.setattr(read_store.StoreReader, "_read", break_once)

    assert world.json("audit", "rec", "--full")["read_files"] == 4
    assert asked[0] != asked[1] == asked[2] and len(asked) == 3
    assert world.sql("SELECT error FROM audit") == [(None,)]
    assert (world.spool("rec") / ".rate-audit.all").stat().st_size, "the rate wasn't drawn from"


@pytest.mark.slow
def test_a_retry_finds_the_damage_again_although_the_slice_is_used_up(world, monkeypatch):
    world.settings["audit"] = {"min_slice": "5kB"}
    source, _ = fill(world, files=(small := shots([1], folder="2004-4th")))
    write(source, shots([2], size=9000, folder="2005-5th"))
    world.run("sync")
    flip(world.store("rec") / min(small), 0)
    work, breaks = read_store.StoreReader.read_queue, [TemporaryError("the connection broke")]

    def break_at_the_end(examiner, size):
        work(examiner, size)
        if breaks:
            raise breaks.pop()

    monkeypatch.setattr(read_store.StoreReader, "read_queue", break_at_the_end)

    assert audit(world, status=1) == {"corrupt": [min(small)]}


def test_the_interval_is_the_longest_gap_around_an_audit():
    friday = datetime(2026, 12, 25, 5, 1, tzinfo=UTC)
    days = {"0 5 * * *": 1, "0 5 * * 1-5": 3, "@weekly": 7, "manual": 1}
    assert {cron: Audit(schedule=cron).interval(friday).days for cron in days} == days


@pytest.mark.parametrize(
    ("lost", "held", "asks"),
    [
        *((2, 10, False), (2, 20, False), (4, 12, False), (10, 100, False), (0, 0, False)),
        *((11, 100, True), (5, 20, True), (3, 4, True), (1, 1, True)),
    ],
)
def test_a_few_lost_files_need_no_approval_and_many_do(lost, held, asks):
    assert bool(reason_to_ask("rec", {"lhd": lost}, {"lhd": held})) == asks


def test_a_small_source_that_is_gone_needs_approval_in_a_large_store():
    assert "of iter at rec" in reason_to_ask("rec", {"iter": 50}, {"iter": 50, "lhd": 10**6})


@pytest.mark.slow
def test_a_large_loss_is_not_recorded_until_a_person_agrees(world):
    source, store = fill(world)
    store.remove("lhd/2025-26th/FIR1")

    refused = world.run("audit", "rec", "--repair", "--json", status=1)

    assert refused.json["missing"] == KEYS[6:] and refused.json["repaired"] == []
    assert "6 of the 12 files at rec" in refused.err and "--yes" in refused.err
    assert (verified(world), problems(world)) == (12, [(None, True)])
    assert len(read(world.store("rec"))) == 6

    ours, theirs = pty.openpty()
    os.write(ours, b"y\n")
    argv = [SHOTRELAY, "--config", world.path, "audit", "rec", "--repair"]
    asked = subprocess.run(argv, stdin=theirs, stderr=theirs, stdout=subprocess.PIPE, text=True)
    os.close(theirs)
    assert b"really lost?" in os.read(ours, 2**16)
    os.close(ours)
    assert asked.returncode == 0 and "6 missing, 6 repaired" in asked.stdout
    assert_same_tree(source, world.store("rec"))
    assert problems(world) == []


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["files", "volumes"])
def test_a_wiped_store_marks_nothing_until_it_is_accepted(world, kind):
    _, store = fill(world, kind=kind)
    shutil.rmtree(store.top)
    os.mkdir(store.top)

    error = world.run("audit", "rec", "--full", "--repair", "--yes", status=1).err

    assert "may be unmounted" in error and "--accept-new-store" in error
    assert (world.sql("SELECT * FROM exception"), os.listdir(store.top)) == ([], [])
    assert "unmounted" in world.run("status", status=1).out

    assert audit(world, "--accept-new-store", "--repair") == {"missing": KEYS, "repaired": KEYS}
    assert audit(world, "--full") == {}
    assert world.json("audit", "--store", store.top)["read_files"] == 12
    assert world.json("sync")["files"] == 0


@pytest.mark.slow
def test_an_archived_object_is_no_damage_and_hides_no_other(world, request):
    _, store = fill(world, request, "s3 files")
    key = f"copies/lhd/{KEYS[0]}"
    store.client.put_object(
        Bucket=store.bucket, Key=key, Body=ARCHIVE[KEYS[0]], StorageClass="GLACIER"
    )
    store.remove(f"lhd/{KEYS[1]}")

    assert audit(world, status=1) == {"unreadable": KEYS[:1], "missing": KEYS[1:2]}
    codes = world.sql("SELECT code FROM problem WHERE blocking ORDER BY key")
    assert (codes, verified(world)) == ([("archived",), ("missing",)], 11)
    assert world.sql("SELECT count(*) FROM reading") == [(0,)]


@pytest.mark.slow
def test_damage_beyond_the_listed_problems_is_repaired_too(world, monkeypatch):
    monkeypatch.setattr(findings, "MOST_DAMAGED", 2)
    _, store = fill(world)
    for key in KEYS[:4]:
        store.remove(f"lhd/{key}")

    assert audit(world, status=1) == {"missing": KEYS[:4]}
    assert [key for key, _ in problems(world)] == [KEYS[0].encode(), KEYS[1].encode(), None]
    assert world.json("sync")["files"] == 4
    assert problems(world) == []


@pytest.mark.slow
def test_a_source_that_is_no_longer_configured_is_left_alone(world):
    world.directory("rec", ["rec"], ARCHIVE, name="old")
    _, store = fill(world)
    del world.settings["sources"]["old"]
    store.remove("old/2025-26th/FIR1")

    assert audit(world, "--full") == {}


@pytest.mark.slow
def test_what_cannot_be_audited_is_skipped_or_refused(world):
    world.pair()
    world.directory("tokyo", ["rec"], ARCHIVE)
    assert "nothing has been delivered to rec" in world.json("audit", "rec")["skipped"]
    world.run("pause", "rec")
    assert world.json("audit", "rec")["skipped"] == "rec is paused"
    assert world.sql("SELECT count(*) FROM audit") == [(0,)]

    assert "has no store" in world.run("audit", "tokyo", status=2).err
    assert "did you mean rec" in world.run("audit", "rek", status=2).err
    assert "either a site or --store" in world.run("audit", status=2).err
    assert "change nothing" in world.run("audit", "--store", "x", "--repair", status=2).err
    world.settings["audit"] = {"period": "0 days"}
    assert "audit.period" in world.run("audit", "rec", status=2).err


@pytest.mark.slow
def test_a_store_that_the_catalog_has_never_seen_is_refused(world):
    fill(world)
    world.sql("UPDATE site SET store_id = NULL")
    assert "catalog rebuild" in world.run("audit", "rec", status=1).err


def test_a_store_that_is_back_fails_no_sync_for_the_audit_that_missed_it(world):
    _, store = fill(world)
    os.rename(store.top, world.root / "away")
    world.run("audit", "rec", status=1)
    world.run("sync", status=1)

    os.rename(world.root / "away", store.top)

    assert world.json("sync")["problems"] == []
    world.run("status")


def test_a_lost_catalog_does_not_take_an_unmounted_store_for_a_new_one(world, postgres):
    world.site("rec")
    world.site("nii")
    world.link("rec", "nii")
    world.directory("rec", ["rec", "nii"], ARCHIVE)
    world.run("sync")
    os.rename(world.store("nii").parent, world.root / "away")

    with postgres.dropping(postgres.new_catalog()) as world.settings["catalog"]:
        assert "catalog rebuild" in world.run("audit", "nii", status=1).err
