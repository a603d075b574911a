"""Rebuilding a lost catalog from the stores alone."""

import json
import os
import shutil
import time

import pytest

from shotrelay.agent.client import Agent
from shotrelay.catalog.sites import ownership
from shotrelay.steps.deliver import finish_plan, publish
from shotrelay.steps.plan.plan import plan
from shotrelay.steps.scan.scan import scan
from tests.agent.kinds import KINDS
from tests.support.loss import lose_catalog
from tests.support.pulses import folder, pulse
from tests.support.world import assert_same_tree, eventually, flip, read, shots, write

NEW = shots([948601, 948602])
OLD = shots([7001], folder="2003_7th")
OLDER = shots([6001], folder="2002_6th")
A, B, C, D = sorted(NEW)


@pytest.fixture
def lose(world, postgres):
    return lambda: lose_catalog(world, postgres)


@pytest.fixture
def store(world, request, monkeypatch):
    """Gives the site `here` a store of a kind. Returns what changes or deletes a file in it."""

    def configure(kind):
        keys, s3 = {}, None
        if kind.startswith("s3"):
            s3 = request.getfixturevalue("s3")
            monkeypatch.setenv("AWS_ACCESS_KEY_ID", "local")
            monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "local")
            keys = {"store": f"s3://{s3.bucket}/copies", "store_endpoint_url": s3.endpoint}
        world.site("here", store_format=kind.removeprefix("s3 "), **keys)

        def harm(key, *, delete):
            path = world.json("locate", "lhd", "--key", key)["files"][0]["paths"]["here"]
            if s3:
                where = {"Bucket": s3.bucket, "Key": path.split("/", 3)[3]}
                content = s3.client.get_object(**where)["Body"].read()
                s3.client.put_object(**where, Body=content.replace(NEW[key], NEW[key][::-1]))
                if delete:
                    s3.client.delete_object(**where)
            elif delete:
                os.remove(path)
            else:
                before = os.stat(path)
                with open(path, "rb") as file:
                    flip(path, file.read().index(NEW[key]))
                os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))

        return harm

    return configure


@pytest.fixture
def two(world):
    """A source at `here`, which is kept there and at `far`."""
    world.site("here")
    world.site("far", store_format="volumes")
    world.link("here", "far", engine="command", command=["cp", "{source}", "{target}"])
    return world.directory("here", ["here", "far"], NEW | OLD, campaigns=26)


def verified(world):
    """The sites that have each key, where the catalog knows it."""
    rows = world.sql(
        "SELECT key, array_agg(DISTINCT site) FILTER (WHERE site IS NOT NULL) FROM revision r"
        " LEFT JOIN member m ON revision_id = r.id"
        " LEFT JOIN replica p ON p.volume_id = m.volume_id AND state = 'verified' AND NOT EXISTS"
        " (SELECT FROM exception WHERE replica_id = p.id AND revision_id = r.id)"
        " WHERE current GROUP BY key"
    )
    return {os.fsdecode(key): sites or [] for key, sites in rows}


def standing(world):
    return [(r["campaigns"], r["sites"], r["state"]) for r in world.json("rules")["rules"]]


def rebuild(world, *flags, status=0):
    return world.json("catalog", "rebuild", *flags, status=status)


