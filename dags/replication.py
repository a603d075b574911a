"""The DAGs of every source in shotrelay.toml."""

from datetime import timedelta

from airflow.providers.standard.operators.empty import EmptyOperator
from airflow.sdk import DAG, BaseOperator, Param, get_parsing_context

from shotrelay.config import Config, Source
from shotrelay.config.model import LIVE_POOL
from shotrelay.operators import (
    ApprovePlanOperator,
    BackfillPlanOperator,
    BackfillScanOperator,
    DeadlineOperator,
    DeliverOperator,
    LivePlanOperator,
    PackVolumeOperator,
    PlanOperator,
    PublishOperator,
    ReleaseOperator,
    ReportOperator,
    S5cmdStageOperator,
    ScanOperator,
    SendAheadOperator,
    TransferOperator,
)
from shotrelay.operators.backfill import form, waiting_rules
from shotrelay.operators.defaults import DAG_DEFAULTS, NIGHTLY_APPROVAL, TASK_DEFAULTS, timetable
from shotrelay.operators.drafts import shots_being_written
from shotrelay.operators.live import complete_shots
from shotrelay.operators.runs import deliver_dag_id
from shotrelay.provider.configuration import load

ACCEPTING = {
    "accept_gone": Param(
        False,
        type="boolean",
        title="Accept what is lost or damaged",
        description="Accept all that is found and not acknowledged. No copy is deleted.",
    ),
    "accept_held": Param(
        False,
        type="boolean",
        title="Accept the held files",
        description="Accept only the files that have an open problem with the code held.",
    ),
    "held_digest": Param(
        None,
        type=["null", "string"],
        title="Only if these files are held",
        description="The page's Accept button fills this in.",
    ),
    "accept_losses": Param(
        None,
        type=["null", "object"],
        title="Accept these losses",
        description="The page's Accept button fills this in.",
    ),
}
LIVE_DEFAULTS = TASK_DEFAULTS | {"pool": LIVE_POOL, "priority_weight": 1000}

SYNC_DOC = """
Scans the source, and delivers its new and revised files to every site that wants them.

**The run succeeds if all that it planned is verified.** The log of `report` says what arrived, and
links to any delivery that failed. To try again, trigger a new run. It moves only what is missing.
"""
BACKFILL_DOC = """
Adds a standing rule, such as "cycles 7 and 19-21 belong at rec", and delivers what it asks for.
**The Replication page is the easiest way to start one**: it lists the campaigns, checks your choice
and forecasts size, time and cost.

The nightly sync goes first. A backfill starts again by itself until it is finished. To stop it,
mark its run as failed, or press Stop on that page.
"""
LIVE_DOC = """
Starts by itself when shots are complete, and delivers them ahead of all other work.

**The run succeeds if they are verified in time** at every site that isn't paused. `deadline` fails
as soon as one is late, while the delivery goes on. A shot that didn't arrive, or that changed on
the way, gets a new run by itself.
"""
DRAFTS_DOC = """
Starts by itself when a shot is being written, and sends its files ahead as drafts. One run serves
all shots, until nothing has been written for two minutes.

**A draft is not a verified copy.** When the shot is complete, its delivery sends only the rest.
"""
DELIVER_DOC = """
One run brings one volume to one site, and skips the steps that don't apply there.

The sync starts these runs as spool space and links become free. Don't trigger them by hand.
"""


def sync_dag(name: str, source: Source) -> DAG:
    with DAG(
        f"{name}_sync",
        schedule=timetable(source.schedule, source.timezone),
        params=ACCEPTING,
        max_active_runs=1,
        default_args=TASK_DEFAULTS,
        doc_md=SYNC_DOC,
        tags={"shotrelay", name},
        **DAG_DEFAULTS,
    ) as dag:
        scan = ScanOperator(task_id="scan", source=name)
        plan = PlanOperator(task_id="plan", source=name)
        scan >> approve_and_deliver(plan, NIGHTLY_APPROVAL)
        if source.deadline and not source.live:
            dag.get_task("report") >> DeadlineOperator(task_id="deadline", plan=plan.output)
    return dag


