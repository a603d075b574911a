"""The commands of docs/tutorial.md, as they are printed. A real sshd on loopback is `far`."""

import doctest
import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest

from shotrelay.embedded.process import free_port
from tests.support import sshd as ssh_server
from tests.support.needs import need_program
from tests.support.world import SHOTRELAY

PAGE = Path(__file__).parents[2] / "docs/tutorial.md"
LOOSELY = doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE


class Reader:
    """A shell in a new home directory, whose ~/.ssh/config has the page's host."""

    def __init__(self, home, far):
        self.home, self.far, self.directory = home, far, home
        config, ssh = home / ".ssh/config", home / "bin/ssh"
        for file in (config, ssh):
            file.parent.mkdir(parents=True)
        config.write_text(
            f"Host far\nHostName 127.0.0.1\nPort {far.port}\nUser {far.user}\n"
            f"IdentityFile {far.key}\nUserKnownHostsFile {far.known_hosts}\n"
        )
        # OpenSSH ignores $HOME.
        ssh.write_text(f'#!/bin/sh\nexec {need_program("ssh")} -F {config} "$@"\n')
        ssh.chmod(0o755)
        path = f"{ssh.parent}:{Path(SHOTRELAY).parent}:{os.environ['PATH']}"
        self.env = os.environ | {"HOME": str(home), "PATH": path}

    def types(self, command):
        """The exit status, and stdout."""
        script = f"{command}\nstatus=$?; pwd > ~/.pwd; exit $status"
        done = subprocess.run(
            ["sh", "-c", script],
            cwd=self.directory,
            env=self.env,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            text=True,
        )
        self.directory = (self.home / ".pwd").read_text().strip()
        return done.returncode, done.stdout


@pytest.fixture
def reader(tmp_path):
    with ssh_server.serve(tmp_path / "far") as far:
        yield Reader(tmp_path / "here", far)
    # An engine ends when its spool goes.
    shutil.rmtree(tmp_path, ignore_errors=True)


@pytest.mark.slow
def test_the_tutorial_works_as_it_is_printed(reader):
    # Another test run on this machine may have the page's port.
    page = PAGE.read_text().replace("7440", str(free_port()))
    # SFTP starts in the account's real home, which a test must leave alone.
    page = page.replace("[sites.far]", f'[sites.far]\ntools_dir = "{reader.far.home}/tools"')
    ran = []

    for kind, block in re.findall(r"^```(\w+)\n(.*?)^```", page, re.M | re.S):
        if kind == "toml":
            (reader.home / "relay/shotrelay.toml").write_text(block)
        for command, printed in re.findall(r"^\$ (.*)\n((?:[^$].*\n)*)", block, re.M):
            status, shown = reader.types(command)
            assert doctest.OutputChecker().check_output(printed, shown, LOOSELY), shown
            ran.append((command, status))

    assert len(ran) == page.count("\n$ ")
    assert [step for step in ran if step[1]] == [("shotrelay audit far", 1)]
