"""`shotrelay move` and `prune`."""

import os
import time
from datetime import UTC, datetime

import pytest

from tests.support import pulses, stores
from tests.support.calls import around
from tests.support.loss import lose_catalog
from tests.support.world import flip, read, shots, write
from tests.upkeep.sites import KINDS, NEW, OLD, assert_sound, fetch, has, holders, of_shot, star

LOST, REVISED = sorted(OLD)[:2]
SECOND, THIRD = b"second" * 400, b"third!" * 400


def moment():
    """Later than all mtimes so far, and earlier than all to come."""
    time.sleep(0.02)
    now = datetime.now(UTC).isoformat()
    time.sleep(0.02)
    return now


def live_a_year(world, source, site="rec"):
    """Returns a time for each version of REVISED."""
    world.run("backfill", "lhd", "--to", site, "--campaigns", 7)
    times = [moment()]
    (source / LOST).unlink()
    for data in (SECOND, THIRD):
        write(source, {REVISED: data})
        world.run("sync")
        times.append(moment())
    return times


@pytest.mark.parametrize("kind", KINDS)
def test_a_move_carries_lost_and_superseded_files_there_and_back(world, request, postgres, kind):
    store, source = star(world, request, kind, others=["nii"], backfill=False)
    times = live_a_year(world, source)
    nii = stores.DirectoryStore(world.root / "nii/store")

    for sender, receiver, emptied, filled in (
        ("rec", "nii", store, nii),
        ("nii", "rec", nii, store),
    ):
        move = ("move", "lhd", "--from", sender, "--to", receiver, "--campaigns", 7)
        expected = world.json(*move, "--dry-run")
        assert world.json(*move, "--yes") == expected

        assert (expected["files"], expected["bytes"]) == (6, 6 * 2000 + 2 * 2400)
        assert not any(has(emptied, data) for data in (*OLD.values(), SECOND, THIRD))
        lose_catalog(world, postgres)
        world.run("catalog", "rebuild")
        assert world.json("sync", "--yes")["files"] == 0
        assert_sound(world, receiver, filled)
        assert fetch(world, "--campaigns", 7) == OLD | {REVISED: THIRD}
        for when, data in zip(times, (OLD[REVISED], SECOND, THIRD), strict=True):
            assert fetch(world, "--key", REVISED, "--as-of", when) == {REVISED: data}
    write(source, added := shots([7003], folder="2003_7th"))
    world.run("sync")
    assert holders(world, min(added)) == ["rec"]


def test_a_move_takes_only_what_the_site_has_and_hands_over_its_rule(world, request):
    star(world, request, others=["nii"], backfill=False)
    world.run("backfill", "lhd", "--to", "rec", "--campaigns", 7, "--shots", 7001)

    world.run("move", "lhd", "--from", "rec", "--to", "nii", "--campaigns", 7, "--yes")
    world.run("sync")

    assert (read(world.store("rec")), read(world.store("nii"))) == (NEW, of_shot(7001))
    (rule,) = (rule for rule in world.json("rules")["rules"] if rule["state"] == "filled")
    assert (rule["sites"], rule["shots"]) == (["nii"], [7001, 7001])


def test_a_file_that_rots_on_arrival_stays_at_the_sender(world, request, monkeypatch):
    _, source = star(world, request, others=["nii"], backfill=False)
    live_a_year(world, source)
    around(monkeypatch, "verify", "nii", before=lambda: flip(world.store("nii") / LOST, 0))
    move = ("move", "lhd", "--from", "rec", "--to", "nii", "--campaigns", 7, "--yes")

    assert [one["key"] for one in world.json(*move, status=1)["refused"]] == [LOST]

    assert read(world.store("rec")) == NEW | {LOST: OLD[LOST]}
    assert world.json(*move)["files"] == 1
    assert read(world.store("nii")) == OLD | {REVISED: THIRD}


def test_shots_move_whole_with_the_files_that_they_dropped(world, request):
    star(world, request, others=["nii"], backfill=False)
    first, second = pulses.pulse(1), pulses.pulse(1, 3000, names=("master", "summary"))
    source = world.directory("tokyo", [], first | pulses.pulse(2), name="iter", layout="imas")
    world.run("backfill", "iter", "--to", "rec")
    for key in first:
        (source / key).unlink()
    write(source, second)
    world.run("sync", "--yes")
    for key in pulses.pulse(2):
        (source / key).unlink()
    world.run("sync", "--yes")

    world.run("move", "iter", "--from", "rec", "--to", "nii", "--yes")

    assert read(world.store("nii", "iter")) == second | pulses.pulse(2)
    nii, rec = (stores.DirectoryStore(world.root / site / "store") for site in ("nii", "rec"))
    assert all(has(nii, data) and not has(rec, data) for data in first.values())
    for site in ("rec", "nii"):
        assert_sound(world, site)


@pytest.mark.parametrize("kind", KINDS)
def test_prune_goes_by_when_a_file_was_superseded(world, request, postgres, kind):
    store, source = star(world, request, kind, others=(), backfill=False)
    live_a_year(world, source)
    write(source, {REVISED: b"fourth" * 400})
    os.utime(source / REVISED, (0, 0))
    world.run("sync")
    # Only the last volume is new, so the third revision was replaced just now.
    last = "(SELECT max(volume_id) FROM replica)"
    world.sql(
        f"UPDATE replica SET finished_at = finished_at - interval '2y' WHERE volume_id < {last}"
    )

    assert world.json("prune", "rec", "--older-than", "3y", "--yes")["files"] == 0
    done = world.json("prune", "rec", "--older-than", "1y", "--yes", status=None)

    # The first revision shares its image with files that stay.
    in_images = "volumes" in kind
    assert (done["files"], len(done["refused"])) == ((1, 1) if in_images else (2, 0))
    assert [has(store, data) for data in (OLD[REVISED], SECOND, THIRD)] == [in_images, False, True]
    assert_sound(world, store=store)
    lose_catalog(world, postgres)
    world.run("catalog", "rebuild")
    assert_sound(world, store=store)
    assert fetch(world, "--campaigns", 7) == OLD | {REVISED: b"fourth" * 400}


def test_prune_keeps_the_old_revision_of_a_damaged_file_and_clears_what_a_repair_left(
    world, request
):
    store, source = star(world, request, others=(), backfill=False)
    live_a_year(world, source)
    flip(world.store("rec") / REVISED, 0)

    done = world.json("prune", "rec", "--older-than", 0, "--yes", status=1)

    assert (done["files"], [one["key"] for one in done["refused"]]) == (0, [REVISED])
    world.run("sync")
    time.sleep(1)
    assert world.json("prune", "rec", "--older-than", 0, "--yes")["files"] == 3
    assert store.paths("superseded") == []
    assert_sound(world)
