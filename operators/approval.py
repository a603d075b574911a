"""Asks a person in the Airflow UI to approve a plan above `confirm_above`."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from airflow.providers.standard.operators.hitl import HITLOperator
from airflow.sdk import Context as TaskContext
from airflow.sdk.exceptions import AirflowFailException, AirflowSkipException

from shotrelay.catalog.plan import backfills, plans
from shotrelay.errors import ShotrelayError
from shotrelay.operators.base import OpensContext, claiming_rule
from shotrelay.steps.context import Context
from shotrelay.steps.plan.plan import approve, reject

APPROVE, REJECT = "Approve", "Reject"


def as_responder(ctx: Context, event: dict[str, Any]) -> Context:
    """For the history, the person is whoever answered the question."""
    return replace(ctx, person=(event.get("responded_by_user") or {}).get("name") or ctx.person)


class ApprovePlanOperator(OpensContext, HITLOperator):
    """Asks for approval of a plan, and holds no worker while it waits.

    It is skipped if the plan needs no approval.

    :param plan: the plan's id, usually the output of a PlanOperator.
    """

    template_fields: Sequence[str] = ("plan",)

    def __init__(self, *, plan: Any, config: str | None = None, **kwargs: Any) -> None:
        super().__init__(subject="Approve this plan?", options=[APPROVE, REJECT], **kwargs)
        self.plan = plan
        self.config = config

    def execute(self, context: TaskContext) -> Any:
        with self.opened(context) as ctx, ctx.catalog.transaction() as db:
            plan = plans.get(db, int(self.plan))
            if plan.awaits and plan.finished:
                raise ShotrelayError("the plan was rejected before this task could ask")
            if plan.awaits and plan.rule_id:
                backfills.postpone(db, plan.rule_id, backfills.INDEFINITELY)
        if not plan.awaits:
            raise AirflowSkipException("the plan needs no approval")
        self.body = f"{plan.awaits}."
        return super().execute(context)

    def execute_complete(self, context: TaskContext, event: dict[str, Any]) -> None:
        if "error" in event:
            raise AirflowFailException("nobody approved the plan in time: the next run asks again")
        approved = super().execute_complete(context, event)["chosen_options"] == [APPROVE]
        with self.opened(context) as opened:
            ctx = as_responder(opened, event)
            with ctx.catalog.transaction() as db:
                rule_id = plans.get(db, int(self.plan)).rule_id
            with claiming_rule(ctx, rule_id):
                if not approved:
                    raise ShotrelayError(reject(ctx, int(self.plan)))
                approve(ctx, int(self.plan))
