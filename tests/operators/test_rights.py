"""What the page's buttons and the deliver DAG allow, with Airflow's code but no server."""

import pytest

from shotrelay.steps.scan.scan import MassLossError, scan
from tests.operators.in_airflow import found_by
from tests.support.world import shots

pytestmark = pytest.mark.slow

_PAGE = """
from types import SimpleNamespace
from fastapi.testclient import TestClient
from shotrelay.catalog.problems import problems
from shotrelay.plugins import access, app, connection

with connection.catalog().transaction() as db:
    handles = {problem.code: problem.handle for problem in problems.read(db)}
airflow = {"going": [], "questions": [], "services_down": [], "obstacle": lambda _: None}
access.AirflowState = lambda _: SimpleNamespace(is_paused={"lhd_sync": False}, **airflow)
found = {}
for user, methods in {"editor": ("GET", "PUT", "POST"), "reader": ("GET",)}.items():
    visitor = SimpleNamespace(name=user, may=lambda method, _: method in methods)
    app.app.dependency_overrides[access.visitor] = lambda: visitor
    client = TestClient(app.app, headers={access.OWN_HEADER: "1"})
    found[user] = {"buttons": client.get("/parts/problems").text.count('data-action="accept"')}
    for code, handle in handles.items():
        answer = client.post("/actions/accept", json={"source": "lhd", "handle": handle})
        found[user][code] = answer.json().get("calls", answer.status_code)
    if "held" in handles:
        earlier = {"source": "lhd", "handle": handles["held"], "shown": "0"}
        found[user]["outdated"] = client.post("/actions/accept", json=earlier).json()
"""
_DELIVER = """
from types import SimpleNamespace
from shotrelay.dags.replication import config, deliver_dag
from shotrelay.errors import ShotrelayError
from shotrelay.steps.context import open_context

found, task = [], {"dag_run": SimpleNamespace(conf={"replica": 1})}
with open_context(config, "test") as ctx:
    for operator in deliver_dag("lhd", config.sources["lhd"]).tasks:
        operator.refuse_other_sources(ctx, task)
    for operator in deliver_dag("other", config.sources["lhd"]).tasks:
        try:
            operator.step(ctx, task)
        except ShotrelayError as error:
            found.append(error.code)
"""


def test_only_an_editor_can_accept_and_only_what_is_held(world):
    world.site("here")
    source = world.directory("here", ["here"], files := shots([1]))
    world.run("sync")
    (source / min(files)).write_bytes(b"")
    (source / "link").symlink_to("/")
    world.run("sync", status=1)

    found = found_by(_PAGE, world.root)

    (call,) = found["editor"].pop("held")
    assert (call["path"], call["body"]["conf"]["accept_held"]) == ("lhd_sync/dagRuns", True)
    assert "look again" in found["editor"].pop("outdated")["detail"]
    del found["reader"]["outdated"]
    assert found["editor"] == {"buttons": 1, "link_outside": 400}
    assert found["reader"] == {"buttons": 0, "held": 403, "link_outside": 403}


def test_the_button_accepts_the_losses_that_it_stands_beside_and_no_later_ones(world):
    world.site("here")
    source = world.directory("here", ["here"], files := shots(range(3)))
    world.run("sync")
    last, *others = files
    for key in others:
        (source / key).write_bytes(b"")
    world.run("sync", status=1)
    (run,) = found_by(_PAGE, world.root)["editor"]["source_loss"]

    (source / last).write_bytes(b"")
    with world.context() as ctx:
        with pytest.raises(MassLossError, match="6 of 6"):
            scan(ctx, "lhd", **run["body"]["conf"])
        (source / last).write_bytes(files[last])
        assert scan(ctx, "lhd", **run["body"]["conf"]).revised == 6


def test_a_deliver_dag_refuses_the_replica_of_another_source(world):
    world.site("here")
    world.directory("here", ["here"], shots([1]))
    world.run("sync")

    assert found_by(_DELIVER, world.root) == ["bad_request"] * 5
