"""An upgrade in the middle of a backfill, in the worst order, while Airflow keeps running."""

import psycopg
import pytest

from shotrelay.catalog import database
from tests.support import release
from tests.support.world import eventually, read, shots

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1800)]
MB = 10**6
FILES = shots(range(3), size=5 * MB)


def configure(world, s3):
    world.directory("tokyo", [], FILES, name="past", schedule="manual", volume_size="11MB")


@pytest.fixture
def newer(cluster, tmp_path):
    yield release.advance(release.copy(tmp_path))
    # For the other tests.
    with psycopg.connect(cluster.world.settings["catalog"]) as db:
        back = "UPDATE shotrelay.alembic_version SET version_num = %s WHERE version_num = %s"
        if db.execute(back, [database.newest_version(), release.VERSION]).rowcount:
            db.execute(release.RENAME.format(release.NEW, release.OLD))


def test_tasks_wait_for_the_rest_of_an_upgrade_and_the_backfill_ends_green(cluster, newer):
    world, before = cluster.world, cluster.wire.forth

    def in_state(*states):
        query = (
            "SELECT task_id, run_id FROM task_instance WHERE dag_id ~ '^past_' AND state = ANY(%s)"
        )
        return dict(cluster.sql(query, list(states)))

    with cluster.working("early", release=newer):
        run = cluster.trigger("past_backfill", to=["rec"])
        eventually(lambda: "scan" in in_state("up_for_reschedule"), 600, every=1)
    assert "run `shotrelay catalog upgrade`" in cluster.log("past_backfill", run, "scan")

    with cluster.working("old"):
        eventually(lambda: "deliver" in in_state("deferred"), 600)
        eventually(lambda: cluster.wire.forth > before + 2 * MB, 600)
        release.run(newer, world, "catalog", "upgrade")
        stopped = eventually(lambda: in_state("up_for_reschedule").get("transfer"), 600, every=1)
        eventually(lambda: not in_state("running"), 600, every=0.5)
    assert "install the newer shotrelay" in cluster.log("past_deliver", stopped, "transfer")
    assert cluster.wire.forth < before + 30 * MB

    # The triggerer stays behind.
    with cluster.working("new", release=newer):
        assert cluster.finish("past", run, "backfill") == "success"

    assert cluster.runs("past_backfill") == {run: "success"}
    assert list(cluster.runs("past_deliver").values()) == ["success"] * 6
    assert cluster.tasks("past_deliver", stopped)["transfer"]["try_number"] == 1
    assert read(world.store("rec", "past")) == FILES
    assert 30 * MB < cluster.wire.forth - before < 33 * MB
    assert world.spooled() == []
    release.run(newer, world, "status", "past")
