"""One deployment with a source and two stores, and the oracle that watches it."""

import itertools
import json
import time
from collections import Counter
from contextlib import contextmanager
from typing import NamedTuple
from unittest import mock

from shotrelay.agent.client import Agent
from tests.model import claims, formats, properties
from tests.model.layouts import LAYOUTS
from tests.model.oracle import Oracle
from tests.model.sources import NAME, Bucket, Directory, File
from tests.model.stores import BucketStore, DirectoryStore
from tests.model.trees import read_tree
from tests.support.loss import lose_catalog
from tests.support.world import World

SITES = ("near", "far")


class Shape(NamedTuple):
    source: str
    """`directory`, `bucket` or `private-bucket`."""
    layout: str
    near: str
    """The origin's store: `files`, `volumes`, `s3-files` or `s3-volumes`."""
    far: str

    def __str__(self):
        return ",".join(self)


class Answer(NamedTuple):
    status: int
    json: dict
    """Empty if the command ended with an error."""


class Model:
    def __init__(self, shape, root, postgres, new_bucket, stack):
        self.shape, self.layout, self.postgres = shape, LAYOUTS[shape.layout], postgres
        self.world = world = World(root)
        lose_catalog(world, postgres)
        self.stores = {site: self._store(site, getattr(shape, site), new_bucket) for site in SITES}
        world.link(*SITES)
        settings = {"origin": "near", "to": list(SITES), "campaigns": self.layout.wanted}
        settings |= {"layout": shape.layout, **self.layout.settings}
        if shape.source == "directory":
            self.source = Directory(world, **settings)
        else:
            self.source = Bucket(
                world, new_bucket(), stack, anonymous=shape.source == "bucket", **settings
            )
        self.oracle = Oracle(self.layout, SITES)
        self.chance = None
        """Each move gets its own, so that it chooses alike when others are left out."""
        self.clock_error = 0
        self.serial = itertools.count(1)
        self.before_accident: dict[str, File] = {}
        self.acknowledged = set()
        """The keys whose loss an operator has acknowledged."""
        self.backups, self.other_catalogs = [], []
        self.destroyed = {site: set() for site in SITES}
        """Each path and version that a move has destroyed, and that isn't back."""
        self.broken_images = set()
        """The site and path of each that may be damaged outside its files' data."""
        self.upon = {}
        """By operation and site, what happens just before the next such call."""
        self.trees, self.copies, self.claims = {}, {}, None
        self.log, self.faults, self.counts = [], {}, Counter()
        self._source_tree = None
        self._stale = True

    def _store(self, site, kind, new_bucket):
        (self.world.root / site).mkdir()
        settings = {"store_format": kind.removeprefix("s3-")}
        if not kind.startswith("s3-"):
            return DirectoryStore(site, self.world.site(site, **settings))
        s3 = new_bucket()
        settings |= {"store": f"s3://{s3.bucket}/{site}", "store_endpoint_url": s3.endpoint}
        return BucketStore(site, self.world.site(site, **settings), s3)

    def mounted(self):
        """An empty catalog must find a store. With none, nothing tells it from a first sync."""
        return [store for store in self.stores.values() if not store.away]

    def say(self, line):
        self.log.append(f"      {line}")

    def count(self, what, times=1):
        self.counts[what] += times

    def fault(self, kind, *details):
        """Only the first of each kind is kept."""
        if kind not in self.faults:
            self.faults[kind] = f"{kind}: {'; '.join(map(str, details))}"
            self.say(f"FAULT: {self.faults[kind]}")

    def pick(self, choices):
        choices = sorted(choices)
        return self.chance.choice(choices) if choices else None

    def new_file(self, data=None, is_link=False):
        """Synthetic bytes that no other file has, unless they are given."""
        self.source.now += 1
        if data is None:
            data = b"%d " % next(self.serial) + self.chance.randbytes(self.chance.randint(40, 400))
        return File(data, self.source.now + self.clock_error, is_link)

    def run(self, *args):
        """A command, with `--json`."""
        self._notice_source()
        self._stale = True
        with self._wrong_clock(), self._calls_watched():
            result = self.world.run(*args, "--json", status=None)
        answer = Answer(result.status, json.loads(result.out or "{}"))
        last_words = result.err.strip().rpartition("\n")[2][:400] if result.status else ""
        self.say(f"$ shotrelay {' '.join(map(str, args))} -> {result.status} {last_words}")
        return answer

    @contextmanager
    def _wrong_clock(self):
        """That of the machine which runs the command. PostgreSQL and the agents keep theirs."""
        seconds, nanoseconds, error = time.time, time.time_ns, self.clock_error
        with (
            mock.patch("time.time", lambda: seconds() + error),
            mock.patch("time.time_ns", lambda: nanoseconds() + error * 10**9),
        ):
            yield

    def _calls_watched(self):
        """A spool is empty between commands, so it is checked before a step uses or frees it."""
        stream = Agent.stream

        def watched(agent, op, *args, **arguments):
            if op in ("pack", "release"):
                properties.spools_are_private(self)
            if op == "publish":
                properties.landings_are_private(self, agent._site)
            if act := self.upon.pop((op, agent._site), None):
                act()
            return stream(agent, op, *args, **arguments)

        return mock.patch.object(Agent, "stream", watched)

    def spools(self):
        return {site: read_tree(self.world.spool(site)) for site in SITES}

    def source_tree(self):
        self._notice_source()
        return self._source_tree

    def _notice_source(self):
        if (tree := self.source.tree()) != self._source_tree:
            self._source_tree = tree
            self.oracle.note_source(tree)

    def read_store(self, site):
        self.trees[site] = self.stores[site].tree(
            [f"{NAME}/{key}" for key in self.oracle.known_keys()]
        )
        self.copies[site] = self.oracle.copies(self.trees[site])
        self.destroyed[site] -= self.copies[site]
        self.oracle.unread_damage[site] -= _plain(self.copies[site])

    @contextmanager
    def harming(self, site):
        """Whatever the block destroys in the site's store is noted, and nothing else."""
        before, had = self.copies[site], properties.available(self)
        yield self.stores[site]
        self.read_store(site)
        self.destroyed[site] |= before - self.copies[site]
        self.oracle.unread_damage[site] |= _plain(before - self.copies[site])
        self.oracle.kept -= had - properties.available(self)

    def look(self):
        """Only a command changes what shotrelay says, or a store behind the test's back."""
        self._notice_source()
        if self._stale:
            self._stale = False
            self.claims = claims.ask(self.world)
            for site in SITES:
                self.read_store(site)

    def forget(self):
        """The next look asks and reads again."""
        self._stale = True

    def check(self):
        self.look()
        for check in properties.ALL:
            check(self)


def _plain(copies):
    return {(formats.plain(path), version) for path, version in copies}
