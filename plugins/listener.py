"""Stops a backfill, move or restore when a person marks its run as failed.

Every process of Airflow loads this module, so it imports the rest only when that happens.
"""

from typing import Any

from airflow.listeners import hookimpl

_STOPPABLE = ("_backfill", "_move", "_restore")


@hookimpl
def on_dag_run_failed(dag_run: Any, msg: str) -> None:
    # The scheduler calls this too, for a run that has failed by itself. That one is tried again.
    if not (dag_run.dag_id.endswith(_STOPPABLE) and "manually" in msg):
        return
    from shotrelay.catalog.plan import runs
    from shotrelay.plugins import airflow_state, connection

    payloads = ((event.extra or {}).get("payload") for event in dag_run.consumed_asset_events)
    rules = [int(one["rule"]) for one in payloads if isinstance(one, dict) and "rule" in one]
    person = airflow_state.who_marked(dag_run.dag_id, dag_run.run_id)
    with connection.catalog().transaction() as db:
        runs.stop(db, f"{dag_run.dag_id}/{dag_run.run_id}", rules, person)
    connection.recount(dag_run.dag_id.rpartition("_")[0])
