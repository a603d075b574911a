"""Loss and damage at a source change no store until a person accepts them."""

import os
import shutil
from datetime import UTC, datetime, timedelta

import pytest

from shotrelay.cli import output
from shotrelay.sources import s3_pages
from shotrelay.steps.scan import watch
from shotrelay.steps.scan.scan import scan
from tests.support.pulses import MARKER, age, folder, mark, pulse
from tests.support.world import assert_same_tree, eventually, flip, read, shots, write

FILES = shots(range(12))
FIRST = min(FILES)
PULSES = {key: content for number in range(10, 18) for key, content in pulse(number).items()}
LOST = f"{folder(10)}/equilibrium.h5"


def synced(world, files=FILES, **keys):
    world.site("here")
    source = world.directory("here", ["here"], files, **keys)
    age(source, 7200)
    world.run("sync")
    return source


def rot(path):
    before = path.stat()
    flip(path, 7)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def empty(path):
    path.write_bytes(b"")


def shorten_unseen(path):
    before = path.stat()
    os.truncate(path, before.st_size - 1)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def link(path):
    path.unlink()
    path.symlink_to("elsewhere")


def make_folder(path):
    path.unlink()
    write(path, {"inner": b"x"})


def codes(report):
    return [(problem["code"], problem["key"]) for problem in report["problems"]]


def regular_files(root):
    return {path.read_bytes() for path in root.rglob("*") if path.is_file()}


@pytest.mark.slow
@pytest.mark.parametrize("harm", [rot, empty, shorten_unseen, link, make_folder])
def test_one_damaged_file_is_held_and_the_rest_goes_on(world, harm):
    source = synced(world)
    harm(source / FIRST)
    write(source, more := shots([50]))

    assert codes(world.json("sync", status=1)) == [("held", FIRST)]

    assert read(world.store("here")) == FILES | more
    assert world.sql("SELECT count(*), count(gone_at) FROM revision") == [(26, 0)]
    world.run("status", status=1)
    assert "sync --yes" in world.run("locate", "lhd", "--key", FIRST, status=1).err
    world.run("locate", "lhd", "--shot", 50)
    assert world.json("sync", "--yes")["problems"] == []
    assert FILES[FIRST] in regular_files(world.root / "here/store")
    assert regular_files(source) <= regular_files(world.store("here"))


def test_a_chmod_passes_and_a_file_that_is_put_right_is_no_longer_held(world):
    source = synced(world)
    for key in FILES:
        (source / key).chmod(0o444)
    rot(source / FIRST)
    assert codes(world.json("sync", status=1)) == [("held", FIRST)]

    rot(source / FIRST)

    assert world.json("sync")["problems"] == []
    assert_same_tree(source, world.store("here"))


@pytest.mark.slow
def test_rot_is_held_also_behind_a_revision_that_was_never_read(world):
    source = synced(world)
    (source / FIRST).chmod(0o444)
    world.run("backfill", "lhd", "--to", "here", "--dry-run")
    rot(source / FIRST)

    assert ("held", FIRST) in codes(world.json("sync", status=1))
    assert read(world.store("here")) == FILES


@pytest.mark.slow
def test_one_question_says_all_that_was_seen(world, monkeypatch):
    source, keys = synced(world), sorted(FILES)
    harms = [os.unlink, os.unlink, lambda path: os.truncate(path, 500), empty, rot]
    for harm, key in zip(harms, keys, strict=False):
        harm(source / key)
    asked = []
    monkeypatch.setattr(output, "can_ask", lambda: True)
    monkeypatch.setattr(output, "agrees", lambda question: asked.append(question) or len(asked) > 1)

    assert codes(world.json("sync", status=1)) == [("source_loss", None)]

    assert (
        f"2 of 24 files seem gone (such as {keys[0]}), 1 shrank (such as {keys[2]}), 1 became "
        f"empty (such as {keys[3]}), 1 changed their bytes under the same size and mtime"
    ) in asked[0]
    assert read(world.store("here")) == FILES
    world.run("locate", "lhd", "--shot", 11, status=1)
    assert (world.json("sync")["files"], len(asked)) == (3, 2)


@pytest.mark.slow
def test_a_sync_that_stops_at_the_question_still_notices_a_missing_store(world):
    source = synced(world)
    for key in FILES:
        empty(source / key)
    (world.root / "here/store").rename(world.root / "away")

    world.run("sync", status=1)

    assert world.json("locate", "lhd", "--key", FIRST, status=1)["files"][0]["sites"] == []


