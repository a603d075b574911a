"""A store belongs to one catalog, and only counts while it is there."""

import json

import pytest

from shotrelay.agent.client import Agent
from shotrelay.catalog.plan import rules as catalog_rules
from shotrelay.catalog.recovery.rules_copy import Copy
from shotrelay.steps.plan.plan import plan
from tests.support import stores
from tests.support.world import World, assert_same_tree, flip, read, shots, write

DAY = 86_400_000_000
pytestmark = pytest.mark.usefixtures("no_waits")


def codes(report):
    return {problem["code"] for problem in report["problems"] if problem["blocking"]}


def sites(world, key="a"):
    return world.json("locate", "lhd", "--key", key, status=None)["files"][0]["sites"]


def second_catalog(world, postgres):
    other = World(world.root)
    other.settings = world.settings | {"catalog": postgres.empty_database()}
    return other


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["files", "s3 volumes"])
def test_a_second_catalog_is_refused_until_it_is_rebuilt(world, postgres, request, kind):
    store = stores.configure(world, request, kind)
    world.directory("rec", ["rec"], {"a": b"right"})
    world.run("sync")
    before, other = store.contents(), second_catalog(world, postgres)

    assert codes(other.json("sync", status=1)) == {"other_catalog"}
    assert store.contents() == before

    other.run("catalog", "rebuild")
    assert other.json("sync")["files"] == 0
    assert codes(world.json("sync", status=1)) == {"other_catalog"}
    assert "another catalog" in world.run("audit", "rec", status=1).err
    assert sites(world) == []


def test_a_store_that_no_catalog_has_claimed_goes_by_its_receipts(world, postgres):
    world.site("rec")
    world.directory("rec", ["rec"], {"a": b"right"})
    world.run("sync")
    path = world.store("rec").parent / ".shotrelay/identity.json"
    identity = json.loads(path.read_text())
    path.write_text(json.dumps({name: identity[name] for name in ("id", "site")}))

    assert codes(second_catalog(world, postgres).json("sync", status=1)) == {"catalog_behind"}

    assert world.json("sync")["files"] == 0
    assert json.loads(path.read_text()) == identity


@pytest.mark.slow
@pytest.mark.parametrize(("ahead", "layout"), [(0, "plain"), (DAY, "plain"), (DAY, "imas")])
def test_a_restored_catalog_is_refused_until_it_is_rebuilt(world, ahead, layout):
    world.site("rec")
    a, b = "iter/3/1/1/a.h5", "iter/3/1/1/b.h5"
    source = world.directory("rec", ["rec"], {a: b"first"}, layout=layout)
    world.run("sync")
    backup = world.json("catalog", "backup")["path"]
    world.sql("UPDATE source SET sequence = sequence + :ahead", ahead=ahead)
    write(source, {a: b"second"})
    world.run("sync")
    world.run("catalog", "restore", backup, "--replace")
    write(source, {a: b"the third", b: b"new"})

    for _ in range(2):
        assert codes(world.json("sync", status=1)) == {"catalog_behind"}
    assert read(world.store("rec")) == {a: b"second"}

    world.run("catalog", "rebuild")
    world.run("sync")
    assert read(world.store("rec")) == {a: b"the third", b: b"new"}


def test_a_revision_that_comes_late_is_not_verified(world):
    world.site("rec")
    world.directory("rec", ["rec"], {"a": b"right"})
    world.run("sync")
    flip(world.store("rec") / "a", 1)
    world.sql("UPDATE revision SET sequence = sequence - 1")

    report = world.json("audit", "rec", "--full", "--repair", "--yes", status=1)

    assert (report["corrupt"], report["repaired"], sites(world)) == (["a"], [], [])
    assert "late" in codes(world.json("status", status=1))


@pytest.mark.slow
@pytest.mark.parametrize("forgery", ["source", "key"])
def test_a_volume_that_is_not_what_was_ordered_changes_nothing(world, monkeypatch, forgery):
    world.site("rec")
    world.directory("rec", ["rec"], {"a": b"theirs"}, name="other")
    world.run("sync")
    source, call = world.directory("rec", ["rec"], {"a": b"ours"}), Agent.call
    (source / "b").hardlink_to(source / "a")

    def forge(self, op, *how, **args):
        if op == "lay_out" and forgery == "source":
            args["source"] = "other"
        elif op == "lay_out":
            args["files"][0]["key"], args["files"][1]["key"] = "b", "a"
        return call(self, op, *how, **args)

    monkeypatch.setattr(Agent, "call", forge)

    assert codes(world.json("sync", status=1)) == {"wrong_volume"}
    assert (read(world.store("rec", "other")), sites(world)) == ({"a": b"theirs"}, [])