def backfill_dag(name: str, config: Config) -> DAG:
    with DAG(
        f"{name}_backfill",
        schedule=[waiting_rules(name)],
        params=form(config, name),
        default_args=TASK_DEFAULTS,
        doc_md=BACKFILL_DOC,
        tags={"shotrelay", name},
        **DAG_DEFAULTS,
    ) as dag:
        scan = BackfillScanOperator(task_id="scan", source=name)
        scan >> approve_and_deliver(BackfillPlanOperator(task_id="plan", source=name))
    return dag


def live_dag(name: str, source: Source) -> DAG:
    with DAG(
        f"{name}_live",
        schedule=[complete_shots(name)],
        max_active_runs=256,
        default_args=LIVE_DEFAULTS,
        doc_md=LIVE_DOC,
        tags={"shotrelay", name, "live"},
        **DAG_DEFAULTS,
    ) as dag:
        plan = LivePlanOperator(task_id="plan", source=name)
        deliver = DeliverOperator(task_id="deliver", plan=plan.output)
        report = ReportOperator(task_id="report", plan=plan.output)

        plan >> deliver >> report
        if source.deadline:
            plan >> DeadlineOperator(task_id="deadline", plan=plan.output)
    return dag


def drafts_dag(name: str) -> DAG:
    with DAG(
        f"{name}_drafts",
        schedule=[shots_being_written(name)],
        max_active_runs=1,
        default_args=LIVE_DEFAULTS,
        doc_md=DRAFTS_DOC,
        tags={"shotrelay", name, "live"},
        **DAG_DEFAULTS,
    ) as dag:
        SendAheadOperator(task_id="send_ahead", source=name)
    return dag


def approve_and_deliver(
    plan: PlanOperator, approve_within: timedelta | None = None
) -> PlanOperator:
    approve = ApprovePlanOperator(
        task_id="approve", plan=plan.output, response_timeout=approve_within
    )
    deliver = DeliverOperator(task_id="deliver", plan=plan.output)
    report = ReportOperator(task_id="report", plan=plan.output)

    plan >> approve >> deliver >> report
    return plan


def deliver_dag(name: str, source: Source, *, live: bool = False) -> DAG:
    with DAG(
        deliver_dag_id(name, live),
        # These are high, because the catalog's `admit` limits the runs.
        max_active_runs=256,
        max_active_tasks=256,
        # Finishing a volume comes before starting another.
        default_args=(LIVE_DEFAULTS if live else TASK_DEFAULTS) | {"weight_rule": "upstream"},
        doc_md=DELIVER_DOC,
        tags={"shotrelay", name},
        **DAG_DEFAULTS,
    ) as dag:
        # A directory has nothing to stage, and a live shot can't spare the time to find that out.
        stage: BaseOperator = (
            EmptyOperator(task_id="stage")
            if live and not source.in_s3
            else S5cmdStageOperator(task_id="stage", source=name)
        )
        pack = PackVolumeOperator(task_id="pack", source=name)
        transfer = TransferOperator(task_id="transfer", source=name)
        publish = PublishOperator(task_id="publish", source=name)
        release = ReleaseOperator(task_id="release", source=name)

        stage >> pack >> transfer >> publish >> release.as_teardown()
    return dag


config = load()
# Every task parses this file, and needs only its own source's DAGs.
running = get_parsing_context().dag_id
for name, source in config.sources.items():
    if running and not running.startswith(f"{name}_"):
        continue
    sync_dag(name, source)
    backfill_dag(name, config)
    deliver_dag(name, source)
    if source.live:
        live_dag(name, source)
        drafts_dag(name)
        deliver_dag(name, source, live=True)
