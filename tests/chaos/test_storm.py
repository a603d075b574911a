"""Random kills. The seed picks contents, victims and delays; the machine's timing does the rest."""

import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import pytest

from tests.chaos.command import Call

LANES = 4
# For each op: the chance that a call is struck, and the seconds that it usually takes.
TARGETS = {
    "list": (0.5, 0.01),
    "prepare": (0.2, 0.005),
    "stage": (0.6, 0.8),
    "pack": (0.4, 0.05),
    "engine_send": (0.15, 2),
    "engine_receive": (0.15, 2),
    "publish": (0.5, 0.04),
    "reveal": (0.6, 0.04),
    "audit_list": (0.2, 0.005),
    "audit_read": (0.3, 0.03),
    "release": (0.1, 0.003),
}
ANYWHERE = {"agent": 5, "cli": 1.5, "postgres": 1, "backend": 0.5}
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
    def __init__(self, rig):
        self.rig, self.kills, self.ends, self._turns = rig, [], Counter(), 0
        stores = ("rec", ("nii", "volumes"))
        rig.lay_out(*stores, rate="8Mbps", ssh=["rec"], own_postgres=True, every=1)
        rig.source({}, in_s3=True, volume_size="1MB", read_rate="16Mbps")
        rig.source({}, "local", volume_size="1MB")
        rig.shot_source(volume_size="1MB")

    @property
    def hits(self):
        return [kill for kill in self.kills if kill.hit]

    def blow(self, wanted):
        rig = self.rig
        while len(self.hits) < wanted:
            if not rig.command or rig.command.process.exitcode == 0:
                command = self._next_work()
            run = rig.start(*command)
            while len(self.hits) < wanted and (call := run.until_any(self._tempts)):
                self._strike(run, call)
                time.sleep(rig.chance.uniform(0, 1.5))
            self.ends[run.finish(status=None).process.exitcode] += 1
            rig.witness.testify()
        rig.run(*command)
        rig.settle(twice=rig.needed() / 2)
        rig.assert_audits_clean()

    def _next_work(self):
        """Nights take turns with audits, which find a file flipped and another gone."""
        rig, (night, audit) = self.rig, divmod(self._turns, 2)
        rig.witness.excused.clear()
        self._turns += 1
        if audit:
            flipped, gone = rig.chance.sample(sorted(rig.witness.versions["local"]), 2)
            rig.damage("rec", flipped, "local")
            rig.damage("rec", gone, "local", remove=True)
            return ("audit", "rec", "--full", "--repair", "--yes")
        rig.put_shot(night + 1, 400_000)
        rig.put_shot(night, 300_000, ("master", "magnetics", "summary"))
        for source in ("lhd", "local"):
            rig.put(rig.files(12, 250_000, first=100 + 12 * night), source)
            for key in rig.chance.sample(sorted(rig.witness.versions[source]), 2):
                rig.put({key: rig.chance.randbytes(50_000 + night)}, source)
        return ("sync", "--yes")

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


@pytest.mark.slow
@pytest.mark.timeout(0)
def test_random_kills(new_rig, pytestconfig, capsys):
    def lane(number):
        with new_rig(f"storm {number}") as rig:
            storm = Storm(rig)
            storm.blow(-(-pytestconfig.getoption("kills") // LANES))
            return storm

    with ThreadPoolExecutor(LANES) as pool:
        storms = list(pool.map(lane, range(LANES)))

    hits, rigs = [kill for storm in storms for kill in storm.hits], [s.rig for s in storms]
    figures = {
        "seed": pytestconfig.getoption("seed"),
        "kills": sum(len(storm.kills) for storm in storms),
        "hits": len(hits),
        "by victim": dict(Counter(kill.victim for kill in hits)),
        "by call": dict(Counter(kill.call.op for kill in hits)),
        "runs by exit status": dict(sum((storm.ends for storm in storms), Counter())),
        "looks at the catalog": sum(rig.witness.looks for rig in rigs),
        "bytes that the links had to carry": sum(rig.needed() * len(rig.links) for rig in rigs),
        "bytes that they carried": sum(wire.forth for rig in rigs for wire in rig.links.values()),
    }
    with capsys.disabled():
        print("", *(f"{name}: {value}" for name, value in figures.items()), sep="\n")
    assert len(hits) >= pytestconfig.getoption("kills")