@pytest.mark.slow
def test_copies_close_with_their_source_while_the_question_is_open(world):
    source = synced(world)
    for key in FILES:
        empty(source / key)
    (source / FIRST).chmod(0o600)

    assert codes(world.json("sync", status=1)) == [("source_loss", None)]

    assert (world.store("here") / FIRST).stat().st_mode & 0o777 == 0o600
    assert read(world.store("here")) == FILES


@pytest.mark.slow
def test_the_terminal_is_asked_about_a_single_file_too(world, monkeypatch):
    source, asked = synced(world), []
    empty(source / FIRST)
    monkeypatch.setattr(output, "can_ask", lambda: True)
    monkeypatch.setattr(output, "agrees", lambda question: not asked.append(question))

    world.run("sync")

    assert ["1 of 24 files became empty" in question for question in asked] == [True]
    assert_same_tree(source, world.store("here"))


def test_a_reprocessed_campaign_passes_and_a_truncated_one_does_not(world):
    source = synced(world)
    write(source, shots(range(6), 1400, seed=1) | shots(range(6, 12), 2100, seed=1))
    assert world.json("sync")["files"] == 24
    for key in FILES:
        os.truncate(source / key, 1300)

    assert "24 of 24 files shrank" in world.run("sync", status=1).err


@pytest.mark.slow
def test_a_backfill_holds_back_too_and_answers_no_question_about_other_campaigns(world):
    other = shots([1], folder="2024-25th")
    source = synced(world, FILES | other)
    empty(source / min(other))
    for key in FILES:
        rot(source / key)
    world.run("sync", status=1)

    world.run("backfill", "lhd", "--to", "here", "--campaigns", 25, "--yes", status=1)

    assert codes(world.json("status", status=1)) == [("source_loss", None), ("held", min(other))]
    assert read(world.store("here")) == FILES | other


@pytest.mark.slow
@pytest.mark.parametrize("marker", [None, MARKER])
def test_a_purge_that_leaves_the_folders_empties_no_store(world, marker):
    marks = {f"{folder(n)}/{MARKER}": b"" for n in range(10, 18) if marker}
    source = synced(world, PULSES | marks, layout="imas", **{"marker": marker} if marker else {})
    for key in PULSES:
        (source / key).unlink()

    assert codes(world.json("sync", status=1)) == [("source_loss", None)]

    for flags in (["--yes"], []):
        world.run("sync", *flags)
        assert read(world.store("here")) == PULSES | marks


@pytest.mark.slow
def test_a_shot_that_lost_a_file_is_held_whole_even_if_it_is_then_written_to(world):
    source = synced(world, PULSES, layout="imas")
    (source / LOST).unlink()
    (source / folder(10) / "master.h5").chmod(0o444)
    for more in ({}, pulse(10, names=["nbi"])):
        write(source, more)

        assert codes(world.json("sync", status=1)) == [("held", LOST)]

        assert read(world.store("here")) == PULSES
    world.run("locate", "lhd", "--shot", 10, status=1)
    world.run("sync", "--yes")
    assert_same_tree(source, world.store("here"))
    (kept,) = (world.root / "here/store/.shotrelay/superseded").rglob("equilibrium.h5")
    assert kept.read_bytes() == PULSES[LOST]
    world.run("audit", "here", "--full")
    flip(kept, 0)
    assert "equilibrium.h5" in world.run("audit", "here", "--full", status=1).out


@pytest.mark.slow
def test_a_lost_shot_that_is_only_partly_restored_is_held(world):
    source = synced(world, PULSES, layout="imas")
    aside = (source / folder(10)).rename(world.root / "aside")
    world.run("sync")
    (aside / "equilibrium.h5").unlink()
    aside.rename(source / folder(10))

    assert codes(world.json("sync", status=1)) == [("held", LOST)]

    assert read(world.store("here")) == PULSES
    world.run("sync", "--yes")
    assert_same_tree(source, world.store("here"))


def test_files_lost_from_shots_count_toward_the_question(world):
    source = synced(world, PULSES, layout="imas")
    for number in range(10, 15):
        (source / folder(number) / "equilibrium.h5").unlink()

    assert "5 of 24 files seem gone" in world.run("sync", status=1).err


