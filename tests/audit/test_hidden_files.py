"""No audit reads a file that waits for the rest of its shot, so reveal does."""

import os
from datetime import timedelta

import pytest

from shotrelay.catalog.delivery import shots
from tests.support import stores
from tests.support.pulses import pulse
from tests.support.world import read

pytestmark = pytest.mark.slow

SMALL, BIG = pulse(7), pulse(7, 2_000_000, names=["big"])


def rot(store, content):
    """Flips a bit, and keeps the mtime."""
    ((path, data),) = ((p, data) for p, data in store.contents().items() if content in data)
    local = isinstance(store, stores.DirectoryStore) and os.stat(f"{store.top}/{path}")
    store.flip(path, data.index(content))
    if local:
        os.utime(f"{store.top}/{path}", ns=(local.st_atime_ns, local.st_mtime_ns))


def got(world):
    world.run("get", "lhd", "--shot", 7, "--site", "rec", "--into", world.root / "got")
    return read(world.root / "got")


@pytest.mark.parametrize("kind", ["files", "volumes", "s3 files", "s3 volumes"])
def test_a_file_that_rots_while_it_is_hidden_is_fetched_again(world, request, kind):
    store = stores.configure(world, request, kind)
    world.settings["sites"]["rec"] |= {"spool_size": "1MiB", "direct": False}
    world.directory("rec", ["rec"], SMALL | BIG, layout="imas")
    world.run("sync", status=1)
    rot(store, SMALL[min(SMALL)])
    world.settings["sites"]["rec"]["spool_size"] = "20MB"

    world.run("sync")

    assert got(world) == SMALL | BIG
    assert world.sql("SELECT count(*) FROM member") == [(5,)]


@pytest.mark.parametrize(("one_go", "read_again"), [(timedelta(hours=1), 0), (timedelta(0), 3)])
def test_a_shot_that_arrives_in_one_go_is_not_read_again(world, monkeypatch, one_go, read_again):
    world.site("rec")
    world.directory("rec", ["rec"], pulse(7, 900_000), layout="imas", volume_size="1MB")
    waited, real = set(), shots.waited

    def watched(*args):
        waited.update(found := real(*args))
        return found

    monkeypatch.setattr(shots, "waited", watched)
    monkeypatch.setattr(shots, "_ONE_GO", one_go)

    world.run("sync")

    assert (world.sql("SELECT count(*) FROM volume"), len(waited)) == ([(3,)], read_again)
