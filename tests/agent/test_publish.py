import fcntl
import itertools
import json
import os
import random
import shutil
import subprocess
import threading
import time

import pytest

from tests.agent.driver import (
    MARKER,
    Refused,
    Site,
    contents,
    eventually,
    flip_bit,
    manifest_text,
    offsets,
    snapshot,
    write,
)
from tests.support.needs import need_root


def escaped(published):
    return {entry["key"]: entry["path"] for entry in published["escaped"]}


def receipts(site):
    return sorted((site.own / "receipts/src").iterdir())


@pytest.fixture
def varied(varied):
    """Without store_group, a folder for one group is closed."""
    (varied.root / "empty/nested").chmod(0o755)
    return varied


@pytest.mark.parametrize("directories_exist", [False, True])
def test_the_store_equals_the_source(varied, directories_exist):
    if directories_exist:
        for directory in ("sizes", "names", "empty/nested"):
            (varied.shown / directory).mkdir(parents=True)
    published = varied.publish(varied.pack())
    assert published["stored"] and published["failed"] == published["escaped"] == []
    assert snapshot(varied.shown) == snapshot(varied.root)
    assert varied.litter() == set()


def test_a_tree_deeper_than_a_path_may_be_long_arrives(site):
    subprocess.run(["mkdir", "-p", "/".join(["d" * 200] * 30)], cwd=site.root, check=True)
    assert site.publish(site.pack())["failed"] == []
    assert site.agent.listing(site.shown) == site.agent.listing(site.root)


def test_the_receipt_holds_the_manifest_as_it_is(site):
    packed = site.pack_objects({"a": b"1", "z": b"2"}, sequence=77)
    site.publish(packed)
    [receipt] = receipts(site)
    summary, manifest = receipt.read_bytes().split(b"\n", 1)
    assert receipt.name == f"{77:020}.v.{packed['manifest_hash'][:16]}.none.jsonl"
    assert json.loads(summary)["manifest_hash"] == packed["manifest_hash"]
    assert manifest == manifest_text(site.image())


def test_a_copy_is_never_setuid_and_always_readable_by_its_owner(site):
    [file] = site.stage_by_hand({"a": b"1"})
    site.publish(site.pack([file | {"mode": 0o7011}], staged=True))
    assert (site.shown / "a").stat().st_mode & 0o7777 == 0o411


def test_publishing_again_changes_nothing(varied):
    packed = varied.pack()
    varied.publish(packed)
    inode = (varied.shown / "sizes/1").stat().st_ino
    assert varied.publish(packed)["failed"] == []
    assert (varied.shown / "sizes/1").stat().st_ino == inode
    assert snapshot(varied.shown) == snapshot(varied.root)
    assert (varied.superseded(), len(receipts(varied))) == ({}, 1)


@pytest.mark.parametrize("size", [10, 5 << 20])
def test_a_flipped_bit_costs_only_its_file(site, size):
    site.deliver({"d/bad": b"old"}, "old")
    objects = {"d/bad": bytes(size), "d/good": b"1", "new/bad": bytes(size), "new/good": b"2"}
    packed = site.pack_objects(objects, sequence=2)
    for key in ("d/bad", "new/bad"):
        flip_bit(site.image(), offsets(site.image())[key] + size - 1)
    assert [failed["id"] for failed in site.publish(packed)["failed"]] == [1, 3]
    assert contents(site.shown) == {"d/bad": b"old", "d/good": b"1", "new/good": b"2"}


@pytest.mark.parametrize(
    "harm",
    [
        lambda image: image.unlink(),
        lambda image: os.truncate(image, 5000),
        lambda image: flip_bit(image, 0),
        lambda image: flip_bit(image, 39),
        lambda image: flip_bit(image, 8200),
    ],
    ids=["missing", "short", "magic", "locator", "manifest"],
)
def test_an_image_without_the_right_manifest_is_damaged(site, harm):
    packed = site.pack_objects({"a": b"1"})
    harm(site.image())
    with pytest.raises(Refused, match=r"^damaged"):
        site.publish(packed)
    assert os.listdir(site.store) == [".shotrelay"]


def test_an_unmounted_store_is_not_written(site):
    packed = site.pack_objects({"a": b"1"})
    shutil.rmtree(site.own)
    with pytest.raises(Refused, match=r"^permanent: .*may be unmounted"):
        site.publish(packed)
    assert os.listdir(site.store) == []


@pytest.mark.slow
def test_a_full_store_is_a_passing_error_that_leaves_nothing(agent, small_disk):
    site = Site(agent, small_disk)
    (site.root / "a").write_bytes(b"a" * 1_200_000)
    packed = site.pack()
    with pytest.raises(Refused, match=r"^passing: .*free some space"):
        site.publish(packed)
    assert (contents(site.shown), site.litter()) == ({}, set())


def test_a_store_without_inodes_is_not_called_full(agent, small_disk):
    site = Site(agent, small_disk)
    for number in range(150):
        (site.root / str(number)).touch()
    with pytest.raises(Refused, match=r"^passing: .*no free inodes"):
        site.publish(site.pack())
    assert (contents(site.shown), site.litter()) == ({}, set())