def whereabouts(world, *keys):
    found = [world.json("locate", "lhd", "--key", key)["files"][0] for key in keys]
    return [(file["blake3"], file["paths"], file["evidence"]) for file in found]


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["files", "s3 files"])
def test_holdings_paths_and_rules_come_back(world, store, lose, kind):
    store(kind)
    odd = {"2025-26th/%shotrelay%x": b"1", "2025-26th/line\nbreak\udcff": b"2"}
    source = world.directory("here", ["here"], NEW | OLD | OLDER | odd, campaigns=26)
    (source / "2025-26th/link").symlink_to("nowhere")
    (source / "2025-26th/empty").mkdir()
    world.run("backfill", "lhd", "--to", "here", "--campaigns", 7)
    dropped = world.json("backfill", "lhd", "--to", "here", "--campaigns", 6)["rule"]
    world.run("rules", "drop", dropped)
    world.run("sync")
    write(source, {A: b"revised"})
    world.run("sync")

    def state():
        return verified(world), standing(world), whereabouts(world, A, *odd)

    before, coverage = state(), world.json("status")["coverage"]
    lose()

    assert rebuild(world)["lost"] == []

    assert state() == before
    assert world.json("status", status=1)["coverage"] == coverage
    assert rebuild(world)["sites"][0]["volumes"] == 0
    assert world.json("sync")["volumes"] == 0
    world.run("audit", "here", "--full")
    write(source, {min(OLD): b"revised", min(OLDER): b"revised"})
    assert world.json("sync")["files"] == 1


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_what_was_deleted_or_changed_since_its_receipt_is_not_verified(world, store, lose, kind):
    harm = store(kind)
    world.directory("here", ["here"], NEW, volume_size="4kB")
    world.run("sync")
    harm(A, delete=True)
    harm(B, delete=False)
    lose()

    lost = {file["key"] for file in rebuild(world, status=1)["lost"]}

    # A and C are one shot, and so one image.
    assert lost == ({A, B, C} if kind.endswith("volumes") else {A, B})
    assert {key for key, sites in verified(world).items() if not sites} == lost
    assert world.json("sync")["files"] == len(lost)
    lose()
    assert rebuild(world)["lost"] == []


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["files", "volumes"])
def test_a_shot_counts_only_as_its_newest_record_has_it(world, store, lose, monkeypatch, kind):
    store(kind)
    source = world.directory("here", ["here"], pulse(1), layout="imas")
    world.run("sync")
    dropped = f"{folder(1)}/magnetics.h5"
    (source / dropped).unlink()
    write(source, pulse(1, seed=1, names=["master"]))
    world.run("sync")
    before = verified(world)
    write(source, pulse(2))
    with monkeypatch.context() as never:
        for module in (publish, finish_plan):
            never.setattr(module, "reveal", lambda *_: None)
        world.run("sync", status=None)
    lose()

    assert rebuild(world)["lost"] == []

    assert (verified(world), before[dropped]) == (before | {key: [] for key in pulse(2)}, [])
    assert world.json("sync")["files"] == 3
    world.run("status")
    world.run("audit", "here", "--full")
    for shot in (1, 2):
        world.run("get", "lhd", "--shot", shot, "--site", "here", "--into", world.root / "got")
    assert read(world.root / "got") == read(source)


def rot(world, key, copied_after=0):
    """Damage that no time stamp shows."""
    flip(world.store("here") / key, 0)
    later = (world.store("here") / key).stat().st_ctime + 1 + copied_after
    for receipt in world.root.glob("here/store/.shotrelay/receipts/lhd/*"):
        os.utime(receipt, (later, later))


def test_a_copied_store_and_a_shot_whose_mtime_was_put_back_are_hashed(world, lose):
    world.site("here")
    world.directory("here", ["here"], NEW)
    world.directory("here", ["here"], pulse(1), name="iter", layout="imas")
    world.run("sync")
    rot(world, A, copied_after=3600)
    path = world.store("here", "iter") / min(pulse(1))
    before = path.stat()
    flip(path, 0)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    lose()

    assert [file["key"] for file in rebuild(world, status=1)["lost"]] == [A, min(pulse(1))]

    world.settings["sources"]["renamed"] = world.settings["sources"].pop("iter")
    assert rebuild(world, status=1)["unconfigured"] == ["iter"]


def test_silent_damage_shows_to_a_full_rebuild_or_if_an_audit_had_found_it(world, lose):
    world.site("here")
    world.directory("here", ["here"], NEW | shots(range(5)))
    world.run("sync")
    rot(world, A)
    first, copy = world.settings["catalog"], world.root / "here/store/.shotrelay/rules.json"
    unsuspecting = copy.read_bytes()
    lose()
    assert rebuild(world)["lost"] == []
    lose()
    assert [file["key"] for file in rebuild(world, "--full", status=1)["lost"]] == [A]

    copy.write_bytes(unsuspecting)
    world.settings["catalog"] = first
    rebuild(world)
    world.run("audit", "here", "--full", status=1)
    lose()

    assert [file["key"] for file in rebuild(world, status=1)["lost"]] == [A]


@pytest.mark.slow
def test_a_store_that_is_away_is_not_filled_and_its_old_rules_stay_dropped(
    world, two, lose, no_waits
):
    world.run("sync")
    rule = world.json("backfill", "lhd", "--to", "here,far", "--campaigns", 7)["rule"]
    far, away = world.root / "far/store", world.root / "away"
    far.rename(away)
    far.mkdir()
    world.run("rules", "drop", rule)
    before = verified(world)
    lose()

    errors = {site["site"]: site["error"] for site in rebuild(world, status=1)["sites"]}

    assert (errors["here"], "mount it" in errors["far"]) == (None, True)
    world.run("sync", status=1)
    assert list(far.iterdir()) == []
    away.rename(far)
    rebuild(world)
    assert verified(world) == before
    assert standing(world) == [(["26"], ["far", "here"], "configured")]
    assert world.sql("SELECT count(*) FROM volume") == [(2,)]
    assert world.json("sync")["volumes"] == 0


