"""Every kind of store, filled by `sync` and read by `get`, as a user would."""

import os
import shutil

import pytest

from shotrelay.admin import doctor
from shotrelay.config import load
from tests.agent.kinds import KINDS
from tests.support.world import flip, read, shots, write

ARCHIVE = shots([948601, 948602])
SHOT = {key: data for key, data in ARCHIVE.items() if "-948601-" in key}
BOLOMETER, FIR = sorted(SHOT)


@pytest.fixture
def site(world, request, monkeypatch):
    """Configures rec with a store of a kind."""

    def configure(kind, **keys):
        if kind.startswith("s3"):
            s3 = request.getfixturevalue("s3")
            monkeypatch.setenv("AWS_ACCESS_KEY_ID", "local")
            monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "very-secret")
            monkeypatch.setenv("AWS_ENDPOINT_URL", s3.endpoint)
            keys |= {"store": f"s3://{s3.bucket}/copies", "store_endpoint_url": s3.endpoint}
        return world.site("rec", store_format=kind.removeprefix("s3 "), **keys)

    return configure


def fill(world, files=ARCHIVE, **keys):
    source = world.directory("rec", ["rec"], files, **keys)
    world.run("sync")
    return source


def get(world, *where, shot=948601, status=0):
    into = world.root / "got"
    where = where or ("--site", "rec")
    return world.run("get", "lhd", "--shot", shot, *where, "--into", into, "--json", status=status)


def problems(result):
    return {problem["key"]: problem["reason"] for problem in result.json["problems"]}


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_get_gives_a_shots_newest_revisions_with_or_without_a_configuration(world, site, kind):
    store = site(kind)["store"]
    source = fill(world)
    write(source, {FIR: b"revised"})
    world.run("sync")

    for where in (("--site", "rec"), ("--store", store + "/")):
        files = get(world, *where).json["files"]

        assert read(world.root / "got") == SHOT | {FIR: b"revised"}
        assert os.listdir(world.root / "got") == ["2025-26th"]
        assert [file["key"] for file in files] == [BOLOMETER, FIR]
        for file in files:
            assert os.stat(file["path"]).st_mtime_ns == (source / file["key"]).stat().st_mtime_ns
        shutil.rmtree(world.root / "got")
        world.settings = {"unreadable": True}


@pytest.mark.parametrize("kind", ["files", "s3 volumes"])
def test_get_reads_over_ssh(world, site, sshd, kind):
    site(kind, sshd=sshd)
    files = shots([948601], size=2_500_000) | {FIR: b""}
    source = world.directory("rec", ["rec"], files)
    link = BOLOMETER.replace("-1.zip", "-2.zip")
    (source / link).symlink_to(os.path.basename(BOLOMETER))
    world.run("sync")

    assert get(world).json["bytes"] == 2_500_000 + len(os.path.basename(BOLOMETER))
    assert read(world.root / "got") == files | {link: files[BOLOMETER]}
    assert (world.root / "got" / link).is_symlink()


def test_get_brings_every_shot_that_is_named(world, site):
    site("files")
    fill(world, shots([948601, 948602, 948603]))

    result = get(world, "--site", "rec", "--shot", 948603, "--shot", 7, status=1)

    assert read(world.root / "got").keys() == shots([948601, 948603]).keys()
    assert len(result.json["files"]) == 4 and "has no shot 7 " in result.err


def test_get_leaves_nothing_of_a_damaged_or_missing_file(world, site):
    site("files")
    fill(world, shots([948601], diagnostics=("Bolometer", "FIR1", "Halpha")))
    flip(world.store("rec") / BOLOMETER, 7)
    (world.store("rec") / FIR).unlink()

    found = problems(get(world, status=1))

    assert "damaged" in found[BOLOMETER] and "missing" in found[FIR]
    assert [key.split("/")[1] for key in read(world.root / "got")] == ["Halpha"]


