"""A source that is already scanned gets new shot numbers, and nothing is sent again."""

import os
import tempfile
from datetime import UTC, datetime
from pathlib import Path

import pytest

from shotrelay.domain.layouts import Imas, Place
from tests.agent.kinds import KINDS
from tests.support.loss import lose_catalog
from tests.support.pulses import pulse
from tests.support.stores import configure
from tests.support.trees import located, stored, tree, trees
from tests.support.world import read, write


def got(world, *options, status=0):
    into = Path(tempfile.mkdtemp(dir=world.root))
    world.run("get", "d3d", *options, "--into", into, status=status)
    return read(into)


def assert_numbered_without_sending(world, shot, files):
    volumes = world.sql("SELECT id FROM volume")

    assert world.json("sync")["files"] == 0

    assert world.sql("SELECT id FROM volume") == volumes
    assert located(world, "--shot", shot) == sorted(files)
    assert got(world, "--shot", shot) == got(world, "--shot", shot, "--site", "rec") == files
    world.run("audit", "rec")


@pytest.mark.parametrize("store_format", ["files", "volumes"])
def test_a_scanned_source_can_change_to_mdsplus(world, postgres, store_format):
    source = trees(world, tree("a/efit_1") | tree("a/efit_2"), layout="plain")
    world.settings["sites"]["rec"]["store_format"] = store_format
    world.run("sync")
    world.settings["sources"]["d3d"]["layout"] = "MDSplus"

    assert_numbered_without_sending(world, 2, tree("a/efit_2"))

    write(source, revised := {"a/efit_2.datafile": os.urandom(3000)})
    world.run("sync")
    lose_catalog(world, postgres)
    world.run("catalog", "rebuild")
    assert len(located(world, "--shot", 2)) == 3
    assert_numbered_without_sending(world, 2, tree("a/efit_2") | revised)


def test_a_pattern_that_found_the_same_shots_gains_the_diagnostics(world, tmp_path):
    trees(world, tree("efit_1") | tree("mag_1"), layout="pattern", pattern=r"_(?P<shot>\d+)\.")
    world.run("sync")
    before = dict(source := world.settings["sources"]["d3d"])
    del source["pattern"]
    source["layout"] = "mdsplus"
    world.run("status")
    assert world.sql("SELECT layout FROM source") == [(f"pattern {before['pattern']}",)]
    world.run("sync")

    world.run("get", "d3d", "--shot", 1, "--diagnostics", "efit", "--into", tmp_path / "got")

    assert read(tmp_path / "got") == tree("efit_1")


EFIT = "codes/efit01/00/00/18/57/efit01_"


def read_as_imas(world, files):
    """The folders' numbers look like IMAS's version, pulse and run."""
    source = trees(world, files, layout="imas")
    return source, world.settings["sources"]["d3d"]


@pytest.mark.parametrize("kind", KINDS)
def test_a_source_that_was_read_as_imas_changes_to_mdsplus(world, request, postgres, kind):
    first, dropped = tree(f"{EFIT}185704"), tree(f"{EFIT}185700")
    notes = {"codes/efit01/00/00/18/notes": b"no shot"}
    source, settings = read_as_imas(world, first | dropped | notes | tree(f"{EFIT}185705"))
    store = configure(world, request, kind)
    world.run("sync")
    assert len(located(world, "--shot", 0)) == 10
    then = datetime.now(UTC).isoformat()
    write(source, second := tree(f"{EFIT}185704", seed=1))
    for key in dropped:
        (source / key).unlink()
    world.run("sync", "--yes")
    settings["layout"] = "mdsplus"

    assert_numbered_without_sending(world, 185704, second)

    assert not store.paths(".shotrelay/shots/")
    assert got(world, "--site", "rec", "--shot", 185704, "--as-of", then) == first
    assert got(world, "--site", "rec", "--shot", 0, status=1) == {}
    write(source, {f"{EFIT}185704.datafile": os.urandom(3000)} | tree(f"{EFIT}185706"))
    assert world.json("sync")["files"] == 4
    world.run("audit", "--store", store.top)
    store.spoil(tree(f"{EFIT}185705")[f"{EFIT}185705.tree"])
    world.run("audit", "rec", "--full", "--repair", status=None)
    world.run("audit", "rec", "--full")
    assert got(world, "--store", store.top, "--keys", "*") == read(source)
    lose_catalog(world, postgres)
    # It is refused, but its scan knows nothing of the old campaign.
    world.run("sync", status=1)
    world.run("catalog", "rebuild")
    now = {key: data for key, data in read(source).items() if "185704" in key}
    assert_numbered_without_sending(world, 185704, now)


def test_an_old_campaign_is_not_taken_for_lost(world):
    _, settings = read_as_imas(world, tree(f"{EFIT}1"))
    world.run("sync")
    settings["layout"] = "mdsplus"

    (campaign,) = world.json("ls", "d3d", "--campaigns", "efit01", "--scan")["campaigns"]

    assert (campaign["files"], world.json("status")["problems"]) == (3, [])
    refused = world.run("backfill", "d3d", "--to", "rec", "--campaigns", "efit01", status=2)
    assert "has none" in refused.err


