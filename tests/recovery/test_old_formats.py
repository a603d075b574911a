"""A backup and stores that an earlier shotrelay wrote still open, and still work."""

import shutil
from pathlib import Path

import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext

from shotrelay.catalog.models import SCHEMA, Base
from tests import CHECKOUT
from tests.fixtures.make import ITER, LHD, MOVED, REVISED, STORES, configure
from tests.support.world import read

pytestmark = pytest.mark.empty_catalog


@pytest.fixture(autouse=True, params=["format-1", "format-2"])
def stores(request, world, s3):
    shutil.copytree(CHECKOUT / "tests/fixtures" / request.param, world.root, dirs_exist_ok=True)
    configure(world, s3)


def assert_all_is_in_place(world):
    assert world.json("sync")["volumes"] == 0
    rows = world.json("status")["coverage"]
    assert {(r["source"], r["campaign"], r["site"]): r["verified_files"] for r in rows} == {
        **{("iter", "iter", site): 2 for site in STORES},
        **{("lhd", "26", site): 3 for site in STORES},
        ("lhd", "7", "volumes"): 1,
    }
    for key in (REVISED, MOVED):
        (file,) = world.json("locate", "lhd", "--key", key)["files"]
        assert Path(file["paths"]["files"]).read_bytes() == LHD[key]
        assert LHD[key] in Path(file["paths"]["volumes"]).read_bytes()


def test_an_old_backup_is_restored_and_agrees_with_its_stores(world, s3):
    world.run("catalog", "restore", world.root / "catalog.dump")

    with world.context() as ctx, ctx.catalog.transaction() as db:
        options = {"include_schemas": True, "version_table_schema": SCHEMA}
        assert compare_metadata(MigrationContext.configure(db, opts=options), Base.metadata) == []
    assert world.json("status")["problems"] == []
    assert_all_is_in_place(world)
    for site in STORES:
        assert world.json("audit", site, "--full")["unknown"] == []
    s3.client.put_object(Bucket=s3.bucket, Key=f"iter/{min(ITER)}", Body=b"revised")
    assert world.json("sync", "iter")["files"] == 1
    assert read(world.store("files", "iter")) == ITER | {min(ITER): b"revised"}


def test_a_catalog_is_rebuilt_from_old_stores(world):
    assert [rule["state"] for rule in world.json("catalog", "rebuild")["rules"]] == ["filled"]

    assert_all_is_in_place(world)


@pytest.mark.parametrize("site", STORES)
def test_get_reads_old_stores(world, site):
    for source, shot in (("lhd", 948601), ("iter", 105027)):
        world.run("get", source, "--shot", shot, "--site", site, "--into", world.root / "got")

    assert read(world.root / "got") == ITER | {k: v for k, v in LHD.items() if "-948601-" in k}
