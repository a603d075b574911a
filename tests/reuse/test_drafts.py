"""The files of a live shot go ahead while it is written."""

import os
import shutil
import threading

import pytest

from shotrelay.cancel import Cancel
from shotrelay.errors import CancelledError
from shotrelay.steps.ahead.send_ahead import send_ahead
from shotrelay.steps.scan import watch
from tests.reuse.chain import KINDS, PIECE, assert_sound, chain, got, most_sent, noise
from tests.reuse.test_changed_bytes import append
from tests.shots.test_live import deliver_next
from tests.support.calls import around
from tests.support.pulses import MARKER, folder, mark, pulse
from tests.support.world import eventually, flip, read, shots, write

BIG = 16 * PIECE
NAMES = [f"{folder(7)}/{name}.h5" for name in ("master", "equilibrium", "magnetics")]


def live(world, sites, files=None, **keys):
    keys = {"layout": "imas", "live": True, "marker": MARKER} | keys
    return world.directory("tokyo", sites, files, name="iter", **keys)


def drafts(world, site):
    """The large ones."""
    found = (world.root / site).glob("**/*drafts/iter/*/*")
    return sorted(path for path in found if not path.suffix and path.stat().st_size >= PIECE)


def grow(source, size, seed):
    for name in NAMES:
        append(source / name, noise(size, f"{seed} {name}"))
        flip(source / name, seed)


@pytest.mark.parametrize("kind", KINDS)
def test_each_round_sends_what_is_new_and_the_delivery_only_the_rest(world, request, kind):
    store, sites = chain(world, request, kind, relay_store=kind != "volumes")
    source = live(world, sites, pulse(7, BIG))

    assert [link["sent_bytes"] for link in world.json("sync")["links"]] == [3 * BIG] * 2
    grow(source, BIG, 1)
    assert most_sent(world.json("sync")) == 3 * BIG
    assert most_sent(world.json("sync")) == 0

    assert store.paths("iter/3") == store.paths("receipts") == []
    (waiting,) = world.json("status")["waiting_shots"]
    assert waiting["drafted_bytes"] == dict.fromkeys(sites, waiting["written_bytes"])
    assert waiting["written_bytes"] == 6 * BIG
    assert_sound(world, *sites)

    grow(source, 1000, 2)
    mark(source, 7)
    report = world.json("sync")

    assert [link["sent_bytes"] for link in report["links"]] == [3 * (PIECE + 1000)] * 2
    for site in sites:
        assert got(world, site, 7, "iter") == read(source)
        assert drafts(world, site) == []
    assert_sound(world, *sites)
    assert (world.sql("SELECT * FROM draft"), world.spooled()) == ([], [])


def test_a_draft_becomes_the_file_without_being_copied(world):
    world.pair()
    source = live(world, ["rec"], pulse(7, BIG))
    world.run("sync")
    inodes = {path.stat().st_ino for path in drafts(world, "rec")}

    grow(source, 1000, 1)
    mark(source, 7)
    world.run("sync")

    assert {(world.store("rec", "iter") / name).stat().st_ino for name in NAMES} == inodes
    assert read(world.store("rec", "iter")) == read(source)


@pytest.mark.parametrize("when", ["between rounds", "before the delivery", "before publish"])
def test_a_damaged_draft_never_becomes_part_of_the_shot(world, monkeypatch, when):
    world.pair()
    source = live(world, ["rec"], pulse(7, BIG))
    world.run("sync")

    def harm():
        first, second, third = drafts(world, "rec")
        flip(first, 5 * PIECE)
        second.unlink()
        os.truncate(third, 3 * PIECE)

    if when == "before publish":
        around(monkeypatch, "publish", "rec", before=harm)
    else:
        harm()
    if when == "between rounds":
        grow(source, BIG, 1)
        world.run("sync")
    mark(source, 7)
    world.run("sync")

    assert read(world.store("rec", "iter")) == read(source)
    assert_sound(world, "rec")


def test_a_file_that_is_begun_again_or_filled_later_goes_ahead_too(world):
    world.pair()
    source = live(world, ["rec"], pulse(7, 2 * BIG))
    with (source / NAMES[1]).open("wb") as file:
        file.write(noise(BIG))
        file.truncate(4 * BIG)
    world.run("sync")

    write(source, {NAMES[0]: noise(BIG, 1)})
    with (source / NAMES[1]).open("r+b") as file:
        file.seek(BIG)
        file.write(noise(3 * BIG, 2))
    assert most_sent(world.json("sync")) == 4 * BIG

    mark(source, 7)
    assert most_sent(world.json("sync")) == 0
    assert read(world.store("rec", "iter")) == read(source)


