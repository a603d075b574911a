"""A node dies, and the same run ends green."""

import itertools
import socket

import psutil
import pytest

from shotrelay.agent.client import Agent
from shotrelay.catalog.delivery import admission
from shotrelay.catalog.sites.nodes import suspend
from shotrelay.embedded.process import free_port
from shotrelay.steps.deliver.pack import pack
from shotrelay.steps.plan.plan import plan
from shotrelay.steps.scan.scan import scan
from shotrelay.steps.sites import check_nodes
from tests.sites.nodes.recorded import noted, work
from tests.support.steps import pack_the_first
from tests.support.world import eventually, read, shots, write

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("no_waits")]
VOLUME = "500kB"


def upon(monkeypatch, op, machine, action):
    """Acts once, when the machine's agent has been handed the operation and has the volume."""
    send, times = Agent._send, itertools.count()

    def sending(agent, message, *how):
        send(agent, message, *how)
        if message.get("op") == op and machine.name in agent._title and not next(times):
            place = message["args"].get("slot") or message["args"]["transfer"]
            eventually((machine.spool / place["volume"]).exists, every=0.001)
            action()

    monkeypatch.setattr(Agent, "_send", sending)


def boot(world, *machines):
    """A real boot outlasts the leases of cancelled replicas, which keep their spool copies."""
    world.sql("UPDATE replica SET lease_until = now() WHERE state = 'cancelled'")
    for machine in machines:
        machine.boot()


@pytest.mark.parametrize(
    ("site", "op"),
    [
        *(("tokyo", op) for op in ("stage", "pack", "engine_send")),
        *(("relay", op) for op in ("engine_receive", "engine_send")),
        *(("rec", op) for op in ("engine_receive", "publish")),
    ],
)
def test_the_others_carry_on_and_it_is_cleared_and_used_when_it_is_back(
    world, spread, s3, monkeypatch, site, op
):
    for name in ("tokyo", "relay", "rec"):
        world.site(name, store=name == "rec")
    doomed, _ = spread(site, store=site == "rec")
    world.link("tokyo", "relay")
    world.link("relay", "rec")
    world.bucket(s3, "tokyo", ["rec"], files := shots(range(6), 200_000), volume_size=VOLUME)
    upon(monkeypatch, op, doomed, doomed.die)

    report = world.json("sync")

    assert (report["files"], read(world.store("rec"))) == (12, files)
    ((where, reason),) = noted(world)
    assert (where, reason.startswith(f"the node {doomed.name} gets no work")) == (site, True)
    assert {path.parent for path in world.spooled()} == {doomed.spool}
    assert world.sql("SELECT sum(reserved_bytes) FROM replica") == [(0,)]
    audited = world.json("audit", "rec", "--full")
    assert audited["missing"] == audited["corrupt"] == audited["unknown"] == []

    boot(world, doomed)
    world.run("sync")
    assert world.spooled() == noted(world) == []
    state = "verified" if site == "rec" else "spooled"
    before = work(world, site, state)[doomed.name]
    world.bucket(s3, "tokyo", ["rec"], shots(range(6, 8), 200_000), volume_size=VOLUME)
    world.run("sync")
    assert work(world, site, state)[doomed.name] > before


@pytest.fixture
def pair(world, spread):
    """tokyo's machines and rec's, with work to do."""

    def make(**keys):
        machines = spread("tokyo", store=False, **keys), spread("rec", **keys)
        world.link("tokyo", "rec")
        world.directory("tokyo", ["rec"], shots(range(6), 200_000), volume_size=VOLUME)
        return machines

    return make


def assert_green(world):
    world.run("sync")
    assert read(world.store("rec")) == read(world.root / "lhd-source")


def test_a_node_that_hangs_is_given_up(world, pair, monkeypatch):
    _, (doomed, _) = pair()
    monkeypatch.setattr("shotrelay.agent.client._HEARTBEAT_SECONDS", 0.5)
    monkeypatch.setattr(check_nodes, "_ANSWER_SECONDS", 8)
    monkeypatch.setattr(check_nodes, "_ANSWER_SECONDS_IF_DOWN", 1)

    def freeze():
        server = psutil.Process(doomed.server.service.process.pid)
        for process in (server, *server.children(recursive=True)):
            process.suspend()

    upon(monkeypatch, "engine_receive", doomed, freeze)

    assert_green(world)

    assert "doesn't answer" in noted(world)[0][1]


