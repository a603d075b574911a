"""Messages about failures, and what every DAG must have."""

import json
import os
import subprocess
import sys
import uuid
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest

from shotrelay.catalog.delivery import replicas
from shotrelay.catalog.models import Step
from shotrelay.catalog.problems import notifications, problems
from shotrelay.codes import Code, Fault
from shotrelay.steps.plan.plan import plan
from shotrelay.steps.scan.scan import scan
from tests import CHECKOUT
from tests.support.world import World, write

KEY = "{{ 7*7 }} <!channel> \r"
CHAT = {"notifier": "__main__.Chat", "arguments": {"channel": "chat"}}
RECIPIENTS = {
    "many": [
        {"notifier": "__main__.Silent"},
        {"notifier": "__main__.Broken"},
        {"notifier": "no.such.Notifier"},
        {"notifier": "pathlib.Path"},
        {"notifier": "__main__.Chat", "arguments": {"chanel": "x"}},
        {"notifier": "__main__.Chat", "arguments": {"channel": "{{ shotrelay.txt }}"}},
        CHAT,
        CHAT | {"on": "summary"},
        CHAT | {"arguments": {"channel": "own {{ ti.dag_id }}", "text": "{{ shotrelay.html }}"}},
        {"notifier": "__main__:Slack"},
        {"notifier": "__main__.Awaited"},
    ],
    "broken": [{"notifier": "__main__.Broken"}],
    "one": [CHAT],
    "no catalog": [CHAT],
}


def failed_delivery(world, site):
    write(world.root / "lhd-source", {"file": b"1"})
    with world.context() as ctx:
        if not world.sql("SELECT 1 FROM replica"):
            scan(ctx, "lhd")
            plan(ctx, "lhd")
    failing = "UPDATE replica SET failed_step = 'transfer', code = 'link_down', reason = 'down'"
    return world.sql(f"{failing} WHERE site = :site RETURNING id", site=site)[0][0]


def acknowledge(world, replica):
    with world.context() as ctx, ctx.catalog.transaction() as db:
        problem = replicas.get(db, replica).problem(Step.TRANSFER, Fault(Code.LINK_DOWN, "down"))
        problems.record(db, [problem])
    world.run("problems", "acknowledge", problem.handle, "--reason", "x", "--until", "1d")


@pytest.fixture(scope="module")
def sent(tmp_path_factory, postgres):
    """One process serves all these tests, since Airflow is slow to import."""
    root, database = tmp_path_factory.mktemp("notify"), f"test_{uuid.uuid4().hex}"
    postgres.create_database(database)
    paths = {}
    for name, recipients in RECIPIENTS.items():
        (root / name).mkdir()
        world = World(root / name, postgres.url("none" if name == "no catalog" else database))
        world.pair()
        world.directory("tokyo", ["rec"])
        world.directory(
            "tokyo", ["rec"], name="iter", layout="imas", live=True, marker="DONE", deadline="1 min"
        )
        world.settings["notify"] = {"to": recipients}
        paths[name] = str(world.save())
        if name == "one":
            acknowledged, new = (failed_delivery(world, site) for site in ("tokyo", "rec"))
            acknowledge(world, acknowledged)
    asked = {
        "many": [(paths["many"], "a", f"{KEY} with hunter2-secret")],
        "flood": [(paths["one"], "b", "down")] * 20 + [(paths["one"], "c", "down")],
        "mended": [(paths["broken"], "d", "down"), (paths["one"], "d", "down")],
        "known": [(paths["one"], "f", "down", replica) for replica in (acknowledged, new)],
        "runs": [(paths["one"], dag, None) for dag in ("b", "killed", "killed")],
        "no catalog": [(paths["no catalog"], "e", "down")] * 3,
    }
    env = os.environ | {"AIRFLOW_HOME": str(root / "airflow"), "SHOTRELAY_CONFIG": paths["one"]}
    argv = [sys.executable, "-m", "tests.operators.notifying", json.dumps(asked), root / "answer"]
    subprocess.run(argv, env=env, cwd=CHECKOUT, check=True)
    return json.loads((root / "answer").read_text())


