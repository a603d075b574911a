"""Spools and stores that are corrupted, full, wiped, unmounted or without power."""

import os
import shutil
import subprocess

import pytest

from tests.chaos.rig import SPOOLED
from tests.chaos.witness import manifest
from tests.support.needs import need_program, need_root
from tests.support.world import eventually, flip, read

pytestmark = pytest.mark.slow

long = pytest.mark.long
FILE = 100_000


def one_volume(rig, *stores, sites=None, **source):
    rig.lay_out(*stores, rate="40Mbps", sites=sites)
    rig.source(files := rig.files(8, FILE), **source)
    return files


def flip_in_image(path, part):
    image = path.read_bytes()
    places = {
        "file": manifest(image)["files"][3]["offset"] + 7,
        "manifest": image.rindex(b'"blake3"') + 20,
        "locator": 25,
    }
    flip(path, places[part])


@pytest.mark.parametrize(
    ("site", "op", "part", "store_format"),
    [
        ("tokyo", "engine_send", "file", "files"),
        pytest.param("tokyo", "engine_send", "manifest", "files", marks=long),
        pytest.param("rec", "publish", "file", "files", marks=long),
        pytest.param("rec", "publish", "locator", "files", marks=long),
        pytest.param("rec", "publish", "file", "volumes", marks=long),
    ],
)
def test_a_flipped_bit_in_a_spool_is_mended_by_the_same_run(rig, site, op, part, store_format):
    one_volume(rig, ("rec", store_format), "nii", sites=SPOOLED)
    run = rig.start()
    flip_in_image(rig.volume(run.until("before", op, site)) / "image.erofs", part)
    run.finish()

    rig.assert_whole()
    assert len({call.volume for call in run.calls.values() if call.op == "pack"}) > 1
    rig.settle(twice=1.2 * (FILE if (part, store_format) == ("file", "files") else rig.needed()))


@long
def test_a_flipped_bit_in_a_download_is_caught_by_its_etag(rig):
    one_volume(rig, in_s3=True)
    run = rig.start()
    flip(min(rig.volume(run.until("before", "pack")).glob("staged/*")), 5)
    run.finish()

    rig.assert_whole()
    assert 9 * FILE < rig.s3.back < 10 * FILE
    rig.settle(twice=FILE)


@pytest.mark.parametrize(
    ("site", "phase", "op", "sites"),
    [
        pytest.param("tokyo", "after", "stage", {}, marks=long),
        pytest.param("tokyo", "progress", "pack", SPOOLED, marks=long),
        pytest.param("tokyo", "progress", "engine_send", {}, marks=long),
        pytest.param("tokyo", "progress", "engine_send", SPOOLED, marks=long),
        ("rec", "progress", "engine_receive", {}),
        pytest.param("rec", "progress", "engine_receive", SPOOLED, marks=long),
        pytest.param("rec", "before", "publish", {}, marks=long),
        pytest.param("rec", "before", "publish", SPOOLED, marks=long),
    ],
)
def test_a_wiped_spool_is_filled_again_by_the_same_run(rig, site, phase, op, sites):
    rig.lay_out(rate="4Mbps", sites=sites)
    slowly = {"read_rate": "4Mbps"} if op == "pack" else {}
    rig.source(rig.files(8, 200_000), in_s3=op == "stage", **slowly)
    run = rig.start()
    run.until("sent" if op == "pack" else phase, op, site)
    spool = rig.world.spool(site)
    eventually(lambda: list(spool.glob("*/journal")) or list(spool.glob("*/staged")))
    eventually(lambda: shutil.rmtree(spool, ignore_errors=True) or not spool.exists())
    run.finish()

    rig.assert_whole()
    rig.settle(twice=1.1 * rig.needed())


def fill(disk):
    with pytest.raises(OSError, match="No space"), open(disk / "filler", "wb", 0) as filler:
        while True:
            filler.write(bytes(1 << 16))
    return disk / "filler"


FULL = [
    ("tokyo/spool", "stage"),
    ("tokyo/spool", "pack"),
    ("rec/spool", "engine_receive"),
    ("rec/store", "publish"),
]


@pytest.mark.parametrize("where", [["rec/spool", "rec/store"], pytest.param(None, marks=long)])
def test_a_run_outlives_disks_that_are_full_for_a_moment(rig, where):
    need_root()
    faults = [(disk, op) for disk, op in FULL if not where or disk in where]
    one_volume(rig, in_s3=not where, sites=SPOOLED)
    for disk in dict(faults):
        rig.mount(rig.root / disk, "-t", "tmpfs", "-o", "size=4m", "tmpfs")
    run = rig.start()
    for disk, op in faults:
        run.until("before", op)
        filler = fill(rig.root / disk)
        run.until("before", op)
        rig.witness.testify()
        filler.unlink()
    run.finish()

    assert run.said.count("space") >= len(faults)
    rig.settle()