@pytest.mark.slow
def test_a_loss_that_takes_the_marker_too_can_be_accepted(world):
    files = PULSES | {f"{folder(n)}/{MARKER}": b"" for n in range(10, 18)}
    source = synced(world, files, layout="imas", marker=MARKER)
    (source / folder(10) / MARKER).unlink()
    world.run("sync")
    (source / LOST).unlink()
    assert codes(world.json("sync", status=1)) == [("held", LOST)]

    world.run("sync", "--yes")

    world.run("sync")
    assert read(world.store("here")) == files


@pytest.mark.slow
@pytest.mark.parametrize("name", ["PURGED.txt", "log", MARKER])
def test_a_small_write_hides_no_purge(world, name):
    runs = [folder(number) for number in range(10, 18)]
    files = PULSES | {f"{run}/{known}": b"." for run in runs for known in ("log", MARKER)}
    source = synced(world, files, layout="imas", marker=MARKER)
    for key in PULSES:
        (source / key).unlink()
    write(source, {f"{run}/{name}": b"purged" for run in runs})
    for run in runs:
        os.utime(source / run / MARKER)

    assert "24 of 40 files seem gone" in world.run("sync", status=1).err

    assert read(world.store("here")) == files


@pytest.mark.slow
def test_a_stray_file_in_a_shot_that_is_gone_does_not_replace_it(world):
    source = synced(world, PULSES, layout="imas")
    shutil.rmtree(source / folder(10))
    world.run("sync")
    write(source, {f"{folder(10)}/.DS_Store": b"view"})

    assert codes(world.json("sync", status=1)) == [("held", key) for key in sorted(pulse(10))]

    assert read(world.store("here")) == PULSES


@pytest.mark.slow
@pytest.mark.parametrize("gone_first", [False, True])
def test_shots_that_are_rewritten_with_other_files_pass(world, gone_first):
    source = synced(world, PULSES, layout="imas")
    for number in (10, 11, 12):
        shutil.rmtree(source / folder(number))
        if gone_first:
            world.run("sync")
    write(source, pulse(10, 4000, names=["other"]) | pulse(11, names="abc"))
    write(source, pulse(12, seed=1, names=["master"]))

    assert world.json("sync")["problems"] == []

    assert_same_tree(source, world.store("here"))


@pytest.mark.slow
def test_a_link_in_the_place_of_a_shot_is_held(world):
    source = synced(world, PULSES, layout="imas")
    shutil.rmtree(source / folder(10))
    (source / folder(10)).symlink_to("../11/1")

    assert ("held", folder(10)) in codes(world.json("sync", status=1))

    assert read(world.store("here")) == PULSES
    assert world.sql("SELECT count(*), count(gone_at) FROM revision") == [(24, 0)]


@pytest.mark.slow
@pytest.mark.parametrize("nights", [("a/b", "a/b/c/d", "a/b"), ("a/b/c/d", "a/b", "a/b/c/d")])
def test_a_name_that_changes_its_kind_a_night_later_is_held(world, nights):
    source = synced(world, {"a/other": b"0", nights[0]: b"first"}, layout="plain")
    for key in nights[1:]:
        before, path = read(world.store("here")), source / "a/b"
        shutil.rmtree(path) if path.is_dir() else path.unlink()
        world.run("sync")
        write(source, {key: key.encode()})

        assert codes(world.json("sync", status=1)) == [("held", "a/b")]

        assert read(world.store("here")) == before
        world.run("sync", "--yes")
        write(source, {key: b"an ordinary revision"})
        world.run("sync")
        assert read(source).items() <= read(world.store("here")).items()


@pytest.mark.slow
@pytest.mark.parametrize("size", [10, 1900])
def test_a_small_campaign_that_is_truncated_is_held(world, size):
    small, large = shots(range(3), folder="2024-25th"), shots(range(40))
    source = synced(world, small | large)
    for key in small:
        os.truncate(source / key, size)
    write(source, revised := shots(range(6), 2100, seed=1))

    assert codes(world.json("sync", status=1)) == [("held", key) for key in sorted(small)]

    assert read(world.store("here")) == small | large | revised
    acknowledge(world, min(small))
    for flags in (["--yes"], []):
        world.run("sync", *flags)
        assert read(world.store("here")) == read(source) | {min(small): small[min(small)]}


