"""Random kills. The seed picks contents, victims and delays; the machine's timing does the rest."""

import itertools
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import pytest

from shotrelay.embedded.postgres import Postgres
from tests.chaos.command import Call
from tests.chaos.rig import SPOOLED

pytestmark = pytest.mark.slow

# Deployments that run side by side: the kind of source, the stores, the sites behind SSH, and
# settings for all sites. In the third one file of each night is larger than the spools.
LANES = [
    ("s3", ["rec"], [], {}),
    ("directory", ["rec", ("nii", "volumes")], [], {}),
    ("directory", ["rec", "nii"], ["rec"], {"spool_size": "1MiB"}),
    ("directory", ["rec"], [], SPOOLED),
    ("shots", ["rec"], [], {}),
    ("shots", [("rec", "volumes")], ["tokyo"], {}),
]
# For each op: the chance that a call is struck, and the seconds that it usually takes.
TARGETS = {
    "list": (0.3, 0.005),
    "prepare": (0.15, 0.005),
    "stage": (0.7, 0.6),
    "lay_out": (0.5, 0.01),
    "pack": (0.7, 0.02),
    "engine_send": (0.4, 1),
    "engine_receive": (0.4, 1),
    "publish": (0.7, 0.03),
    "reveal": (0.7, 0.03),
    "audit_list": (0.3, 0.005),
    "audit_read": (0.5, 0.02),
    "release": (0.2, 0.003),
}
ANYWHERE = {"agent": 5, "cli": 1, "postgres": 1, "backend": 0.5}
OWN = {"stage": {"s5cmd": 6}, "engine_send": {"engine": 8}, "engine_receive": {"engine": 8}}


@dataclass
class Kill:
    victim: str
    call: Call
    open_afterwards: bool

    @property
    def hit(self):
        """Whether it broke the call off. For PostgreSQL, whether the call went on without it."""
        if self.victim in ("postgres", "backend"):
            return self.open_afterwards
        return self.call.is_open if self.victim == "cli" else self.call.phase == "failed"


class Storm:
    def __init__(self, rig, kind, stores, ssh, sites):
        self.rig, self.kills, self.ends, self.repaired = rig, [], Counter(), 0
        rig.lay_out(*stores, rate="4Mbps", ssh=ssh, own_postgres=True, every=1, sites=sites)
        self._largest = 1_100_000 if "spool_size" in sites else 240_000
        if kind == "shots":
            rig.shot_source(volume_size="500kB")
        else:
            rig.source({}, in_s3=kind == "s3", volume_size="500kB", read_rate="4Mbps")
        self._work = self._pulses() if kind == "shots" else self._nights()

    @property
    def hits(self):
        return [kill for kill in self.kills if kill.hit]

    def blow(self, enough):
        rig, status = self.rig, 0
        # As under Airflow, the server outlasts each run.
        with Postgres(rig.root / "state"):
            while status or not enough():
                if not status:
                    command = next(self._work)
                run = rig.start(*command)
                struck = len(self.kills)
                while not enough() and (call := run.until_any(self._tempts)):
                    self._strike(run, call)
                status = run.finish(None if len(self.kills) > struck else 0).process.exitcode
                self.ends[status] += 1
                rig.witness.testify()
            rig.witness.excused.clear()
            rig.assert_whole()
            rig.assert_audits_clean()
        # A kill may cost half a volume, on average.
        rig.settle(twice=self.repaired + 250_000 * len(self.kills))

    def _pulses(self):
        """A new one, and the last once more with other files."""
        for number in itertools.count(1):
            self.rig.put_shot(number, 300_000)
            self.rig.put_shot(number - 1, 200_000, ("master", "magnetics", "summary"))
            yield ("sync", "--yes")

    def _nights(self):
        """Each revises a file. After each, an audit finds one file flipped and another gone."""
        rig = self.rig
        for night in itertools.count():
            rig.put(rig.files(5, 240_000, first=100 + 6 * night))
            rig.put(rig.files(1, self._largest, first=105 + 6 * night))
            yield ("sync",)
            flipped, gone, revised = rig.chance.sample(sorted(rig.witness.versions["lhd"]), 3)
            rig.damage("rec", flipped)
            rig.damage("rec", gone, remove=True)
            self.repaired += sum(len(rig.witness.versions["lhd"][k][-1]) for k in (flipped, gone))
            yield ("audit", "rec", "--full", "--repair", "--yes")
            rig.witness.excused.clear()
            rig.put({revised: rig.chance.randbytes(50_000 + night)})

    def _tempts(self, call):
        return call.phase == "before" and self.rig.chance.random() < TARGETS.get(call.op, [0])[0]

    def _strike(self, run, call):
        chance = self.rig.chance
        weights = ANYWHERE | OWN.get(call.op, {})
        (victim,) = chance.choices(list(weights), list(weights.values()))
        # A search takes longer than most calls do.
        found = self.rig.find(victim, call.site)
        run.let_go()
        while call.phase == "before" and run.running:
            time.sleep(0.001)
        time.sleep(chance.uniform(0, TARGETS[call.op][1]))
        if victim == "s5cmd":
            found = self.rig.find(victim)
        if victim == "backend":
            found = chance.sample(found, min(1, len(found)))
        if call.is_open and [process for process in found if process.signal()]:
            self.kills.append(Kill(victim, call, call.is_open))
            self.rig.witness.testify()
            time.sleep(chance.uniform(0, 0.5))


@pytest.mark.long
@pytest.mark.timeout(0)
def test_random_kills(new_rig, pytestconfig, capsys):
    wanted, seconds = pytestconfig.getoption("kills"), pytestconfig.getoption("storm")
    storms, start = [], time.monotonic()

    def enough():
        if seconds:
            return time.monotonic() - start > seconds
        return sum(len(storm.hits) for storm in storms) >= wanted

    def lane(number):
        with new_rig(f"storm {number}") as rig:
            storms.append(storm := Storm(rig, *LANES[number]))
            storm.blow(enough)

    with ThreadPoolExecutor(len(LANES)) as pool:
        list(pool.map(lane, range(len(LANES))))

    hits, rigs = [kill for storm in storms for kill in storm.hits], [s.rig for s in storms]
    figures = {
        "seed": pytestconfig.getoption("seed"),
        "kills": sum(len(storm.kills) for storm in storms),
        "hits": len(hits),
        "by victim": dict(Counter(kill.victim for kill in hits)),
        "by call": dict(Counter(kill.call.op for kill in hits)),
        "runs by exit status": dict(sum((storm.ends for storm in storms), Counter())),
        "looks at the catalog": sum(rig.witness.looks for rig in rigs),
        "bytes that the links had to carry": sum(
            s.rig.needed() * len(s.rig.links) + s.repaired for s in storms
        ),
        "bytes that they carried": sum(wire.forth for rig in rigs for wire in rig.links.values()),
    }
    with capsys.disabled():
        print("", *(f"{name}: {value}" for name, value in figures.items()), sep="\n")
    assert len(hits) >= (1 if seconds else wanted)
