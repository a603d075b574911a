"""An upgrade under work that is running. tests/system/celery/test_upgrade.py has Airflow's part."""

import contextlib
import json
import os
import subprocess
import sys

import psycopg
import pytest
import sqlalchemy as sa

from shotrelay.errors import VersionError
from tests.support import release
from tests.support.wire import HOST, Wire
from tests.support.world import eventually, read, shots

pytestmark = pytest.mark.slow

MB = 10**6


@pytest.fixture(scope="module")
def newer(tmp_path_factory):
    return release.advance(release.copy(tmp_path_factory.mktemp("release")))


def test_a_backfill_that_an_upgrade_stops_is_finished_by_the_next_release(world, newer):
    files = shots(range(6), size=2 * MB)
    with contextlib.closing(Wire("127.0.0.3")) as wire:
        world.site("tokyo", store=False)
        world.site("rec", address=HOST, bind="127.0.0.3", port=wire.port)
        link = world.link("tokyo", "rec", rate="2Mbps")
        world.directory("tokyo", [], files, volume_size="5MB")
        backfill = ("backfill", "lhd", "--to", "rec", "--yes")
        world.run("rules")
        (line,) = release.run(newer, world, *backfill, status=1).stderr.splitlines()
        assert "run `shotrelay catalog upgrade`" in line
        old = world.start(*backfill)
        eventually(
            lambda: world.sql("SELECT 1 FROM replica WHERE state = 'verified'"), 300, every=1
        )

        done = json.loads(release.run(newer, world, "catalog", "upgrade", "--json").stdout)

        complaint = old.communicate()[1]
        assert (old.returncode, "Traceback" in complaint) == (1, False), complaint
        assert "install the newer shotrelay" in complaint.splitlines()[-1]
        assert (done["to"], os.path.exists(done["backup"])) == (release.VERSION, True)
        assert 0 < len(read(world.store("rec"))) < len(files)
        link["rate"] = "1Gbps"

        release.run(newer, world, *backfill)

    assert read(world.store("rec")) == files
    assert 24 * MB < wire.forth < 25 * MB
    assert json.loads(release.run(newer, world, "status", "--json").stdout)["problems"] == []
    with psycopg.connect(world.settings["catalog"]) as db:
        states = db.execute("SELECT state::text FROM shotrelay.replica WHERE site = 'rec'")
        assert states.fetchall() == [("verified",)] * 6
    assert world.spooled() == []

    world.run("catalog", "restore", done["backup"], "--replace")
    world.run("catalog", "rebuild")
    assert world.json("status")["coverage"][0]["verified_files"] == len(files)


def test_no_kind_of_connection_outlasts_an_upgrade(world, newer):
    """A scan or an audit keeps its connection for hours, over many transactions."""
    write = sa.text("INSERT INTO shotrelay.site (name) VALUES ('late')")
    with world.context() as ctx, ctx.catalog.connection() as kept:
        kept.execute(sa.text("SELECT 1"))
        kept.commit()

        release.run(newer, world, "catalog", "upgrade")

        for _ in range(2):
            with pytest.raises(VersionError, match="install the newer"):
                kept.execute(write)
        for opened in (ctx.catalog.transaction, ctx.catalog.snapshot, ctx.catalog.connection):
            with pytest.raises(VersionError), opened() as db:
                db.execute(write)


def test_an_upgrade_waits_for_a_transaction_that_has_touched_no_table_yet(world, newer):
    waiting = "SELECT 1 FROM pg_stat_activity WHERE wait_event = 'relation' AND datname = "
    argv = [release.SHOTRELAY, "--config", world.save(), "catalog", "upgrade"]
    with (
        world.context() as ctx,
        psycopg.connect(world.settings["catalog"], autocommit=True) as watcher,
        ctx.catalog.transaction() as db,
    ):
        upgrade = subprocess.Popen(argv, env=os.environ | {"PYTHONPATH": str(newer)})
        eventually(lambda: watcher.execute(f"{waiting}current_database()").fetchone(), 300)
        db.execute(sa.text(f"SELECT {release.OLD} FROM shotrelay.replica"))

    assert upgrade.wait() == 0


def test_loaded_code_does_not_take_itself_for_a_release_installed_over_it(tmp_path):
    """As in a scheduler, from which the tasks are forked."""
    script = (
        "from shotrelay.catalog import database; print(); input(); print(database.newest_version())"
    )
    env = os.environ | {"PYTHONPATH": str(release.copy(tmp_path))}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-uc", script], env=env, **pipes) as loaded:
        loaded.stdout.readline()
        release.advance(tmp_path)

        assert int(loaded.communicate("\n")[0]) == int(release.VERSION) - 1


def test_what_airflow_has_stored_of_waiting_tasks_still_loads(tmp_path):
    """Its database names triggers and methods, so a later release must keep these."""
    script = """
from pydoc import locate
from shotrelay import operators

for path, kwargs in {
    "shotrelay.operators.triggers.PlanTrigger": {"plan": 1, "config": None},
    "shotrelay.operators.live.DeadlineTrigger": {"plan": 1, "config": None},
    "shotrelay.operators.triggers.RuleTrigger": {"source": "lhd", "config": None},
    "shotrelay.operators.live.ShotTrigger": {"source": "iter", "config": None},
}.items():
    assert locate(path)(**kwargs).serialize() == (path, kwargs), path
assert operators.DeliverOperator.resume and operators.DeadlineOperator.resume
"""
    env = os.environ | {"AIRFLOW_HOME": str(tmp_path)}
    subprocess.run([sys.executable, "-c", script], env=env, check=True)