@pytest.mark.slow
@pytest.mark.parametrize("away", ["store", "source", "path"])
def test_a_sync_with_nothing_to_send_notices_a_store_that_is_away(world, away):
    site = world.site("rec")
    world.directory("rec", ["rec"], {"a": b"right"})
    world.run("sync")
    folder = world.store("rec") if away == "source" else world.store("rec").parent
    if away == "path":
        site["store"] += "-new"
        assert sites(world) == []
    else:
        folder.rename(folder.with_name("elsewhere"))
        folder.mkdir()

    assert codes(world.json("sync", status=1)) == {"store_missing"}

    assert world.json("status", status=1)["coverage"][0]["verified_files"] == 0
    assert world.json("locate", "lhd", "--key", "a", status=1)["files"][0]["paths"] == {}
    assert world.sql("SELECT complete, verified_files FROM v_coverage") == [(False, 0)]
    assert world.sql("SELECT verified_sites FROM v_files") == [([],)]
    if away == "path":
        site["store"] = str(folder)
    else:
        folder.with_name("elsewhere").replace(folder)
    assert world.json("sync")["files"] == 0
    assert sites(world) == ["rec"]


@pytest.mark.slow
def test_a_site_that_is_no_longer_configured_does_not_count(world):
    world.site("rec")
    world.site("nii")
    world.link("rec", "nii")
    world.directory("rec", ["rec", "nii"], {"a": b"right"})
    world.run("sync")
    del world.settings["sites"]["nii"], world.settings["links"][0]
    world.settings["sources"]["lhd"]["replicate_to"] = ["rec"]

    assert sites(world) == ["rec"]
    assert world.sql("SELECT site FROM v_copies") == [("rec",)]


@pytest.mark.slow
def test_a_backfill_that_only_one_store_knows_waits_for_approval(world, postgres):
    world.site("rec")
    world.site("nii")
    world.link("rec", "nii")
    world.directory("rec", ["rec", "nii"], {"a": b"open"}, name="open")
    world.directory("rec", [], shots([1]))
    world.run("sync")
    world.run("backfill", "lhd", "--to", "rec")
    path = world.store("nii").parent / ".shotrelay/rules.json"
    rules = Copy.parse(path.read_text(), "nii")
    rules.backfills.append(rules.backfills[0].model_copy(update={"sites": ("nii",)}))
    path.write_text(rules.text())

    for _ in range(2):
        other = second_catalog(world, postgres)
        other.run("catalog", "rebuild")
        other.run("sync")
        states = {
            rule["sites"][0]: rule
            for rule in other.json("rules")["rules"]
            if rule["source"] == "lhd"
        }
        assert [states[site]["state"] for site in ("rec", "nii")] == [
            "filled",
            "waiting for approval",
        ]
    # As Airflow would take it up.
    with other.context() as ctx:
        with ctx.catalog.transaction() as db:
            rule = catalog_rules.get(db, states["nii"]["id"])
        plan(ctx, "lhd", rule)
    assert codes(other.json("status", status=1)) == {"approval"}
    assert not world.store("nii").exists()

    other.run("backfill", "lhd", "--to", "nii")
    assert read(world.store("nii")) == shots([1])


