"""The DAG that audits every store in shotrelay.toml."""

from typing import Any

from airflow.sdk import DAG, Param, TaskGroup, task

from shotrelay.config import Config
from shotrelay.operators import DeliverOperator, ReportOperator
from shotrelay.operators.audit import (
    ApproveAuditOperator,
    AuditOperator,
    ConcludeAuditOperator,
    RepairOperator,
)
from shotrelay.operators.defaults import DAG_DEFAULTS, NIGHTLY_APPROVAL, TASK_DEFAULTS, timetable
from shotrelay.provider.configuration import load

DOC = """
Lists every store, reads again the part that was read longest ago, and repairs what is missing or
corrupt from the nearest good copy.

**The run succeeds if no damage is left.** The log of a site's `audit` names what it found. If over
10% of a store seems gone, `approve` asks before anything is recorded or moved.
"""


@task.branch
def choose(stores: list[str], params: dict[str, Any] | None = None) -> list[str]:
    return [f"audit_{site}.audit" for site in (params or {}).get("sites") or stores]


def audit_site(site: str) -> TaskGroup:
    with TaskGroup(f"audit_{site}", group_display_name=site) as group:
        audit = AuditOperator(task_id="audit", site=site)
        approve = ApproveAuditOperator(
            task_id="approve", site=site, response_timeout=NIGHTLY_APPROVAL
        )
        repair = RepairOperator(task_id="repair", site=site)
        deliver = DeliverOperator.partial(task_id="deliver").expand(plan=repair.output)
        report = ReportOperator.partial(task_id="report").expand(plan=repair.output)
        conclude = ConcludeAuditOperator(task_id="conclude", site=site)

        audit >> approve >> repair >> deliver >> report >> conclude
        # These two also run where the tasks before them have nothing to do.
        audit >> repair >> conclude
    return group


def form(config: Config) -> dict[str, Param]:
    return {
        "sites": Param(
            [],
            type=["null", "array"],
            items={"type": "string", "enum": config.stores},
            examples=config.stores,
            title="Sites",
            description="Empty: all.",
        ),
        "full": Param(False, type="boolean", title="Read everything"),
        "repair": Param(config.audit.repair, type="boolean", title="Repair"),
        "accept_loss": Param(
            False,
            type="boolean",
            title="Accept a large loss",
            description="At the named sites, don't ask if many files are gone.",
        ),
        "accept_new_store": Param(
            False,
            type="boolean",
            title="Accept a new store",
            description="At the named sites, use what is at the store's path, even if empty.",
        ),
    }


config = load()
settings = config.audit
if stores := config.stores:
    with DAG(
        "shotrelay_audit",
        schedule=timetable(settings.schedule, settings.timezone),
        params=form(config),
        max_active_runs=1,
        default_args=TASK_DEFAULTS,
        doc_md=DOC,
        tags={"shotrelay", "audit"},
        **DAG_DEFAULTS,
    ):
        choose(stores) >> [audit_site(site) for site in stores]
