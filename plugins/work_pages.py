"""The pages of rules and history, and those on which work is ordered and followed."""

from contextlib import suppress
from dataclasses import dataclass
from typing import Annotated

from fastapi import APIRouter, Query
from fastapi.responses import HTMLResponse
from pydantic import Field

from shotrelay.catalog import history, models
from shotrelay.catalog.database import now
from shotrelay.catalog.plan import backfills, outcomes, plans, rules, runs
from shotrelay.catalog.plan.rules import Rule
from shotrelay.catalog.problems import problems
from shotrelay.catalog.reports import progress
from shotrelay.catalog.reports.months import Month
from shotrelay.catalog.reports.progress import Backfill
from shotrelay.codes import Code
from shotrelay.config.units import parse_campaigns
from shotrelay.errors import UsageError
from shotrelay.plugins import problem_rows
from shotrelay.plugins.access import Someone, Visit, visit
from shotrelay.plugins.airflow_state import UPKEEP, Run
from shotrelay.plugins.inputs import Text
from shotrelay.plugins.orders import Order
from shotrelay.plugins.part import Part

router = APIRouter(default_response_class=HTMLResponse)

_EVENTS_A_PAGE = 50
_RUNS_LISTED = 10
_PROBLEMS_SHOWN = 4


@dataclass(frozen=True)
class Followed:
    """An unfinished backfill, and what is really being done about it."""

    progress: Backfill
    run: Run | None
    is_running: bool
    obstacle: str | None
    question: problem_rows.Row | None
    open_problems: int


def followed(here: Visit) -> list[Followed]:
    found = []
    for one in (one for one in progress.backfills(here.db) if one.rule.source in here.sources):
        rule, dag_id = one.rule, f"{one.rule.source}_backfill"
        holders = plans.holders(here.db, models.Plan.rule_id == rule.id)
        run = next((run for run in here.airflow.going if run.holder in holders), None)
        obstacle, its = here.airflow.obstacle(dag_id), problems.of_rule(rule.id)
        asked = problems.read(here.db, its, problems.matching(code=Code.APPROVAL), most=1)
        is_running = bool(run and not obstacle) or backfills.is_claimed(here.db, rule.id)
        question = next(iter(problem_rows.rows(here, asked)), None)
        count = problems.count(here.db, its).open - len(asked)
        found.append(Followed(one, run, is_running, obstacle, question, count))
    return found


def upkeep_under_way(here: Visit) -> list[Run]:
    going = (run for run in here.airflow.going if run.kind in UPKEEP and not run.only_looks)
    return [run for run in going if here.visitor.may("GET", run.dag_id)]


@router.get("/parts/rules")
def standing_rules(who: Someone) -> HTMLResponse:
    with visit(who) as here:
        return Part(here).render(
            "rules",
            backfills=followed(here),
            rules=[r for name in here.sources for r in rules.of_source(here.db, name) if r.nightly],
            embargoes=[one for name in here.sources for one in rules.embargoes(here.db, name)],
        )


@router.get("/parts/history")
def past(who: Someone, page: Annotated[int, Field(ge=1, le=10**9)] = 1) -> HTMLResponse:
    with visit(who) as here:
        skip, this = (page - 1) * _EVENTS_A_PAGE, Month.of(now(here.db))
        events = history.newest(here.db, here.sources, _EVENTS_A_PAGE + 1, skip)
        dags = (f"{source}_{kind}" for source in here.sources for kind in ("backfill", *UPKEEP))
        return Part(here).render(
            "history",
            events=events[:_EVENTS_A_PAGE],
            page=page,
            has_more=len(events) > _EVENTS_A_PAGE,
            months=[this.shifted(-back) for back in range(12)],
            runs=here.airflow.latest([dag for dag in dags if who.may("GET", dag)], _RUNS_LISTED),
        )


@router.get("/parts/order")
def order_form(who: Someone, order: Annotated[Order, Query()]) -> HTMLResponse:
    with visit(who) as here:
        here.require(order.source, order.kind)
        part = Part(here)
        found = reversed(part.contents(order.source).items())
        listed = {name: one for name, one in found if _can_be_named(name)}
        ticked, typed = frozenset[str](), order.campaigns
        with suppress(UsageError):
            only = Order(source=order.source, campaigns=order.campaigns)
            ticked = only.selection(part).campaigns or ticked
            typed = ", ".join(sorted(ticked - listed.keys()))
        return part.render(
            "order",
            order=order,
            campaigns=listed.values(),
            ticked=ticked,
            typed=typed,
        )


def _can_be_named(campaign: str) -> bool:
    """A name that has a comma, or looks like a range, would select other campaigns."""
    with suppress(ValueError):
        return parse_campaigns(campaign) == {campaign}
    return False


def _described(part: Part, order: Order, rule: Rule | None) -> str:
    with suppress(UsageError):
        return str(rule.selection if rule else order.selection(part))
    return str(order)


@router.get("/parts/run")
def one_run(who: Someone, dag: Text, run: Text) -> HTMLResponse:
    with visit(who) as here:
        part, db, its = Part(here), here.db, here.run(dag, run)
        plan = next(reversed(plans.of_run(db, its.holder)), None)
        rule_id = plan and plan.rule_id
        found = [p for p in outcomes.open_problems(db, plan) if p.is_open] if plan else []
        shown = [p for p in found if p.code not in (Code.APPROVAL, Code.RULE_DROPPED)]
        order = Order.of(its)
        rule = rules.get(db, rule_id or 0)
        return part.render(
            "run",
            run=its,
            order=order,
            selection=_described(part, order, rule),
            rule=rule,
            was_dropped=bool(rule_id and not rule),
            note=runs.note(db, its.holder),
            tasks=here.airflow.tasks(its),
            backfill=next((f for f in followed(here) if f.progress.rule.id == rule_id), None),
            volumes=outcomes.count_volumes(db, plan) if plan and not rule_id else None,
            problems=problem_rows.rows(here, shown[:_PROBLEMS_SHOWN]),
        )