def test_get_overwrites_nothing_and_follows_no_symlink_out_of_its_directory(world, site):
    site("files")
    fill(world)
    into, outside = world.root / "got", world.root / "outside"
    write(into, {BOLOMETER: b"my own analysis"})
    outside.mkdir()
    (into / "2025-26th/FIR1").symlink_to(outside)

    assert problems(get(world, status=1)).keys() == {BOLOMETER, FIR}
    assert (read(into), os.listdir(outside)) == ({BOLOMETER: b"my own analysis"}, [])


def test_get_again_reads_only_what_is_not_there_yet(world, site):
    site("files")
    fill(world)
    get(world)
    (world.store("rec") / BOLOMETER).unlink()
    (world.root / "got" / FIR).unlink()

    assert len(get(world).json["files"]) == 2
    assert read(world.root / "got") == SHOT


def test_get_opens_only_the_receipts_that_may_have_the_shot(world, site):
    store = site("volumes")["store"]
    fill(world, volume_size="4kB")
    [other] = (world.root / "rec/store/.shotrelay/receipts/lhd").glob("*.948602_948602.jsonl")
    other.write_bytes(b"garbage")

    assert len(get(world, "--store", store).json["files"]) == 2
    assert "is damaged" in get(world, "--store", store, shot=948602, status=1).err


def test_get_says_why_it_found_nothing(world, site):
    site("files")
    fill(world)

    assert "has no shot 7 of lhd" in get(world, shot=7, status=1).err
    assert "is not a store" in get(world, "--store", world.root, status=1).err
    assert "either" in get(world, "--store", world.root, "--site", "rec", status=2).err
    assert "did you mean rec" in get(world, "--site", "reck", status=2).err
    assert not (world.root / "got").exists()


def store_check(world, status):
    checks = world.json("doctor", status=status)["checks"]
    return next(check["detail"] for check in checks if check["subject"] == "store at rec")


def test_a_change_of_format_is_refused_with_the_mend(world, site):
    site("volumes")
    source = fill(world)
    site("files")
    write(source, {FIR: b"revised"})

    assert 'set store_format = "volumes"' in world.json("sync", status=1)["problems"][0]["reason"]
    assert 'set store_format = "volumes"' in store_check(world, status=1)


@pytest.mark.slow
def test_doctor_tries_a_store_in_s3_and_leaves_it_empty(world, site, s3, monkeypatch):
    settings = site("s3 files")

    assert "can be written, created on first use" in store_check(world, status=0)
    assert s3.client.list_objects_v2(Bucket=s3.bucket)["KeyCount"] == 0
    settings["store"] = "s3://no-such-bucket"
    assert "make the bucket" in store_check(world, status=1)
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    assert "no AWS credentials" in store_check(world, status=1)


@pytest.mark.slow
def test_the_sites_group_and_mode_reach_the_store_and_doctor_checks_the_group(world, site):
    settings = site("files", store_group=os.getegid(), store_mode="0440")
    fill(world)
    published = world.store("rec") / FIR

    assert (published.stat().st_mode, published.parent.stat().st_mode) == (0o100440, 0o40750)
    settings["store_group"] = "no-such-group"
    assert "no group no-such-group" in store_check(world, status=1)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("engine", "wanted"),
    [
        ("rclone", {("tokyo", 2201, "rec")}),
        ("gridftp", {("tokyo", 2201, "rec"), ("rec", 7440, "tokyo")}),
    ],
)
def test_doctor_lists_the_ports_of_a_tool_that_the_receiver_runs(world, engine, wanted):
    world.site("tokyo", store=False, ssh="tokyo.invalid:2201")
    world.site("rec", ssh="rec.invalid:2202", port=7440)
    world.link("tokyo", "rec", engine=engine, run_at="to")

    ports = doctor.ports(load(world.save()))

    assert {(p.site, p.port, p.dialler) for p in ports if "tokyo>rec" in p.use} == wanted
