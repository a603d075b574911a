"""Stores on file systems for which one syncfs is no promise, and on disks that are away."""

import os
import random
import subprocess
from pathlib import Path

import pytest

from shotrelay import programs
from tests.support.needs import need_program, need_root
from tests.support.world import eventually, read

FILES = {"small": b"small", "deep/large": random.Random(1).randbytes(9 << 20)}
pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("no_waits")]


@pytest.fixture
def disk(world):
    """What the file system at rec has really written."""
    need_root()
    need_program("fusermount", "python3-fusepy and fuse3")
    disk, point = world.root / "disk", world.root / "mounted"
    disk.mkdir()
    point.mkdir()
    (world.root / "fail-at-close").touch()
    script = Path(__file__).with_name("faulty_fuse.py")
    with subprocess.Popen(["/usr/bin/python3", "-I", script, disk, point]) as server:
        eventually(lambda: os.path.ismount(point) or server.poll())
        assert server.poll() is None, "install python3-fusepy"
        yield disk
        subprocess.run(["umount", "--lazy", point], check=True)
        server.kill()


def lay_out(world, store_format):
    world.site("rec", store=str(world.root / "mounted"), store_format=store_format)
    world.directory("rec", ["rec"], FILES)


# Until it is published, a file has its number in the volume as its name.
@pytest.mark.parametrize(
    ("store_format", "name"), [("files", "0"), ("files", "1"), ("volumes", "image.part")]
)
def test_a_write_that_fails_at_close_is_not_verified(world, disk, store_format, name):
    lay_out(world, store_format)
    (world.root / "fail-at-close").write_text(name)

    report = world.json("sync", status=1)

    assert (report["files"], {problem["code"] for problem in report["problems"]}) == (
        0,
        {"io_error"},
    )
    assert read(disk / "lhd") == {}


def test_what_is_verified_on_fuse_has_been_synced_file_by_file(world, disk):
    lay_out(world, "files")

    world.run("sync")

    assert read(disk / "lhd") == FILES


def test_no_store_is_made_below_a_mount_point_that_is_not_mounted(world):
    need_root()
    point, fstab, agent = (world.root / name for name in ("archive", "fstab", "agent"))
    point.mkdir()
    fstab.write_text(f"tmpfs {point} tmpfs nofail 0 0\n")
    inside = f'mount --bind {fstab} /etc/fstab && exec {programs.agent()} "$@"'
    agent.write_text(f"#!/bin/sh\nexec unshare --mount sh -c '{inside}' sh \"$@\"\n")
    agent.chmod(0o755)
    world.site("rec", store=str(point / "store"), agent_path=str(agent))
    world.directory("rec", ["rec"], {"a": b"a"})

    (problem,) = world.json("sync", status=1)["problems"]

    assert (problem["code"], os.listdir(point)) == ("unmounted", [])