def test_a_store_that_goes_from_one_node_in_the_middle_of_a_run(world, pair, monkeypatch):
    _, (doomed, _) = pair(own_mounts=True)
    upon(monkeypatch, "engine_receive", doomed, lambda: doomed.lose(world.root / "rec/store"))

    assert_green(world)

    assert doomed.name not in work(world, "rec")


def test_a_source_that_goes_from_one_node_in_the_middle_of_a_run(world, pair, monkeypatch):
    (doomed, _), _ = pair(own_mounts=True)
    write(world.root / "lhd-source", shots(range(6, 12), 200_000))
    upon(monkeypatch, "lay_out", doomed, lambda: doomed.lose(world.root / "lhd-source"))

    assert_green(world)

    assert "is empty here" in noted(world)[0][1]


@pytest.mark.parametrize(("listen", "site"), [("to", "rec"), ("from", "tokyo")])
def test_the_end_that_can_log_in_but_not_transfer_is_found(world, pair, listen, site):
    machines = dict(zip(("tokyo", "rec"), pair(), strict=True))
    world.settings["links"][0]["listen"] = listen
    with socket.create_server(("127.0.0.1", 0)) as taken:
        world.settings["sites"][site]["port"] = [taken.getsockname()[1], free_port()]

        assert_green(world)

    ((where, reason),) = noted(world)
    assert (where, machines[site][0].name in reason, "in use" in reason) == (site, True, True)


def test_the_run_is_red_when_all_nodes_are_dead_and_the_next_one_mends_it(world, pair, monkeypatch):
    _, machines = pair()
    upon(monkeypatch, "engine_receive", machines[0], lambda: [one.die() for one in machines])

    world.run("sync", status=1)

    boot(world, *machines)
    assert_green(world)
    assert world.spooled() == noted(world) == []


@pytest.mark.parametrize("count", [2, 3])
def test_a_node_that_leaves_the_configuration_takes_no_work_with_it(world, spread, count):
    machines = spread("tokyo", count, store=False)
    world.site("rec")
    world.link("tokyo", "rec")
    world.directory("tokyo", ["rec"], shots(range(6), 200_000), volume_size=VOLUME)
    with world.context() as ctx:
        pack_the_first(ctx)
    for key in ("ssh", "spool"):
        del world.settings["sites"]["tokyo"][key][1]
    logins = machines[1].server.logins()

    assert_green(world)

    assert (machines[1].server.logins(), noted(world)) == (logins, [])
    assert not work(world, "tokyo", "failed") and not work(world, "rec", "failed")


def test_a_step_takes_up_a_node_list_that_was_edited_since_the_plan(world, spread):
    machines = spread("tokyo", 3, store=False)
    world.site("rec")
    world.link("tokyo", "rec")
    world.directory("tokyo", ["rec"], shots(range(6), 200_000), volume_size=VOLUME)
    with world.context() as ctx:
        scan(ctx, "lhd")
        plan(ctx, "lhd")
        with ctx.catalog.transaction() as db:
            admission.admit(db, admission.of_sources(["lhd"]))
    query = "SELECT min(id) FROM replica WHERE state = 'admitted' AND node = :node"
    ((replica,),) = world.sql(query, node=machines[1].name)
    for key in ("ssh", "spool"):
        del world.settings["sites"]["tokyo"][key][1]

    with world.context() as ctx:
        assert not pack(ctx, replica)

    assert world.sql("SELECT state FROM replica WHERE id = :id", id=replica) == [("cancelled",)]


def test_a_node_is_not_barred_again_where_that_brought_nothing(world, pair):
    _, (first, _) = pair()
    with world.context() as ctx:
        scan(ctx, "lhd")
        plan_id = plan(ctx, "lhd")

        def is_barred():
            with ctx.catalog.transaction() as db:
                suspend(db, ctx.config, "rec", first.name, "its store is full", plan_id)
            barred = world.sql("SELECT name FROM node WHERE fault IS NOT NULL") == [(first.name,)]
            # As when its hour is over.
            world.sql("UPDATE node SET fault = NULL")
            return barred

        assert [is_barred(), is_barred()] == [True, False]
        world.sql("UPDATE replica SET state = 'verified', finished_at = now() WHERE site = 'rec'")
        assert is_barred()