def test_an_unwritable_directory_costs_only_its_files(site, plain_agent):
    site.agent = plain_agent
    (site.shown / "locked").mkdir(parents=True, mode=0o555)
    published = site.deliver({"locked/a": b"1", "locked/new/b": b"2", "open/c": b"3"})
    assert [failed["id"] for failed in published["failed"]] == [1, 2]
    assert contents(site.shown) == {"open/c": b"3"}


def test_what_is_replaced_is_kept_unless_it_is_identical(site):
    site.deliver({"d/revised": b"old", "d/same": b"same"}, "v1", sequence=1)
    files = site.stage_by_hand({"d/revised": b"new", "d/same": b"same"}, "v2", sequence=2)
    site.publish(site.pack([file | {"mtime_ns": 5} for file in files], "v2", staged=True), "v2")
    assert contents(site.shown) == {"d/revised": b"new", "d/same": b"same"}
    assert (site.shown / "d/same").stat().st_mtime_ns == 5
    assert site.superseded() == {"v2/replaced/d/revised": b"old"}


def test_each_damaged_copy_that_a_volume_replaces_is_kept(site):
    packed = site.pack_objects({"a": b"good"})
    for damage in (b"bad1", b"bad2"):
        write(site.shown, {"a": damage})
        site.publish(packed)
    assert site.superseded() == {"v/replaced/a": b"bad1", "v/replaced-2/a": b"bad2"}


@pytest.mark.slow
def test_a_file_that_cannot_be_linked_is_copied_before_it_is_replaced(site, plain_agent):
    need_root("to make a file of another user")
    write(site.shown, {"a": b"theirs"})
    os.chown(site.shown / "a", 12345, 12345)
    site.agent = plain_agent
    assert site.deliver({"a": b"ours"})["failed"] == []
    assert site.superseded() == {"v/replaced/a": b"theirs"}


def test_a_reader_always_finds_a_whole_file_while_it_is_replaced(site):
    versions = [bytes([number]) * 300_000 for number in range(8)]
    site.deliver({"a": versions[0]}, "v0", sequence=0)
    seen, stop = set(), threading.Event()

    def read():
        while not stop.is_set():
            try:
                seen.add((site.shown / "a").read_bytes())
            except OSError as error:
                seen.add(error)

    reader = threading.Thread(target=read)
    reader.start()
    try:
        for number, data in enumerate(versions):
            site.deliver({"a": data}, f"v{number}", sequence=number)
    finally:
        stop.set()
        reader.join()
    assert seen
    assert seen <= set(versions)


def test_a_late_revision_goes_straight_to_superseded(site):
    site.deliver({"d/a": b"new", "d/same": b"same"}, "v2", sequence=2)
    packed = site.pack_objects({"d/a": b"old", "d/other": b"1", "d/same": b"same"}, "v1")
    for _ in range(2):
        assert site.publish(packed, "v1")["failed"] == []
        assert contents(site.shown) == {"d/a": b"new", "d/other": b"1", "d/same": b"same"}
        assert site.superseded() == {"v1/late/d/a": b"old"}


def test_a_late_revision_does_not_stand_in_for_a_lost_newer_one(site):
    site.deliver({"d/a": b"new"}, "v2", sequence=2)
    shutil.rmtree(site.shown / "d")
    site.deliver({"d/a": b"old", "d/b": b"1"}, "v1", sequence=1)
    assert contents(site.shown) == {"d/b": b"1"}


def test_a_newer_revision_that_failed_makes_no_other_late(site):
    packed = site.pack_objects({"a": b"new"}, sequence=2)
    flip_bit(site.image(), 4096)
    site.publish(packed)
    site.deliver({"a": b"old"}, "v1", sequence=1)
    assert contents(site.shown) == {"a": b"old"}


def test_only_receipts_with_a_higher_sequence_are_read(site):
    site.deliver({"a": b"5"}, "v5", sequence=5)
    receipts(site)[0].write_bytes(b"garbage")
    assert site.deliver({"b": b"5"}, "same", sequence=5)["failed"] == []
    with pytest.raises(Refused, match=r"^permanent: the receipt .* is damaged"):
        site.deliver({"a": b"4"}, "v4", sequence=4)


def test_volumes_published_at_once_leave_the_newest_revision(site):
    order = [3, 7, 1, 8, 5, 2, 6, 4]
    packed = {n: site.pack_objects({"d/a": b"%d" % n}, f"v{n}", sequence=n) for n in order}
    calls = [site.agent.start("publish", **site.publish_args(packed[n], f"v{n}")) for n in order]
    assert [site.agent.finish(call)["failed"] for call in calls] == [[]] * 8
    assert contents(site.shown) == {"d/a": b"8"}
    assert sorted(site.superseded().values()) == [b"%d" % n for n in range(1, 8)]