@pytest.mark.slow
def test_each_notifier_gets_the_message_in_its_own_argument_with_keys_as_text(sent):
    heard = dict(sent["many"][0]["heard"])

    assert len(sent["many"][0]["heard"]) == 4
    assert heard["awaited"] == "shotrelay: transfer failed in a"
    assert heard["chat"].splitlines()[:3] == [
        "shotrelay: transfer failed in a",
        "{{ 7*7 }} <!channel> \\r with ***",
        "Run: a run",
    ]
    assert "{{ 7*7 }} &lt;!channel&gt;" in heard["slack"]
    assert heard["own a"].startswith("<p>{{ 7*7 }} &lt;!channel&gt;")


@pytest.mark.slow
def test_each_broken_notifier_gets_one_line_and_holds_up_no_other(sent):
    causes = (
        "no answer within 1 s",
        "OSError: no route\\nto ***",
        "can't be imported (No module named 'no')",
        "this class is not a notifier",
        "'chanel'; it takes channel, text",
        "'txt': use {{ shotrelay.subject }}",
    )
    for number, (line, cause) in enumerate(zip(sent["many"][0]["logged"], causes, strict=True)):
        assert line.startswith(f"Couldn't notify notify.to[{number}] (")
        assert cause in line


@pytest.mark.slow
def test_many_failures_of_one_task_make_one_message_even_with_no_catalog(sent):
    assert [len(one["heard"]) for one in sent["flood"]] == [1, *[0] * 19, 1]
    assert [len(one["heard"]) for one in sent["no catalog"]] == [1, 0, 0]


@pytest.mark.slow
def test_an_acknowledged_fault_sends_no_message_and_holds_back_no_other(sent):
    assert [len(one["heard"]) for one in sent["known"]] == [0, 1]


@pytest.mark.slow
def test_a_failed_run_sends_a_message_only_if_none_of_its_tasks_did(sent):
    assert [len(one["heard"]) for one in sent["runs"]] == [0, 1, 0]
    assert sent["runs"][1]["heard"][0][1].startswith("shotrelay: a run of killed failed")


@pytest.mark.slow
def test_a_message_that_reached_nobody_holds_back_no_other(sent):
    ((_, message),) = sent["mended"][1]["heard"]
    assert "It also failed 1 time since the last message." in message


@pytest.mark.slow
def test_every_dag_has_a_short_doc_and_tags_and_tells_of_its_failures(sent):
    assert {"lhd_sync", "iter_live", "shotrelay_monitor", "shotrelay_summary"} <= sent[
        "dags"
    ].keys()
    for name, dag in sent["dags"].items():
        assert 40 < len(dag["doc"] or "") < 1000, name
        assert "shotrelay" in dag["tags"], name
        assert dag["unheard"] == [], name
        assert dag["backed_up"], name


def test_of_failures_at_one_moment_only_one_may_send(world):
    with world.context() as ctx, ThreadPoolExecutor(4) as pool:

        def claim(hours):
            with ctx.catalog.transaction() as db:
                return notifications.claim(db, "topic", timedelta(hours=hours))

        assert list(pool.map(claim, [1] * 20)).count(None) == 19
        assert claim(0) == 19


@pytest.mark.parametrize(
    ("table", "line"),
    [
        ({"to": [{"notifier": "Smtp Notifier"}]}, "notify.to[0].notifier: 'Smtp Notifier' is no"),
        ({"to": {"notifier": "a.B"}}, "notify.to: start each notifier with [[notify.to]]"),
        ({"to": [{"notifier": "a.B", "argument": {}}]}, "did you mean arguments?"),
        ({"notifier": "a.B"}, "notify: start each notifier with [[notify.to]]"),
    ],
)
def test_a_fault_in_the_table_gets_one_line(tmp_path, table, line):
    world = World(tmp_path)
    world.settings["notify"] = table

    (said,) = world.run("status", status=2).err.splitlines()

    assert line in said
