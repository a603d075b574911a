"""The settings of all of shotrelay's DAGs and tasks. They override Airflow's defaults."""

from datetime import timedelta
from typing import Any

from airflow.sdk import CronTriggerTimetable

from shotrelay.operators.failures import notify_failed_run, notify_failure

# An unanswered question must not hold up the next night.
NIGHTLY_APPROVAL = timedelta(hours=20)

TASK_DEFAULTS: dict[str, Any] = {
    "retries": 5,
    "retry_delay": timedelta(seconds=5),
    "retry_exponential_backoff": 2.0,
    "max_retry_delay": timedelta(minutes=5),
    # A backfill's `deliver` waits for weeks.
    "execution_timeout": None,
    "on_failure_callback": notify_failure,
}
DAG_DEFAULTS: dict[str, Any] = {
    "catchup": False,
    "is_paused_upon_creation": False,
    # Otherwise one site that is down would make Airflow pause the deliveries to all sites.
    "max_consecutive_failed_dag_runs": 0,
    "on_failure_callback": notify_failed_run,
}


def timetable(schedule: str, timezone: str) -> CronTriggerTimetable | None:
    return None if schedule == "manual" else CronTriggerTimetable(schedule, timezone=timezone)
