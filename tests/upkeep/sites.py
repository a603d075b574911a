"""A source at tokyo. The nightly sync keeps its campaign 26, and campaign 7 is backfilled."""

import pytest

from tests.support import stores
from tests.support.world import read, shots

_IN_S3 = (pytest.param(kind, marks=pytest.mark.slow) for kind in ("s3 files", "s3 volumes"))
KINDS = ["files", "volumes", *_IN_S3]
NEW = shots([948600])
OLD = shots([7000, 7001, 7002], folder="2003_7th")


def of_shot(number, files=OLD):
    return {key: data for key, data in files.items() if f"-{number}-" in key}


def star(world, request, kind="files", others=("nii", "ipp"), backfill=True):
    """Links lead from tokyo to rec, whose store is of that kind, and to the others.

    Returns rec's store and the source's directory.
    """
    world.site("tokyo", store=False)
    store = stores.configure(world, request, kind)
    for site in ("rec", *others):
        if site != "rec":
            world.site(site)
        world.link("tokyo", site)
    source = world.directory("tokyo", ["rec"], NEW | OLD, campaigns=26)
    world.run("sync")
    if backfill:
        world.run("backfill", "lhd", "--to", ",".join(("rec", *others)), "--campaigns", 7)
    return store, source


def has(store, data):
    """Anywhere, also in an image or in superseded/."""
    return any(data in content for content in store.contents().values())


def holders(world, key, source="lhd"):
    (file,) = world.json("locate", source, "--key", key, status=None)["files"]
    return file["sites"]


def assert_sound(world, site="rec", store=None):
    assert world.json("audit", site, "--full", "--repair")["findings"] == []
    top = store.top if store else world.root / site / "store"
    found = world.json("audit", "--store", top)
    assert not any(value for value in found.values() if isinstance(value, list)), found


def fetch(world, *flags, status=0, source="lhd"):
    into = world.root / f"got-{len(list(world.root.glob('got-*')))}"
    into.mkdir()
    world.run("get", source, *flags, "--into", into, status=status)
    return read(into)
