"""The DAGs that measure the sites and send the daily summary."""

from airflow.sdk import DAG

from shotrelay.operators.defaults import DAG_DEFAULTS, TASK_DEFAULTS, timetable
from shotrelay.operators.monitoring import SummaryOperator, SurveyOperator
from shotrelay.provider.configuration import load

MONITOR_DOC = """
Keeps the Replication page and the metrics fresh: each hour it reads the configuration, and
measures the spool and store of every site that isn't paused.

A site that is down doesn't fail the run. The page and the log of `survey` show the error.
"""
SUMMARY_DOC = """
Sends the last 24 hours, and what needs a person, to the notifiers under `[notify]`.

Trigger it to test them. **The run fails if a notifier is broken**, and the log says which and why.
"""

with DAG(
    "shotrelay_monitor",
    schedule=timetable("45 * * * *", "UTC"),
    max_active_runs=1,
    default_args=TASK_DEFAULTS,
    doc_md=MONITOR_DOC,
    tags={"shotrelay", "monitoring"},
    **DAG_DEFAULTS,
):
    SurveyOperator(task_id="survey")

notify = load().notify
if notify.to:
    with DAG(
        "shotrelay_summary",
        schedule=timetable(notify.schedule, notify.timezone),
        max_active_runs=1,
        default_args=TASK_DEFAULTS,
        doc_md=SUMMARY_DOC,
        tags={"shotrelay", "monitoring"},
        **DAG_DEFAULTS,
    ):
        SummaryOperator(task_id="summary")
