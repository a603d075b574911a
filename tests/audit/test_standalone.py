"""A store's check of itself, with no catalog and no configuration."""

import fcntl
import os
import resource
import subprocess

import psutil
import pytest

from shotrelay import programs
from tests.support import stores
from tests.support.needs import need_program
from tests.support.world import eventually, flip, shots, write

pytestmark = pytest.mark.slow

ARCHIVE = shots(range(948600, 948603))
KEYS = sorted(ARCHIVE)


def agent(*args, status=0):
    result = subprocess.run([programs.agent(), "check", *args], capture_output=True)
    assert result.returncode == status, result
    return result


def b3sum(top, lines):
    return subprocess.run(
        [need_program("b3sum"), "--check"], input=lines, cwd=top, capture_output=True
    )


def fill(world, request, kind):
    store = stores.configure(world, request, kind)
    source = world.directory("rec", ["rec"], ARCHIVE | {"clash": b"a file"})
    stores.odd_files(source)
    world.run("sync")
    (source / "clash").unlink()
    write(source, {KEYS[5]: b"revised", "clash/within": b"a directory now"})
    world.run("sync", "--yes")
    world.settings = {"unreadable": True}
    return store


@pytest.mark.parametrize("kind", ["files", "s3 volumes"])
def test_the_agent_alone_and_the_command_find_the_same_damage(world, request, kind):
    store = fill(world, request, kind)
    flags = [store.top, "--s5cmd", programs.s5cmd()]
    assert b"Checked 19 files" in agent(*flags).stderr
    store.spoil(ARCHIVE[KEYS[0]])
    store.put("lhd/stray\x1b[2J" if kind == "files" else "lhd/stray", b"mine")
    before = store.contents()

    lines = agent(*flags, status=1).stdout.decode().splitlines()
    found = world.json("audit", "--store", store.top, status=1)

    named = sorted(line.split(": ")[0] for line in lines)
    stray = "unknown lhd/stray" + (r"\u{1b}[2J" if kind == "files" else "")
    assert named == [f"corrupt lhd/{KEYS[0]}", stray]
    assert (found["corrupt"], found["missing"], len(found["unknown"])) == (KEYS[:1], [], 1)
    assert store.contents() == before


def test_b3sum_accepts_the_list_of_a_store_of_files(world, request):
    store = fill(world, request, "files")

    listed = agent(store.top, "--b3sum")

    assert world.run("audit", "--store", store.top, "--b3sum").out.encode() == listed.stdout
    checked = b3sum(store.top, listed.stdout)
    assert (checked.returncode, checked.stdout.count(b": OK\n")) == (0, 16)
    left_out = sorted(line.split(b":")[0] for line in listed.stderr.splitlines())
    assert left_out == [b"left out lhd/" + n for n in (rb"end\r", b"link", rb"not-\xff-text")]

    flip(world.store("rec") / "new\nline", 0)
    checked = b3sum(store.top, agent(store.top, "--b3sum").stdout)
    assert (checked.returncode, checked.stdout.count(b": FAILED")) == (1, 1)


def test_the_list_of_a_store_of_volumes_has_only_sound_images(world, request):
    store = fill(world, request, "volumes")
    checked = b3sum(store.top, agent(store.top, "--b3sum").stdout)
    assert (checked.returncode, checked.stdout.count(b".erofs: OK\n")) == (0, 4)

    store.spoil(ARCHIVE[KEYS[0]])
    listed = agent(store.top, "--b3sum", status=1)
    assert listed.stdout.count(b"\n") == 3 and b"missing or damaged" in listed.stderr


def test_a_store_without_receipts_or_identity_does_not_pass(world, request):
    store = fill(world, request, "files")
    store.flip(store.paths("/receipts/")[0], -50)
    assert b"the receipt is damaged" in agent(store.top, status=1).stdout

    store.remove(".shotrelay/receipts")
    assert b"has no receipts" in agent(store.top, status=1).stderr
    assert "has no receipts" in world.run("audit", "--store", store.top, status=1).err
    store.remove(".shotrelay")
    assert b"is not a store" in agent(store.top, status=1).stderr


def test_a_publish_that_has_yet_to_write_its_receipt_is_waited_for(world, request):
    store = fill(world, request, "files")
    receipts = [os.path.join(store.top, path) for path in store.paths("/receipts/")[-2:]]
    for path in receipts:
        os.rename(path, f"{path}.later")
    agent(store.top, status=1)

    with open(os.path.join(store.top, ".shotrelay/publish-lhd.lock"), "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        argv = [programs.agent(), "check", store.top]
        check = subprocess.Popen(argv, stdout=subprocess.PIPE, stderr=subprocess.PIPE)
        eventually(lambda: lock.name in (f.path for f in psutil.Process(check.pid).open_files()))
        for path in receipts:
            os.rename(f"{path}.later", path)

    assert (check.communicate()[0], check.returncode) == (b"", 0)


def test_a_file_in_the_page_cache_is_still_read_from_the_disk(world):
    size = 8 * 2**20

    def bytes_read(*argv):
        before = resource.getrusage(resource.RUSAGE_CHILDREN).ru_inblock
        subprocess.run(argv, check=True, capture_output=True)
        return 512 * (resource.getrusage(resource.RUSAGE_CHILDREN).ru_inblock - before)

    top = world.site("rec")["store"]
    world.directory("rec", ["rec"], {"large": b"x" * size})
    world.run("sync")
    copy = world.store("rec") / "large"
    kind = subprocess.check_output(["stat", "-fc", "%T", top], text=True).strip()
    if kind in ("tmpfs", "ramfs"):
        pytest.skip("the temporary directory has no disk")
    copy.read_bytes()

    assert bytes_read("cat", copy) < size <= bytes_read(programs.agent(), "check", top)
