"""Each admitted replica is one run of `<source>_deliver`.

The Task SDK's public ways to start a run or skip a task both end the task that asks, so this
module, and no other, speaks to the task's supervisor directly.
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
    """Every step calls this as it ends, so the next volume never waits for a poll."""
    with ctx.catalog.transaction() as db:
        admitted = admission.admit(db, admission.of_sources(ctx.config.sources))
    for replica in admitted:
        _start(replica)


def restart_abandoned(ctx: Context, task: TaskContext) -> None:
    """Start the runs that a dying task admitted, and give up where a run was stopped."""
    with ctx.catalog.transaction() as db:
        unattended = admission.unattended(
            db, admission.of_sources(ctx.config.sources), _UNATTENDED_SECONDS
        )
    for replica in unattended:
        if not _start(replica) and _has_ended(task, replica):
            release(ctx, replica.id)


def check_deliver_dag(task: TaskContext, source: str, live: bool) -> None:
    """Without it, a site's own DAG would wait for ever, and not say for what."""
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
        _ask(comms.SkipDownstreamTasks(tasks=list(task_ids)))


def _start(replica: QueuedReplica) -> bool:
    """False if its run exists already."""
    request = comms.TriggerDagRun(
        dag_id=deliver_dag_id(replica.source, replica.work.is_urgent),
        run_id=run_id(replica.volume, replica.site),
        conf={"replica": replica.id},
    )
    try:
        if isinstance(_ask(request), comms.ErrorResponse):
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


def _ask(request: Any) -> Any:
    return task_runner.SUPERVISOR_COMMS.send(request)
