"""For every source, the DAGs that remove and restore. Each shows what it would do, and asks."""

from airflow.sdk import DAG, get_parsing_context

from shotrelay.operators import (
    ApproveUpkeepOperator,
    DeliverOperator,
    EvictOperator,
    FinishMoveOperator,
    MovePlanOperator,
    PruneOperator,
    ReportOperator,
    RestorePlanOperator,
)
from shotrelay.operators.defaults import DAG_DEFAULTS, TASK_DEFAULTS
from shotrelay.operators.upkeep import Kind, form
from shotrelay.provider.assets import delivered
from shotrelay.provider.configuration import load

DOCS: dict[Kind, str] = {
    "evict": "Deletes a site's copies, after reading again those that remain at other sites.",
    "move": "Brings a site's copies to another site, and then deletes them at the first.",
    "prune": "Deletes the files at a site that were superseded long enough ago.",
    "restore": "Puts the files that the source lacks back from a store. Nothing is replaced.",
}
ASKS = """

`approve` shows what would happen, and waits for your answer. The run fails if a file is refused,
and the log of the last task says why.
"""


def upkeep_dag(source: str, kind: Kind) -> DAG:
    with DAG(
        f"{source}_{kind}",
        params=form(config, kind),
        default_args=TASK_DEFAULTS,
        doc_md=DOCS[kind] + ASKS,
        tags={"shotrelay", source, "upkeep"},
        **DAG_DEFAULTS,
    ) as dag:
        approval = ApproveUpkeepOperator(task_id="approve", source=source, kind=kind).output
        if kind == "evict":
            # Naming the assets also creates them. Otherwise the first publishes would each create
            # theirs, and Airflow fails all but one of those that do so at the same moment.
            copies = [delivered(site=site, source=source) for site in config.stores]
            EvictOperator(task_id="evict", source=source, approval=approval, inlets=copies)
        elif kind == "prune":
            PruneOperator(task_id="prune", source=source, approval=approval)
        elif kind == "move":
            plan = MovePlanOperator(task_id="plan", source=source, approval=approval).output
            evict = FinishMoveOperator(task_id="evict", source=source, approval=approval)
            DeliverOperator(task_id="deliver", plan=plan) >> evict
        else:
            plan = RestorePlanOperator(task_id="plan", source=source, approval=approval).output
            DeliverOperator(task_id="deliver", plan=plan) >> ReportOperator(
                task_id="report", plan=plan
            )
    return dag


config = load()
# Every task parses this file, and needs only its own DAG.
running = get_parsing_context().dag_id
for name, settings in config.sources.items():
    for kind in DOCS:
        if running in (None, f"{name}_{kind}") and not (kind == "restore" and settings.in_s3):
            upkeep_dag(name, kind)
