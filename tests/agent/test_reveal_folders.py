"""What is special to revealing shots in a directory of files."""

import grp
import itertools
import os
import random
import shutil
import stat
import threading
import time

import pytest

from tests.agent.driver import MARKER, Refused, contents, eventually, revision, snapshot, write
from tests.agent.shots import (
    FOLDER,
    bring,
    got,
    hide,
    litter,
    publish_hidden,
    reveal,
    show,
    staged,
    version,
    visible,
)
from tests.support.needs import need_program, need_root

OLD = {"same": b"stays", "d/changed": b"first", "gone/removed": b"goes"}
NEW = {"same": b"stays", "d/changed": b"other", "added": b"comes"}
NO_EXCHANGE = {"renameat2": "error=EINVAL"}
NO_LINKS = {"linkat": "error=EPERM"}


def faulty(new_agent, faults):
    """An agent whose system calls fail, or end it, as `faults` says."""
    injections = [f"--inject={call}:{fault}" for call, fault in faults.items()]
    strace = [need_program("strace"), "-fqq", "-o", os.devnull, f"--trace={','.join(faults)}"]
    return new_agent([*strace, *injections])


def rewrite(site):
    """Shows OLD, and hides a version that never appears and then NEW, which it returns."""
    old = bring(site, OLD, "v1", 10)
    show(site, version(old, 10))
    bring(site, {"d/changed": b"skipped"}, "v2", 15)
    changes = {name: data for name, data in NEW.items() if name != "same"}
    return version({"same": old["same"]} | bring(site, changes, "v3", 20), 20)


def inodes(top):
    return {path: path.lstat().st_ino for path in [top, *top.rglob("*")]}


def test_a_reader_sees_only_whole_versions(site):
    def files(number):
        return {f"{n % 5}/{n}": b"%d" % number for n in range(number, number + 40)}

    seen, stop, folder = [], threading.Event(), site.shown / FOLDER

    def poll():
        while not stop.is_set():
            try:
                held = os.open(folder, os.O_RDONLY)
            except FileNotFoundError:
                seen.append(None)
                continue
            try:
                found = contents(folder)
            except FileNotFoundError:
                found = "a file vanished"
            # A reading that began before an exchange and ended after it is not one look.
            if os.path.samestat(os.fstat(held), folder.stat()):
                seen.append(found)
            os.close(held)

    reader = threading.Thread(target=poll)
    reader.start()
    try:
        for number in range(1, 9):
            items = list(files(number).items())
            entries = bring(site, dict(items[:20]), f"a{number}", number)
            entries |= bring(site, dict(items[20:]), f"b{number}", number)
            show(site, version(entries, number))
            eventually(lambda: seen[-1] == files(number))  # noqa: B023
    finally:
        stop.set()
        reader.join()

    assert [found for found, _ in itertools.groupby(seen)] == [None, *map(files, range(1, 9))]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("faults", "calls"),
    [({}, ("linkat", "renameat", "renameat2", "syncfs", "unlinkat")), (NO_EXCHANGE, ("renameat",))],
    ids=["usual", "no exchange"],
)
def test_a_kill_at_any_step_loses_nothing_and_shows_no_mix(
    site, new_agent, tmp_path, faults, calls
):
    new, before = rewrite(site), tmp_path / "before"
    shutil.copytree(site.store, before)
    other = site.pack_objects({"other": b"sweeps scratch directories"}, "other")
    healthy, states = site.agent, []
    for call in calls:
        for count in itertools.count(1, 3 if call in ("linkat", "unlinkat") else 1):
            shutil.rmtree(site.store)
            shutil.copytree(before, site.store)
            site.agent = faulty(new_agent, faults | {call: f"signal=KILL:when={count}"})
            try:
                show(site, new)
            except ValueError:
                site.agent = healthy
            else:
                break
            states.append(visible(site))
            site.publish(other, "other")
            assert {*OLD.values(), *NEW.values(), b"skipped"} <= set(contents(site.store).values())

            show(site, new)
            assert (visible(site), got(site), litter(site)) == (NEW, NEW, set())
            assert site.superseded() == {
                f"@20/replaced/{FOLDER}d/changed": b"first",
                f"@20/replaced/{FOLDER}gone/removed": b"goes",
                f"@20/late/{FOLDER}d/changed": b"skipped",
            }
        assert (visible(site), litter(site)) == (NEW, set())
    possible = [OLD, NEW, {}] if faults else [OLD, NEW]
    assert all(state in possible for state in states)
    assert all(state in states for state in possible)


