"""The bundle beside a site's own DAGs, which use the operators and the assets."""

import psutil
import pytest

from tests.support.pulses import MARKER, mark, pulse
from tests.support.world import assert_same_tree, eventually, read, shots, write

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1800)]
PRODUCER, CONSUMER = "shotrelay_example_end_of_day", "shotrelay_example_new_shots"


def configure(world, s3):
    keys = {"layout": "imas", "live": True, "marker": MARKER, "schedule": "manual"}
    world.directory("tokyo", ["rec"], name="iter", **keys)


def returned(cluster, dag, task):
    query = "SELECT value FROM xcom WHERE dag_id = %s AND task_id = %s AND key = 'return_value'"
    return sorted(value for (value,) in cluster.sql(query, dag, task))


def test_the_example_runs_from_the_sites_own_folder_and_live_work_finds_its_pool(cluster):
    world, api, files = cluster.world, cluster.airflow.api, shots([7, 8])
    for key, content in files.items():
        cluster.s3.client.put_object(Bucket=cluster.s3.bucket, Key=key, Body=content)

    def bundles():
        found = {dag["dag_id"]: dag["bundle_name"] for dag in api("GET", "/dags")["dags"]}
        return {PRODUCER, CONSUMER, "shotrelay_backup"} <= found.keys() and found

    found = eventually(bundles, 600, every=1)
    assert {dag for dag, bundle in found.items() if bundle != "shotrelay"} == {PRODUCER, CONSUMER}
    assert found[PRODUCER] == "dags-folder"
    for dag in (PRODUCER, CONSUMER):
        api("PATCH", f"/dags/{dag}", json={"is_paused": False})
    (exported,) = api("GET", "/assets", params={"name_pattern": "lhd_exported"})["assets"]

    with cluster.working("one"):
        api("POST", "/assets/events", json={"asset_id": exported["id"]})
        write(world.root / "iter-source", pulse(7))
        mark(world.root / "iter-source", 7)
        for dag in (PRODUCER, CONSUMER, "iter_live"):
            run = min(eventually(lambda dag=dag: cluster.runs(dag), 600, every=1))
            assert cluster.ended(dag, run) == "success", cluster.states(dag, run)
        assert cluster.finish("iter", run, "live") == "success"

        started = [*cluster.airflow.services.values(), cluster.workers["one"].service]
        parents = [psutil.Process(service.process.pid) for service in started]
        pids = {p.pid for parent in parents for p in (parent, *parent.children(recursive=True))}
        listening = [c for c in psutil.net_connections() if c.status == "LISTEN" and c.pid in pids]
        assert {connection.laddr.ip for connection in listening} == {"127.0.0.1"}

    assert read(world.store("rec")) == files
    assert returned(cluster, PRODUCER, "announce") == ["Today's data is safe: 4 files, 8,000 bytes"]
    assert returned(cluster, CONSUMER, "analyse") == [
        f"Shot {shot} is ready in the store at rec" for shot in (7, 8)
    ]
    assert_same_tree(world.root / "iter-source", world.store("rec", "iter"))
    assert api("GET", "/importErrors")["import_errors"] == []
    assert [plugin["name"] for plugin in api("GET", "/plugins")["plugins"]].count("shotrelay") == 1
