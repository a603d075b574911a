"""Nodes whose kernel, C library and host names are not like this machine's."""

import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from shotrelay import programs
from tests.support.needs import need_library, need_program, need_root
from tests.support.pulses import pulse
from tests.support.world import assert_same_tree, read, write

pytestmark = pytest.mark.slow


def agent_behind(path, *wrapper):
    path.write_text(f'#!/bin/sh\nexec {shlex.join(map(str, [*wrapper, programs.agent()]))} "$@"\n')
    path.chmod(0o755)
    return str(path)


def seeing(tmp_path, name, **files):
    """An agent that has this host name, and these files in /etc."""
    need_root()
    wrapper = [need_program("bwrap", "bubblewrap"), "--dev-bind", "/", "/", "--unshare-uts"]
    for file, content in files.items():
        (path := tmp_path / f"{name}-{file}").write_text(content)
        wrapper += ["--ro-bind", path, "/etc/" + file.replace("_", ".")]
    return agent_behind(tmp_path / name, *wrapper, "--hostname", name)


def test_all_steps_work_without_the_system_calls_after_4_18(world, s3, tmp_path):
    old = [sys.executable, Path(__file__).with_name("old_kernel.py")]
    pidfd = [sys.executable, "-c", "import os; os.pidfd_open(os.getpid())"]
    assert b"not implemented" in subprocess.run([*old, *pidfd], capture_output=True).stderr
    agent = agent_behind(tmp_path / "agent", *old)
    world.site("tokyo", store=False, agent_path=agent)
    world.site("rec", agent_path=agent)
    world.site("nii", agent_path=agent, store_format="volumes")
    world.link("tokyo", "rec")
    world.link("rec", "nii")
    source = world.directory("tokyo", ["rec", "nii"], pulse(7, 2**20), name="iter", layout="imas")
    world.bucket(s3, "tokyo", ["rec"], {"a": b"a"})
    world.run("sync")
    write(source, pulse(7, 2**21, names=["master"]))

    world.run("sync")

    assert_same_tree(source, world.store("rec", "iter"))
    assert read(world.store("rec")) == {"a": b"a"}
    world.run("audit", "rec")
    world.run("get", "iter", "--shot", 7, "--site", "nii", "--into", tmp_path / "got")
    assert_same_tree(source, tmp_path / "got")


def test_a_node_needs_no_library_and_no_other_program(world, tmp_path):
    need_root()
    (tmp_path / "hosts").write_text("127.0.0.1 rec\n")
    bare = [need_program("bwrap", "bubblewrap"), "--proc", "/proc", "--dev", "/dev"]
    bare += ["--bind", tmp_path, tmp_path, "--ro-bind", programs.agent(), programs.agent()]
    agent = agent_behind(tmp_path / "agent", *bare, "--ro-bind", tmp_path / "hosts", "/etc/hosts")
    world.site("tokyo", store=False, agent_path=agent)
    world.site("rec", agent_path=agent, address="rec", bind="127.0.0.1")
    world.link("tokyo", "rec")
    source = world.directory("tokyo", ["rec"], {"a": b"a"})

    world.run("sync")

    assert_same_tree(source, world.store("rec"))


def test_a_name_that_only_an_nss_module_knows_is_resolved(world, tmp_path):
    need_library("libnss_myhostname.so.2", "libnss-myhostname")
    agent = seeing(tmp_path, "dtn", hosts="", nsswitch_conf="hosts: myhostname\n")
    world.site("tokyo", store=False, agent_path=agent)
    world.site("rec", agent_path=agent, address="rec.localhost")
    world.link("tokyo", "rec")
    world.directory("tokyo", ["rec"], {"a": b"a"})

    assert world.json("sync")["files"] == 1


def test_a_node_whose_own_name_is_127_0_1_1_is_reachable(world, tmp_path):
    need_root()
    files = "hosts: files\n"
    peer = seeing(tmp_path, "tokyo-dtn", hosts="127.0.0.9 rec-dtn\n", nsswitch_conf=files)
    own = seeing(tmp_path, "rec-dtn", hosts="127.0.1.1 rec-dtn\n", nsswitch_conf=files)
    world.site("tokyo", store=False, agent_path=peer)
    world.site("rec", agent_path=own, address="rec-dtn")
    world.link("tokyo", "rec")

    world.run("doctor")


def test_a_login_that_ignores_children_does_no_harm(world, s3, tmp_path):
    world.site("rec", agent_path=agent_behind(tmp_path / "agent", "env", "--ignore-signal=CHLD"))
    world.bucket(s3, "rec", ["rec"], {"a": b"a"})

    assert world.json("doctor")["ok"]
