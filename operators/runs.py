"""Starts one run of `<source>_deliver` for each admitted replica.

The Task SDK's public ways to start a run or to skip a task both end the calling task. So `_send`
uses the private channel to the task's supervisor, for these two requests only.
"""

from collections.abc import Sequence
from http import HTTPStatus
from typing import Any

from airflow.sdk import Context as TaskContext
from airflow.sdk.exceptions import AirflowRuntimeError
from airflow.sdk.execution_time import comms, task_runner

from shotrelay.catalog.delivery import admission
from shotrelay.catalog.delivery.admission import QueuedReplica
from shotrelay.errors import TemporaryError
from shotrelay.operators import urls
from shotrelay.steps.context import Context, log
from shotrelay.steps.deliver.release import release

_UNATTENDED_SECONDS = 15


def deliver_dag_id(source: str, live: bool = False) -> str:
    """Live deliveries have their own DAG, since a pool is given to a task and not to a run."""
    return f"{source}_live_deliver" if live else f"{source}_deliver"


def run_id(volume: str, site: str) -> str:
    return f"{volume}_at_{site}"


def run_url(source: str, volume: str, site: str, live: bool = False) -> str:
    return urls.base() + urls.run_path(deliver_dag_id(source, live), run_id(volume, site))


def start_admitted(ctx: Context) -> None:
    """Admits what may start, and starts its runs. Every step calls this, so no volume waits."""
    with ctx.catalog.transaction() as db:
        admitted = admission.admit(db, admission.of_sources(ctx.config.sources))
    for replica in admitted:
        _start(replica)


def restart_abandoned(ctx: Context, task: TaskContext) -> None:
    """Starts the runs that a dying task admitted, and releases replicas whose run was stopped."""
    with ctx.catalog.transaction() as db:
        unattended = admission.unattended(
            db, admission.of_sources(ctx.config.sources), _UNATTENDED_SECONDS
        )
    for replica in unattended:
        if not _start(replica) and _has_ended(task, replica):
            release(ctx, replica.id)


def check_deliver_dag(task: TaskContext, source: str, live: bool) -> None:
    """Reports a missing or paused deliver DAG, for which the caller would wait for ever."""
    dag_id = deliver_dag_id(source, live)
    try:
        if task["ti"].get_dag(dag_id).is_paused:
            log.warning("The DAG %s is paused, so nothing is delivered: unpause it", dag_id)
    except AirflowRuntimeError as error:
        if (error.error.detail or {}).get("status_code") == HTTPStatus.NOT_FOUND:
            raise TemporaryError(
                f"Airflow has no DAG {dag_id}: add shotrelay's DAG bundle, with this configuration"
            ) from None


def skip(task_ids: Sequence[str]) -> None:
    if task_ids:
        _send(comms.SkipDownstreamTasks(tasks=list(task_ids)))


def _start(replica: QueuedReplica) -> bool:
    """Starts the replica's run. Returns False if the run exists already."""
    request = comms.TriggerDagRun(
        dag_id=deliver_dag_id(replica.source, replica.work.is_urgent),
        run_id=run_id(replica.volume, replica.site),
        conf={"replica": replica.id},
    )
    try:
        if isinstance(_send(request), comms.ErrorResponse):
            return False
        log.info("Started %s at %s", replica.volume, replica.site)
    except AirflowRuntimeError as error:
        log.warning("Couldn't start a run of %s, and will try again: %s", request.dag_id, error)
    return True


def _has_ended(task: TaskContext, replica: QueuedReplica) -> bool:
    run = (
        deliver_dag_id(replica.source, replica.work.is_urgent),
        run_id(replica.volume, replica.site),
    )
    return task["ti"].get_dagrun_state(*run) in ("success", "failed")


def _send(request: Any) -> Any:
    return task_runner.SUPERVISOR_COMMS.send(request)
