"""Spools and stores on network file systems, and stores that are more than one file system."""

import re
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

import pytest

from tests import CHECKOUT
from tests.agent.driver import Agent, Site
from tests.support import file_systems
from tests.support.needs import need_program, need_root
from tests.support.world import read, shots

pytestmark = pytest.mark.slow
CONFORMANCE = [
    "tests/agent/test_kinds.py",
    "tests/stores/test_stores.py",
    "tests/sync/test_relay.py",
]


@pytest.mark.timeout(1800)
@pytest.mark.parametrize("kind", ["glusterfs", "bindfs"])
def test_stores_conform(kind, tmp_path):
    argv = [sys.executable, "-m", "pytest", "-q", f"--file-system={kind}"]
    argv += ["-k", "not s3 and not minio", f"--basetemp={tmp_path}/t", *CONFORMANCE]

    done = subprocess.run(argv, cwd=CHECKOUT, capture_output=True, text=True)

    assert done.returncode == 0, done.stdout[-8000:]
    if not re.search(r"\d+ passed", done.stdout):
        pytest.skip(done.stdout[-300:])


def test_a_store_is_found_while_its_identity_is_replaced(agent_binary, tmp_path):
    def replace_until(done, path):
        text = path.read_bytes()
        while not done.wait(0.002):
            path.with_suffix(".part").write_bytes(text)
            path.with_suffix(".part").rename(path)

    with file_systems.bindfs(tmp_path) as top, ThreadPoolExecutor() as pool, ExitStack() as stack:
        site, done = Site(Agent(agent_binary), top), threading.Event()
        stack.callback(site.agent.kill)
        stack.callback(done.set)
        replacing = pool.submit(replace_until, done, site.own / "identity.json")

        for _ in range(3000):
            found = site.agent.call("find", store=site.identity, source="src", selection={})
            assert found["files"] == []

        assert replacing.running()


@contextmanager
def mounted(point, *how):
    need_root()
    point.mkdir(parents=True, exist_ok=True)
    subprocess.run(["mount", *how, point], check=True)
    try:
        yield
    finally:
        subprocess.run(["umount", "--lazy", point], check=True)


def assert_refused_before_anything_moves(world):
    world.pair()
    world.directory("tokyo", ["rec"], shots([1]))
    world.directory("tokyo", ["rec"], {"a": b"a"}, name="other", layout="plain")

    for command in ("doctor", "sync"):
        result = world.run(command, status=1)
        assert "or quota project of its own" in " ".join((result.out + result.err).split())

    assert world.sql("SELECT source FROM volume") == [("other",)]
    assert (read(world.store("rec")), read(world.store("rec", "other"))) == ({}, {"a": b"a"})


@pytest.mark.parametrize("kind", ["tmpfs", "bind"])
def test_a_sources_folder_that_is_mounted_is_refused(world, kind):
    (world.root / "disk").mkdir()
    how = ["--bind", world.root / "disk"] if kind == "bind" else ["-t", "tmpfs", "tmpfs"]
    with mounted(world.store("rec"), *how):
        assert_refused_before_anything_moves(world)


def test_a_sources_folder_that_is_a_quota_project_is_refused(world):
    with open(image := world.root / "image", "wb") as file:
        file.truncate(400 * 2**20)
    subprocess.run([need_program("mkfs.xfs", "xfsprogs"), "-q", image], check=True)
    with mounted(world.store("rec").parent, "-o", "loop", image):
        world.store("rec").mkdir()
        project = [need_program("xfs_io", "xfsprogs"), "-c", "chproj 7", "-c", "chattr +P"]
        subprocess.run([*project, world.store("rec")], check=True)

        assert_refused_before_anything_moves(world)
