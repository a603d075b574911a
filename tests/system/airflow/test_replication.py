"""The sync, backfill and delivery DAGs on a real scheduler."""

import os
import subprocess
import sys

import psutil
import pytest

from tests.support.world import eventually, read, shots, write

pytestmark = pytest.mark.slow


def configure(world, s3):
    world.site("slow")
    world.site("flaky")
    world.link("tokyo", "slow", rate="2Mbps")
    tool = world.root / "tool"
    tool.write_text(
        '#!/bin/sh\nif [ -e "$0.tried" ]; then cp "$1" "$2"; else touch "$0.tried"; exit 9; fi'
    )
    tool.chmod(0o755)
    world.link("tokyo", "flaky", engine="command", command=[str(tool), "{source}", "{target}"])
    lhd = world.bucket(s3, "tokyo", ["rec"], anonymous=False, aws_conn_id="s3", volume_size="1MB")
    del lhd["endpoint_url"]
    for name in ("slow", "flaky"):
        world.directory("tokyo", [name], name=name, schedule="manual")
    world.directory("tokyo", ["flaky"], name="broken", schedule="manual").rmdir()
    past = {
        f"{year}-{n}th/FIR1/0-99/FIR1-{n}-1.zip": bytes(n * 1000)
        for year, n in ((2003, 7), (2004, 8), (2005, 9))
    }
    world.directory("tokyo", [], past, name="past", schedule="manual", confirm_above="7500B")


def test_three_nights_from_s3_over_ssh_with_airflow_connections(deployment):
    world, s3 = deployment.world, deployment.s3
    files = shots(range(3), size=400_000)

    def night(new):
        files.update(new)
        for key, content in new.items():
            s3.client.put_object(Bucket=s3.bucket, Key=key, Body=content)
        run, state = deployment.sync("lhd")
        assert state == "success", deployment.log("lhd_sync", run, "report")
        assert read(world.store("rec")) == files
        assert world.spooled() == []
        return deployment.log("lhd_sync", run, "report")

    assert "verified 6 files (2.4 MB) in 3 volumes" in night(dict(files))
    assert "verified 2 files (10 B) in 1 volume" in night(
        {min(files): b"revised", "2025-26th/new": b"new"}
    )
    assert "nothing new to deliver" in night({})

    deliveries = deployment.runs("lhd_deliver")
    assert list(deliveries.values()) == ["success"] * 8
    at_rec = min(deliveries)
    at_tokyo = at_rec.replace("_at_rec", "_at_tokyo")

    def ran(run):
        return {task for task, s in deployment.states("lhd_deliver", run).items() if s == "success"}

    # If rec has the volume by the end of pack, tokyo's run frees its own spool.
    assert ran(at_tokyo) - {"release"} == {"stage", "pack"}
    assert ran(at_rec) == {"transfer", "publish", "release"}
    assert "over tokyo>rec in" in deployment.log("lhd_deliver", at_rec, "transfer")
    logs = (path.read_text() for path in deployment.airflow.home.rglob("*.log"))
    assert not any("hunter2-secret" in log or "PRIVATE KEY" in log for log in logs)


def test_a_passing_error_is_retried_and_a_lasting_one_is_not(deployment):
    write(deployment.world.root / "flaky-source", {"a": b"a"})
    broken = deployment.trigger("broken_sync")

    assert deployment.sync("flaky")[1] == "success"
    assert deployment.finish("broken", broken) == "failed"

    delivery = min(deployment.runs("flaky_deliver"))
    assert deployment.tasks("flaky_deliver", delivery)["transfer"]["try_number"] == 2
    assert deployment.tasks("broken_sync", broken)["scan"]["try_number"] == 1


