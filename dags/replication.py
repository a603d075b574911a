"""The DAGs of every source in shotrelay.toml."""

from airflow.sdk import DAG, CronTriggerTimetable

from shotrelay.config import Source, load
from shotrelay.operators import (
    DeliverOperator,
    PackVolumeOperator,
    PlanOperator,
    PublishOperator,
    ReleaseOperator,
    ReportOperator,
    S5cmdStageOperator,
    ScanOperator,
    TransferOperator,
)
from shotrelay.operators.base import RETRIES

SYNC_DOC = """
Scans the source, and delivers its new and revised files to every site that wants them.

**Green means that all it planned is verified.** The log of `report` says what arrived, and links
to any delivery that failed. To try again, trigger a new run: it moves only what is still missing.
"""
DELIVER_DOC = """
One run brings one volume to one site, and skips the steps that don't apply there.

The sync starts these runs as spool space and links become free. Don't trigger them by hand.
"""


def sync_dag(name: str, source: Source) -> DAG:
    manual = source.schedule == "manual"
    with DAG(
        f"{name}_sync",
        schedule=None
        if manual
        else CronTriggerTimetable(source.schedule, timezone=source.timezone),
        max_active_runs=1,
        is_paused_upon_creation=False,
        default_args=RETRIES,
        doc_md=SYNC_DOC,
        tags={"shotrelay", name},
    ) as dag:
        scan = ScanOperator(task_id="scan", source=name)
        plan = PlanOperator(task_id="plan", source=name)
        deliver = DeliverOperator(task_id="deliver", plan=plan.output)
        report = ReportOperator(task_id="report", plan=plan.output)

        scan >> plan >> deliver >> report
    return dag


def deliver_dag(name: str) -> DAG:
    with DAG(
        f"{name}_deliver",
        # The catalog's `admit` is the real limit.
        max_active_runs=256,
        max_active_tasks=256,
        is_paused_upon_creation=False,
        # Finishing a volume comes before starting another.
        default_args=RETRIES | {"weight_rule": "upstream"},
        doc_md=DELIVER_DOC,
        tags={"shotrelay", name},
    ) as dag:
        stage = S5cmdStageOperator(task_id="stage")
        pack = PackVolumeOperator(task_id="pack")
        transfer = TransferOperator(task_id="transfer")
        publish = PublishOperator(task_id="publish")
        release = ReleaseOperator(task_id="release")

        stage >> pack >> transfer >> publish >> release.as_teardown()
    return dag


for name, source in load().sources.items():
    sync_dag(name, source)
    deliver_dag(name)