@pytest.mark.slow
def test_many_shots_come_through_kills_at_random_moments(site, new_agent):
    chance, healthy, folders = random.Random(1), site.agent, [f"{n}.zarr/" for n in range(20)]
    held, replaced = {}, []
    for number in range(1, 7):
        objects = {f"c/{n}": b"%d" % number for n in range(number, number + 3)}
        files = [
            staged(site, objects, f"v{number}", number, folder, shot)
            for shot, folder in enumerate(folders)
        ]
        packed = site.pack([file for shot in files for file in shot], f"v{number}", staged=True)
        hashes = dict(packed["hashes"])
        shots = [
            version([f | {"blake3": hashes[f["id"]]} for f in files[shot]], number, folder, shot)
            for shot, folder in enumerate(folders)
        ]
        for op, args in (
            ("publish", site.publish_args(packed, f"v{number}") | {"hidden": list(hashes)}),
            ("reveal", {"store": site.identity, "source": "src", "shots": shots}),
        ):
            victim = new_agent()
            victim.start(op, **args)
            time.sleep(chance.random() / 25)
            victim.kill()
            whole = (held, objects) if op == "reveal" else (held,)
            assert all(contents(site.shown / folder) in whole for folder in folders)
            healthy.call(op, **args)
        replaced += list(held.values()) * len(folders)
        held = objects
        assert all(contents(site.shown / folder) == held for folder in folders)
        assert litter(site) == set()
    assert sorted(site.superseded().values()) == sorted(replaced)


@pytest.mark.slow
def test_a_folder_whose_record_a_kill_prevented_is_not_trusted(site, new_agent):
    old = bring(site, {"a": b"first"}, "v1", 10)
    show(site, version(old, 10))
    (file,) = staged(site, {"a": b"other"}, "v2", 20)
    new = hide(site, [file | {"mtime_ns": old["a"]["mtime_ns"]}], "v2")
    healthy, site.agent = site.agent, faulty(new_agent, {"syncfs": "signal=KILL:when=2"})
    with pytest.raises(ValueError, match="Expecting value"):
        reveal(site, version(new, 20))
    site.agent = healthy

    (result,) = reveal(site, version(old, 10))["shots"]

    assert [file["id"] for file in result["lacking"]] == [old["a"]["id"]]


def test_publishing_again_leaves_nothing_behind(site):
    first = site.pack(staged(site, OLD, "v1", 10), "v1", staged=True)
    publish_hidden(site, first, "v1")
    entries = bring(site, OLD, "v1", 10)
    show(site, version(entries, 10))
    before = inodes(site.shown)
    publish_hidden(site, first, "v1")
    assert (inodes(site.shown), site.superseded(), litter(site)) == (before, {}, set())

    show(site, version(bring(site, NEW, "v2", 20), 20))
    superseded = site.superseded()
    publish_hidden(site, first, "v1")
    assert (visible(site), site.superseded(), litter(site)) == (NEW, superseded, set())


def test_an_older_version_that_comes_late_is_superseded_at_once(site):
    show(site, version(bring(site, NEW, "v2", 20), 20))
    old = bring(site, OLD, "v1", 10)

    assert reveal(site, version(old, 10))["shots"][0]["stale"]
    assert (visible(site), litter(site)) == (NEW, set())
    assert site.superseded() == {
        f"v1/late/{FOLDER}d/changed": b"first",
        f"v1/late/{FOLDER}gone/removed": b"goes",
    }


def test_a_folder_that_is_the_set_already_gets_only_a_record(site):
    write(site.root / FOLDER, OLD)
    files = [file | {"shot": 7} for file in site.scan()]
    hashes = dict(site.pack(files)["hashes"])
    entries = [file | {"blake3": hashes[file["id"]], "volume": "adopted"} for file in files]
    write(site.shown / FOLDER, OLD | {"same": b"stale"})
    (result,) = reveal(site, version(entries, 1))["shots"]
    assert [file["reason"] for file in result["lacking"]] == [
        "the store's copy is damaged, or another revision"
    ]

    write(site.shown / FOLDER, OLD)
    before = inodes(site.shown)
    show(site, version(entries, 1))

    assert (inodes(site.shown), got(site), site.superseded()) == (before, OLD, {})


def test_a_recorded_file_is_hashed_once_its_mtime_has_moved(site):
    entries = bring(site, OLD, "v1", 10)
    show(site, version(entries, 10))
    write(site.shown / FOLDER, {"same": b"st4ys"})
    (result,) = reveal(site, version([entries["same"]], 20))["shots"]
    assert [file["id"] for file in result["lacking"]] == [entries["same"]["id"]]
    assert visible(site) == OLD | {"same": b"st4ys"}


def test_a_wrong_copy_in_the_assembly_is_never_shown(site):
    entries = bring(site, OLD, "v1", 10)
    write(site.own / "assembly/src/10" / FOLDER, {f"{MARKER}file-same": b"st4ys"})
    wrong = entries | {"d/changed": entries["d/changed"] | {"blake3": "0" * 64}}
    assert len(reveal(site, version(wrong, 10))["shots"][0]["lacking"]) == 2

    bring(site, {"same": OLD["same"]}, "v2", 10)
    show(site, version(entries, 10))

    assert (visible(site), site.superseded()) == (OLD, {f"v2/replaced/{FOLDER}same": b"st4ys"})


