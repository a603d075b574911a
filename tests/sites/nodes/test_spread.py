"""A site's nodes share its work, its store and its links."""

import importlib
import shutil

import pytest
import sqlalchemy as sa
from alembic.migration import MigrationContext
from alembic.operations import Operations

from shotrelay.catalog.delivery import admission
from shotrelay.catalog.sites import space
from shotrelay.embedded.process import free_port
from shotrelay.steps.plan.plan import plan
from shotrelay.steps.scan.scan import scan
from tests.sites.nodes.recorded import noted, work
from tests.support import pulses, stores
from tests.support.needs import need_program
from tests.support.steps import pack_the_first
from tests.support.world import read, shots, write

SMALL = "5kB"


def test_volumes_spread_over_the_nodes_of_every_site_on_the_route(world, spread):
    sites = {"tokyo": spread("tokyo", store=False), "rec": spread("rec", 3)}
    world.site("nii")
    world.link("tokyo", "rec")
    world.link("rec", "nii")
    world.directory("tokyo", ["rec", "nii"], files := shots(range(12)), volume_size=SMALL)

    assert world.json("sync")["volumes"] == 12

    assert read(world.store("rec")) == read(world.store("nii")) == files
    for site, state in (("tokyo", "spooled"), ("rec", "verified")):
        done = work(world, site, state)
        assert all(done[node.name] >= 6 / len(sites[site]) for node in sites[site]), done
    assert work(world, "nii") == {"": 12}
    assert world.spooled() == world.sql("SELECT * FROM share") == noted(world) == []


def test_room_is_reserved_on_one_node_and_the_spools_add_up(world, spread):
    small, large = spread("tokyo", store=False, spool_size=["1MiB", "2MiB"])
    world.site("rec")
    world.link("tokyo", "rec")
    world.directory("tokyo", ["rec"], shots(range(8), size=300_000, diagnostics=["FIR1"]))

    with world.context() as ctx:
        scan(ctx, "lhd")
        plan(ctx, "lhd")
        with ctx.catalog.transaction() as db:
            assert len(admission.admit(db, sa.true())) == 2 * admission.MAKING
            db.execute(sa.text("UPDATE shotrelay.replica SET state = 'spooled' WHERE node <> ''"))
            admission.admit(db, sa.true())
            (_, tokyo) = space.sites(db)

    query = "SELECT node, sum(reserved_bytes) FROM replica WHERE node <> '' GROUP BY node"
    reserved = dict(world.sql(query))
    assert 2**19 < reserved[small.name] <= 2**20 < reserved[large.name] <= 2**21
    assert (tokyo.spool_bytes, tokyo.spool_reserved) == (3 * 2**20, sum(reserved.values()))


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["files", "volumes", "s3 files"])
def test_shots_whose_volumes_reach_different_nodes_appear_whole(world, spread, request, kind):
    store = stores.configure(world, request, kind)
    keys = {key: value for key, value in world.settings["sites"]["rec"].items() if key != "spool"}
    spread("rec", **keys)
    world.site("tokyo", store=False)
    world.link("tokyo", "rec")
    files = pulses.pulse(1) | pulses.pulse(2)
    source = world.directory("tokyo", ["rec"], files, "iter", layout="imas", volume_size="2kB")
    pulses.age(source, 3600)

    assert world.json("sync")["volumes"] == 6

    assert len(work(world, "rec")) == 2
    assert (".shotrelay/turns/iter" in store.contents()) == (kind == "s3 files")
    world.run("get", "iter", "--shot", 2, "--site", "rec", "--into", world.root / "got")
    assert read(world.root / "got") == pulses.pulse(2)
    assert world.json("audit", "rec", "--full")["unknown"] == []


@pytest.mark.slow
def test_a_tool_carries_volumes_between_any_of_the_nodes(world, spread):
    spread("rec")
    world.site("tokyo", store=False)
    alone = world.root / "alone"
    script = 'mkdir "$0" && cp "$1" "$2" && sleep 0.2 && rmdir "$0" || touch "$0.not"'
    command = [need_program("sh"), "-c", script, str(alone), "{source}", "{target}"]
    world.link("tokyo", "rec", engine="command", command=command, run_at="to")
    world.directory("tokyo", ["rec"], files := shots(range(4)), volume_size=SMALL)

    world.run("sync")

    assert (read(world.store("rec")), len(work(world, "rec"))) == (files, 2)
    assert not alone.with_suffix(".not").exists()


@pytest.fixture
def filled(world, spread):
    """rec's two machines, after a first sync."""
    machines = spread("rec", own_mounts=True)
    world.site("tokyo", store=False)
    world.link("tokyo", "rec")
    world.directory("tokyo", ["rec"], shots(range(2)), volume_size=SMALL)
    world.run("sync")
    write(world.root / "lhd-source", shots(range(2, 6)))
    return machines


@pytest.mark.slow
def test_a_node_without_the_store_gets_no_work_until_it_has_it(world, filled):
    (first, second), store = filled, world.root / "rec/store"
    before = work(world, "rec")
    first.lose(store)

    world.run("sync")

    assert work(world, "rec") - before == {second.name: 4}
    ((site, reason),) = noted(world)
    assert (site, first.name in reason, "no identity file" in reason) == ("rec", True, True)
    assert world.json("audit", "rec", "--full")["missing"] == []
    world.run("get", "lhd", "--shot", 5, "--site", "rec", "--into", world.root / "got")

    first.run("umount", store)
    world.run("sync")
    assert noted(world) == []


