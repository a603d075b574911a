"""Two workers that share no files, one that dies, and messages that Redis hands out again."""

import os
from pathlib import Path

import pytest

from tests.support.world import eventually, read, shots, write

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1800)]
LATE = {"AIRFLOW__CELERY__TASK_ACKS_LATE": "True"}
"""Airflow's default, which the docs turn off."""
MB = 10**6
"""What the link carries in a second."""


def configure(world, s3):
    for name in ("held", "expired"):
        world.directory("tokyo", ["rec"], name=name, schedule="manual")
    keys = {"url": f"s3://{s3.bucket}-killed", "schedule": "manual", "volume_size": "13MB"}
    world.bucket(s3, "tokyo", ["rec"], name="killed", **keys)


def under_way(cluster, source, at_least):
    """The run and the row of a transfer, once that many more bytes have crossed the link."""
    goal = cluster.wire.forth + at_least
    eventually(lambda: cluster.wire.forth > goal, 600)
    return cluster.sql(
        "SELECT run_id, hostname, external_executor_id FROM task_instance "
        "WHERE dag_id = %s AND task_id = 'transfer' AND state = 'running' ORDER BY start_date",
        f"{source}_deliver",
    )[0]


def lease(cluster, source):
    """Its number, which rises with each holder, and whether the image has arrived."""
    (found,) = cluster.world.sql(
        "SELECT lease, spooled_at IS NOT NULL FROM replica JOIN volume ON volume.id = volume_id "
        "WHERE site = 'rec' AND source = :source",
        source=source,
    )
    return found


def test_a_run_ends_green_although_one_of_two_workers_that_share_no_files_is_killed(
    cluster, s3_server, sshd
):
    world, before = cluster.world, cluster.wire.forth
    files = shots(range(2), size=6 * MB)
    s3_server.make_public_bucket(bucket := f"{cluster.s3.bucket}-killed")
    for key, content in files.items():
        cluster.s3.client.put_object(Bucket=bucket, Key=key, Body=content)

    with cluster.working("one", "two"):
        run = cluster.trigger("killed_sync")
        delivery, host, _ = under_way(cluster, "killed", 7 * MB)
        victim, (other,) = cluster.workers[host], cluster.workers.keys() - {host}
        for worker, peer in ((victim, cluster.workers[other]), (cluster.workers[other], victim)):
            elsewhere = [peer.home, cluster.airflow.home, sshd.key, world.spool("tokyo")]
            elsewhere += [world.spool("rec"), world.store("rec").parent]
            assert worker.sees(worker.home / "shotrelay.toml")
            assert all(path.exists() and not worker.sees(path) for path in elsewhere)
            for folder in ("/tmp", "/var/tmp", "/dev/shm", Path.home()):
                Path(f"/proc/{peer.process.pid}/root{folder}/{peer.home.name}.mark").touch()
                assert not worker.sees(f"{folder}/{peer.home.name}.mark")
        # It has outlasted the visibility timeout, which the documented settings make harmless.
        assert cluster.workers_said("ignoring redelivered message") == 0
        victim.kill()

        assert cluster.finish("killed", run) == "success"

    transfer = cluster.tasks("killed_deliver", delivery)["transfer"]
    assert (transfer["try_number"], transfer["hostname"]) == (2, other)
    assert set(cluster.runs("killed_deliver").values()) == {"success"}
    assert read(world.store("rec", "killed")) == files
    assert 24 * MB < cluster.wire.forth - before < 28 * MB
    assert world.spooled() == []
    assert "task_acks_late" not in cluster.log("killed_deliver", delivery, "transfer")


def test_a_transfer_whose_message_is_redelivered_runs_once(cluster):
    world, before = cluster.world, cluster.wire.forth
    write(world.root / "held-source", files := {"big": os.urandom(20 * MB)})

    with cluster.working("one", "two", **LATE):
        run = cluster.trigger("held_sync")
        delivery, _, message = under_way(cluster, "held", MB // 10)
        first, _ = lease(cluster, "held")

        def all_but_one_are_refused():
            """The message keeps coming back until a refusal is through, so their number varies."""
            refused = cluster.workers_said(f"[{message}] Task already running elsewhere")
            return 0 < refused == cluster.workers_said(f"[{message}] Executing workload") - 1

        eventually(all_but_one_are_refused, 600)
        assert lease(cluster, "held") == (first, False)

        assert cluster.finish("held", run) == "success"

    transfer = cluster.tasks("held_deliver", delivery)["transfer"]
    assert (transfer["state"], transfer["try_number"]) == ("success", 1)
    log = cluster.log("held_deliver", delivery, "transfer")
    assert log.count("over tokyo>rec in") == 1
    assert "set [celery] task_acks_late = False" in log
    # One more holder each for publish and release.
    assert lease(cluster, "held") == (first + 2, True)
    assert 20 * MB < cluster.wire.forth - before < 21 * MB
    assert read(world.store("rec", "held")) == files


def test_a_redelivery_after_the_token_has_expired_costs_a_try_but_sends_nothing_twice(cluster):
    """By default the token lasts 10 minutes, and the message comes back after a day."""
    world, before = cluster.world, cluster.wire.forth
    write(world.root / "expired-source", files := {"big": os.urandom(35 * MB)})
    later = {"AIRFLOW__CELERY_BROKER_TRANSPORT_OPTIONS__VISIBILITY_TIMEOUT": "26"}

    with cluster.working("one", "two", **LATE, **later):
        cluster.restart("scheduler", AIRFLOW__SCHEDULER__TASK_QUEUED_TIMEOUT="25")
        try:
            run = cluster.trigger("expired_sync")
            delivery, _, message = under_way(cluster, "expired", MB // 10)
            assert cluster.finish("expired", run) == "success"
        finally:
            cluster.restart("scheduler")
        assert cluster.workers_said(f"[{message}] Executing workload") == 2
        assert cluster.workers_said(f"[{message}] Task already running elsewhere") == 0

    assert cluster.tasks("expired_deliver", delivery)["transfer"]["try_number"] > 1
    assert 35 * MB < cluster.wire.forth - before < 39 * MB
    assert read(world.store("rec", "expired")) == files
