"""What Airflow learns from the installed package, and how its services find the configuration."""

import uuid

import pytest

from tests.operators.in_airflow import found_by, in_airflow
from tests.support.world import World

_METADATA = """
import importlib, inspect, pkgutil
from airflow.dag_processing.bundles.base import BaseDagBundle
from airflow.plugins_manager import AirflowPlugin
from airflow.providers_manager import ProvidersManager
from airflow.sdk import Asset, BaseOperator
from airflow.triggers.base import BaseTrigger

manager = ProvidersManager()
info = manager.providers["shotrelay"].data
kinds = {"operators": BaseOperator, "triggers": BaseTrigger, "bundles": BaseDagBundle}
found = {"declared": {kind: sorted(info[kind][0]["python-modules"]) for kind in kinds}}
modules = [
    importlib.import_module(module.name)
    for package in ("shotrelay.operators", "shotrelay.provider")
    for module in pkgutil.iter_modules(importlib.import_module(package).__path__, f"{package}.")
]
found["real"] = {
    kind: sorted({
        module.__name__
        for module in modules
        for _, one in inspect.getmembers(module, inspect.isclass)
        if issubclass(one, base) and one.__module__ == module.__name__
    } - {"shotrelay.operators.base"})
    for kind, base in kinds.items()
}
found["plugins"] = [one.name for one in manager.plugins if one.provider_name == "shotrelay"]
found["made"] = manager.asset_factories["shotrelay"](site="rec", source="lhd").uri
found["uris"] = []
for uri in ("rec/lhd/", "rec", "rec/lhd/26", "/lhd", "rec/lhd?shot=7"):
    try:
        found["uris"].append(Asset(f"shotrelay://{uri}").uri)
    except ValueError as error:
        found["uris"].append(str(error).rpartition(": ")[2])
"""
_PARSED = """
from airflow.dag_processing.dagbag import DagBag
from shotrelay.provider.bundle import ShotrelayBundle

bag = DagBag(ShotrelayBundle(name="shotrelay").path)
found = {
    "errors": sorted({error.strip().splitlines()[-1] for error in bag.import_errors.values()}),
    "dags": sorted(bag.dags),
    "inherited": sorted(
        dag.dag_id
        for dag in bag.dags.values()
        if dag.catchup
        or dag.max_consecutive_failed_dag_runs
        or any(task.execution_timeout for task in dag.tasks)
    ),
}
"""
_PAGE = """
from shotrelay.plugins import connection

with connection.catalog().transaction() as db:
    found = db.exec_driver_sql("SELECT current_database()").scalar()
"""


@pytest.mark.slow
def test_airflow_lists_the_provider_whose_metadata_names_what_is_there(tmp_path):
    listed = in_airflow(tmp_path, "-m", "airflow", "providers", "list", "--output", "plain")
    found = found_by(_METADATA, tmp_path)

    assert "shotrelay" in [line.partition(" ")[0] for line in listed.splitlines()]
    assert found["declared"] == found["real"]
    assert (found["plugins"], found["made"]) == (["shotrelay"], "shotrelay://rec/lhd")
    assert found["uris"] == ["shotrelay://rec/lhd", *["write shotrelay://<site>/<source>"] * 4]


@pytest.mark.slow
def test_the_page_finds_the_configuration_in_airflows_home(tmp_path, postgres):
    postgres.create_database(name := f"test_{uuid.uuid4().hex}")
    World(tmp_path, postgres.url(name)).save()

    assert found_by(_PAGE, tmp_path) == name


@pytest.fixture
def home(tmp_path):
    """Airflow's, with a configuration that any executor can run. Parsing connects to nothing."""
    world = World(tmp_path, "postgresql://127.0.0.1:1/catalog")
    world.site("rec", ssh_conn_id="rec")
    world.directory("rec", ["rec"])
    world.save()
    return world


def test_the_bundle_has_no_example_and_inherits_no_default_that_would_stop_it(home):
    found = found_by(
        _PARSED,
        home.root,
        CORE__EXECUTOR="CeleryExecutor",
        SCHEDULER__CATCHUP_BY_DEFAULT="True",
        CORE__DEFAULT_TASK_EXECUTION_TIMEOUT="3600",
        CORE__MAX_CONSECUTIVE_FAILED_DAG_RUNS_PER_DAG="3",
    )

    assert (found["errors"], found["inherited"]) == ([], [])
    assert found["dags"] == [
        *("lhd_backfill", "lhd_deliver", "lhd_evict", "lhd_move", "lhd_prune", "lhd_restore"),
        *("lhd_sync", "shotrelay_audit", "shotrelay_backup", "shotrelay_monitor"),
    ]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("executor", "without", "mend"),
    [
        ("LocalExecutor", "file", "put the configuration there, or set SHOTRELAY_CONFIG"),
        ("CeleryExecutor", "catalog", "set catalog or SHOTRELAY_CATALOG"),
        ("CeleryExecutor,LocalExecutor", "login", "sites.rec: with CeleryExecutor this site"),
        ("LocalExecutor,CeleryExecutor", "login", None),
    ],
)
def test_a_configuration_that_the_workers_cannot_use_is_one_line(home, executor, without, mend):
    if without == "catalog":
        del home.settings["catalog"]
    if without == "login":
        del home.settings["sites"]["rec"]["ssh_conn_id"]
    home.save()
    if without == "file":
        home.path.unlink()

    found = found_by(_PARSED, home.root, CORE__EXECUTOR=executor)

    assert [mend in line and str(home.path) in line for line in found["errors"]] == [True] * bool(
        mend
    )
    assert bool(found["dags"]) == (mend is None)
