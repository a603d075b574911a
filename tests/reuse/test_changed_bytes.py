"""Files that were appended to or changed in place, logs that never rest, and holes."""

import os
import threading

import pytest

from shotrelay.agent.client import Agent
from shotrelay.errors import TemporaryError
from tests.reuse.chain import KINDS, PIECE, assert_sound, chain, get, got, most_sent, noise
from tests.support.calls import around
from tests.support.world import flip, read

KEY = "2025-26th/Bolometer/000-099/Bolometer-1-1.zip"
CONTENT = noise(40 * PIECE + 1000)


def append(path, content):
    with path.open("ab") as file:
        file.write(content)


@pytest.mark.parametrize("kind", KINDS)
def test_a_large_file_sends_the_pieces_that_have_changed(world, request, kind):
    _, sites = chain(world, request, kind, relay_store=kind != "files")
    source = world.directory("tokyo", sites, {KEY: CONTENT})
    world.run("sync")

    flip(source / KEY, 7)
    flip(source / KEY, 20 * PIECE)
    append(source / KEY, noise(2 * PIECE, 1))
    report = world.json("sync")

    assert [link["sent_bytes"] for link in report["links"]] == [4 * PIECE + 1000] * 2
    assert report["reused_bytes"] == 38 * PIECE
    for site in sites:
        assert got(world, site, 1) == read(source)
    assert_sound(world, *sites)


def test_a_site_that_was_away_takes_only_the_changes_from_the_nearest_store(world, request):
    _, sites = chain(world, request)
    source = world.directory("tokyo", sites, {KEY: CONTENT})
    world.run("sync")
    world.run("pause", "nii")
    for place in (7, 9 * PIECE):
        flip(source / KEY, place)
        world.run("sync")
    world.run("resume", "nii")

    assert [link["sent_bytes"] for link in world.json("sync")["links"]] == [0, 2 * PIECE]
    assert read(world.store("nii")) == read(source)


def test_more_changes_than_one_request_can_list(world):
    world.pair()
    source = world.directory("tokyo", ["rec"], {KEY: noise(1700 * PIECE)})
    world.run("sync")
    for piece in range(0, 1700, 2):
        flip(source / KEY, piece * PIECE)

    assert most_sent(world.json("sync")) == 850 * PIECE
    assert read(world.store("rec")) == read(source)


@pytest.mark.parametrize("kind", ["files", "volumes"])
@pytest.mark.parametrize("when", ["before", "meanwhile"])
def test_a_rotten_piece_of_the_old_copy_is_not_reused(world, request, monkeypatch, kind, when):
    store, sites = chain(world, request, kind, relay_store=False)
    source = world.directory("tokyo", sites, {KEY: CONTENT})
    world.run("sync")
    append(source / KEY, b"more")
    if when == "before":
        store.spoil(CONTENT)
    else:
        around(monkeypatch, "publish", "nii", before=lambda: store.spoil(CONTENT))

    report = world.json("sync")

    assert got(world, "nii", 1) == read(source)
    assert when == "meanwhile" or most_sent(report) == PIECE + 1004


def test_a_publish_that_is_repeated_does_not_write_into_the_files_it_has_placed(world, monkeypatch):
    world.pair()
    source = world.directory("tokyo", ["rec"], {KEY: CONTENT})
    world.run("sync")
    append(source / KEY, b"more")
    copy, times = world.store("rec") / KEY, []

    def lose_the_answer():
        (world.store("rec") / KEY).rename(kept := world.root / "kept")
        copy.write_bytes(bytes(len(CONTENT)))
        times.append(kept)
        raise TemporaryError("lost")

    around(monkeypatch, "publish", "rec", after=lose_the_answer)
    world.run("sync")

    assert times[0].read_bytes() == copy.read_bytes() == CONTENT + b"more"


def test_a_log_that_never_rests_arrives_as_a_prefix_and_sends_what_is_new(world, request):
    _, sites = chain(world, request)
    source = world.directory("tokyo", sites, {"daq.log": CONTENT, KEY: b"data"})
    stop = threading.Event()

    def keep_writing():
        while not stop.wait(0.002):
            append(source / "daq.log", b"a line\n")

    writer = threading.Thread(target=keep_writing)
    writer.start()
    try:
        for night in range(2):
            written = (source / "daq.log").stat().st_size
            report = world.json("sync")
            copy = (world.store("nii") / "daq.log").read_bytes()
            assert (source / "daq.log").read_bytes().startswith(copy)
            assert len(copy) >= written
            assert report["problems"] == []
            assert most_sent(report) < (2 * PIECE if night else len(CONTENT) + 2 * PIECE)
    finally:
        stop.set()
        writer.join()
    world.run("sync")
    assert read(world.store("nii")) == read(source)
    assert_sound(world, *sites)


def test_a_file_that_grows_and_is_also_rewritten_is_no_log(world, monkeypatch):
    world.pair()
    source = world.directory("tokyo", ["rec"], {KEY: CONTENT})
    stream = Agent.stream

    def restless(agent, name, *args, **arguments):
        if name == "lay_out":
            flip(source / KEY, (source / KEY).stat().st_size % 1000)
            append(source / KEY, b"more")
        return stream(agent, name, *args, **arguments)

    monkeypatch.setattr(Agent, "stream", restless)

    assert [p["code"] for p in world.json("sync", status=1)["problems"]] == ["changed"]
    assert read(world.store("rec")) == {}


@pytest.mark.parametrize("way", ["direct", "spool", "volumes"])
def test_holes_do_not_travel_and_stay_holes(world, request, way):
    _, sites = chain(world, request, "volumes" if way == "volumes" else "files", relay_store=False)
    world.settings["sites"]["nii"]["direct"] = way != "spool"
    world.settings["sites"]["tokyo"]["store"] = str(world.root / "tokyo/store")
    source = world.directory("tokyo", [*sites, "tokyo"], {KEY: noise(PIECE)})
    with (source / KEY).open("r+b") as file:
        file.seek(100 * PIECE)
        file.write(noise(PIECE, 1))
        file.truncate(400 * PIECE + 5)

    assert most_sent(world.json("sync")) == 2 * PIECE

    stored = [] if way == "volumes" else [world.store("nii")]
    for root in (*stored, world.store("tokyo"), get(world, "nii", 1)):
        assert read(root) == read(source)
        assert os.stat(root / KEY).st_blocks * 512 < 20 * PIECE
    assert_sound(world, "nii")


def test_with_settle_a_log_arrives_once_it_has_shown_that_it_never_rests(world):
    world.pair()
    source = world.directory("tokyo", ["rec"], {"daq.log": b"a line"}, settle="1h")
    world.run("sync")
    append(source / "daq.log", b"another")
    world.run("sync")
    assert read(world.store("rec")) == {}

    world.sql("UPDATE restless SET since = since - interval '61h'")
    append(source / "daq.log", b"a third")
    world.run("sync")

    assert read(world.store("rec")) == read(source)
