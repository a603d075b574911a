"""PostgreSQL as other people run it: behind a pooler, with timeouts, and in other versions."""

import os
import time
from contextlib import contextmanager

import psycopg
import pytest

from shotrelay import programs
from shotrelay.embedded.process import Service, free_port, listens
from shotrelay.sources.directory import Directory
from tests.support.needs import need_program
from tests.support.world import World, shots, write


@contextmanager
def pgbouncer(world, *settings):
    server, port = psycopg.conninfo.conninfo_to_dict(world.settings["catalog"]), free_port()
    lines = ["[databases]", "catalog = " + " ".join(f"{k}={v}" for k, v in server.items())]
    lines += ["[pgbouncer]", "listen_addr = 127.0.0.1", f"listen_port = {port}"]
    lines += ["auth_type = any", "unix_socket_dir =", *settings]
    (ini := world.root / "pgbouncer.ini").write_text("\n".join(lines))
    # It refuses to be root, but must reach the server's private socket.
    user = ["unshare", "--user", "--map-user=1000"] if os.geteuid() == 0 else []
    argv = [*user, need_program("pgbouncer"), str(ini)]
    with Service("PgBouncer", argv, world.root / "pgbouncer.log") as pooler:
        pooler.wait_until(lambda: listens(port))
        world.settings["catalog"] = f"postgresql://shotrelay@127.0.0.1:{port}/catalog"
        yield


@pytest.mark.slow
@pytest.mark.parametrize("round_robin", [0, 1])
def test_a_pooler_in_transaction_mode_is_refused_at_once(world, round_robin):
    world.site("here")
    world.directory("here", ["here"], shots([1]))
    with pgbouncer(world, "pool_mode = transaction", f"server_round_robin = {round_robin}"):
        url = world.settings["catalog"]
        with psycopg.connect(url) as one, psycopg.connect(url) as other:
            one.execute("SELECT 1"), other.execute("SELECT 1")

        assert "pool_mode = session" in " ".join(world.run("sync", status=1).err.split())


@pytest.mark.slow
def test_a_pooler_in_session_mode_works(world):
    world.site("here")
    source = world.directory("here", ["here"], shots([1]))
    with pgbouncer(world, "pool_mode = session"):
        world.run("sync")
        write(source, shots([2]))

        assert world.json("sync")["files"] == 2


@pytest.mark.parametrize("timeout", ["idle_in_transaction_session", "idle_session", "transaction"])
def test_a_slow_scan_outlasts_the_servers_timeouts(world, monkeypatch, timeout):
    world.site("here")
    world.directory("here", ["here"], shots([1]))
    (name,) = world.sql("SELECT current_database()")[0]
    world.sql(f"ALTER DATABASE {name} SET {timeout}_timeout = '300ms'")
    listing = Directory.listing

    def slowly(*args):
        time.sleep(0.5)
        yield from listing(*args)

    monkeypatch.setattr(Directory, "listing", slowly)
    monkeypatch.setattr(
        "shotrelay.steps.scan.ingest.Ingest.remarks", lambda _: time.sleep(0.5) or ()
    )

    assert world.json("sync")["files"] == 2


def test_a_package_without_our_postgresql_names_the_versions(tmp_path, monkeypatch):
    (tmp_path / "package/pginstall19").mkdir(parents=True)
    monkeypatch.setattr(programs, "_package", lambda _: tmp_path / "package")

    said = " ".join(World(tmp_path).run("status", status=1).err.split())

    assert "needs PostgreSQL 18" in said and "has 19" in said


def test_a_catalog_of_another_postgresql_names_the_versions(tmp_path):
    write(tmp_path, {"state/postgres/data/PG_VERSION": b"16\n"})

    said = " ".join(World(tmp_path).run("status", status=1).err.split())

    assert "made by PostgreSQL 16, and this shotrelay has 18" in said
