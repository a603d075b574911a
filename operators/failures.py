"""Tells people of a task that has failed for good."""

from contextlib import suppress
from urllib.parse import quote

from airflow.sdk import Context as TaskContext
from airflow.sdk.configuration import conf

from shotrelay import text
from shotrelay.catalog import notices
from shotrelay.config import Config, load
from shotrelay.errors import ShotrelayError
from shotrelay.operators import notifiers
from shotrelay.operators.base import RETRIES
from shotrelay.steps.context import log, open_catalog
from shotrelay.steps.messages import Message, claim_on_this_machine

# Airflow ends a task's process 20 s after the task has failed.
_CATALOG_SECONDS = 5
_SENDING_SECONDS = 12


def notify_failure(task: TaskContext) -> None:
    """An `on_failure_callback`. What goes wrong here is only logged."""
    try:
        config = load(getattr(task.get("task"), "config", None))
    except ShotrelayError as error:
        log.error("Nobody was notified: %s", error)
        return
    if not (recipients := config.notify.recipients("failure")):
        return
    topic = f"{task['ti'].dag_id}.{task['ti'].task_id}"
    held_back = _claim(config, topic)
    if held_back is None:
        log.info("No message is sent, since one about %s went out lately", topic)
        return
    faults = notifiers.send(recipients, _message(config, task, held_back), task, _SENDING_SECONDS)
    for fault in faults:
        log.error("Couldn't notify %s", fault)
    if len(faults) == len(recipients):
        with suppress(ShotrelayError), open_catalog(config) as catalog, catalog.transaction() as db:
            notices.give_back(db, topic, config.notify.repeat_after, held_back + 1)


TASK_DEFAULTS = RETRIES | {"on_failure_callback": notify_failure}
"""The `default_args` of every DAG."""


def base_url() -> str:
    """Empty where Airflow doesn't know its own address."""
    return str(conf.get("api", "base_url", fallback="")).rstrip("/")


def _claim(config: Config, topic: str) -> int | None:
    def ask() -> int | None:
        with open_catalog(config) as catalog, catalog.transaction() as db:
            return notices.claim(db, topic, config.notify.repeat_after)

    try:
        return notifiers.in_background(ask).result(_CATALOG_SECONDS)
    except Exception:
        return 0 if claim_on_this_machine(config, topic) else None


def _message(config: Config, task: TaskContext, held_back: int) -> Message:
    failed, error = task["ti"], task.get("exception")
    lines = [
        notifiers.describe(error) if error else "It was stopped, or its worker died.",
        f"Run: {failed.run_id}",
    ]
    if held_back:
        lines.append(f"It also failed {text.count(held_back, 'time')} since the last message.")
    if wait := config.notify.repeat_after.total_seconds():
        lines.append(f"Its further failures send no message for {text.duration(wait)}.")
    path = f"/dags/{failed.dag_id}/runs/{quote(failed.run_id)}/tasks/{failed.task_id}"
    subject = f"shotrelay: {failed.task_id} failed in {failed.dag_id}"
    return Message.of(subject, lines, base_url() and base_url() + path)