def acknowledge(world, key):
    (handle,) = (p["handle"] for p in world.json("status", status=1)["problems"] if p["key"] == key)
    world.run("problems", "acknowledge", handle, "--reason", "keep it", "--until", "14d")


def answer(monkeypatch, *replies):
    """Each reply is a function, and after them the answer is no. Returns the questions."""
    asked, left = [], iter(replies)

    def agrees(question):
        asked.append(question)
        return (reply := next(left, None)) is not None and (reply() or True)

    monkeypatch.setattr(output, "can_ask", lambda: True)
    monkeypatch.setattr(output, "agrees", agrees)
    return asked


@pytest.mark.slow
@pytest.mark.parametrize("harm", [os.unlink, rot, make_folder])
def test_what_is_acknowledged_is_neither_accepted_nor_asked_about(world, monkeypatch, harm):
    source = synced(world, PULSES, layout="imas")
    harm(source / LOST)
    world.run("sync", status=1)
    acknowledge(world, LOST)
    asked = answer(monkeypatch)

    for flags in (["--yes"], []):
        world.run("sync", *flags)

        assert (read(world.store("here")), asked) == (PULSES, [])
    empty(source / (other := f"{folder(10)}/master.h5"))
    assert ("held", other) in codes(world.json("sync", "--yes", status=1))
    assert (read(world.store("here")), asked) == (PULSES, [])


@pytest.mark.slow
def test_an_acknowledged_file_keeps_its_folder_from_being_replaced(world):
    source = synced(world, files := {"a/b": b"1", "c": b"2"}, layout="plain")
    shutil.rmtree(source / "a")
    write(source, {"a": b"3"})
    world.run("sync", status=1)
    acknowledge(world, "a/b")

    assert "is acknowledged" in world.run("sync", "--yes", status=1).out

    assert read(world.store("here")) == files


@pytest.mark.slow
def test_a_yes_for_one_file_accepts_no_rot_since(world, monkeypatch):
    source, last = synced(world), max(FILES)
    make_folder(source / FIRST)
    asked = answer(monkeypatch, lambda: rot(source / last))

    assert codes(world.json("sync", status=1)) == [("held", last)]

    assert read(world.store("here")).items() >= (read(source) | {last: FILES[last]}).items()
    assert len(asked) == 2


@pytest.mark.slow
@pytest.mark.parametrize("emptied", [1, 5])
def test_a_yes_accepts_no_mass_loss_since(world, monkeypatch, emptied):
    source, keys = synced(world), sorted(FILES)
    for key in keys[:emptied]:
        empty(source / key)

    def truncate():
        for key in keys[emptied:]:
            os.truncate(source / key, 10)

    asked = answer(monkeypatch, truncate)

    assert codes(world.json("sync", status=1))[0] == ("source_loss", None)

    assert (read(world.store("here")), len(asked)) == (FILES, 2)


@pytest.mark.slow
@pytest.mark.parametrize("keys", [{"campaigns": 25}, {"replicate_to": []}])
@pytest.mark.parametrize("size", [0, 10])
def test_the_question_of_a_backfill_can_be_answered_without_a_rule(world, keys, size):
    source = synced(world, FILES | shots([1], folder="2024-25th"))
    world.settings["sources"]["lhd"] |= keys
    for key in sorted(FILES)[:5]:
        os.truncate(source / key, size)
    backfill = ("backfill", "lhd", "--to", "here", "--campaigns", 26, "--yes")

    for command in (backfill, ["sync"]):
        assert "5 of 2" in world.run(*command, status=1).err

    world.run("sync", "--yes")
    world.run(*backfill)
    assert_same_tree(source, world.store("here"))


@pytest.mark.slow
@pytest.mark.parametrize("harm", [os.unlink, rot, empty])
def test_the_watcher_holds_back_too_until_the_file_is_restored(world, harm):
    source = synced(world, pulse(10), layout="imas", live=True)
    os.utime((source / folder(10)).parent)
    with world.context() as ctx:
        watcher = watch.Watcher(ctx, "lhd")
        watcher.look()
        harm(source / LOST)

        eventually(lambda: watcher.look() or world.sql("SELECT 1 FROM problem"), 20)

        assert codes(world.json("status", status=1)) == [("held", LOST)]
        assert world.sql("SELECT count(*), count(gone_at) FROM revision") == [(3, 0)]
        write(source, pulse(10))
        eventually(lambda: watcher.look() or not world.sql("SELECT 1 FROM problem"), 20)


