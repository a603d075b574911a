"""No failure ends in a traceback: each gives one line with its cause and its fix."""

import json
import os
import re
import stat
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.needs import need_root
from tests.support.world import SHOTRELAY

pytestmark = pytest.mark.slow


@pytest.fixture
def here(world):
    world.site("here")
    world.directory("here", ["here"], {"a": b"abc"})
    return world


def shell(world, script, *wrapper):
    """In the script, "$@" is shotrelay with the world's configuration."""
    argv = [*wrapper, "sh", "-c", script, "sh", SHOTRELAY, "--config", world.save()]
    return subprocess.run(argv, cwd=world.root, capture_output=True, text=True, timeout=100)


def only_line(result):
    assert result.returncode == 1, result.stderr
    (line,) = result.stderr.splitlines()
    return line


@pytest.mark.parametrize(
    ("limits", "named"),
    [
        ("ulimit -v 60000", "ulimit -v"),
        # No thread's stack fits.
        ("ulimit -s 1000000; ulimit -v 900000", "ulimit -v"),
        ("ulimit -n 6", "ulimit -n"),
    ],
)
def test_a_limit_that_is_too_low_is_named(here, limits, named):
    result = shell(here, f'{limits}; "$@" sync')

    assert result.returncode == 1 and "Traceback" not in result.stderr
    assert named in result.stderr.splitlines()[-1]


@pytest.mark.parametrize(
    ("options", "before"),
    [
        ("size=4m", "true"),
        ("nr_inodes=50", "true"),
        ("size=64m", '"$@" rules; cat /dev/zero >state/filler'),
    ],
)
def test_a_full_state_directory_is_named(here, options, before):
    need_root()
    del here.settings["catalog"]
    mount = f"mkdir state; mount -t tmpfs -o {options} none state"

    result = shell(here, f'{mount}; ({before}) >/dev/null 2>&1; "$@" status', "unshare", "--mount")

    assert f"state_dir {here.root}/state has run out of space or inodes" in only_line(result)


def test_the_embedded_catalog_says_that_it_lacks_memory(here):
    del here.settings["catalog"]

    line = only_line(shell(here, '"$@" rules; ulimit -v 340000; "$@" status'))

    assert "embedded catalog" in line and "ulimit -v" in line


def test_a_run_without_descriptors_leaves_the_embedded_catalog_usable(here):
    del here.settings["catalog"]
    here.run("rules")

    for most in (6, 9):
        assert "ulimit -n" in only_line(shell(here, f'ulimit -n {most}; "$@" status'))

    here.run("rules")


def test_output_that_cannot_be_written_gives_no_traceback(here):
    here.run("sync")
    assert "can't write the output" in only_line(shell(here, '"$@" status --json >/dev/full'))

    closed = shell(here, '"$@" audit --store here/store --json >&- <&-')
    assert (closed.returncode, closed.stderr) == (0, "")

    reader, writer = os.pipe()
    os.close(reader)
    argv = [SHOTRELAY, "--config", here.path, "status", "--json"]
    unread = subprocess.run(argv, stdout=writer, stderr=subprocess.PIPE)
    os.close(writer)
    assert (unread.returncode, unread.stderr) == (1, b"")


@pytest.mark.parametrize(
    "call", ["fail()", "t = Thread(target=fail); t.start(); t.join(); exit(1)"]
)
def test_a_bug_is_called_one_and_its_details_are_saved(tmp_path, call):
    script = f"""
from threading import Thread
from shotrelay.cli import main
def fail(): raise KeyError("secret")
def run(_): {call}
main.run = run
main.main()
"""
    env = os.environ | {"TMPDIR": str(tmp_path)}

    result = subprocess.run([sys.executable, "-c", script], env=env, capture_output=True, text=True)

    line = only_line(result)
    assert "This is a bug" in line and "secret" not in line
    details = Path(re.search(r"details are in (.*)", line)[1])
    assert "KeyError: 'secret'" in details.read_text()
    assert stat.S_IMODE(details.stat().st_mode) == 0o600


def test_a_file_just_too_large_for_the_spool_shows_why(world):
    world.site("here", spool_size="4MB", direct=False)
    world.directory("here", ["here"], {"big": bytes(3_990_000)})

    (problem,) = world.json("sync", status=1)["problems"]

    assert re.search("needs 4,028,948 bytes, .* only 4,000,000: raise", problem["reason"])


def test_a_spool_without_inodes_is_named(world, s3):
    need_root()
    world.site("here")
    world.bucket(s3, "here", ["here"], {str(number): b"abc" for number in range(40)})
    mount = "mkdir -p here/spool; mount -t tmpfs -o nr_inodes=20 none here/spool"

    result = shell(world, f'{mount}; "$@" sync --json', "unshare", "--mount")

    (problem,) = json.loads(result.stdout)["problems"]
    assert problem["code"] == "disk_full" and "no free inodes" in problem["reason"]
