"""Backing up, restoring and upgrading the catalog."""

import stat
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import psycopg
import pytest

from shotrelay import programs
from shotrelay.catalog import Catalog, database
from shotrelay.errors import ShotrelayError
from shotrelay.steps.plan.plan import plan
from shotrelay.steps.scan.scan import scan
from tests.support.loss import lose_catalog
from tests.support.world import World, assert_same_tree, eventually, shots, write

pytestmark = pytest.mark.empty_catalog

ODD = {"tab\there": b"1", "\\.": b"2", "line\n\\.\nbreak": b"3", "\udcff": b"4"}
EVERYTHING = "SELECT r::text, m::text FROM revision r JOIN member m ON revision_id = id ORDER BY 1"


@pytest.fixture
def source(world):
    world.site("here")
    root = world.directory("here", ["here"], shots([1, 2]) | ODD)
    world.run("sync")
    return root


def back_up(world, *flags):
    return Path(world.json("catalog", "backup", *flags)["path"])


def wrapper(world, code):
    """A pg_dump that runs `code` first."""
    path, real = world.root / "pg_dump", str(programs.postgres("pg_dump"))
    path.write_text(f"#!{sys.executable}\nimport os, sys\n{code}\nos.execv({real!r}, sys.argv)\n")
    path.chmod(0o700)
    world.settings["backup"] = {"pg_dump": str(path)}


def test_a_restored_catalog_goes_on_where_its_backup_was_made(world, source, postgres):
    def state():
        status = world.json("status")
        del status["stores"]  # They have the disk's free space.
        return world.sql(EVERYTHING), status

    before = state()
    backup = back_up(world)
    assert [stat.S_IMODE(path.stat().st_mode) for path in (backup, backup.parent)] == [0o600, 0o700]
    lose_catalog(world, postgres)
    world.run("status", status=1)

    world.run("catalog", "restore", backup)

    assert state() == before
    write(source, shots([3]))
    assert world.json("sync")["files"] == 2


@pytest.mark.slow
def test_the_embedded_catalog_is_backed_up_and_restored(tmp_path):
    world = World(tmp_path)
    world.site("here")
    world.directory("here", ["here"], shots([1]))
    world.settings["backup"] = {"directory": "kept"}
    world.run("sync")
    backup = back_up(world)
    (tmp_path / "state").rename(tmp_path / "lost")

    world.run("catalog", "restore", backup)

    assert backup.parent == tmp_path / "kept"
    assert world.json("status")["coverage"][0]["verified_files"] == 2


@pytest.mark.slow
def test_pg_restore_reads_a_backup(world, source, postgres):
    backup = back_up(world, "--to", world.root / "named.dump")
    assert back_up(world, "--to", f"{world.root}/new/").parent == world.root / "new"
    assert "never overwritten" in world.run("catalog", "backup", "--to", backup, status=2).err
    lose_catalog(world, postgres)

    argv = [programs.postgres("pg_restore"), "--dbname", world.settings["catalog"], backup]
    subprocess.run(argv, check=True)

    assert world.json("sync")["files"] == 0


@pytest.mark.slow
def test_a_restore_replaces_content_only_on_request_and_only_with_a_whole_backup(world, source):
    write(source, shots([3]))
    with world.context() as ctx:
        scan(ctx, "lhd")
        plan(ctx, "lhd")
    backup = back_up(world)
    world.run("sync")
    before, whole = world.sql(EVERYTHING), backup.read_bytes()

    assert "--replace" in world.run("catalog", "restore", backup, status=2).err
    for content in (b"", b"SELECT 1;", whole[:-30], whole[:-1500]):
        (world.root / "bad").write_bytes(content)
        result = world.run("catalog", "restore", world.root / "bad", "--replace", status=1)
        assert "is not a complete backup" in result.err
    assert world.sql(EVERYTHING) == before

    saved = world.json("catalog", "restore", backup, "--replace")["backup"]

    assert world.sql("SELECT count(*) FROM replica WHERE finished_at IS NULL") == [(0,)]
    assert "catalog rebuild" in world.run("status", status=1).out
    world.run("catalog", "rebuild")
    world.run("sync")
    assert_same_tree(source, world.store("here"))
    world.run("catalog", "restore", saved, "--replace")
    assert world.sql(EVERYTHING) == before


