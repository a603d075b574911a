"""The catalog's schema, admission and leases, and the embedded server."""

import os
import shutil
import signal

import psutil
import pytest
import sqlalchemy as sa
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext

from shotrelay.catalog import Catalog
from shotrelay.catalog.delivery import admission, leases, replicas
from shotrelay.catalog.models import SCHEMA, Base
from shotrelay.catalog.totals import coverage
from shotrelay.domain.selection import Selection
from shotrelay.embedded.postgres import Postgres
from shotrelay.errors import FencedError, ShotrelayError
from shotrelay.steps.deliver.lease import leased
from shotrelay.steps.deliver.pack import pack
from shotrelay.steps.deliver.publish import publish
from shotrelay.steps.deliver.release import release
from shotrelay.steps.plan.plan import plan
from shotrelay.steps.scan.scan import scan
from tests.support.world import eventually, read, shots, write


def planned(ctx, source="lhd"):
    scan(ctx, source)
    return plan(ctx, source)


def admit(ctx):
    with ctx.catalog.transaction() as db:
        return admission.admit(db, sa.true())


@pytest.mark.empty_catalog
def test_the_migrations_build_the_declared_schema(world):
    with world.context() as ctx, ctx.catalog.transaction() as db:
        options = {"include_schemas": True, "version_table_schema": SCHEMA}
        assert compare_metadata(MigrationContext.configure(db, opts=options), Base.metadata) == []


def test_a_catalog_from_the_future_is_refused(world):
    world.sql("UPDATE alembic_version SET version_num = '9999'")

    assert "version 9999" in world.run("status", status=1).err


def test_a_wrong_catalog_url_gets_one_line_without_its_password(world, postgres):
    world.settings["catalog"] = postgres.url("nothing").replace("@", ":hunter2@")

    (line,) = world.run("status", status=1).err.splitlines()

    assert '"nothing" does not exist' in line
    assert "hunter2" not in line


def test_an_unchanged_rescan_rewrites_no_row(world):
    world.site("here")
    world.directory("here", ["here"], shots(range(20)))
    world.run("sync")
    rows = "SELECT ctid::text, xmin::text FROM revision ORDER BY id"
    before = world.sql(rows)

    world.run("sync")

    assert world.sql(rows) == before


def test_running_totals_equal_a_fresh_count(world):
    world.site("here")
    source = world.directory("here", ["here"], shots(range(9)), volume_size="10kB")
    world.run("sync")
    write(source, shots(range(5, 12), size=10, seed=1))
    world.run("sync", "--yes")
    running = world.json("status")["coverage"]
    with world.context() as ctx, ctx.catalog.transaction() as db:
        coverage.outdate(db, "lhd", Selection())

    assert world.json("status")["coverage"] == running
    assert (running[0]["verified_files"], running[0]["verified_bytes"]) == (24, 20_140)


def test_volumes_overlap_but_never_overdraw_a_spool(world):
    world.site("tokyo", store=False)
    world.site("rec", spool_size="1MiB")
    world.link("tokyo", "rec")
    world.directory("tokyo", ["rec"], shots(range(20), size=100_000))
    with world.context() as ctx:
        planned(ctx)
        started = []
        while making := [replica for replica in admit(ctx) if replica.site == "tokyo"]:
            assert len(making) <= admission.MAKING
            for replica in making:
                pack(ctx, replica.id)
            started += making

    assert 3 <= len(started) < 6
    assert [replica.volume for replica in started] == sorted(r.volume for r in started)
    assert world.sql("SELECT sum(reserved_bytes) FROM replica WHERE site = 'rec'")[0][0] <= 2**20


@pytest.mark.slow
def test_sources_that_cross_in_full_spools_do_not_deadlock(world):
    for site, other in (("east", "west"), ("west", "east")):
        world.site(site, spool_size="1MiB")
        world.link(site, other)
        world.directory(site, [other], shots(range(3), size=700_000), name=site)

    assert world.json("sync")["files"] == 12


