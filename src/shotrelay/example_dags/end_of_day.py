"""A site's own DAGs around shotrelay. Copy this into your DAG folder, and change the names.

The first replicates as soon as the day's export is done, instead of at a fixed hour.
The second stands for the analysis that starts when data has been verified at the site.
"""

from datetime import timedelta
from typing import Any

from airflow.sdk import DAG, Asset, task

from shotrelay.operators import (
    TASK_DEFAULTS,
    ApprovePlanOperator,
    DeliverOperator,
    PlanOperator,
    ReportOperator,
    ScanOperator,
)

SOURCE, SITE = "lhd", "rec"
EXPORTED = Asset(f"{SOURCE}_exported")
"""An outlet of the site's export task. Another system can post its events to Airflow's API."""


@task
def announce(arrived: Any) -> str:
    return f"Today's data is safe: {arrived['files']:,} files, {arrived['bytes']:,} bytes"


@task
def list_shots(triggering_asset_events: Any = None) -> list[int]:
    """Airflow may fold several volumes' events into one run, and a shot may span volumes."""
    events = [event for some in triggering_asset_events.values() for event in some]
    return sorted({shot for event in events for shot in event.extra["shots"]})


@task
def analyse(shot: int) -> str:
    return f"Shot {shot} is ready in the store at {SITE}"


with DAG(
    "shotrelay_example_end_of_day",
    schedule=[EXPORTED],
    catchup=False,
    max_active_runs=1,
    default_args=TASK_DEFAULTS,
    tags={"example"},
):
    scan = ScanOperator(task_id="scan", source=SOURCE)
    plan = PlanOperator(task_id="plan", source=SOURCE)
    approve = ApprovePlanOperator(task_id="approve", plan=plan.output)
    deliver = DeliverOperator(task_id="deliver", plan=plan.output)
    report = ReportOperator(task_id="report", plan=plan.output)

    scan >> plan >> approve >> deliver >> report >> announce(report.output)

with DAG(
    "shotrelay_example_new_shots",
    schedule=[Asset(f"shotrelay://{SITE}/{SOURCE}")],
    catchup=False,
    default_args={"execution_timeout": timedelta(hours=1)},
    tags={"example"},
):
    analyse.expand(shot=list_shots())