def test_old_backups_go_but_for_a_much_larger_one_and_other_files(world):
    world.settings["backup"] = {"keep": 2}
    first = back_up(world)
    large = first.with_name("catalog-20200101T000000.000Z.dump")
    other = first.with_name("catalog-20200101T000000.000Z-before-upgrade.dump")
    large.write_bytes(first.read_bytes() * 3)
    other.touch()

    later = [back_up(world), back_up(world)]

    assert set(first.parent.iterdir()) == {large, other, *later}


@pytest.mark.slow
def test_a_backup_that_fails_leaves_nothing_and_removes_nothing(world):
    good = back_up(world)
    wrapper(world, "print('half'); sys.exit('pg_dump: error: disk full')")
    world.settings["backup"]["keep"] = 1

    (line,) = world.run("catalog", "backup", status=1).err.splitlines()

    assert "disk full" in line
    assert list(good.parent.iterdir()) == [good]


@pytest.mark.slow
def test_the_password_reaches_pg_dump_but_not_its_arguments(world):
    world.settings["catalog"] = world.settings["catalog"].replace("@", ":hunter%402@")
    seen = world.root / "seen"
    wrapper(
        world,
        f"print(os.environ['PGPASSWORD'], sys.argv, file=open({str(seen)!r}, 'w'), flush=True)",
    )

    back_up(world)

    password, argv = seen.read_text().split(" ", 1)
    assert (password, "hunter" in argv) == ("hunter@2", False)


@pytest.fixture
def old(world):
    """A catalog at the first version, with one verified file and one problem."""
    world.site("here", spool_size="1MiB", direct=False)
    world.directory("here", ["here"], {"big": bytes(2_000_000)}, layout="plain")
    with closing(Catalog(world.settings["catalog"])) as catalog, catalog.migrating() as db:
        database.migrate(db, "0001")
    with psycopg.connect(world.settings["catalog"]) as db:
        db.execute(Path(__file__).with_name("catalog_0001.sql").read_text())


def test_an_older_catalog_asks_for_an_upgrade_which_backs_it_up_and_keeps_its_content(
    world, old, postgres
):
    (line,) = world.run("status", status=1).err.splitlines()
    assert "shotrelay catalog upgrade" in line

    done = world.json("catalog", "upgrade")

    assert (done["from"], done["to"]) == ("0001", database.newest_version())
    status = world.json("status", status=1)
    assert [(row["verified_files"], row["wanted_files"]) for row in status["coverage"]] == [(1, 2)]
    assert world.json("locate", "lhd", "--key", "good")["files"][0]["sites"] == ["here"]
    (problem,) = status["problems"]
    world.run("problems", "acknowledge", problem["handle"], "--reason", "old", "--until", "1d")
    world.run("status")
    assert world.json("catalog", "upgrade")["backup"] is None
    lose_catalog(world, postgres)
    assert world.json("catalog", "restore", done["backup"])["from"] == "0001"
    assert world.json("status", status=1)["coverage"] == status["coverage"]


@pytest.mark.slow
def test_an_upgrade_gives_way_to_work_that_is_under_way(world, old):
    url = world.settings["catalog"]
    waiting = (
        "SELECT 1 FROM pg_stat_activity WHERE query LIKE 'LOCK TABLE%' AND wait_event_type = 'Lock'"
    )
    with psycopg.connect(url, autocommit=True) as watcher, psycopg.connect(url) as work:
        work.execute("UPDATE shotrelay.problem SET mendable = true")
        upgrades = [world.start("catalog", "upgrade") for _ in range(2)]
        eventually(lambda: watcher.execute(waiting).fetchone())
        for table in ("source", "site", "rule", "plan", "revision"):
            work.execute(f"LOCK shotrelay.{table} IN ROW EXCLUSIVE MODE")

    said = sorted(process.communicate()[0].split()[0] for process in upgrades)

    assert said == ["The", "Upgraded"]
    assert world.sql("SELECT mendable FROM problem") == [(True,)]


@pytest.mark.slow
def test_an_upgrade_changes_nothing_unless_the_backup_is_made(world, old):
    world.settings["backup"] = {"directory": str(world.path / "below a file")}

    assert "backup.directory" in world.run("catalog", "upgrade", status=1).err
    assert "version 0001" in world.run("status", status=1).err


@pytest.mark.slow
def test_a_newer_catalog_is_refused_even_by_a_process_that_was_running(world):
    with world.context() as ctx:
        world.sql("UPDATE alembic_version SET version_num = '9999'")
        with pytest.raises(ShotrelayError, match="install the newer"), ctx.catalog.transaction():
            pass

    assert "install the newer" in world.run("catalog", "upgrade", status=1).err
