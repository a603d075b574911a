"""Pausing sites, and starting syncs and audits."""

from fastapi import APIRouter, HTTPException
from pydantic import BaseModel

from shotrelay import text
from shotrelay.catalog.plan import rules
from shotrelay.catalog.problems import problems
from shotrelay.catalog.sites import pauses, space
from shotrelay.codes import Code
from shotrelay.errors import UsageError
from shotrelay.plugins.access import Someone, Visit, visit
from shotrelay.plugins.actions.done import Call, Done, start, start_if_possible
from shotrelay.plugins.airflow_state import AUDIT
from shotrelay.plugins.inputs import Text

router = APIRouter()


class SiteChoice(BaseModel):
    site: Text


class SourceChoice(BaseModel):
    source: Text


class DagChoice(BaseModel):
    dag: Text


class AuditForm(BaseModel):
    sites: list[Text] = []
    full: bool = False
    repair: bool = False


@router.post("/pause")
def pause(who: Someone, choice: SiteChoice) -> Done:
    with visit(who, acting=True) as here:
        _set_paused(here, choice.site, True)
    return Done(f"{choice.site} is paused. Work goes round it, or waits until it is resumed.")


@router.post("/resume")
def resume(who: Someone, choice: SiteChoice) -> Done:
    with visit(who, acting=True) as here:
        held_up = problems.count_by_place(here.db, problems.matching(code=Code.PAUSED))
        _set_paused(here, choice.site, False)
        done = Done(f"{choice.site} is resumed.")
        for source in here.sources:
            wants = any(choice.site in rule.sites for rule in rules.nightly(here.db, source))
            if wants or any(source == place[0] for place in held_up):
                done += start_if_possible(here, f"{source}_sync")
    return done


def _set_paused(here: Visit, site: str, paused: bool) -> None:
    if not here.may_pause:
        raise HTTPException(403, "you need permission to edit every source's sync DAG")
    known = [state.name for state in space.sites(here.db)]
    if site not in known:
        raise UsageError(f"site: no site has that name; {text.suggestion(site, known)}")
    pauses.set_paused(here.db, site, paused, here.visitor.name)


@router.post("/sync")
def sync(who: Someone, choice: SourceChoice) -> Done:
    with visit(who) as here:
        return start(here, f"{here.source(choice.source)}_sync")


@router.post("/audit")
def audit(who: Someone, form: AuditForm) -> Done:
    with visit(who) as here:
        here.require_audit()
        stores = {site.name: site for site in space.sites(here.db) if site.store}
        if not form.sites or not stores.keys() >= set(form.sites):
            raise UsageError(f"stores: choose at least one of {', '.join(stores)}")
        for site in (site for site in form.sites if stores[site].paused):
            raise UsageError(f"{site} is paused, so it would be skipped: resume it first")
        return start(here, AUDIT, form.model_dump())


@router.post("/unpause")
def unpause(who: Someone, choice: DagChoice) -> Done:
    with visit(who) as here:
        if choice.dag not in here.airflow.is_paused:
            raise HTTPException(404, "there is no such DAG that you may read")
        if not who.may("PUT", choice.dag):
            raise HTTPException(403, f"you need permission to edit {choice.dag}")
    call = Call("PATCH", choice.dag, {"is_paused": False}, f"unpause {choice.dag}")
    return Done(f"{choice.dag} is no longer paused.", [call])