@pytest.mark.slow
def test_a_copy_of_the_store_is_not_taken_for_the_store(world, filled):
    store, copy = world.root / "rec/store", world.root / "copy"
    odd = filled[1]
    shutil.copytree(store, copy)
    odd.run("mount", "--bind", copy, store)
    before = read(copy)

    world.run("sync")

    assert (read(world.store("rec")), read(copy)) == (read(world.root / "lhd-source"), before)
    assert "mount the same store on every node" in noted(world)[0][1]
    assert "mount the same store" in world.run("doctor", status=1).out


@pytest.mark.slow
def test_a_store_whose_locks_stay_on_one_node_is_used_from_one(world, filled):
    store = world.root / "rec/store"
    for name in ("upper", "work"):
        (world.root / name).mkdir()
    # An overlay shows the same files, with locks of its own.
    layers = f"lowerdir={store},upperdir={world.root}/upper,workdir={world.root}/work"
    filled[1].run("mount", "-t", "overlay", "-o", layers, "overlay", store)

    world.run("sync")

    assert read(world.store("rec")) == read(world.root / "lhd-source")
    assert "mount the store so that flock works across nodes" in noted(world)[0][1]


@pytest.mark.slow
def test_no_store_is_made_while_the_nodes_disagree_on_it(world, spread):
    first, _ = spread("rec", own_mounts=True)
    world.directory("rec", ["rec"], shots(range(1)))
    (store := world.root / "rec/store").mkdir()
    first.lose(store)

    assert "mount the same store on every node" in world.run("sync", status=1).out

    assert list(store.iterdir()) == []
    first.run("umount", store)
    world.run("sync")


@pytest.mark.slow
def test_a_node_without_the_source_neither_lists_nor_packs_it(world, spread):
    first, second = spread("tokyo", store=False, own_mounts=True)
    world.site("rec")
    world.link("tokyo", "rec")
    first.lose(world.directory("tokyo", ["rec"], files := shots(range(3)), volume_size=SMALL))

    world.run("sync")

    assert (read(world.store("rec")), work(world, "tokyo", "spooled")) == (files, {second.name: 3})
    assert "is empty here" in noted(world)[0][1]


@pytest.mark.slow
def test_doctor_checks_every_node_and_pair_and_names_their_ports(world, spread):
    ports = [free_port(), free_port()]
    senders, receivers = spread("tokyo", store=False), spread("rec", port=ports)
    world.link("tokyo", "rec")
    world.directory("tokyo", ["rec"], shots(range(1)))

    report = world.json("doctor")

    subjects = {check["subject"] for check in report["checks"]}
    assert {f"link tokyo ({s.name})>rec ({r.name})" for s in senders for r in receivers} < subjects
    assert {"nodes of rec", *(f"store at rec ({node.name})" for node in receivers)} < subjects
    data = [(p["node"], p["port"]) for p in report["ports"] if p["from"] == "tokyo"]
    assert data == [(node.name, port) for node, port in zip(receivers, ports, strict=True)]

    senders[0].die()
    checks = world.json("doctor", status=1)["checks"]
    failed = [check["subject"] for check in checks if check["status"] != "ok"]
    assert failed == [f"site tokyo ({senders[0].name})"]


@pytest.mark.slow
def test_work_on_the_whole_site_uses_any_node_that_lives(world, spread):
    first, _ = spread("rec")
    world.site("tokyo", store=False)
    world.link("tokyo", "rec")
    world.directory("tokyo", [], files := shots(range(2)))
    write(world.store("rec"), files)
    first.die()

    assert world.json("adopt", "lhd", "--site", "rec")["files"] == 4
    assert world.json("audit", "rec", "--full")["corrupt"] == []
    world.run("get", "lhd", "--shot", 1, "--site", "rec", "--into", world.root / "got")
    assert world.json("probe", "tokyo", "rec", "--size", "1MB", "--count", 2)["goodput_bps"]
    assert world.json("backfill", "lhd", "--to", "rec", "--dry-run")["files"] == 0
    world.sql("DROP SCHEMA shotrelay CASCADE")
    world.run("catalog", "rebuild")
    assert world.json("locate", "lhd", "--shot", 1)["files"][0]["sites"] == ["rec"]


@pytest.mark.slow
def test_work_in_flight_carries_on_when_a_site_gets_more_nodes(world, spread):
    first, _ = spread("tokyo", store=False)
    several = world.settings["sites"]["tokyo"]
    world.settings["sites"]["tokyo"] = several | {"ssh": first.name, "spool": str(first.spool)}
    world.site("rec")
    world.link("tokyo", "rec")
    world.directory("tokyo", ["rec"], files := shots(range(2)), volume_size=SMALL)
    with world.context() as ctx:
        pack_the_first(ctx)

    world.settings["sites"]["tokyo"] = several
    world.run("sync")

    assert (read(world.store("rec")), world.spooled()) == (files, [])
    assert world.sql("SELECT count(*) FROM volume") == [(2,)]


@pytest.mark.slow
def test_a_catalog_with_work_in_flight_carries_on_after_its_upgrade(world):
    world.pair()
    world.directory("tokyo", ["rec"], files := shots(range(3)), volume_size=SMALL)
    with world.context() as ctx:
        pack_the_first(ctx)
        with ctx.catalog.transaction() as db:
            db.execute(sa.text("DROP TABLE shotrelay.node, shotrelay.share, shotrelay.turn"))
            db.execute(sa.text("ALTER TABLE shotrelay.replica DROP COLUMN node"))
            with Operations.context(MigrationContext.configure(db)):
                importlib.import_module("shotrelay.sql.migrations.versions.0007_nodes").upgrade()

    world.run("sync")

    assert (read(world.store("rec")), world.spooled()) == (files, [])
    assert world.sql("SELECT count(*) FROM replica WHERE state IN ('failed', 'cancelled')") == [
        (0,)
    ]
