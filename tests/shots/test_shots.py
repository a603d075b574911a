"""Shots that are exact sets of files, and wait until they are complete."""

import os
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta

import pytest

from shotrelay.catalog.delivery import admission
from shotrelay.cli import foreground
from shotrelay.domain import shot_completion
from shotrelay.domain.layouts import LAYOUTS, Pattern
from shotrelay.domain.shot_completion import Completion, SeenShot
from shotrelay.steps.deliver import publish, reveal
from shotrelay.steps.deliver.pack import pack
from shotrelay.steps.plan.plan import plan
from shotrelay.steps.scan.scan import scan
from tests.support.loss import lose_catalog
from tests.support.pulses import MARKER, age, folder, mark, pulse
from tests.support.world import assert_same_tree, read, shots, write

JT60 = r"(?P<campaign>[^/]+)/E(?P<shot>\d+)/"


@pytest.mark.parametrize(
    ("layout", "key", "place", "its_folder"),
    [
        ("imas", "iter/3/134173/106/master.h5", ("iter", 134173, None), "iter/3/134173/106/"),
        ("imas", "imasdb/iter/4/7/0/nbi.h5", ("iter", 7, "nbi"), "imasdb/iter/4/7/0/"),
        ("imas", "3.39.0/7/1/ids_001.tree", ("", 7, None), "3.39.0/7/1/"),
        ("imas", "2025/3/7/1/3/8/2/x", ("2025", 7, None), "2025/3/7/1/"),
        ("imas", "iter/3/7/1/", ("iter", 7, None), "iter/3/7/1/"),
        ("imas", "iter/3/0/ids_70001.tree", ("iter", 7, None), None),
        ("imas", "iter/3/0/notes", ("iter", None, None), None),
        ("imas", "README", ("", None, None), None),
        ("zarr", "level2/30421.zarr/zarr.json", ("", 30421, None), "level2/30421.zarr/"),
        ("zarr", "v2_30454.zarr/summary/a.zarr/0", ("", 30454, "summary"), "v2_30454.zarr/"),
        ("zarr", "0.zarr/zarr.json", ("", 0, None), "0.zarr/"),
        ("zarr", "index.zarr/zarr.json", ("", None, None), "index.zarr/"),
        ("zarr", "30421.zarr", ("", None, None), None),
        (JT60, "op1/E100123/mag/E7/ip", ("op1", 100123, None), "op1/E100123/"),
        (JT60, "07/E1/x", ("7", 1, None), "07/E1/"),
        (JT60, "op1/notes", ("", None, None), None),
        (r"(?P<diagnostic>\w+)\.(?P<shot>\w+)$", "a/ip.E12", ("", 12, "ip"), None),
    ],
)
def test_a_key_gives_its_place_and_its_shots_folder(layout, key, place, its_folder):
    keys = LAYOUTS.get(layout) or Pattern(layout)

    assert keys.place(key.encode()) == place
    assert keys.folder(key.encode()) == (its_folder and its_folder.encode())


@pytest.mark.parametrize(
    ("keys", "named"),
    [
        ({"layout": "pattern"}, "pattern: this layout needs it"),
        ({"layout": "pattern", "pattern": "(?P<pulse>x)"}, "the group pulse is unknown"),
        ({"layout": "pattern", "pattern": "("}, "not a valid regular expression"),
        ({"pattern": JT60}, 'it needs layout = "pattern"'),
        ({"marker": "DONE"}, "marker: it needs a layout with a folder"),
        ({"layout": "imas", "marker": "*.done"}, "with no glob"),
        ({"layout": "plain", "live": True, "settle": "1s"}, "live: it needs the layout"),
        ({"settle": 60}, "give it a unit"),
        ({"deadline": "5min"}, "it needs live, settle or"),
    ],
)
def test_what_cant_work_is_refused(world, keys, named):
    world.site("here")
    world.directory("here", ["here"], **keys)

    assert named in world.run("status", status=2).err


def iter_source(world, files, to=("rec",), **keys):
    return world.directory("tokyo", list(to), files, name="iter", layout="imas", **keys)


def verified(world):
    return [row["verified_files"] for row in world.json("status", status=None)["coverage"]]