@pytest.mark.parametrize("phase", ["before", "progress"])
def test_data_that_a_full_store_refuses_waits_in_the_spool(rig, phase):
    need_root()
    rig.lay_out(rate="4Mbps")
    rig.source(rig.files(8, 200_000))
    rig.mount(rig.store(), "-t", "tmpfs", "-o", "size=4m", "tmpfs")
    run = rig.start()
    run.until(phase, "engine_receive")
    filler = fill(rig.store())
    call = run.until("before", "publish")
    assert list(rig.volume(call).glob("image.*"))
    filler.unlink()
    run.finish()

    rig.settle(twice=rig.needed() * (phase == "progress"))


@long
@pytest.mark.parametrize(
    ("disk", "op", "sites"),
    [
        *((disk, op, SPOOLED) for disk, op in FULL),
        ("tokyo/spool", "lay_out", {}),
        ("rec/spool", "engine_receive", {}),
        ("rec/store", "engine_receive", {}),
    ],
)
def test_a_disk_that_stays_full_is_named_and_nothing_is_verified(rig, disk, op, sites):
    need_root()
    one_volume(rig, in_s3=op == "stage", sites=sites)
    rig.mount(rig.root / disk, "-t", "tmpfs", "-o", "size=4m", "tmpfs")
    run = rig.start("sync", "--json")
    run.until("before", op)
    filler = fill(rig.root / disk)
    run.finish(status=1)

    reason = run.json["problems"][0]["reason"]
    assert disk.split("/")[1] in reason and "free some space" in reason
    assert not rig.claims()
    filler.unlink()
    rig.assert_tidy()
    rig.settle(twice=1.1 * rig.needed() * (disk == "rec/store"))


@pytest.mark.parametrize("store_format", ["files", pytest.param("volumes", marks=long)])
def test_a_store_that_is_unmounted_under_a_publish_leaves_its_mount_point_empty(rig, store_format):
    need_root()
    one_volume(rig, ("rec", store_format))
    (disk := rig.root / "disk").mkdir()
    rig.mount(rig.store(), "--bind", disk)
    run = rig.start()
    with rig.in_mid_publish():
        rig.unmount(rig.store())
    run.finish(status=1)

    assert "mount" in run.said
    assert os.listdir(rig.store()) == []
    rig.mount(rig.store(), "--bind", disk)
    rig.settle(twice=1.1 * rig.needed())


@long
def test_a_spool_that_is_unmounted_under_a_transfer_costs_at_most_its_volume(rig):
    need_root()
    rig.lay_out(rate="4Mbps")
    rig.source(rig.files(8, 200_000))
    rig.mount(rig.world.spool("rec"), "-t", "tmpfs", "tmpfs")
    run = rig.start()
    run.until("progress", "engine_receive")
    rig.unmount(rig.world.spool("rec"))
    run.finish()

    rig.settle(twice=1.1 * rig.needed())


@pytest.mark.parametrize("site", [pytest.param("tokyo", marks=long), "rec"])
def test_a_spool_whose_disk_is_in_fstab_and_not_mounted_gets_no_work(rig, site):
    """The site's agent sees an fstab of the test's own, in a mount namespace of its own."""
    need_root()
    one_volume(rig)
    disk, fstab, agent = (rig.root / site / name for name in ("disk", "fstab", "agent-apart"))
    fstab.write_text(f"tmpfs {disk} tmpfs nofail 0 0\n")
    inside = f'mount --bind {fstab} /etc/fstab && exec {rig.root / site}/agent "$@"'
    agent.write_text(f"#!/bin/sh\nexec unshare --mount sh -c '{inside}' sh \"$@\"\n")
    agent.chmod(0o755)
    rig.world.settings["sites"][site] |= {"spool": str(disk / "spool"), "agent_path": str(agent)}
    disk.mkdir()

    assert "isn't mounted; mount it" in rig.run("sync", status=1).said
    assert os.listdir(disk) == []

    rig.mount(disk, "-t", "tmpfs", "tmpfs")
    rig.settle()
    assert os.listdir(disk) == ["spool"]


@pytest.mark.parametrize("sites", [{}, pytest.param(SPOOLED, marks=long)])
@pytest.mark.parametrize("store_format", ["files", pytest.param("volumes", marks=long)])
def test_what_is_verified_outlasts_a_power_cut(rig, store_format, sites):
    """The store's device is copied as the agent answers, without what is still in the cache."""
    need_root()
    one_volume(rig, ("rec", store_format), sites=sites)
    device, survivor = rig.root / "device", rig.root / "survivor"
    mkfs = need_program("mkfs.ext4", "e2fsprogs")
    subprocess.run([mkfs, "-q", "-b", "4096", device, "16M"], check=True, capture_output=True)
    rig.mount(rig.store(), "-o", "loop,commit=600,noauto_da_alloc", device)
    run = rig.start()
    run.until("after", "publish")
    (rig.store() / "unsynced").write_text("lost")
    shutil.copy(device, survivor)
    run.finish()

    with rig.witness.pause:
        rig.unmount(rig.store())
        rig.mount(rig.store(), "-o", "loop", survivor)
    assert read(rig.store()).get("unsynced") != b"lost"
    rig.assert_whole()
