"""Answers to what shotrelay asks: a plan's size, changes at a source, and a store's losses."""

from typing import Any

from fastapi import APIRouter
from pydantic import BaseModel

from shotrelay.catalog import models
from shotrelay.catalog.plan import approvals, plans
from shotrelay.catalog.problems import problems
from shotrelay.catalog.problems.problems import Problem
from shotrelay.catalog.scan import answers
from shotrelay.codes import ACCEPTABLE, NEW_STORE, Code
from shotrelay.errors import UsageError
from shotrelay.plugins import connection
from shotrelay.plugins.access import Someone, Visit, visit
from shotrelay.plugins.actions.done import Done, answer, start, start_if_possible
from shotrelay.plugins.actions.problems import SeenProblems, audit_questions, chosen
from shotrelay.plugins.airflow_state import AUDIT, Question
from shotrelay.plugins.inputs import Number, ProblemChoice, Text

router = APIRouter()


class PlanAnswer(BaseModel):
    source: Text
    plan: Number
    approve: bool


@router.post("/answer_plan")
def answer_plan(who: Someone, form: PlanAnswer) -> Done:
    with visit(who, acting=True) as here:
        db, source = here.db, here.source(form.source)
        its = (problems.matching([source], code=Code.APPROVAL), models.Problem.plan_id == form.plan)
        if not problems.count(db, *its).total:
            raise UsageError("that question was answered or asked anew meanwhile: look again")
        plan = plans.get(db, form.plan)
        here.require(source, "backfill" if plan.rule_id else "sync")
        asking = questions_of(here, plans.holders(db, models.Plan.id.in_(plan.same_work())))
        done = answer(asking, form.approve)
        if form.approve:
            approvals.approve(db, plan.id, who.name)
            done += Done("Approved.") + _go_on(here, plan)
        else:
            outcome = approvals.reject(db, plan.id, who.name)
            done += Done(f"{outcome[0].upper()}{outcome[1:]}.")
    connection.recount(source)
    return done


def _go_on(here: Visit, plan: plans.Plan) -> Done:
    """Starts a sync for an approved plan whose run has ended, or says why the plan must wait."""
    its_run = plans.holders(here.db, models.Plan.id == plan.id)
    goes_on = any(run.holder in its_run and not plan.finished for run in here.airflow.going)
    if not (plan.rule_id or goes_on):
        return start_if_possible(here, f"{plan.source}_sync")
    obstacle = here.airflow.obstacle(f"{plan.source}_{plan.work}")
    return Done(f"It has to wait, because {obstacle}." if obstacle else "")


def questions_of(here: Visit, holders: list[str]) -> list[Question]:
    return [question for question in here.airflow.questions if question.holder in holders]


def _named(here: Visit, choice: ProblemChoice, codes: frozenset[Code], others: str) -> Problem:
    if not (choice.source and choice.handle):
        raise UsageError("handle: name the problem and its source")
    which = chosen(here, SeenProblems(**choice.model_dump()))
    for problem in problems.read(here.db, which, models.Problem.code.in_(codes), most=1):
        return problem
    raise UsageError(others)


class Acceptance(ProblemChoice):
    shown: Text | None = None


@router.post("/accept")
def accept(who: Someone, choice: Acceptance) -> Done:
    """The sync lists the source again, and accepts no more than the page has shown."""
    with visit(who, acting=True) as here:
        found = _named(here, choice, ACCEPTABLE, "only loss or damage at a source can be accepted")
        if found.acknowledged:
            raise UsageError("it is acknowledged, which keeps it held: withdraw that first")
        if choice.shown not in (None, digest := answers.digest(here.db, found.source, found.code)):
            raise UsageError("a scan has found other changes since they were shown: look again")
        conf: dict[str, Any] = {"accept_held": True, "held_digest": digest}
        if found.code == Code.SOURCE_LOSS:
            conf = {"accept_losses": answers.asked(here.db, found.source)}
        return start(here, f"{found.source}_sync", conf) + Done("It accepts the changes.")


@router.post("/accept_loss")
def accept_loss(who: Someone, choice: ProblemChoice) -> Done:
    with visit(who, acting=True) as here:
        codes = NEW_STORE | {Code.STORE_LOSS}
        found = _named(here, choice, codes, "that problem is not about a store's loss")
        here.require_audit()
        site, is_new = found.site or "", found.code in NEW_STORE
        if (asking := audit_questions(here, [site])) and not is_new:
            return answer(asking, approve=True) + Done(f"The audit of {site} goes on.")
        conf = {
            "sites": [site],
            "repair": True,
            "accept_new_store" if is_new else "accept_loss": True,
        }
        done = answer(asking, approve=False) + start(here, AUDIT, conf, answered=asking)
        return done + Done(f"It copies again what {site} has lost.")