@pytest.mark.slow
def test_real_imas_and_zarr_data_open_at_a_relayed_site_with_the_same_values(world):
    import imas
    import numpy
    import zarr

    world.pair()
    world.site("nii")
    world.link("rec", "nii")
    values = numpy.random.default_rng(1).random((300, 200))
    entries = iter_source(world, {}, ["rec", "nii"], volume_size="100kB")
    with imas.DBEntry(f"imas:hdf5?path={entries / folder(134173, 106)}", "w") as entry:
        ids = entry.factory.magnetics()
        ids.ids_properties.homogeneous_time = imas.ids_defs.IDS_TIME_MODE_HOMOGENEOUS
        ids.time = numpy.arange(values.size, dtype=float)
        ids.ip.resize(1)
        ids.ip[0].data = values.ravel()
        entry.put(ids)
    stores = world.directory(
        "tokyo", ["rec", "nii"], name="mast", layout="zarr", volume_size="200kB"
    )
    group = zarr.open_group(stores / "shots/30421.zarr", mode="w")
    group.create_array("summary/ip", data=values, chunks=(50, 50))

    assert world.json("sync")["volumes"] >= 5

    far = world.store("nii", "iter") / folder(134173, 106)
    with imas.DBEntry(f"imas:hdf5?path={far}", "r") as entry:
        assert numpy.array_equal(entry.get("magnetics").ip[0].data, values.ravel())
    copy = zarr.open_group(world.store("nii", "mast") / "shots/30421.zarr", mode="r")
    assert numpy.array_equal(copy["summary/ip"][:], values)
    located = world.json("locate", "iter", "--shot", 134173)["files"]
    assert [sorted(file["sites"]) for file in located] == [["nii", "rec"]] * 2


@pytest.mark.slow
def test_a_reader_sees_only_whole_versions_of_a_shot_larger_than_the_spool(world):
    world.pair(rate="100Mbps")
    world.settings["sites"]["rec"]["spool_size"] = "1MiB"
    names = [f"ids{number}" for number in range(8)]
    first = pulse(7, 250_000, names=names)
    changed = pulse(7, 250_000, seed=1, names=names[:3])
    second = dict(list(first.items())[:6]) | changed
    source = iter_source(world, first)
    shot, seen, done = world.store("rec", "iter") / folder(7), set(), threading.Event()

    def version(files):
        return frozenset((os.path.basename(key), content) for key, content in files.items())

    def poll():
        while not done.wait(0.002):
            try:
                before, files = shot.stat().st_ino, read(shot)
                # Paths lead into the new folder the moment that it is exchanged.
                if shot.stat().st_ino == before:
                    seen.add(version(files))
            except FileNotFoundError:
                pass

    reader = threading.Thread(target=poll)
    reader.start()
    try:
        assert world.json("sync")["volumes"] == 8
        write(source, changed)
        for key in first.keys() - second.keys():
            (source / key).unlink()
        assert world.json("sync")["files"] == 3
    finally:
        done.set()
        reader.join()

    assert seen | {version(read(shot))} == {version(first), version(second)}
    kept = read(world.root / "rec/store/.shotrelay/superseded").values()
    assert sorted(kept) == sorted(set(first.values()) - set(second.values()))
    assert verified(world) == [6]


@pytest.mark.slow
@pytest.mark.parametrize("store_format", ["files", "volumes"])
def test_an_accepted_removal_of_a_file_needs_no_volume(world, store_format):
    world.pair()
    world.settings["sites"]["rec"]["store_format"] = store_format
    source = iter_source(world, pulse(7) | pulse(7, run=2))
    world.run("sync")
    dropped = f"{folder(7)}/magnetics.h5"
    (source / dropped).unlink()

    assert world.json("sync", "--yes")["volumes"] == 0

    world.run("get", "iter", "--shot", 7, "--site", "rec", "--into", world.root / "got")
    assert read(world.root / "got") == read(source)
    assert world.json("locate", "iter", "--key", dropped, status=None)["files"][0]["sites"] == []


@pytest.mark.slow
def test_a_shot_that_is_gone_from_the_source_is_kept(world):
    world.pair()
    source = iter_source(world, pulse(7) | pulse(8))
    world.run("sync")
    shutil.rmtree(source / "iter/3/7")

    world.run("sync")

    assert read(world.store("rec", "iter")) == pulse(7) | pulse(8)