def test_a_holder_that_comes_back_is_refused(world):
    world.site("here")
    world.directory("here", ["here"], {"a": b"a"})
    with world.context() as ctx:
        planned(ctx)
        (replica,) = admit(ctx)
        with ctx.catalog.transaction() as db:
            old = leases.take(db, replica.id, "first")
            assert leases.take(db, replica.id, "second") is None
        world.sql("UPDATE replica SET lease_until = now()")
        assert pack(ctx, replica.id)

        with pytest.raises(FencedError), ctx.catalog.transaction() as db:
            replicas.record_verified(db, old, replicas.get(db, replica.id), {}, {})

    assert world.json("status", status=1)["coverage"][0]["verified_files"] == 0


def test_losing_the_lease_stops_the_work(world):
    world.site("here")
    world.directory("here", ["here"], {"a": b"a"})
    with world.context() as ctx:
        planned(ctx)
        with leased(ctx, admit(ctx)[0].id) as (held, _, _), pytest.raises(FencedError):
            world.sql("UPDATE replica SET lease = lease + 1")
            held.cancel.sleep(60)


def test_steps_are_idempotent_and_keep_their_order(world):
    world.site("here")
    world.directory("here", ["here"], {"a": b"a"})
    with world.context() as ctx:
        planned(ctx)
        (replica,) = admit(ctx)
        with pytest.raises(ShotrelayError, match="has not arrived"):
            publish(ctx, replica.id)

        done = [step(ctx, replica.id) for step in (pack, pack, publish, publish, pack)]
        release(ctx, replica.id)
        release(ctx, replica.id)

    assert done == [True, False, True, False, False]
    assert world.json("status")["coverage"][0]["verified_files"] == 1


def test_an_old_revision_that_arrives_late_does_not_replace_the_new(world):
    world.site("here")
    source = world.directory("here", ["here"], {"a": b"old"})
    with world.context() as ctx:
        planned(ctx)
        (old,) = admit(ctx)
        pack(ctx, old.id)
        write(source, {"a": b"new"})
        planned(ctx)
        (new,) = admit(ctx)
        pack(ctx, new.id)

        publish(ctx, new.id)
        publish(ctx, old.id)

    assert read(world.store("here")) == {"a": b"new"}
    assert world.json("status")["coverage"][0]["verified_files"] == 1


def test_a_wiped_spool_costs_one_more_volume(world):
    world.site("here")
    world.directory("here", ["here"], {"a": b"a"})
    with world.context() as ctx:
        planned(ctx)
        (replica,) = admit(ctx)
        pack(ctx, replica.id)
    shutil.rmtree(world.spool("here"))

    assert world.json("sync")["files"] == 1
    assert world.sql("SELECT state FROM replica ORDER BY id") == [("failed",), ("verified",)]


def postmaster(state):
    return psutil.Process(int((state / "postgres/data/postmaster.pid").read_text().split()[0]))


def test_the_embedded_server_is_private_and_lasts_as_long_as_its_users(tmp_path):
    state = tmp_path / ("it's a long path " * 8)
    with Postgres(state) as first:
        with Postgres(state):
            server = postmaster(state)
        catalog = Catalog(first.url())
        with catalog.transaction() as db:
            sockets = db.scalar(sa.text("SHOW unix_socket_directories")).strip('"')
        catalog.close()
        assert server.net_connections("inet") == []
        assert os.stat(sockets).st_mode & 0o077 == 0

    assert not (state / "postgres/data/postmaster.pid").exists()
    assert not os.path.exists(sockets)


@pytest.mark.slow
def test_the_embedded_server_comes_back_after_a_kill(world):
    del world.settings["catalog"]
    world.site("here")
    world.directory("here", ["here"], {"a": b"a"})
    with world.context() as ctx:
        planned(ctx)
        server = postmaster(world.root / "state")
        children = server.children()
        server.send_signal(signal.SIGKILL)
        eventually(lambda: not any(child.is_running() for child in children))

        assert len(admit(ctx)) == 1
