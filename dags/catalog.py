"""The nightly backup of the catalog."""

from airflow.sdk import DAG

from shotrelay.operators.backup import BackupOperator
from shotrelay.operators.defaults import DAG_DEFAULTS, TASK_DEFAULTS, timetable
from shotrelay.provider.configuration import load

DOC = """
Writes a backup of the catalog into `backup.directory` on the worker, and keeps the newest
`backup.keep`. Deliveries go on meanwhile.

To use one, run `shotrelay catalog restore FILE`, and then `shotrelay catalog rebuild` for what has
arrived since.
"""

settings = load().backup
with DAG(
    "shotrelay_backup",
    schedule=timetable(settings.schedule, settings.timezone),
    max_active_runs=1,
    default_args=TASK_DEFAULTS,
    doc_md=DOC,
    tags={"shotrelay", "catalog"},
    **DAG_DEFAULTS,
):
    BackupOperator(task_id="backup")
