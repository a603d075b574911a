"""What Airflow and `shotrelay sync` share in seeing a plan through."""

from shotrelay.catalog import outcomes, plans
from shotrelay.catalog.models import Step
from shotrelay.steps.context import Context, log
from shotrelay.steps.holding import ReplicaStep
from shotrelay.steps.pack import pack
from shotrelay.steps.plan import plan_round
from shotrelay.steps.publish import publish
from shotrelay.steps.release import release_unneeded
from shotrelay.steps.stage import stage
from shotrelay.steps.transfer import transfer

STEPS: dict[Step, ReplicaStep] = {
    Step.STAGE: stage,
    Step.PACK: pack,
    Step.TRANSFER: transfer,
    Step.PUBLISH: publish,
}
_MOST_ROUNDS = 2


def is_finished(ctx: Context, plan_id: int) -> bool:
    """Whether nothing more will come of the plan. What a fresh volume may cure is planned again."""
    release_unneeded(ctx)
    while True:
        with ctx.catalog.snapshot() as db:
            plan = plans.get(db, plan_id)
            if outcomes.has_work_left(db, plan):
                return False
            mendable = [p for p in outcomes.open_problems(db, plan) if p.mendable]
        if not mendable or plan.rounds >= _MOST_ROUNDS:
            return True
        log.info("Planning again after this: %s", mendable[0])
        plan_round(ctx, plan)
