"""The nightly backup of the catalog."""

from airflow.sdk import DAG, CronTriggerTimetable

from shotrelay.config import load
from shotrelay.operators.backup import BackupOperator
from shotrelay.operators.failures import TASK_DEFAULTS, notify_failed_run

DOC = """
Writes a backup of the catalog into `backup.directory` on the worker, and keeps the newest
`backup.keep`. Deliveries go on meanwhile.

To use one, run `shotrelay catalog restore FILE`, and then `shotrelay catalog rebuild` for what has
arrived since.
"""

settings = load().backup
with DAG(
    "shotrelay_backup",
    schedule=None
    if settings.schedule == "manual"
    else CronTriggerTimetable(settings.schedule, timezone=settings.timezone),
    max_active_runs=1,
    is_paused_upon_creation=False,
    default_args=TASK_DEFAULTS,
    on_failure_callback=notify_failed_run,
    doc_md=DOC,
    tags={"shotrelay", "catalog"},
):
    BackupOperator(task_id="backup")