@pytest.mark.parametrize("store_format", ["files", "volumes"])
@pytest.mark.parametrize("rebuilt_as", ["imas", "mdsplus"])
def test_the_layout_changes_together_with_a_rebuild(world, postgres, store_format, rebuilt_as):
    source, settings = read_as_imas(world, files := tree(f"{EFIT}185704"))
    world.settings["sites"]["rec"]["store_format"] = store_format
    world.run("sync")
    lose_catalog(world, postgres)
    settings["layout"] = rebuilt_as
    world.run("catalog", "rebuild")
    settings["layout"] = "mdsplus"

    assert_numbered_without_sending(world, 185704, files)

    write(source, revised := {f"{EFIT}185704.datafile": os.urandom(3000)})
    world.run("sync")
    assert got(world, "--shot", 185704) == files | revised


def test_renumbered_shots_are_evicted_by_their_new_numbers(world):
    _, settings = read_as_imas(world, tree(f"{EFIT}1") | tree(f"{EFIT}2"))
    world.site("nii")
    world.link("rec", "nii")
    settings["replicate_to"] = ["rec", "nii"]
    world.run("sync")
    settings |= {"layout": "mdsplus", "replicate_to": ["nii"]}
    world.run("sync")

    world.run("evict", "d3d", "--site", "rec", "--shots", 1, "--min-copies", 1, "--yes")

    assert stored(world) == tree(f"{EFIT}2")
    world.run("audit", "--store", world.store("rec", "d3d").parent)


def refusal(world, status):
    result = world.run("sync", status=status)
    assert world.sql("SELECT layout FROM source") != [("mdsplus",)]
    (problem,) = [
        one for one in world.json("status", status=1)["problems"] if one["step"] == "scan"
    ]
    assert problem["reason"] in " ".join((result.out + result.err).split())
    return problem["reason"]


def test_a_change_waits_for_every_store(world):
    _, settings = read_as_imas(world, files := tree(f"{EFIT}1"))
    world.site("nii")
    world.link("tokyo", "nii")
    settings["replicate_to"] = ["rec", "nii"]
    world.run("sync")
    settings["layout"] = "mdsplus"
    top = world.store("rec", "d3d").parent

    world.run("pause", "rec")
    assert "Resume or retire rec" in refusal(world, 1)
    world.run("resume", "rec")
    top.rename(world.root / "away")
    assert "mount it" in refusal(world, 1)
    assert list(world.root.glob("nii/store/.shotrelay/shots/d3d/*/*"))
    (world.root / "away").rename(top)

    assert_numbered_without_sending(world, 1, files)


def test_a_change_waits_for_a_shot_that_has_partly_arrived(world):
    _, settings = read_as_imas(world, tree(f"{EFIT}1") | {f"{EFIT}2.tree": os.urandom(5_000_000)})
    world.settings["sites"]["rec"] |= {"direct": False, "spool_size": "2MiB"}
    world.run("sync", status=1)
    settings["layout"] = "mdsplus"

    assert "still on their way to rec" in refusal(world, 2)


@pytest.mark.parametrize(
    ("part", "value"), [("campaigns", "codes"), ("shots", 0), ("diagnostics", "efit")]
)
def test_a_change_waits_until_no_rule_would_select_other_files(world, part, value):
    pattern = r"(?P<campaign>\w+)/(?P<diagnostic>[a-z]+)01/(?P<shot>\d+)"
    trees(world, files := tree(f"{EFIT}1"), layout="pattern", pattern=pattern)
    world.run("backfill", "d3d", "--to", "rec", f"--{part}", value, "--yes")
    ((rule,),) = world.sql("SELECT id FROM rule WHERE NOT configured")
    del (settings := world.settings["sources"]["d3d"])["pattern"]
    settings["layout"] = "mdsplus"

    said = refusal(world, 2)

    assert f"finds other {part}" in said and f"shotrelay rules drop {rule}" in said
    world.run("rules", "drop", rule)
    assert_numbered_without_sending(world, 1, files)


def test_flat_and_netcdf_entries_that_were_scanned_without_a_shot_get_one(world, monkeypatch):
    flat, netcdf = tree("iter/3/0/ids_948750001"), {"jt-60sa/101154_0.nc": b"entry"}
    trees(world, flat | netcdf | pulse(7), layout="imas")
    place = Imas.place
    with monkeypatch.context() as patch:
        patch.setattr(
            Imas, "place", lambda s, k: place(s, k) if s.folder(k) else Place(place(s, k)[0])
        )
        world.run("sync")
    world.sql("UPDATE source SET renumber = true")

    assert_numbered_without_sending(world, 94875, flat)

    assert located(world, "--shot", 101154) == list(netcdf)
