"""Copies that reached a store by other means."""

import pytest

from shotrelay.catalog.recovery import adoptions
from shotrelay.errors import ShotrelayError
from tests.support.s3_proxy import put_in_parts
from tests.support.world import assert_same_tree, flip, read, shots, write

FILES = shots(range(5))
ADOPT = ("adopt", "lhd", "--site", "rec")


def evidence(world, key):
    return world.json("locate", "lhd", "--key", key, status=None)["files"][0]["evidence"]


def test_only_what_differs_or_is_absent_is_fetched_afterwards(world, sshd):
    world.site("tokyo", store=False)
    world.site("rec", sshd=sshd)
    world.link("tokyo", "rec")
    source = world.directory("tokyo", ["rec"], FILES)
    corrupt, short, absent, good, *_ = FILES
    write(world.store("rec"), FILES | {short: b"short", "stranger": b"?"})
    flip(world.store("rec") / corrupt, 7)
    (world.store("rec") / absent).unlink()
    before = read(world.store("rec").parent)

    trial = world.json(*ADOPT, "--dry-run", status=1)
    assert read(world.store("rec").parent) == before
    report = world.json(*ADOPT, status=1)

    assert report == trial
    assert (report["files"], report["bytes"], report["absent"]) == (7, 14_000, 1)
    assert report["mismatched"] == sorted([corrupt, short])
    assert evidence(world, good) == {"rec": "blake3"}
    assert world.json("status", status=1)["coverage"][0]["verified_files"] == 7
    assert world.json("sync")["files"] == 3
    (world.store("rec") / "stranger").unlink()
    assert_same_tree(source, world.store("rec"))


@pytest.mark.slow
def test_a_closed_folder_opens_for_an_adopted_file_once_its_secrets_are_closed(world):
    world.site("rec")
    source = world.directory("rec", ["rec"], {"d/first": b"1"}, layout="plain")
    (source / "d/first").chmod(0o600)
    world.run("sync")
    later = {"d/open": b"2", "d/secret": b"3", "d/differs": b"4"}
    write(source, later)
    write(store := world.store("rec"), later | {"d/differs": b"5"})
    for key in "d/secret", "d/differs":
        (source / key).chmod(0o600)
    assert (store / "d").stat().st_mode & 0o77 == 0

    world.run(*ADOPT, status=1)

    modes = [(store / key).stat().st_mode & 0o777 for key in ("d", *later)]
    assert modes == [0o755, 0o644, 0o600, 0o600]


@pytest.mark.slow
def test_s3_gives_the_best_evidence_that_it_has(world, s3):
    world.pair()
    world.bucket(s3, "tokyo", [], {"whole": b"whole", "wrong": b"right"})
    for key in ("parts", "unprovable"):
        put_in_parts(s3, key, b"in parts")
    copies = {"whole": b"whole", "wrong": b"wrong", "parts": b"in parts", "unprovable": b"IN PARTS"}
    write(world.store("rec"), copies)

    report = world.json(*ADOPT, status=1)

    assert evidence(world, "whole") == {"rec": "md5"}
    assert evidence(world, "parts") == {"rec": "etag"}
    assert report["mismatched"] == ["unprovable", "wrong"]


@pytest.mark.slow
def test_a_copy_adopted_by_its_size_is_no_model_for_other_sites(world, s3):
    world.pair()
    world.site("nii")
    world.link("rec", "nii")
    world.bucket(s3, "tokyo", ["rec", "nii"], check_etag=False)
    put_in_parts(s3, "a", b"right")
    write(world.store("rec"), {"a": b"wrong"})

    assert world.json(*ADOPT)["evidence"] == {"size": 1}
    world.run("sync")

    # Reading it for nii has shown the adopted copy to be wrong.
    assert read(world.store("nii")) == read(world.store("rec")) == {"a": b"right"}


def by_size(world, s3, copy):
    world.pair()
    world.bucket(s3, "tokyo", ["rec"], check_etag=False)
    put_in_parts(s3, "a", b"right")
    write(world.store("rec"), {"a": copy})
    assert world.json(*ADOPT)["evidence"] == {"size": 1}


@pytest.mark.slow
def test_a_copy_adopted_by_its_size_is_present_but_not_verified(world, s3):
    by_size(world, s3, b"wrong")

    report = world.json("sync", status=1)

    assert (report["files"], [problem["code"] for problem in report["problems"]]) == (
        0,
        ["unproven"],
    )
    (file,) = world.json("locate", "lhd", "--key", "a", status=1)["files"]
    assert (file["sites"], file["proof"], file["blake3"]) == ([], {"rec": "size"}, None)
    assert world.json("status", status=1)["coverage"][0]["verified_files"] == 0
    assert world.sql("SELECT verified_sites FROM v_files") == [([],)]
    assert world.sql("SELECT site FROM v_copies") == []
    world.run("problems", "acknowledge", "--all", "--reason", "egress is dear", "--until", "1d")
    assert world.json("sync")["files"] == 0
    assert world.json("status")["coverage"][0]["acknowledged"]

    assert world.json(*ADOPT, "--fetch-unproven")["to_fetch"] == 1
    assert world.json("sync")["files"] == 1
    assert read(world.store("rec")) == {"a": b"right"}


