"""What is excluded, and what seems gone from the source."""

import pytest

from shotrelay.domain.exclude import matcher
from tests.support.world import read, write


@pytest.mark.parametrize(
    ("glob", "excluded"),
    [
        ("*.tmp", {"a.tmp", "d/b.tmp"}),
        ("d", {"d/b.tmp", "d/e/c", "x/d/f"}),
        ("/d/", {"d/b.tmp", "d/e/c"}),
        ("d/*", {"d/b.tmp", "d/e/c"}),
        ("d/**/c", {"d/e/c"}),
        ("**/e/c", {"d/e/c"}),
        ("[[]1]?", {"[1]\n"}),
        ("tmp", set()),
    ],
)
def test_a_glob_matches_names_anywhere_and_paths_from_the_top(glob, excluded):
    keys = {"a.tmp", "d/b.tmp", "d/e/c", "x/d/f", "dd", "[1]\n"}

    assert {key for key in keys if matcher([glob])(key.encode())} == excluded


def test_an_excluded_file_is_no_problem_and_its_copy_is_kept(world):
    world.site("here", spool_size="1MiB", direct=False)
    world.directory("here", ["here"], {"good": b"1", "old": b"2", "big": bytes(2_000_000)})
    world.run("sync", status=1)
    world.settings["sources"]["lhd"]["exclude"] = ["big", "old"]

    assert world.json("sync")["problems"] == []

    assert world.json("status")["coverage"][0]["wanted_files"] == 1
    assert read(world.store("here")) == {"good": b"1", "old": b"2"}


def test_a_sync_stops_and_asks_when_over_a_tenth_seems_gone(world):
    world.site("here")
    source = world.directory("here", ["here"], {str(n): b"1" for n in range(100)})
    world.run("sync")
    for number in range(10):
        (source / str(number)).unlink()
    world.run("sync")
    for number in range(10, 20):
        (source / str(number)).unlink()
    write(source, {"new": b"2"})

    assert "10 of 90 files seem gone" in world.run("sync", status=1).err

    assert world.json("status", status=1)["coverage"][0]["wanted_files"] == 90
    assert world.json("sync", "--yes")["files"] == 1
    assert world.json("status")["coverage"][0]["wanted_files"] == 81
    assert len(read(world.store("here"))) == 101
