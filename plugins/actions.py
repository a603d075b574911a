"""What the buttons do. They write to the catalog, and name the runs that are to be started.

The browser starts those through Airflow's own API, which checks the right to and logs it.
"""

import logging
from dataclasses import dataclass, field
from typing import Annotated, Any
from zoneinfo import ZoneInfo

from fastapi import APIRouter, Depends, HTTPException
from pydantic import AwareDatetime, BaseModel, Field

from shotrelay import text
from shotrelay.catalog import Filter, models
from shotrelay.catalog.plan import rules
from shotrelay.catalog.problems import acknowledgements, problems, retries
from shotrelay.catalog.reports import last_audit
from shotrelay.catalog.scan import answers
from shotrelay.catalog.sites import pauses, space
from shotrelay.codes import ACCEPTABLE, Code
from shotrelay.config.units import parse_campaigns, parse_globs, parse_shots, parsed
from shotrelay.errors import UsageError
from shotrelay.plugins.access import Someone, Visit, refuse_other_sites, visit
from shotrelay.plugins.inputs import ProblemChoice, Text

log = logging.getLogger(__name__)
router = APIRouter(prefix="/actions", dependencies=[Depends(refuse_other_sites)])


@dataclass(frozen=True)
class Run:
    dag_id: str
    conf: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Done:
    message: str
    runs: list[Run] = field(default_factory=list)


class SiteChoice(BaseModel):
    site: Text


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


class BackfillForm(BaseModel):
    source: Text
    to: list[Text] = []
    campaigns: Text = ""
    shots: Text = ""
    diagnostics: Text = ""
    priority: Annotated[int, Field(ge=0, lt=rules.NIGHTLY_PRIORITY)] = rules.USUAL_PRIORITY
    dry_run: bool = False


@router.post("/pause")
def pause(who: Someone, choice: SiteChoice) -> Done:
    _set_paused(who, choice.site, True)
    return Done(f"{choice.site} is paused. Work goes round it, or waits until it is resumed.")


@router.post("/resume")
def resume(who: Someone, choice: SiteChoice) -> Done:
    _set_paused(who, choice.site, False)
    return Done(f"{choice.site} is back. Backfills go on at once, and the rest with the next sync.")


def _set_paused(who: Someone, site: str, paused: bool) -> None:
    with visit(who, acting=True) as here:
        if not here.may_pause:
            raise HTTPException(403, "you need permission to edit every source's sync DAG")
        known = [state.name for state in space.sites(here.db)]
        if site not in known:
            raise UsageError(f"site: no site has that name; {text.suggestion(site, known)}")
        pauses.set_paused(here.db, site, paused, who.name)


@router.post("/retry")
def retry(who: Someone, choice: SeenProblems) -> Done:
    with visit(who, acting=True) as here:
        which = _problems(here, choice)
        asked = retries.ask(here.db, which)
        to_audit = last_audit.to_repeat(here.db, which)
    runs = [Run(f"{source}_sync") for source in asked.sources]
    if to_audit:
        runs.append(Run("shotrelay_audit", {"sites": to_audit}))
    return Done(f"Asked for another try at {text.count(asked.problems, 'problem')}.", runs)


@router.post("/acknowledge")
def acknowledge(who: Someone, form: Acknowledgement) -> Done:
    with visit(who, acting=True) as here:
        until = acknowledgements.parse_end(form.until, form.timezone)
        count = acknowledgements.acknowledge(
            here.db, _problems(here, form), reason=form.reason, until=until, person=who.name
        )
    return Done(f"Acknowledged {text.count(count, 'problem')}.")


@router.post("/accept")
def accept(who: Someone, choice: ProblemChoice) -> Done:
    """The sync lists the source again, and accepts no more than the page has shown."""
    with visit(who, acting=True) as here:
        if not (choice.source and choice.handle):
            raise UsageError("handle: name the problem and its source")
        which = _problems(here, SeenProblems(**choice.model_dump()))
        found = problems.read(here.db, which, models.Problem.code.in_(ACCEPTABLE), most=1)
        if not found:
            raise UsageError("only loss or damage at a source can be accepted")
        if found[0].acknowledged:
            raise UsageError("it is acknowledged, which keeps it held: withdraw that first")
        conf: dict[str, Any] = {"accept_held": True}
        if found[0].code == Code.SOURCE_LOSS:
            conf = {"accept_losses": answers.asked(here.db, choice.source)}
    log.info("%s accepted the changes at %s", text.printable(who.name), choice.source)
    run = Run(f"{choice.source}_sync", conf)
    return Done("The sync accepts the changes at the source.", [run])


@router.post("/withdraw")
def withdraw(who: Someone, choice: Withdrawal) -> Done:
    with visit(who, acting=True) as here:
        acknowledgements.withdraw(here.db, [choice.handle], here.editable, who.name)
    return Done("Withdrew the acknowledgement.")


def _problems(here: Visit, choice: SeenProblems) -> Filter:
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


@router.post("/backfill")
def backfill(who: Someone, form: BackfillForm) -> Done:
    """Only checks the form, so that a mistake shows here and not in a failed run's log."""
    with visit(who) as here:
        if not here.may_backfill(here.source(form.source)):
            raise HTTPException(403, f"you need permission to edit {form.source}_backfill")
    if not form.to:
        raise UsageError("to: choose at least one site")
    conf = form.model_dump(exclude={"source"})
    parsers = {"campaigns": parse_campaigns, "shots": parse_shots, "diagnostics": parse_globs}
    for name, parse in parsers.items():
        conf[name] = conf[name].strip() or None
        parsed(name, parse, conf[name])
    return Done("", [Run(f"{form.source}_backfill", conf)])
