"""The question about a plan above `confirm_above`, and its answer.

The answer is recorded here, whether it comes from a terminal, a task or the Replication page. It
holds for every plan that asks about the same work, and needs no run that waits for it.
"""

from collections.abc import Collection, Iterable

import sqlalchemy as sa

from shotrelay.catalog import history, models
from shotrelay.catalog.database import any_of
from shotrelay.catalog.history import Action
from shotrelay.catalog.models import Revision, Step
from shotrelay.catalog.plan import backfills, plans, rules
from shotrelay.catalog.plan.plans import Plan
from shotrelay.catalog.problems import problems
from shotrelay.catalog.problems.problems import Problem
from shotrelay.codes import Code
from shotrelay.text import printable

_TABLE = models.Plan


def question(plan: Plan) -> sa.ColumnElement[bool]:
    its = models.Problem.plan_id.in_(plan.same_work())
    return problems.matching([plan.source], code=Code.APPROVAL) & its


def ask(
    db: sa.Connection,
    plan: Plan,
    why: str,
    size: int | None = None,
    lines: Iterable[str] = (),
    revisions: Collection[int] = (),
) -> None:
    # An answer is about the latest question, and an earlier one may have been larger.
    db.execute(
        sa.update(_TABLE)
        .where(_TABLE.id.in_(plan.same_work()), ~_TABLE.approved)
        .values(asked_size=None)
    )
    plans.update(db, plan.id, awaits=why, asked_size=size)
    command = "backfill" if plan.rule_id else "sync"
    reason = f"{why}, so it needs your approval (`shotrelay {command} --yes`)"
    problems.record(db, [Problem(plan.source, Step.PLAN, Code.APPROVAL, reason, plan_id=plan.id)])
    keys = sa.select(Revision.key).where(Revision.id == any_of(revisions)).order_by(Revision.key)
    problems.explain(db, question(plan), lines, db.scalars(keys))


def take_allowance(db: sa.Connection, plan: Plan) -> int:
    """The bytes that were approved for an earlier plan whose run had ended. They count once."""
    asked = (_TABLE.id.in_(plan.same_work()), _TABLE.asked_size.is_not(None))
    size = db.scalar(sa.select(sa.func.max(_TABLE.asked_size)).where(*asked, _TABLE.approved))
    db.execute(sa.update(_TABLE).where(*asked).values(asked_size=None))
    return size or 0


def _asking(plan: Plan) -> sa.Update:
    return sa.update(_TABLE).where(_TABLE.id.in_(plan.same_work()), _TABLE.awaits.is_not(None))


def approve(db: sa.Connection, plan_id: int, person: str) -> None:
    """The plan's run, or else the next one, then plans again. A second approval does nothing."""
    plans.lock_planning(db, plans.get(db, plan_id).source)
    if not (plan := plans.get(db, plan_id)).awaits:
        return
    history.record(db, person, Action.APPROVE, plan.source, plan.awaits)
    db.execute(_asking(plan).values(approved=True, awaits=None, outdated=True))
    problems.clear(db, question(plan))
    if rule := rules.get(db, plan.rule_id or 0):
        backfills.approve(db, rule)


def reject(db: sa.Connection, plan_id: int, person: str) -> str:
    """Ends the plan, and drops its backfill. Returns what became of the work."""
    plans.lock_planning(db, plans.get(db, plan_id).source)
    plan = plans.get(db, plan_id)
    rule, table = rules.get(db, plan.rule_id or 0), models.Problem
    if plan.approved or (rule and rule.approved):
        return "it was approved meanwhile, so its files are being copied"
    is_open = sa.update(table).where(question(plan), table.blocking)
    reason = f"{plan.awaits}. {person} has rejected that, and the next sync asks again"
    if db.execute(is_open.values(blocking=False, reason=printable(reason))).rowcount:
        history.record(db, person, Action.REJECT, plan.source, plan.awaits or plan.source)
    db.execute(_asking(plan).values(finished=True))
    if rule:
        backfills.drop(db, rule)
    if plan.rule_id:
        return f"backfill {plan.rule_id} was rejected and dropped"
    return "the plan was rejected, so its files were not copied. The next sync asks again"