def test_one_bad_file_costs_its_shot_alone_and_the_rest_is_not_sent_twice(world):
    world.pair()
    world.settings["sites"]["rec"] |= {"spool_size": "1MiB", "direct": False}
    source = iter_source(world, pulse(7) | pulse(8) | pulse(7, 2_000_000, names=["big"]))

    assert world.json("sync", status=1)["files"] == 3

    assert (read(world.store("rec", "iter")), verified(world)) == (pulse(8), [3])
    assert (
        "waits for the rest of its shot" in world.run("locate", "iter", "--shot", 7, status=1).out
    )
    world.settings["sites"]["rec"]["spool_size"] = "20MB"
    world.run("sync")
    assert_same_tree(source, world.store("rec", "iter"))
    assert (verified(world), world.sql("SELECT count(*) FROM member")) == ([7], [(7,)])


def test_a_marker_lets_a_shot_go_and_its_removal_keeps_the_old_version(world):
    world.pair()
    source = iter_source(world, pulse(7) | pulse(8), marker=MARKER)
    mark(source, 7)
    whole = {key: content for key, content in read(source).items() if "/7/" in key}

    world.run("sync")

    assert read(world.store("rec", "iter")) == whole
    (waiting,) = world.json("status")["waiting_shots"]
    assert (waiting["shot"], waiting["reason"]) == (8, "it has no DONE yet")
    (source / folder(7) / MARKER).unlink()
    write(source, pulse(7, seed=1))
    world.run("sync")
    assert read(world.store("rec", "iter")) == whole
    mark(source, 7)
    mark(source, 8)
    world.run("sync")
    assert_same_tree(source, world.store("rec", "iter"))
    assert world.json("status")["waiting_shots"] == []


@pytest.mark.slow
@pytest.mark.parametrize(("layout", "make"), [("imas", pulse), ("lhd", lambda n: shots([n]))])
def test_settle_holds_back_all_of_a_shot_of_which_one_file_is_young(world, layout, make):
    world.pair()
    source = world.directory("tokyo", ["rec"], make(7) | make(8), layout=layout, settle="1h")
    age(source, 7200)
    os.utime(source / min(make(8)))
    write(source, {"notes": b"young"})

    world.run("sync")

    assert read(world.store("rec")) == make(7)
    age(source, 7200)
    world.run("sync")
    assert_same_tree(source, world.store("rec"))
    assert {row["shot"] for row in world.json("status")["shots"] if row["verified_at"]} == {7, 8}


@pytest.mark.slow
def test_a_file_that_changes_under_pack_sends_its_shot_back_to_waiting(world):
    world.pair()
    source = iter_source(world, pulse(7), settle="1h")
    age(source, 7200)
    with world.context() as ctx:
        scan(ctx, "iter")
        plan_id = plan(ctx, "iter")
        write(source, pulse(7, seed=1, names=["magnetics"]))
        with ctx.catalog.transaction() as db:
            (first,) = admission.admit(db, admission.of_sources(["iter"]))
        pack(ctx, first.id)
        foreground.deliver(ctx, [plan_id])

    assert (
        "changed while it was read" in world.json("status", status=1)["waiting_shots"][0]["reason"]
    )
    assert world.json("sync")["volumes"] == 0
    assert read(world.store("rec", "iter")) == {}
    age(source, 7200)
    world.run("sync")
    assert_same_tree(source, world.store("rec", "iter"))


@pytest.mark.slow
def test_a_pattern_selects_by_campaign_and_a_layout_that_fits_nothing_says_so(world):
    world.pair()
    files = {"op1/E100/mag/ip": b"1", "op2/E200/mag/ip": b"2"}
    world.directory("tokyo", ["rec"], files, layout="pattern", pattern=JT60, campaigns="op2")
    world.directory("tokyo", ["rec"], files, name="wrong", layout="imas")

    (remark,) = world.json("sync")["problems"]

    assert (remark["source"], "fits the layout imas" in remark["reason"]) == ("wrong", True)
    assert read(world.store("rec")) == {"op2/E200/mag/ip": b"2"}
    assert world.json("locate", "lhd", "--shot", 200)["files"][0]["sites"] == ["rec"]


