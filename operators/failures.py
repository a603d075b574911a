"""Notifies people when a task or a run has failed and will not be retried."""

from collections.abc import Callable
from contextlib import suppress
from datetime import UTC, datetime
from typing import TypeVar

from airflow.sdk import Context as TaskContext

from shotrelay import text
from shotrelay.cancel import in_background
from shotrelay.catalog import Connection
from shotrelay.catalog.delivery import replicas
from shotrelay.catalog.problems import acknowledgements, notifications
from shotrelay.config import Config, load
from shotrelay.embedded.catalog import open_catalog
from shotrelay.errors import ShotrelayError
from shotrelay.monitoring.messages import Message, claim_on_this_machine
from shotrelay.operators import notifiers, urls
from shotrelay.provider.configuration import find
from shotrelay.steps.context import log

# Airflow ends a task's process 20 s after the task has failed.
_CATALOG_SECONDS = 4
_SENDING_SECONDS = 10
# The DAG processor allows 50 s, and is slow to look its first connection up.
_SENDING_SECONDS_IN_PROCESSOR = 40

T = TypeVar("T")


def notify_failure(task: TaskContext) -> None:
    """A task's `on_failure_callback`. An error in sending is only logged."""
    failed, error = task["ti"], task.get("exception")
    _notify(
        task,
        topic=f"{failed.dag_id}.{failed.task_id}",
        subject=f"{failed.task_id} failed in {failed.dag_id}",
        reason=notifiers.describe(error) if error else "It was stopped, or its worker died.",
        path=f"{urls.run_path(failed.dag_id, failed.run_id)}/tasks/{failed.task_id}",
    )


def notify_failed_run(run: TaskContext) -> None:
    """A DAG's `on_failure_callback`. It covers killed tasks, for which Airflow runs no callback."""
    dag_id = run["dag"].dag_id
    started_at = getattr(run.get("dag_run"), "start_date", None) or datetime.now(UTC)
    _notify(
        run,
        topic=dag_id,
        subject=f"a run of {dag_id} failed",
        reason="No task reported an error. One may have been killed because memory ran out.",
        path=urls.run_path(dag_id, run["run_id"]),
        unless_told_since=started_at,
    )


def _notify(
    context: TaskContext,
    *,
    topic: str,
    subject: str,
    reason: str,
    path: str,
    unless_told_since: datetime | None = None,
) -> None:
    try:
        config = load(find(getattr(context.get("task"), "config", None)))
    except ShotrelayError as error:
        log.error("Nobody was notified: %s", error)
        return
    if not (recipients := config.notify.recipients("failure")):
        return
    wait = config.notify.repeat_after

    def claim(db: Connection) -> int | None:
        if _is_acknowledged(db, context):
            return None
        # The task's own message may have been suppressed as a repeat of one before this run.
        if unless_told_since and notifications.any_since(db, f"{topic}.", unless_told_since - wait):
            return None
        return notifications.claim(db, topic, wait)

    try:
        held_back = _in_catalog(config, claim)
    except Exception:
        held_back = 0 if claim_on_this_machine(config, topic) else None
    if held_back is None:
        log.info(
            "No message is sent about %s: one was sent recently, or the problem is acknowledged",
            topic,
        )
        return

    lines = [reason, f"Run: {context['run_id']}"]
    if held_back:
        lines.append(f"It also failed {text.count(held_back, 'time')} since the last message.")
    if seconds := wait.total_seconds():
        lines.append(f"If it fails again within {text.duration(seconds)}, no message is sent.")
    message = Message.of(f"shotrelay: {subject}", lines, urls.absolute(path))
    timeout = _SENDING_SECONDS if "exception" in context else _SENDING_SECONDS_IN_PROCESSOR
    faults = notifiers.send(recipients, message, context, timeout)
    for fault in faults:
        log.error("Couldn't notify %s", fault)
    if len(faults) == len(recipients):
        unsent = held_back + 1
        with suppress(ShotrelayError, TimeoutError):
            _in_catalog(config, lambda db: notifications.give_back(db, topic, wait, unsent))


def _is_acknowledged(db: Connection, context: TaskContext) -> bool:
    """Whether the run's replica failed with an acknowledged problem, which needs no message."""
    replica_id = str((getattr(context.get("dag_run"), "conf", None) or {}).get("replica"))
    if not replica_id.isdigit():
        return False
    replica = replicas.get(db, int(replica_id))
    step, fault = replica.failed_step, replica.fault
    return bool(step and fault and acknowledgements.covers(db, replica.problem(step, fault)))


def _in_catalog(config: Config, work: Callable[[Connection], T]) -> T:
    def run() -> T:
        with open_catalog(config) as catalog, catalog.transaction() as db:
            return work(db)

    return in_background(run).result(_CATALOG_SECONDS)