def test_strays_are_superseded_and_no_symlink_is_followed(site, tmp_path):
    outside, folder = tmp_path / "outside", site.shown / FOLDER
    write(outside, {"changed": b"other", "1/same": b"stays"})
    write(folder, {"stray": b"mine"})
    (folder / "d").symlink_to(outside)
    (folder / "hollow").mkdir()
    (site.shown / "db/8").symlink_to(outside)
    before = snapshot(outside)
    eighth = version(bring(site, OLD, "v8", 1, folder="db/8/1/", shot=8), 1, "db/8/1/", 8)

    shown, obstructed = reveal(site, version(bring(site, NEW, "v7", 1), 1), eighth)["shots"]

    assert (visible(site), (site.shown / "db/8").readlink()) == (NEW, outside)
    assert (shown["failed"], obstructed["failed"]["code"]) == (None, "obstructed")
    kept = site.own / "superseded/src/@1/replaced" / FOLDER
    assert (sorted(os.listdir(kept)), (kept / "d").readlink()) == (
        ["d", "hollow", "stray"],
        outside,
    )
    assert snapshot(outside) == before


def test_a_file_gives_way_to_a_directory_and_gets_its_name_back(site):
    file = bring(site, {"a": b"file"}, "v1", 10)
    show(site, version(file, 10))
    both = file | bring(site, {"a/b": b"below"}, "v2", 20)
    (escaped,) = show(site, version(both, 20))["escaped"]
    assert escaped == {"key": f"{FOLDER}a", "path": f"{FOLDER}{MARKER}file-a"}
    assert visible(site) == {f"{MARKER}file-a": b"file", "a/b": b"below"}

    assert show(site, version(file, 30))["escaped"] == []
    assert visible(site) == {"a": b"file"}
    assert site.superseded() == {f"@30/replaced/{FOLDER}a/b": b"below"}


def test_a_shot_may_be_an_empty_folder_with_no_number(site):
    marker = revision(1, FOLDER, 0, kind="directory", mode=0o750)
    show(site, version(hide(site, [marker], "v1"), 1, shot=None))
    assert snapshot(site.shown)[FOLDER[:-1]] == (stat.S_IFDIR | 0o1700, marker["mtime_ns"])

    show(site, version(bring(site, OLD, "v2", 2, shot=None), 2, shot=None))
    assert visible(site) == OLD
    show(site, version([marker], 3, shot=None))
    assert (os.listdir(site.shown / FOLDER), litter(site)) == ([], set())
    assert len(os.listdir(site.own / "shots/src/none")) == 3


def test_hidden_and_plain_revisions_share_a_volume(site):
    files = staged(site, {"a": b"hidden"}, "v", 1) + staged(site, {"b": b"plain"}, "v", 1, "db/")
    packed = site.pack(files, staged=True)
    site.agent.call("publish", **site.publish_args(packed), hidden=[files[0]["id"], 99])
    assert (os.listdir(site.shown / "db"), got(site)) == (["b"], {"db/b": b"plain"})


@pytest.mark.slow
@pytest.mark.parametrize("faults", [NO_EXCHANGE, NO_LINKS], ids=["links", "copies"])
def test_a_folder_has_the_stores_group_and_mode(site_of, new_agent, faults):
    need_root("to give files to another group")
    group = next(group for group in grp.getgrall() if group.gr_gid != os.getegid())
    site = site_of("files", group=group.gr_name, mode=0o640)
    new, site.agent = rewrite(site), faulty(new_agent, faults)
    show(site, new)

    assert visible(site) == NEW
    for path in [*site.shown.rglob("*"), *(site.own / "shots").rglob("*")]:
        found, mode = path.stat(), 0o750 if path.is_dir() else 0o640
        assert (found.st_gid, stat.S_IMODE(found.st_mode)) == (group.gr_gid, mode), path


def test_a_folder_that_cannot_be_replaced_costs_only_its_shot(site, plain_agent):
    site.agent = plain_agent
    new = rewrite(site)
    eighth = version(bring(site, OLD, "v8", 1, folder="db/8/1/", shot=8), 1, "db/8/1/", 8)
    (site.shown / FOLDER / "gone").chmod(0o555)
    (site.shown / "db/7").chmod(0o555)

    blocked, other = reveal(site, new, eighth)["shots"]

    assert blocked["failed"]["code"] == "denied"
    assert (other["failed"], contents(site.shown / "db/8/1"), got(site)) == (None, OLD, OLD)
    (site.shown / "db/7").chmod(0o755)
    show(site, new)
    assert (visible(site), litter(site)) == (NEW, set())


@pytest.mark.slow
def test_a_full_disk_fails_the_call_and_changes_no_folder(site, new_agent):
    new, site.agent = rewrite(site), faulty(new_agent, {"linkat": "error=ENOSPC"})
    with pytest.raises(Refused, match=r"^passing: .*free some space"):
        reveal(site, new)
    assert (visible(site), got(site)) == (OLD, OLD)
