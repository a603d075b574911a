"""Starting, steering and stopping backfills, evictions, moves, prunes and restores."""

from fastapi import APIRouter, HTTPException
from pydantic import BaseModel

from shotrelay.catalog import models
from shotrelay.catalog.plan import backfills, plans, rules, runs
from shotrelay.catalog.plan.rules import Rule
from shotrelay.errors import UsageError
from shotrelay.plugins import connection
from shotrelay.plugins.access import Someone, Visit, visit
from shotrelay.plugins.actions.done import Call, Done, answer, run_path, start
from shotrelay.plugins.actions.questions import questions_of
from shotrelay.plugins.actions.sites import SourceChoice
from shotrelay.plugins.airflow_state import UPKEEP, Run
from shotrelay.plugins.inputs import Number, Text
from shotrelay.plugins.orders import Order, Priority
from shotrelay.plugins.part import Part

router = APIRouter()


class Form(Order):
    dry_run: bool = False


class RunChoice(BaseModel):
    dag: Text
    run: Text


class RunAnswer(RunChoice):
    approve: bool


class RuleChoice(BaseModel):
    rule: Number


class NewPriority(RuleChoice):
    priority: Priority


@router.post("/backfill")
@router.post("/preview")
def order(who: Someone, form: Form) -> Done:
    """Only a backfill can start without a preview."""
    with visit(who) as here:
        here.require(form.source, form.kind)
        conf = form.conf(Part(here)) | {"dry_run": form.dry_run or form.kind in UPKEEP}
        return start(here, f"{form.source}_{form.kind}", conf, follow=True)


@router.post("/list")
def list_source(who: Someone, choice: SourceChoice) -> Done:
    with visit(who) as here:
        here.require(choice.source, "backfill")
        return start(here, f"{choice.source}_backfill", {"list_only": True}, follow=True)


def _run(here: Visit, choice: RunChoice) -> Run:
    run = here.run(choice.dag, choice.run)
    here.require(run.source, run.kind)
    return run


@router.post("/confirm")
def confirm(who: Someone, choice: RunChoice) -> Done:
    """Carries out what a dry run has shown, and removes no more files than that."""
    with visit(who) as here:
        run = _run(here, choice)
        shown = runs.note(here.db, run.holder).files
        if shown is None or not run.conf.get("dry_run"):
            raise UsageError("that run has shown no preview: ask for a new one")
        conf = run.conf | {"dry_run": False}
        if run.kind in UPKEEP:
            conf |= {"yes": True, "most_files": shown}
        return start(here, run.dag_id, conf, follow=True)


@router.post("/answer_run")
def answer_run(who: Someone, form: RunAnswer) -> Done:
    with visit(who) as here:
        if not (asking := questions_of(here, [_run(here, form).holder])):
            raise UsageError("that run waits for no answer any more")
    return answer(asking, form.approve) + Done("Approved." if form.approve else "Rejected.")


@router.post("/stop")
def stop(who: Someone, choice: RunChoice) -> Done:
    """The listener then ends its work in the catalog."""
    with visit(who) as here:
        if not (run := _run(here, choice)).is_going:
            raise UsageError("that run has ended already")
    path = run_path(run.dag_id, run.run_id)
    return Done("Stopped.", [Call("PATCH", path, {"state": "failed"}, "stop the run")])


def _rule(here: Visit, choice: RuleChoice) -> Rule:
    if not any(here.may(source, "backfill") for source in here.sources):
        raise HTTPException(403, "you need permission to edit a source's backfill DAG")
    if (found := rules.get(here.db, choice.rule)) and found.source not in here.sources:
        raise HTTPException(404, f"there is no rule {found.id} that you may read")
    rule = backfills.named(here.db, choice.rule)
    here.require(rule.source, "backfill")
    return rule


@router.post("/drop")
def drop(who: Someone, choice: RuleChoice) -> Done:
    with visit(who, acting=True) as here:
        backfills.stop(here.db, rule := _rule(here, choice), who.name)
        asking = questions_of(here, plans.holders(here.db, models.Plan.rule_id == rule.id))
    connection.recount(rule.source)
    done = Done(f"Dropped rule {rule.id}. Files that have arrived stay.")
    return answer(asking, approve=False) + done


@router.post("/prioritize")
def prioritize(who: Someone, form: NewPriority) -> Done:
    with visit(who, acting=True) as here:
        if (rule := _rule(here, form)).filled:
            raise UsageError(f"rule {rule.id} is filled, and the nightly sync keeps it now")
        backfills.prioritize(here.db, rule, form.priority, who.name)
    return Done(f"Rule {rule.id} has the priority {form.priority}, from its next volume on.")
