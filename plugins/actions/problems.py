"""Retrying and acknowledging problems."""

from zoneinfo import ZoneInfo

from fastapi import APIRouter, HTTPException
from pydantic import AwareDatetime, BaseModel

from shotrelay import text
from shotrelay.catalog import Filter, models
from shotrelay.catalog.problems import acknowledgements, problems, retries
from shotrelay.catalog.reports import last_audit
from shotrelay.codes import QUESTIONS
from shotrelay.errors import UsageError
from shotrelay.plugins.access import Someone, Visit, visit
from shotrelay.plugins.actions.done import Done, answer, start
from shotrelay.plugins.airflow_state import AUDIT, Question
from shotrelay.plugins.inputs import ProblemChoice, Text

router = APIRouter()


class SeenProblems(ProblemChoice):
    seen_at: AwareDatetime | None = None
    """Problems that were found later are left alone, since nobody has looked at them."""
    seen: int | None = None
    """How many were shown. A long scan's problems appear well after their own time stamps."""


class Acknowledgement(SeenProblems):
    reason: Text
    until: Text
    timezone: ZoneInfo = ZoneInfo("UTC")


class Withdrawal(BaseModel):
    handle: Text


@router.post("/retry")
def retry(who: Someone, choice: SeenProblems) -> Done:
    with visit(who, acting=True) as here:
        which = chosen(here, choice)
        asked = retries.ask(here.db, which)
        done = Done(f"Asked for another try at {text.count(asked.problems, 'problem')}.")
        if sites := last_audit.to_repeat(here.db, which):
            # An audit that asks whether files are lost would hold up the one that looks again.
            moot = audit_questions(here, sites)
            done += answer(moot, approve=False)
            done += start(here, AUDIT, {"sites": sites, "repair": True}, answered=moot)
        for source in last_audit.left_to_syncs(here.db, which):
            done += start(here, f"{source}_sync")
    return done


def audit_questions(here: Visit, sites: list[str]) -> list[Question]:
    tasks = {f"audit_{site}.approve" for site in sites}
    return [one for one in here.airflow.questions if one.dag_id == AUDIT and one.task_id in tasks]


@router.post("/acknowledge")
def acknowledge(who: Someone, form: Acknowledgement) -> Done:
    with visit(who, acting=True) as here:
        require_editor(here)
        until = acknowledgements.parse_end(form.until, form.timezone)
        which, left = chosen(here, form), 0
        if form.handle is None:
            is_question = models.Problem.code.in_(QUESTIONS)
            left, which = problems.count(here.db, which, is_question).total, which & ~is_question
        count = acknowledgements.acknowledge(
            here.db, which, reason=form.reason, until=until, person=who.name
        )
    rest = f" {text.count(left, 'question')} must still be answered." if left else ""
    return Done(f"Acknowledged {text.count(count, 'problem')}.{rest}")


@router.post("/withdraw")
def withdraw(who: Someone, choice: Withdrawal) -> Done:
    with visit(who, acting=True) as here:
        require_editor(here)
        acknowledgements.withdraw(here.db, [choice.handle], here.editable, who.name)
    return Done("Withdrew the acknowledgement.")


def require_editor(here: Visit) -> None:
    if not here.editable:
        raise HTTPException(403, "you need permission to edit a source's sync DAG")


def chosen(here: Visit, choice: SeenProblems) -> Filter:
    require_editor(here)
    if choice.source and here.source(choice.source) not in here.editable:
        raise HTTPException(403, f"you need permission to edit {choice.source}_sync")
    if choice.handle is None and choice.seen_at is None:
        raise UsageError("handle: name a problem, or give seen_at for all that match")
    which = choice.among([choice.source] if choice.source else here.editable)
    if choice.handle is not None:
        retries.require(here.db, [choice.handle], which)
    if choice.seen_at:
        which &= models.Problem.found_at <= choice.seen_at
    if choice.seen is not None and problems.count(here.db, which).total > choice.seen:
        raise UsageError("more problems match now than were shown: look at the list again")
    return which
