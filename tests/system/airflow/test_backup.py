"""The backup DAG on a real scheduler."""

import pytest

from tests.support.deployment import ENDED
from tests.support.world import World, eventually

pytestmark = [pytest.mark.slow, pytest.mark.empty_catalog]


def configure(world, s3):
    world.settings["backup"] = {"directory": "kept", "keep": 1, "schedule": "0 3 * * *"}


def test_the_nightly_backup_can_be_restored_and_replaces_the_oldest(
    deployment, tmp_path, catalog_url
):
    deployment.world.run("rules")
    kept = deployment.world.root / "kept"
    kept.mkdir(exist_ok=True)
    (kept / "catalog-20200101T000000.000Z.dump").touch()

    run = deployment.trigger("shotrelay_backup")
    eventually(lambda: set(deployment.runs("shotrelay_backup").values()) <= set(ENDED), 300, 1)

    assert deployment.runs("shotrelay_backup")[run] == "success"
    assert (
        deployment.airflow.api("GET", "/dags/shotrelay_backup")["timetable_summary"] == "0 3 * * *"
    )
    (backup,) = kept.iterdir()
    elsewhere = World(tmp_path, catalog_url)
    elsewhere.run("catalog", "restore", backup)
    assert elsewhere.sql("SELECT 1 FROM site WHERE name = 'tokyo'") == [(1,)]
