"""Audits where a shot is a folder that appears whole."""

from pathlib import Path

import pytest

from shotrelay.agent.client import Agent
from shotrelay.catalog.delivery import shots
from tests.audit.auditing import audit, fill, problems
from tests.support.pulses import folder, pulse
from tests.support.world import write

pytestmark = pytest.mark.slow

PULSES = pulse(7) | pulse(8) | pulse(9)
EQUILIBRIUM, MAGNETICS, MASTER = sorted(pulse(7))


def rewrite(source):
    (source / MAGNETICS).unlink()
    write(source, {MASTER: b"rewritten", f"{folder(7)}/nbi.h5": b"new"})


@pytest.mark.parametrize("kind", ["files", "volumes", "s3 files"])
def test_a_rewritten_shot_is_sound_and_its_files_and_records_are_repaired(world, request, kind):
    source, store = fill(world, request, kind, PULSES, layout="imas", settle="0s")
    rewrite(source)
    world.run("sync")
    store.spoil(PULSES[EQUILIBRIUM])
    store.flip(*store.paths("/shots/lhd/8/"), -20)
    store.remove(*store.paths("/shots/lhd/9/"))

    found = audit(world, "--full", "--repair")

    records = [f"{store.top}/lhd/{folder(number)}/" for number in (8, 9)]
    assert found == {"corrupt": [EQUILIBRIUM], "repaired": [EQUILIBRIUM], "receipts": records}
    assert problems(world) == []
    alone = world.json("audit", "--store", store.top)
    assert (alone["findings"], alone["read_files"]) == ([], 9)


def test_a_shot_that_is_being_exchanged_raises_no_false_alarm(world, monkeypatch):
    source, store = fill(world, files=PULSES, layout="imas", settle="0s")
    rewrite(source)

    def die(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(shots, "record_revealed", die)
        world.run("sync", status=None)
    assert f"lhd/{MAGNETICS}" not in store.contents()

    assert audit(world, "--full") == {}
    world.run("sync")
    assert audit(world, "--full") == {}


def test_a_store_that_is_unmounted_on_the_way_has_not_lost_its_records(world, monkeypatch):
    _, store = fill(world, files=PULSES, layout="imas", settle="0s")
    top, away, call = Path(store.top), world.root / "away", Agent.call

    def unmounted(agent, op, *args, **named):
        if op != "audit_shots":
            return call(agent, op, *args, **named)
        top.rename(away)
        try:
            return call(agent, op, *args, **named)
        finally:
            away.rename(top)

    with monkeypatch.context() as patch:
        patch.setattr(Agent, "call", unmounted)
        result = world.run("audit", "rec", "--full", status=1)

    assert "its disk may be unmounted" in result.err
    assert "shot record" not in result.out + result.err
    assert audit(world, "--full") == {}