def test_shots_appear_in_batches_and_each_only_once(world, monkeypatch):
    monkeypatch.setattr(reveal, "_FILES_AT_ONCE", 6)
    world.pair()
    iter_source(world, files := pulse(7) | pulse(8) | pulse(9) | pulse(10, names="abcdefg"))
    show, batches = reveal._show, []

    def slowly(ctx, source, site, batch, plan_id):
        batches.append([len(shot.files) for shot in batch])
        ctx.cancel.sleep(0.4)
        show(ctx, source, site, batch, plan_id)

    def twice_at_once(*args):
        """As when the plan ends during its last publish."""
        with ThreadPoolExecutor() as pool:
            list(pool.map(lambda _: reveal.reveal(*args), range(2)))

    monkeypatch.setattr(reveal, "_show", slowly)
    monkeypatch.setattr(publish, "reveal", twice_at_once)
    world.run("sync")

    assert sum(map(sum, batches)) == len(files)
    assert [7] in batches and [3, 3] in batches
    assert read(world.store("rec", "iter")) == files


@pytest.mark.slow
def test_a_shot_of_too_many_files_is_refused_before_it_travels(world, monkeypatch):
    monkeypatch.setattr(shot_completion, "MOST_FILES", 3)
    world.pair()
    iter_source(world, pulse(7) | pulse(8, names="abcd"))

    report = world.json("sync", status=1)

    assert [problem["key"] for problem in report["problems"]] == [f"{folder(8)}/"]
    assert world.sql("SELECT count(*) FROM member") == [(report["files"],)] == [(3,)]


@pytest.mark.slow
def test_a_dropped_file_that_returns_unchanged_arrives_again(world):
    world.pair()
    source = iter_source(world, pulse(7) | {f"{folder(7)}/more/x": b"x"})
    places = [source / folder(7) / "more", world.root / "aside"]
    world.run("sync")
    for _ in range(2):
        places[0].rename(places[1])
        places.reverse()

        world.run("sync", "--yes")

        assert_same_tree(source, world.store("rec", "iter"))


@pytest.mark.slow
@pytest.mark.parametrize("marker", [None, MARKER])
def test_a_long_listing_does_not_take_what_was_written_meanwhile_for_complete(marker):
    began = datetime(2030, 1, 1, tzinfo=UTC)
    written, ended = began + timedelta(seconds=10), began + timedelta(minutes=5)
    seen = SeenShot(b"a/", "", 1, 1, written, marker and written, True, False, 2, None, None)

    assert Completion(timedelta(seconds=60), marker, began).judge(seen, ended).waiting
    assert not Completion(timedelta(seconds=60), marker, ended).judge(seen, ended).waiting


@pytest.mark.slow
def test_a_shot_that_changes_under_its_old_marker_must_be_quiet():
    now = datetime(2030, 1, 1, tzinfo=UTC)
    seen = SeenShot(b"a/", "", 1, 1, now, now - timedelta(days=1), False, False, 2, None, None)
    later = now + shot_completion.REWRITE_SETTLE

    assert Completion(None, MARKER, now).judge(seen, now).again_at == later
    assert not Completion(None, MARKER, later).judge(seen, later).waiting


@pytest.mark.slow
@pytest.mark.parametrize("store_format", ["files", "volumes"])
def test_a_record_of_changes_serves_the_audit_a_rebuild_and_get(world, postgres, store_format):
    world.site("rec", store_format=store_format)
    files = {f"7.zarr/c/{number}": b"%d" % number for number in range(300)}
    source = world.directory("rec", ["rec"], files, layout="zarr", settle=0)
    world.run("sync")
    write(source, changed := {"7.zarr/c/1": b"rewritten"})
    world.run("sync")
    store = world.store("rec").parent
    assert b'"base"' in max(store.glob(".shotrelay/shots/lhd/7/*")).read_bytes()

    assert world.json("audit", "rec", "--full")["findings"] == []
    assert world.json("audit", "--store", store)["findings"] == []
    lose_catalog(world, postgres)
    world.run("catalog", "rebuild")
    assert world.json("sync")["files"] == 0
    world.run("get", "lhd", "--shot", 7, "--site", "rec", "--into", world.root / "got")
    assert read(world.root / "got") == files | changed