@pytest.mark.slow
def test_two_earlier_catalogs_with_the_same_ids_become_one(world, two, lose, monkeypatch):
    """Before stores knew their catalog, one that started empty went on in them."""
    world.run("backfill", "lhd", "--to", "far", "--campaigns", 7)
    world.run("sync")
    lose()
    write(two, {A: b"revised"})
    world.settings["sources"]["lhd"]["replicate_to"] = ["here"]
    with monkeypatch.context() as patch:
        ours = json.loads((world.root / "here/store/.shotrelay/identity.json").read_text())
        patch.setattr(ownership, "catalog_id", lambda _: ours["catalog"])
        patch.setattr(ownership, "sequences", lambda *_: {"lhd": 2**62})
        world.run("sync")
    world.settings["sources"]["lhd"]["replicate_to"] = ["here", "far"]
    lose()

    rebuild(world)

    assert standing(world)[1] == (["7"], ["far"], "filled")
    both = {key: ["far", "here"] for key in (B, C, D)}
    assert verified(world) == both | {A: ["here"]} | {key: ["far"] for key in OLD}
    assert world.json("sync")["files"] == 1


@pytest.mark.slow
def test_a_catalog_that_has_scanned_or_comes_from_a_backup_gains_what_it_lacks(world, two, lose):
    rule = world.json("backfill", "lhd", "--to", "here", "--campaigns", 7)["rule"]
    world.run("sync")
    backup = world.json("catalog", "backup")["path"]
    world.run("rules", "drop", rule)
    write(two, {A: b"revised"} | shots([948603]))
    world.run("sync")
    before = verified(world), standing(world)

    lose()
    world.run("catalog", "restore", backup)
    rebuild(world)
    assert (verified(world), standing(world)) == before
    assert world.json("sync")["volumes"] == 0

    lose()
    write(two, {B: b"not yet delivered"})
    with world.context() as ctx:
        scan(ctx, "lhd")
    rebuild(world)
    assert verified(world) == before[0] | {B: []}


@pytest.mark.slow
def test_a_healthy_catalog_is_left_as_it_is(world, two):
    world.run("backfill", "lhd", "--to", "here", "--campaigns", 7)
    world.run("sync")
    tables = ("revision", "volume", "member", "replica", "exception", "rule", "plan")

    def rows():
        return [world.sql(f"SELECT t::text FROM {table} t ORDER BY 1") for table in tables]

    before = rows()

    assert rebuild(world)["rules"] == []

    assert rows() == before


@pytest.mark.slow
def test_an_old_version_that_returns_at_the_source_is_not_taken_for_present(world, s3, lose):
    world.site("here")
    for content in (b"first", b"other"):
        world.bucket(s3, "here", ["here"], {"a": content}, layout="plain")
        world.run("sync")
    world.bucket(s3, "here", ["here"], {"a": b"first"}, layout="plain")
    lose()
    with world.context() as ctx:
        scan(ctx, "lhd")

    rebuild(world, status=1)

    assert world.json("sync")["files"] == 1
    assert read(world.store("here")) == {"a": b"first"}


@pytest.mark.slow
def test_adopted_and_renamed_copies_keep_their_evidence_and_their_paths(world, s3, lose):
    world.site("here")
    world.bucket(s3, "here", ["here"], {"old": b"1", "a": b"2", "a/b": b"3"}, layout="plain")
    write(world.store("here"), {"old": b"1"})
    world.run("adopt", "lhd", "--site", "here")
    world.run("sync")
    before = whereabouts(world, "old", "a", "a/b")
    lose()

    rebuild(world)

    assert whereabouts(world, "old", "a", "a/b") == before
    assert (before[0][2], before[1][1]["here"].endswith("%file-a")) == ({"here": "md5"}, True)
    assert world.json("sync")["volumes"] == 0