@pytest.mark.slow
@pytest.mark.parametrize("store_format", ["files", "volumes"])
def test_damage_that_was_found_after_a_backup_is_not_forgotten(world, store_format):
    store = stores.DirectoryStore(world.site("rec", store_format=store_format)["store"])
    world.directory("rec", ["rec"], {"a": b"the right bytes"})
    world.run("sync")
    backup = world.json("catalog", "backup")["path"]
    store.spoil(b"the right bytes")
    world.run("audit", "rec", "--full", "--yes", status=1)

    world.run("catalog", "restore", backup, "--replace")

    assert sites(world) == []
    assert codes(world.json("sync", status=1)) == {"catalog_behind"}
    assert world.json("catalog", "rebuild", status=1)["lost_files"] == 1
    assert world.json("sync")["files"] == 1


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["plain", "imas"])
def test_a_link_that_an_operator_left_in_a_folders_place_is_not_touched(world, layout):
    world.site("rec")
    source = world.directory("rec", ["rec"], {"iter/3/100/1/master.h5": b"1"}, layout=layout)
    world.run("sync")
    folder = world.store("rec") / "iter"
    folder.rename(world.root / "moved")
    folder.symlink_to(world.root / "moved")
    write(source, {"iter/3/101/1/master.h5": b"2"})

    assert codes(world.json("sync", status=1)) == {"obstructed"}

    assert [path.name for path in world.store("rec").iterdir()] == ["iter"]
    assert read(folder) == {"3/100/1/master.h5": b"1"}


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["plain", "imas"])
def test_a_link_that_takes_a_moved_folders_place_gets_its_name(world, postgres, layout):
    world.site("rec")
    files = {"op1/3/100/1/master.h5": b"old", "op1/3/100/1/ids.h5": b"same"}
    source = world.directory("rec", ["rec"], files, layout=layout)
    world.run("sync")
    (source / "op1").rename(source / "2024")
    (source / "op1").symlink_to("2024")
    write(source, {"2024/3/100/1/master.h5": b"corrected"})

    world.run("sync", "--yes")

    assert_same_tree(source, world.store("rec"))
    assert sites(world, "op1/3/100/1/master.h5") == []
    kept = world.store("rec").parent / ".shotrelay/superseded"
    assert sorted(data for path, data in read(kept).items() if "replaced" in path) == [
        b"old",
        b"same",
    ]
    assert world.json("audit", "rec", "--full")["findings"] == []
    world.run("audit", "--store", world.store("rec").parent)
    if layout == "imas":
        world.run("get", "lhd", "--shot", 100, "--site", "rec", "--into", world.root / "got")
    second_catalog(world, postgres).run("catalog", "rebuild")
    world.run("catalog", "rebuild")

    (source / "op1").unlink()
    (source / "2024").rename(source / "op1")
    world.run("sync", "--yes")
    assert read(world.store("rec") / "op1") == read(source / "op1")


@pytest.mark.slow
def test_a_catalog_that_is_refused_makes_no_store_in_a_bare_mount_point(world, postgres):
    world.site("rec")
    world.site("nii")
    world.link("rec", "nii")
    world.directory("rec", ["rec", "nii"], {"a": b"right"})
    world.run("sync")
    top, other = world.store("rec").parent, second_catalog(world, postgres)
    top.rename(world.root / "unmounted")

    assert codes(other.json("backfill", "lhd", "--to", "rec", status=1)) == {"other_catalog"}
    assert "another catalog" in other.run("audit", "nii", status=1).err

    assert not top.exists()


@pytest.mark.slow
def test_a_rebuilt_copy_of_a_catalog_shuts_the_original_out(world, postgres):
    world.site("rec")
    source = world.directory("rec", ["rec"], {"iter/3/1/1/a.h5": b"first"}, layout="imas")
    world.run("sync")
    backup, copy = world.json("catalog", "backup")["path"], second_catalog(world, postgres)
    write(source, {"iter/3/1/1/a.h5": b"second"})
    world.run("sync")
    copy.run("catalog", "restore", backup)

    copy.run("catalog", "rebuild")

    assert codes(world.json("sync", status=1)) == {"catalog_behind"}
    assert copy.json("sync")["files"] == 0
    (world.store("rec") / "iter/3/1/1/a.h5").unlink()
    assert copy.json("audit", "rec", "--repair", "--yes")["repaired"] == ["iter/3/1/1/a.h5"]


@pytest.mark.slow
def test_an_object_that_s3_refuses_to_give_is_not_taken_for_damaged(world, request, s3):
    store = stores.configure(world, request, "s3 files")
    world.directory("rec", ["rec"], {"a": b"right"})
    world.run("sync")
    s3.client.put_object(
        Bucket=store.bucket, Key="copies/lhd/a", Body=b"right", StorageClass="GLACIER"
    )
    world.site("nii")
    world.link("rec", "nii")

    assert codes(world.json("backfill", "lhd", "--to", "nii", status=1)) == {"archived"}
    assert sites(world) == ["rec"]
