"""A source at tokyo, a relay at rec and a far site at nii."""

import os
import random

from tests.support import stores
from tests.support.world import read

PIECE = 128 * 2**10
KINDS = ["files", "volumes", "s3 files", "s3 volumes"]


def chain(world, request, kind="files", *, relay_store=True, **link):
    """Returns nii's store, which is of that kind, and the sites that have a store."""
    world.site("tokyo", store=False)
    world.site("rec", store=relay_store)
    store = stores.configure(world, request, kind, "nii")
    world.link("tokyo", "rec", **link)
    world.link("rec", "nii", **link)
    return store, ["rec"] * relay_store + ["nii"]


def noise(size, seed=0):
    return random.Random(seed).randbytes(size)


def most_sent(report):
    return max(link["sent_bytes"] for link in report["links"])


def get(world, site, shot, source="lhd"):
    """The folder with what `get` gives."""
    into = world.root / f"got-{len(list(world.root.glob('got-*')))}"
    world.run("get", source, "--site", site, "--shot", shot, "--into", into)
    return into


def got(world, site, shot, source="lhd"):
    return read(get(world, site, shot, source))


def space(store):
    """The bytes that it takes, with each inode counted once."""
    if isinstance(store, stores.S3Store):
        return sum(map(len, store.contents().values()))
    paths = (os.path.join(top, name) for top, _, names in os.walk(store.top) for name in names)
    return sum({(s := os.lstat(path)).st_ino: s.st_blocks * 512 for path in paths}.values())


def assert_sound(world, *sites):
    for site in sites:
        assert world.json("audit", site, "--full")["findings"] == []