@pytest.mark.parametrize("how", ["removed", "idle for a day"])
def test_the_drafts_of_an_abandoned_shot_are_removed(world, request, how):
    _, sites = chain(world, request)
    source = live(world, sites, pulse(7, BIG) | pulse(8, BIG))
    world.run("sync")
    assert len(drafts(world, "nii")) == 6

    if how == "removed":
        shutil.rmtree(source / "iter/3/7")
    else:
        world.sql("UPDATE shot SET changed_at = changed_at - interval '25h' WHERE number = 7")

    assert most_sent(world.json("sync")) == 0
    assert len(drafts(world, "rec")) == len(drafts(world, "nii")) == 3


@pytest.mark.slow
def test_drafts_survive_a_kill(world):
    world.pair(rate="40Mbps")
    source = live(world, ["rec"], pulse(7, BIG))
    world.run("sync")
    grow(source, 2 * BIG, 1)
    sync = world.start("sync")
    eventually(lambda: any(path.stat().st_size > BIG for path in drafts(world, "rec")))
    sync.kill()
    sync.communicate()

    mark(source, 7)

    assert most_sent(world.json("sync")) <= 3 * (2 * BIG + PIECE)
    assert read(world.store("rec", "iter")) == read(source)


def test_drafts_leave_a_store_the_room_that_is_promised(world, monkeypatch):
    world.pair()
    source = live(world, ["rec"], pulse(7, BIG))
    free = shutil.disk_usage(world.root).free
    monkeypatch.setattr("shotrelay.catalog.delivery.drafts.promised", lambda *_: 2 * free)

    assert most_sent(world.json("sync")) == 0

    mark(source, 7)
    assert most_sent(world.json("sync")) == 3 * BIG


def test_a_pulse_that_was_only_read_sends_nothing_ahead(world):
    world.pair()
    source = live(world, ["rec"], pulse(7, BIG))
    mark(source, 7)
    world.run("sync")

    (source / folder(7) / MARKER).unlink()
    for name in NAMES:
        (source / name).touch()
    assert most_sent(world.json("sync")) == 0

    mark(source, 7)
    assert most_sent(world.json("sync")) == 0


def test_a_shot_need_not_be_a_folder_or_on_a_disk(world, s3):
    world.pair()
    files = shots([1], size=BIG)
    source = world.bucket(s3, "tokyo", ["rec"], files, live=True, settle="1h")

    assert (most_sent(world.json("sync")), read(world.store("rec"))) == (2 * BIG, {})

    source["settle"] = "0s"
    assert (most_sent(world.json("sync")), read(world.store("rec"))) == (0, files)


def test_a_site_that_is_down_keeps_no_drafts_from_the_others(world, request):
    _, sites = chain(world, request)
    source = live(world, sites)
    world.run("sync")
    (world.root / "nii/store").rename(world.root / "unmounted")
    write(source, pulse(7, BIG))

    world.run("sync", status=1)

    assert len(drafts(world, "rec")) == 3
    assert not (world.root / "nii/store").exists()


@pytest.mark.slow
def test_an_entry_that_imas_writes_while_rounds_run_opens_at_the_far_site(world, request):
    import imas
    import numpy

    _, sites = chain(world, request)
    source = live(world, sites)
    world.run("sync")
    values = numpy.random.default_rng(1).random((12, 150_000))
    cancel = Cancel()

    def rounds():
        with world.context("rounds", cancel=cancel) as ctx, pytest.raises(CancelledError):
            send_ahead(ctx, "iter", follow=True)

    def has_gone_ahead():
        watcher.look()
        size = sum(path.stat().st_size for path in (source / folder(7)).iterdir())
        return sum(path.stat().st_size for path in drafts(world, "nii")) > size / 2

    sender = threading.Thread(target=rounds)
    with world.context() as ctx:
        watcher = watch.Watcher(ctx, "iter")
        sender.start()
        try:
            with imas.DBEntry(f"imas:hdf5?path={source / folder(7)}", "w") as entry:
                for time, psi in enumerate(values):
                    ids = entry.factory.equilibrium()
                    ids.ids_properties.homogeneous_time = imas.ids_defs.IDS_TIME_MODE_HOMOGENEOUS
                    ids.time = [float(time)]
                    ids.time_slice.resize(1)
                    ids.time_slice[0].profiles_1d.psi = psi
                    entry.put_slice(ids)
                    if time % 4 == 3:
                        eventually(has_gone_ahead)
            mark(source, 7)
            outcome = deliver_next(ctx, watcher)
        finally:
            cancel.set()
            sender.join()

    assert outcome.ok
    assert outcome.reused > outcome.size / 3
    with imas.DBEntry(f"imas:hdf5?path={world.store('nii', 'iter') / folder(7)}", "r") as entry:
        slices = entry.get("equilibrium").time_slice
        assert numpy.array_equal([one.profiles_1d.psi for one in slices], values)

    # Reading an entry opens its files for writing, and so gives them new times.
    with imas.DBEntry(f"imas:hdf5?path={source / folder(7)}", "r") as entry:
        entry.get("equilibrium")
    mark(source, 7)
    assert most_sent(world.json("sync")) < outcome.size / 100
