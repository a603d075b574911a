"""One contract, for every engine, with the real programs."""

import os
import random
from contextlib import closing
from dataclasses import dataclass

import pytest

from shotrelay.cancel import Cancel, together
from shotrelay.config import load
from shotrelay.config.units import parse_rate
from shotrelay.engines import Shipment, open_engine
from shotrelay.engines.native import idle_engines_stopped
from shotrelay.errors import CancelledError, DamagedError
from shotrelay.logins import NoConnections
from shotrelay.sites import Sites
from tests.support.needs import need_program
from tests.support.world import World, assert_same_tree, shots

ENGINES = {
    "native": {},
    "native-plain-reversed": {"encrypt": False, "listen": "from"},
    "rsync": {"engine": "rsync"},
}
SIZE = 6_000_001


@dataclass
class Bench:
    world: World
    sites: Sites

    def image(self, site, volume="v"):
        return self.world.spool(site) / volume / "image.erofs"

    def make(self, volume="v", size=SIZE):
        path = self.image("tokyo", volume)
        path.parent.mkdir(parents=True)
        path.write_bytes(random.Random(volume).randbytes(size))
        return Shipment(volume, size, None)

    def transfer(self, shipment, progress=lambda *_: None, cancel=None, rate="2Gbps"):
        config = load(self.world.path)
        config.links[0].rate = parse_rate(rate)
        engine = open_engine(config, self.sites, config.links[0], Cancel())
        return engine.transfer(shipment, progress, cancel or Cancel())

    def arrived(self, volume="v"):
        return self.image("rec", volume).read_bytes() == self.image("tokyo", volume).read_bytes()


@pytest.fixture(params=ENGINES)
def link(request):
    keys = ENGINES[request.param]
    if keys.get("engine") == "rsync":
        need_program("rsync")
    return keys


@pytest.fixture
def bench(world, sshd, link):
    # A path that a careless engine would split or expand.
    world.root = world.root / "a b*"
    world.site("tokyo", sshd=sshd, store=False)
    world.site("rec", sshd=sshd)
    world.link("tokyo", "rec", **link)
    world.spool("rec").mkdir(parents=True)
    world.spool("tokyo").mkdir(parents=True)
    with closing(Sites(load(world.save()), NoConnections())) as sites, idle_engines_stopped(sites):
        yield Bench(world, sites)


def test_an_image_arrives_whole_and_is_not_sent_twice(bench):
    shipment = bench.make()

    first, again = bench.transfer(shipment), bench.transfer(shipment)

    assert bench.arrived()
    assert (first.size >= SIZE, again.size) == (True, 0)


def test_several_images_travel_at_once(bench):
    shipments = [bench.make(f"v{number}", 10**6 + number) for number in range(3)]

    together(Cancel(), *(lambda _, one=one: bench.transfer(one) for one in shipments))

    assert all(bench.arrived(one.volume) for one in shipments)


def test_a_slow_link_reports_progress_can_be_cancelled_and_resumes(bench):
    shipment = bench.make(size=4 * SIZE)
    cancel, seen = Cancel(), []

    def progress(done, remark):
        seen.append(done)
        if done > SIZE:
            cancel.set()

    # Without the rate limit, it would be over before the first report.
    with pytest.raises(CancelledError):
        bench.transfer(shipment, progress, cancel, rate="24Mbps")
    assert seen == sorted(seen)
    assert seen[-1] < shipment.size
    assert not bench.image("rec").exists()

    resumed = bench.transfer(Shipment("v", shipment.size, None, lease=2))

    assert bench.arrived()
    assert resumed.size < shipment.size


def test_an_image_that_the_sender_lacks_is_damage(bench):
    with pytest.raises(DamagedError):
        bench.transfer(Shipment("v", SIZE, None))


@pytest.mark.parametrize("remote", ["tokyo", "rec", None])
def test_either_end_may_be_this_machine(world, sshd, link, remote):
    world.site("tokyo", sshd=sshd if remote == "tokyo" else None, store=False)
    world.site("rec", sshd=sshd if remote == "rec" else None)
    world.link("tokyo", "rec", **link)
    source = world.directory("tokyo", ["rec"], shots(range(4)), volume_size="8kB")

    assert world.json("sync")["volumes"] == 2

    assert_same_tree(source, world.store("rec"))


def test_a_tool_that_corrupts_a_file_is_caught_by_our_own_verification(world, no_waits):
    tool = world.root / "tool"
    tool.write_text('#!/bin/sh\nsed s/needle/noodle/ <"$1" >"$2"\n')
    tool.chmod(0o755)
    world.pair(engine="command", command=[str(tool), "{source}", "{target}"])
    world.directory("tokyo", ["rec"], {"bad": b"a needle", "good": b"hay"})

    report = world.json("sync", status=1)

    assert [problem["key"] for problem in report["problems"]] == ["bad"]
    assert os.listdir(world.store("rec")) == ["good"]
    assert world.json("status", status=1)["coverage"][0]["verified_files"] == 1
    assert world.json("locate", "lhd", "--key", "bad", status=1)["files"][0]["sites"] == []