def test_a_task_marked_failed_stops_its_transfer_and_turns_the_night_red(deployment):
    world = deployment.world
    source = world.root / "slow-source"
    write(source, {"big": os.urandom(60 * 10**6)})
    run = deployment.trigger("slow_sync")
    delivery = eventually(
        lambda: [r for r in deployment.runs("slow_deliver") if "_at_slow" in r], every=1
    )[0]
    eventually(lambda: "MB of 60" in deployment.log("slow_deliver", delivery, "transfer"))
    assert "Mbps" in deployment.log("slow_deliver", delivery, "transfer")
    assert deployment.states("slow_sync", run)["deliver"] in (
        "deferred",
        "running",
        "scheduled",
        "queued",
    )

    task = f"/dags/slow_deliver/dagRuns/{delivery}/taskInstances/transfer"
    deployment.airflow.api("PATCH", task, json={"new_state": "failed"})

    assert deployment.finish("slow", run) == "failed"
    assert f"/dags/slow_deliver/runs/{delivery}" in deployment.log("slow_sync", run, "report")
    assert world.spooled() == []
    assert world.json("status", "slow", status=1)["coverage"][0]["verified_files"] == 0


def answer(deployment, run, option):
    assert "above confirm_above" in deployment.answer("past_backfill", run, "approve", option)


def test_backfills_by_form_and_detached_with_dry_run_approval_and_asset_events(deployment):
    world = deployment.world
    dry = deployment.trigger("past_backfill", to=["rec"], campaigns="7-9", dry_run=True)
    refused = deployment.trigger("past_backfill", to=["rec"], campaigns="9")
    approved = deployment.trigger("past_backfill", to=["rec"], campaigns="8", diagnostics="FIR*")
    world.run("backfill", "past", "--to", "rec", "--shots", 7, "--detach")

    answer(deployment, refused, "Reject")
    answer(deployment, approved, "Approve")

    (detached,) = eventually(
        lambda: deployment.runs("past_backfill").keys() - {dry, refused, approved}, every=1
    )
    ends = [
        deployment.finish("past", run, "backfill") for run in (dry, refused, approved, detached)
    ]
    assert ends == ["success", "failed", "success", "success"]
    assert "would move" in deployment.log("past_backfill", dry, "plan")
    assert sorted(map(len, read(world.store("rec", "past")).values())) == [7000, 8000]
    rules = [rule for rule in world.json("rules")["rules"] if rule["source"] == "past"]
    assert [rule["state"] for rule in rules] == ["filled", "filled"]
    events = deployment.airflow.api(
        "GET", "/assets/events", params={"source_dag_id": "past_deliver"}
    )
    assert sorted(
        (e["uri"], e["extra"]["campaign"], e["extra"]["shots"]) for e in events["asset_events"]
    ) == [
        ("shotrelay://rec/past", "7", [7]),
        ("shotrelay://rec/past", "8", [8]),
    ]


def test_every_service_listens_on_loopback_only(deployment):
    parents = [psutil.Process(one.process.pid) for one in deployment.airflow.services.values()]
    family = [process for parent in parents for process in (parent, *parent.children(True))]
    pids = {process.pid for process in family}

    listening = [c for c in psutil.net_connections() if c.status == "LISTEN" and c.pid in pids]

    assert {connection.laddr.ip for connection in listening} == {"127.0.0.1"}


def test_parsing_opens_no_connection_and_a_bad_configuration_is_its_one_line(world, s3):
    world.pair()
    world.bucket(s3, "tokyo", ["rec"])
    script = (
        "import socket, psycopg, subprocess, airflow.sdk;"
        "socket.socket.connect = psycopg.connect = None;"
        "import shotrelay.dags.replication"
    )

    def parse():
        env = {"SHOTRELAY_CONFIG": str(world.save()), "AIRFLOW_HOME": str(world.root / "home")}
        return subprocess.run(
            [sys.executable, "-c", script], env=os.environ | env, capture_output=True, text=True
        )

    assert parse().returncode == 0
    world.settings["links"][0]["rate"] = 8
    line = world.run("status", status=2).err.removeprefix("shotrelay: ")
    assert parse().stderr.endswith(line)