def test_keys_that_cannot_be_paths_are_escaped_and_reported(site):
    keys = ["a//b", "../x", "/lead", "./x", "nul\0", "L" * 600, "data/", f"{MARKER}name-", ""]
    objects = {key: b"%d" % number for number, key in enumerate(keys)} | {"a/b": b"plain"}
    paths = escaped(site.deliver(objects | {"m//": None, "plain/": None}))
    assert paths.pop("m//") == f"m/{MARKER}name-/"
    assert set(paths) == set(keys)
    assert contents(site.shown) == {paths.get(key, key): data for key, data in objects.items()}


@pytest.mark.parametrize("name", ["a", "n" * 250, "n" * 300])
def test_a_directory_wins_its_name_whichever_came_first(site, name):
    volumes = {
        "file": {name: b"file"},
        "below": {f"{name}/b": b"below"},
        "marker": {f"{name}/": None},
    }
    site.deliver(volumes["file"] | volumes["below"], "together")
    together = contents(site.shown)
    for order in itertools.permutations(volumes):
        shutil.rmtree(site.shown)
        paths = {}
        for volume in order:
            published = site.deliver(volumes[volume], volume)
            assert site.deliver(volumes[volume], volume) == published
            paths |= escaped(published)
        assert contents(site.shown) == together
        assert together[paths[name]] == b"file"
    assert site.superseded() == {}


def test_a_displaced_file_is_revised_under_its_clash_name(site):
    site.deliver({"a": b"old"}, "v1", sequence=1)
    site.deliver({"a/b": b"below"}, "v2", sequence=2)
    site.deliver({"a": b"new"}, "v3", sequence=3)
    assert contents(site.shown) == {f"{MARKER}file-a": b"new", "a/b": b"below"}
    assert site.superseded() == {f"v3/replaced/{MARKER}file-a": b"old"}


def test_a_key_below_a_symlink_is_not_written_through_it(site, tmp_path):
    (tmp_path / "outside").mkdir()
    (site.root / "link").symlink_to(tmp_path / "outside")
    site.publish(site.pack())
    assert escaped(site.deliver({"link/a": b"1"}, "v2", 2)) == {"link": f"{MARKER}file-link"}
    assert os.listdir(tmp_path / "outside") == []
    assert (site.shown / f"{MARKER}file-link").readlink() == tmp_path / "outside"
    assert contents(site.shown) == {"link/a": b"1"}


@pytest.fixture
def stuck_publish(site):
    """A publish that holds its slot, has its files out of sight, and waits for its turn."""
    packed = site.pack_objects({"a": b"1"})
    with (site.own / "publish-src.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        call = site.agent.start("publish", **site.publish_args(packed))
        eventually(lambda: list(site.own.glob(".scratch-*/files/a")))
        yield call, lock


def test_a_higher_lease_stops_a_running_call_and_refuses_its_return(site, stuck_publish, new_agent):
    assert new_agent().call("expect", slot=site.slot(lease=2))["whole"]
    with pytest.raises(Refused, match=r"^fenced"):
        site.agent.finish(stuck_publish[0])
    with pytest.raises(Refused, match=r"^fenced"):
        site.pack([])
    assert (contents(site.shown), site.litter()) == ({}, {"publish-src.lock"})


def test_release_stops_a_running_holder(site, stuck_publish):
    site.agent.call("release", spool=site.spool, volumes=["v", "absent"], staged_only=False)
    with pytest.raises(Refused, match=r"^fenced: the volume v was released"):
        site.agent.finish(stuck_publish[0])
    assert os.listdir(site.spool) == []


def test_another_volume_sweeps_what_a_killed_publish_left(site, stuck_publish, new_agent):
    site.agent.kill()
    stuck_publish[1].close()
    site.agent = new_agent()
    site.deliver({"b": b"2"}, "other")
    assert (contents(site.shown), site.litter()) == ({"b": b"2"}, set())


@pytest.mark.slow
def test_publishing_finishes_after_kills_at_any_point(site, new_agent):
    chance = random.Random(1)
    keys = [f"d{number % 7}/{number}" for number in range(300)]
    held = {key: b"first " + key.encode() for key in keys}
    site.deliver(held, "v0", sequence=0)
    replaced = []
    for round_ in range(1, 13):
        volume = f"v{round_}"
        objects = {key: b"%d %s" % (round_, key.encode()) for key in [*keys, f"new{round_}/a"]}
        packed = site.pack_objects(objects, volume, sequence=round_)
        signs = [
            lambda: site.litter(),
            (site.shown / f"new{round_}").exists,
            (site.own / "superseded/src" / volume).exists,
            lambda: (site.shown / keys[0]).read_bytes() != held[keys[0]],  # noqa: B023
        ]
        victim = new_agent()
        victim.start("publish", **site.publish_args(packed, volume))
        eventually(lambda: any(sign() for sign in signs[round_ % 4 :]))  # noqa: B023
        time.sleep(chance.random() / 500)
        victim.kill()

        found = contents(site.shown)
        assert all(found[key] in (held[key], objects[key]) for key in keys)
        assert site.publish(packed, volume)["failed"] == []
        replaced += [held[key] for key in keys]
        held |= objects
        assert (contents(site.shown), site.litter()) == (held, set())
    assert sorted(site.superseded().values()) == sorted(replaced)