@pytest.mark.slow
def test_the_watcher_leaves_many_shrunken_files_to_the_nightly_scan(world):
    files = pulse(10, names="abcde")
    source = synced(world, files, layout="imas", live=True)
    for key in files:
        os.truncate(source / key, 10)
    with world.context() as ctx:
        watch.Watcher(ctx, "lhd").look()

    assert codes(world.json("status", status=1)) == [("held", key) for key in files]


def list_objects_as_written(monkeypatch, hours_ago):
    moment = s3_pages.nanoseconds(datetime.now(UTC) - timedelta(hours=hours_ago))
    monkeypatch.setattr(s3_pages, "_parse_time", lambda _: moment)


@pytest.mark.slow
@pytest.mark.parametrize(("hours", "held"), [(1, True), (-1, False)])
def test_in_s3_a_new_etag_is_held_unless_the_object_was_read_within_its_second(
    world, s3, monkeypatch, hours, held
):
    world.site("here")
    world.bucket(s3, "here", ["here"], {"a": b"good"})
    list_objects_as_written(monkeypatch, hours)
    world.run("sync")
    s3.client.put_object(Bucket=s3.bucket, Key="a", Body=b"gold")

    assert codes(world.json("sync", status=held)) == [("held", "a")] * held

    assert read(world.store("here")) == {"a": b"good" if held else b"gold"}


@pytest.mark.slow
@pytest.mark.parametrize("keys", [{}, {"campaigns": 26}, {"live": True}])
def test_a_mistyped_prefix_is_refused(world, s3, keys):
    world.site("here")
    world.bucket(s3, "here", ["here"], shots([1]), **keys)["url"] += "/typo"

    for command in ("sync", "status"):
        assert codes(world.json(command, status=1)) == [("source_empty", None)]


@pytest.mark.slow
def test_only_a_live_directory_may_be_empty_at_first(world):
    world.site("here")
    source = world.directory("here", ["here"], layout="imas", marker=MARKER)
    assert "lists nothing" in world.run("sync", status=1).err
    world.settings["sources"]["lhd"]["live"] = True
    assert [problem["status"] for problem in world.json("sync")["problems"]] == ["noted"]
    write(source, pulse(7))
    mark(source, 7)

    with world.context() as ctx:
        watch.Watcher(ctx, "lhd").look()

    assert world.sql("SELECT code FROM problem") == []


@pytest.mark.slow
def test_whole_shots_settle_by_default_and_a_sync_waits_for_that_once(world, monkeypatch):
    world.site("here")
    source = world.directory("here", ["here"], pulse(7) | pulse(8), layout="imas", settle=None)
    waits = []

    def sleep(_, seconds):
        waits.append(seconds)
        world.sql("UPDATE shot SET changed_at = changed_at - interval '1 min'")
        write(source, pulse(8, seed=1))

    monkeypatch.setattr("shotrelay.cancel.Cancel.sleep", sleep)
    with world.context() as ctx:
        scan(ctx, "lhd")

    assert [0 < seconds <= 60 for seconds in waits] == [True]
    assert world.sql("SELECT DISTINCT shot FROM revision") == [(7,)]


@pytest.mark.slow
@pytest.mark.parametrize(("hours", "files"), [(1, [0, 1]), (48, [1, 0])])
def test_a_recent_upload_in_parts_settles_from_when_it_was_first_seen(
    world, s3, monkeypatch, hours, files
):
    world.site("here")
    world.bucket(s3, "here", ["here"], layout="zarr", settle="10min")
    where = {"Bucket": s3.bucket, "Key": "1.zarr/a"}
    where["UploadId"] = s3.client.create_multipart_upload(**where)["UploadId"]
    part = {"ETag": s3.client.upload_part(**where, PartNumber=1, Body=b"x")["ETag"]}
    parts = {"Parts": [part | {"PartNumber": 1}]}
    s3.client.complete_multipart_upload(**where, MultipartUpload=parts)
    list_objects_as_written(monkeypatch, hours)

    for expected in files:
        assert world.json("sync")["files"] == expected
        world.sql("UPDATE shot SET changed_at = changed_at - interval '10 min'")