@pytest.mark.slow
@pytest.mark.parametrize(("copy", "fetched"), [(b"right", 0), (b"wrong", 1)])
def test_adopting_again_finds_better_evidence(world, s3, copy, fetched):
    by_size(world, s3, copy)
    world.settings["sources"]["lhd"]["check_etag"] = True

    assert len(world.json(*ADOPT, status=fetched)["mismatched"]) == fetched

    assert world.json("sync")["files"] == fetched
    assert world.json("locate", "lhd", "--key", "a")["files"][0]["proof"] == {"rec": "etag"}


@pytest.mark.slow
def test_another_sites_download_proves_an_adopted_copy(world, s3):
    by_size(world, s3, b"right")
    inode = (world.store("rec") / "a").stat().st_ino
    world.site("nii")
    world.link("tokyo", "nii")
    world.settings["sources"]["lhd"]["replicate_to"].append("nii")

    world.run("sync")

    assert world.json("locate", "lhd", "--key", "a")["files"][0]["sites"] == ["nii", "rec"]
    assert (world.store("rec") / "a").stat().st_ino == inode


@pytest.mark.slow
def test_a_stopped_adoption_goes_on_where_it_was(world):
    world.pair()
    world.directory("tokyo", ["rec"], FILES, volume_size="4kB")
    write(world.store("rec"), FILES)
    record, calls = adoptions.record, iter(range(3))

    def stop_at_the_fourth(*args):
        if next(calls, None) is None:
            raise ShotrelayError("stopped")
        record(*args)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(adoptions, "record", stop_at_the_fourth)
        world.run(*ADOPT, status=1)

    assert world.json(*ADOPT)["files"] == 4
    assert world.json("sync")["files"] == 0


def test_copies_in_the_wrong_place_get_the_right_one(world):
    world.pair()
    world.directory("tokyo", [], FILES)

    assert str(world.store("rec")) in world.run(*ADOPT, status=2).err


@pytest.mark.slow
def test_an_older_revision_is_not_adopted_by_its_size(world, s3):
    world.pair()
    world.bucket(s3, "tokyo", ["rec"], {"a": b"old"}, check_etag=False)
    world.run("sync")
    put_in_parts(s3, "a", b"new")

    assert world.json(*ADOPT, status=1)["mismatched"] == ["a"]
    world.run("sync")
    assert read(world.store("rec")) == {"a": b"new"}


@pytest.mark.slow
def test_a_copy_found_corrupt_is_not_adopted_again_by_its_size(world, s3):
    world.pair()
    world.bucket(s3, "tokyo", ["rec"], check_etag=False)
    put_in_parts(s3, "a", b"right")
    write(world.store("rec"), {"a": b"right"})
    assert world.json(*ADOPT)["evidence"] == {"size": 1}
    flip(world.store("rec") / "a", 2)
    assert world.json("audit", "rec", "--full", "--yes", status=1)["corrupt"] == ["a"]

    assert world.json(*ADOPT, status=1)["mismatched"] == ["a"]
    world.run("sync")
    assert read(world.store("rec")) == {"a": b"right"}


@pytest.mark.slow
def test_adopting_a_restored_copy_ends_its_problem(world):
    world.pair()
    world.directory("tokyo", ["rec"], {"a": b"right"})
    world.run("sync")
    (world.store("rec") / "a").unlink()
    assert world.json("audit", "rec", "--yes", status=1)["missing"] == ["a"]
    write(world.store("rec"), {"a": b"right"})

    assert world.json(*ADOPT)["files"] == 1
    assert world.json("status")["problems"] == []


@pytest.mark.slow
def test_get_does_not_vouch_for_a_copy_that_was_adopted_by_its_size(world, s3):
    world.site("rec")
    key = min(FILES)
    put_in_parts(s3, key, b"right")
    source = world.bucket(s3, "rec", ["rec"], check_etag=False)
    write(world.store("rec"), {key: b"right"})
    world.run(*ADOPT, status=None)
    get = ("get", "lhd", "--shot", 0, "--site", "rec", "--into", world.root / "got")

    result = world.run(*get, status=1)

    assert "Checked" not in result.out and "is not verified" in result.err
    assert [file["verified"] for file in world.json(*get, status=1)["files"]] == [False]
    source["check_etag"] = True
    world.run(*ADOPT)
    assert [file["verified"] for file in world.json(*get)["files"]] == [True]


@pytest.mark.slow
@pytest.mark.parametrize(("copy", "fetched"), [(b"right", 0), (b"wrong", 1)])
def test_the_audit_judges_a_copy_that_was_adopted_by_its_size(world, s3, copy, fetched):
    world.site("rec")
    put_in_parts(s3, "a", b"right")
    source = world.bucket(s3, "rec", ["rec"], check_etag=False)
    write(world.store("rec"), {"a": copy})
    world.run(*ADOPT, status=None)
    world.run("sync", status=1)
    source["check_etag"] = True

    world.run("audit", "rec", "--full", "--yes", status=fetched)

    assert world.json("sync")["files"] == fetched
    assert world.json("locate", "lhd", "--key", "a")["files"][0]["proof"] == {"rec": "etag"}
    assert world.json("status")["coverage"][0]["verified_files"] == 1
