"""A full store and an egress budget stop the downloads, and not only the publishing."""

import subprocess

import pytest

from tests.support.calls import around
from tests.support.needs import need_root
from tests.support.world import read, shots, write

MB = 10**6


@pytest.fixture
def small(world):
    """rec's store has 6 MiB."""
    need_root("to mount a small disk")
    world.pair()
    (disk := world.root / "rec/store").mkdir(parents=True)
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=6m,mode=755", "none", disk], check=True)
    yield disk
    subprocess.run(["umount", "--lazy", disk], check=True)


def files(numbers, size=MB, **keys):
    return shots(numbers, size, diagnostics=["FIR1"], **keys)


def downloaded(world):
    return world.json("status", status=None)["sources"][0]["egress_bytes"]


def codes(report):
    return {problem["code"] for problem in report["problems"]}


def test_a_full_store_gets_no_downloads_and_another_store_gets_all(world, s3, small):
    world.site("nii")
    world.link("tokyo", "nii")
    source = world.bucket(s3, "tokyo", ["rec"], every := files(range(100, 112)))

    for _ in range(2):
        assert codes(world.json("sync", status=1)) == {"disk_full"}
        assert downloaded(world) == len(read(world.store("rec"))) * MB == 5 * MB

    (store, _) = world.json("status", status=1)["stores"][::-1]
    assert (store["site"], store["used_bytes"], bool(store["full_at"])) == ("rec", 5 * MB, True)
    source["replicate_to"].append("nii")
    world.run("sync", status=1)
    assert read(world.store("nii")) == every
    subprocess.run(["mount", "-o", "remount,size=20m", small], check=True)
    world.run("sync")


def test_small_files_and_one_of_holes_arrive_beside_one_that_is_too_large(world, small):
    little, large = files(range(100, 120), 1000), files([110], 8 * MB, folder="2025-26th/x")
    source = world.directory("tokyo", ["rec"], little | large)
    with open(source / "2025-26th/holes", "wb") as holes:
        holes.truncate(20 * MB)

    (problem,) = world.json("sync", status=1)["problems"]

    assert (problem["code"], problem["key"]) == ("disk_full", min(large))
    assert read(world.store("rec")) == little | {"2025-26th/holes": bytes(20 * MB)}


def test_admission_notices_that_the_store_has_filled_since_the_plan(world, s3, small, monkeypatch):
    world.bucket(s3, "tokyo", ["rec"], files(range(100, 105)), volume_size="1MB")
    world.settings["sites"]["tokyo"]["spool_size"] = "3.5MB"

    def fill():
        write(small, {".other": bytes(4 * MB)})
        world.sql("UPDATE site_space SET store_free = store_free - :size", size=4 * MB)

    around(monkeypatch, "stage", "tokyo", before=fill)

    assert codes(world.json("sync", status=1)) == {"disk_full"}
    assert downloaded(world) == len(read(world.store("rec"))) * MB < 3 * MB


def test_the_budget_holds_across_runs_and_backfills_wait_first(world, s3):
    world.pair()
    old = files(range(7000, 7012), 10_000, folder="2003_7th")
    world.bucket(s3, "tokyo", ["rec"], old, campaigns=26, egress_budget="100kB")

    for _ in range(2):
        report = world.json("backfill", "lhd", "--to", "rec", "--campaigns", 7, status=1)
        assert (codes(report), downloaded(world)) == ({"egress_budget"}, 90_000)

    for key, data in files([100, 101], 10_000).items():
        s3.client.put_object(Bucket=s3.bucket, Key=key, Body=data)
    assert world.json("sync", status=1)["files"] == 1
    assert downloaded(world) == len(read(world.store("rec"))) * 10_000 == 100_000
    world.sql("UPDATE egress SET month = month - interval '1 month'")
    world.run("sync")
    assert len(read(world.store("rec"))) == 14


def test_a_sync_whose_only_problem_is_an_acknowledged_refusal_succeeds(world, minio):
    world.pair()
    world.bucket(minio, "tokyo", ["rec"], files([100], 10))
    world.run("sync")
    minio.client.delete_bucket_policy(Bucket=minio.bucket)
    assert codes(world.json("sync", status=1)) == {"s3_denied"}

    world.run("problems", "acknowledge", "--all", "--reason", "we know", "--until", "7d")

    world.run("sync")