@pytest.mark.slow
def test_damaged_records_and_failed_or_late_files_cost_only_themselves(world, lose):
    world.site("here")
    source = world.directory("here", ["here"], NEW | OLD)
    world.run("sync")
    own = world.root / "here/store/.shotrelay"
    old, new = sorted(own.glob("receipts/lhd/*"), key=lambda path: "948601" in path.name)
    flip(old, old.stat().st_size - 20)
    summary, manifest = new.read_text().splitlines()
    ids = {file["key"]: file["id"] for file in json.loads(manifest)["files"]}
    (world.store("here") / B).write_bytes(NEW[B][::-1])
    fates = {"failed": [ids[A]], "late": [ids[B]]}
    new.write_text(f"{json.dumps(json.loads(summary) | fates)}\n{manifest}\n")
    (own / "rules.json").write_text((own / "rules.json").read_text().replace("100", "101"))
    lose()

    (site,) = rebuild(world, status=1)["sites"]

    assert [os.path.basename(bad["path"]) for bad in site["unusable"]] == ["rules.json", old.name]
    assert verified(world) == {A: [], B: [], C: ["here"], D: ["here"]}
    assert world.json("sync")["files"] == 4
    assert_same_tree(source, world.store("here"))


@pytest.mark.slow
def test_a_rebuild_that_is_killed_is_finished_by_the_next(world, lose):
    world.site("here")
    world.directory("here", ["here"], shots(range(6)) | OLD, volume_size="4kB")
    world.run("sync")
    before = verified(world)
    lose()
    with world.context() as ctx, ctx.catalog.transaction() as db:
        world.run("rules")
        # It stops the rebuild in the middle of the first volume of that campaign.
        db.exec_driver_sql("INSERT INTO shotrelay.campaign VALUES ('lhd', '26', true)")
        process = world.start("catalog", "rebuild")
        eventually(
            lambda: world.sql(
                "SELECT 1 FROM pg_stat_activity"
                " WHERE datname = current_database() AND wait_event = 'transactionid'"
            )
        )
        process.kill()
        process.communicate()
    assert verified(world).keys() == OLD.keys()

    assert rebuild(world)["sites"][0]["volumes"] == 6

    assert verified(world) == before


@pytest.mark.slow
def test_a_plan_with_nothing_new_to_say_only_looks_at_the_stores(world, two, monkeypatch):
    world.run("sync")
    ops, real = [], Agent.stream
    monkeypatch.setattr(
        Agent, "stream", lambda *how, **args: ops.append(how[1]) or real(*how, **args)
    )
    with world.context() as ctx:
        plan(ctx, "lhd")

    assert ops == ["prepare", "prepare"]


@pytest.mark.slow
def test_shots_are_adopted_and_rebuilt_and_never_backfilled_in_part(world, lose):
    world.site("here")
    world.directory("here", ["here"], pulse(1), layout="imas")
    write(world.store("here"), pulse(1))

    assert world.json("adopt", "lhd", "--site", "here")["files"] == 3
    assert world.json("sync")["volumes"] == 0
    lose()
    rebuild(world)
    assert world.json("sync")["volumes"] == 0
    part = world.run("backfill", "lhd", "--to", "here", "--diagnostics", "master", status=2)
    assert "copied as one folder" in part.err


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["files", "volumes"])
def test_a_shot_that_has_left_the_source_is_repaired_after_a_rebuild(world, lose, kind):
    world.site("here")
    world.site("far", store_format=kind)
    world.link("here", "far", engine="command", command=["cp", "{source}", "{target}"])
    source = world.directory("here", ["here", "far"], pulse(1) | pulse(2), layout="imas")
    world.run("sync")
    (source / folder(1) / "magnetics.h5").unlink()
    write(source, pulse(1, seed=1, names=["master"]))
    world.run("sync", "--yes")
    whole = read(source / folder(1))
    shutil.rmtree(source / folder(1))
    lose()
    rebuild(world)
    world.run("sync", "--yes")
    (world.store("here") / folder(1) / "master.h5").unlink()

    world.run("audit", "here", "--repair", "--yes")

    assert read(world.store("here") / folder(1)) == whole
    assert sorted(verified(world)[f"{folder(1)}/master.h5"]) == ["far", "here"]
    world.run("sync")
    world.run("audit", "far", "--full")


def test_a_slow_clock_does_not_change_when_the_copies_arrived(world, postgres, monkeypatch):
    world.pair()
    world.directory("tokyo", ["rec"], shots([1]))
    world.run("sync")
    monkeypatch.setattr(time, "time", lambda real=time.time: real() - 86_400)

    lose_catalog(world, postgres)
    world.run("catalog", "rebuild")

    assert world.sql("SELECT finished_at > now() - interval '1 hour' FROM replica") == [(True,)]
