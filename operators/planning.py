"""The tasks of `<source>_sync`: scan >> plan >> deliver >> report."""

from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from airflow.sdk import Context as TaskContext
from airflow.sdk import TriggerRule

from shotrelay import text
from shotrelay.catalog.plan import outcomes, plans
from shotrelay.catalog.plan.rules import Rule
from shotrelay.catalog.scan import answers
from shotrelay.codes import Code
from shotrelay.errors import ShotrelayError
from shotrelay.operators import runs
from shotrelay.operators.approval import ApprovePlanOperator
from shotrelay.operators.base import StepOperator, claiming_rule, tell
from shotrelay.operators.triggers import PlanTrigger
from shotrelay.steps.context import Context, log
from shotrelay.steps.deliver.finish_plan import advance_plan, recover_nodes
from shotrelay.steps.plan.copy_rules import keep_rules_current
from shotrelay.steps.plan.plan import follow_configuration, plan
from shotrelay.steps.scan.scan import scan

_MOST_PROBLEMS_LOGGED = 100
_ACCEPTING = ("accept_gone", "accept_held", "accept_losses")


class SourceOperator(StepOperator):
    """
    :param source: the source's name in the configuration.
    """

    template_fields: Sequence[str] = ("source",)

    def __init__(self, *, source: str, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.source = source


class ScanOperator(SourceOperator):
    """Lists the source into the catalog. Returns how many keys are new, revised and gone.

    It holds back what looks lost or damaged, and fails if that is over a tenth of the source. In
    the run's form, `accept_gone` accepts all of it, while `accept_held` and `accept_losses` accept
    only what an earlier run has reported.
    """

    def step(self, ctx: Context, task: TaskContext) -> dict[str, int]:
        accepted = {name: task["params"][name] for name in _ACCEPTING if name in task["params"]}
        if shown := task["params"].get("held_digest"):
            with ctx.catalog.transaction() as db:
                # A run that was ahead of this one may have held back more.
                accepted["accept_held"] = shown == answers.digest(db, self.source, Code.HELD)
        return asdict(scan(ctx, self.source, **accepted))


class PlanOperator(SourceOperator):
    """Cuts what is missing into volumes. Returns the plan's id."""

    def step(self, ctx: Context, task: TaskContext) -> int:
        return self.make_plan(ctx, None)

    def make_plan(self, ctx: Context, rule: Rule | None) -> int:
        plan_id = plan(ctx, self.source, rule)
        with ctx.catalog.transaction() as db:
            awaits = plans.get(db, plan_id).awaits
        if not awaits:
            # The first volumes needn't wait for the next task's process.
            runs.start_admitted(ctx)
            runs.skip(
                [t.task_id for t in self.downstream_list if isinstance(t, ApprovePlanOperator)]
            )
        return plan_id


class OfPlanOperator(StepOperator):
    """
    :param plan: the plan's id, usually the output of a PlanOperator.
    """

    template_fields: Sequence[str] = ("plan",)

    def __init__(self, *, plan: Any, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.plan = plan


class DeliverOperator(OfPlanOperator):
    """Starts the plan's deliveries and waits for them, deferred."""

    def __init__(
        self, *, trigger_rule: str = TriggerRule.NONE_FAILED_MIN_ONE_SUCCESS, **kwargs: Any
    ) -> None:
        super().__init__(trigger_rule=trigger_rule, **kwargs)

    def step(self, ctx: Context, task: TaskContext) -> None:
        plan_id = int(self.plan)
        with ctx.catalog.transaction() as db:
            awaited = plans.get(db, plan_id)
        with claiming_rule(ctx, awaited.rule_id):
            if not awaited.work.is_urgent:
                # A plan may run for weeks, and must heed a new embargo.
                follow_configuration(ctx)
            runs.restart_abandoned(ctx, task)
            recover_nodes(ctx, check_lost=not awaited.work.is_urgent)
            if advance_plan(ctx, plan_id):
                return
        runs.start_admitted(ctx)
        if not awaited.work.is_urgent:
            keep_rules_current(ctx)
        runs.check_deliver_dag(task, awaited.source, awaited.work.is_urgent)
        with ctx.catalog.transaction() as db:
            now = outcomes.count_volumes(db, plans.get(db, plan_id))
        log.info(
            f"{now.volumes - now.volumes_left:,} of {text.count(now.volumes, 'volume')} done, "
            f"{text.size(now.size_left)} to go"
        )
        self.defer(trigger=PlanTrigger(plan_id, self.config), method_name="resume")

    def resume(self, context: TaskContext, event: Any = None) -> None:
        self.execute(context)


class ReportOperator(OfPlanOperator):
    """Says what arrived, and fails unless all that was planned is verified."""

    def step(self, ctx: Context, task: TaskContext) -> dict[str, int]:
        with ctx.catalog.snapshot() as db:
            plan = plans.get(db, int(self.plan))
            outcome = outcomes.outcome(db, plan)
        tell(ctx, outcome.summary())
        for problem in outcome.problems[:_MOST_PROBLEMS_LOGGED]:
            link = ""
            if problem.volume and problem.site:
                where = (problem.source, problem.volume, problem.site)
                link = f" ({runs.run_url(*where, live=plan.work.is_urgent)})"
            (log.error if problem.is_open else log.warning)("%s%s", problem, link)
        if not outcome.ok:
            raise ShotrelayError(f"{outcome.shortfall()} (`shotrelay problems`)")
        return {"files": outcome.files, "bytes": outcome.size, "volumes": outcome.volumes}
