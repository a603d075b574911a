"""A filled store, and what an audit says of it."""

from tests.support import stores
from tests.support.world import shots

ARCHIVE = shots(range(948600, 948606))
LISTS = ("missing", "corrupt", "repaired", "unknown", "receipts")
LISTS += ("too_open", "unreadable", "superseded")


def audit(world, *flags, site="rec", status=0):
    """The lists that aren't empty."""
    found = world.json("audit", site, *flags, status=status)
    return {name: found[name] for name in LISTS if found[name]}


def fill(world, request=None, kind="files", files=ARCHIVE, **keys):
    store = stores.configure(world, request, kind)
    source = world.directory("rec", ["rec"], files, **keys)
    world.run("sync")
    return source, store


def problems(world):
    return world.sql("SELECT key, blocking FROM problem WHERE step = 'audit' ORDER BY key")
