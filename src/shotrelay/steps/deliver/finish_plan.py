"""What Airflow and `shotrelay sync` share in seeing a plan through."""

import functools
from dataclasses import replace
from datetime import UTC, datetime

import sqlalchemy as sa

from shotrelay.catalog.delivery import hashes
from shotrelay.catalog.models import Step, Work
from shotrelay.catalog.plan import backfills, live, outcomes, plans
from shotrelay.catalog.plan.plans import Plan
from shotrelay.catalog.problems import problems
from shotrelay.catalog.problems.problems import Problem
from shotrelay.catalog.sites import nodes, pauses
from shotrelay.catalog.totals import coverage
from shotrelay.codes import Fault
from shotrelay.errors import CancelledError, ShotrelayError
from shotrelay.steps.audit.close_copies import close_delivered, follow_source
from shotrelay.steps.context import Context, log
from shotrelay.steps.deliver.lease import ReplicaStep
from shotrelay.steps.deliver.pack import pack
from shotrelay.steps.deliver.publish import publish
from shotrelay.steps.deliver.release import release_unneeded
from shotrelay.steps.deliver.reveal import reveal
from shotrelay.steps.deliver.stage import stage
from shotrelay.steps.deliver.transfer import transfer
from shotrelay.steps.plan.plan import plan_round
from shotrelay.steps.sites.check_nodes import recheck

# Files that are counted in about a second, for which the next pulse might wait.
_QUICK_COUNT = 200_000

STEPS: dict[Step, ReplicaStep] = {
    Step.STAGE: stage,
    Step.PACK: pack,
    Step.TRANSFER: transfer,
    Step.PUBLISH: publish,
}


def is_finished(ctx: Context, plan_id: int, *, tending: bool = True) -> bool:
    """Whether nothing more will come of the plan. It gets another round where that may help.

    Without `tending`, the caller must `tend_nodes` itself.
    """
    if tending and _has_nodes_to_tend(ctx):
        with ctx.catalog.transaction() as db:
            urgent = plans.get(db, plan_id).work == Work.LIVE
        tend_nodes(ctx, patient=not urgent)
    while True:
        with ctx.catalog.snapshot() as db:
            plan = plans.get(db, plan_id)
            busy = outcomes.has_work_left(db, plan)
        if not (busy or plan.awaits):
            with ctx.catalog.transaction() as db:
                # What it has read at the source may prove adopted copies right or wrong.
                if plan.work != Work.LIVE and hashes.settle(db, plan.source):
                    plan = replace(plan, outdated=True)
            _reveal_the_rest(ctx, plan)
            _close_the_rest(ctx, plan)
        with ctx.catalog.snapshot() as db:
            blocking = [problem for problem in outcomes.open_problems(db, plan) if problem.is_open]
        if not (why := _reason_to_plan_again(plan, blocking, busy)):
            break
        log.info("Planning again: %s", why)
        plan_round(ctx, plan.id)
        if not (busy or plan.outdated):
            with ctx.catalog.transaction() as db:
                plans.update(db, plan.id, mended=True)
    if busy:
        # A delivery that died before its release may be what the rest waits for.
        release_unneeded(ctx)
    else:
        with ctx.catalog.transaction() as db:
            plans.update(db, plan.id, finished=True)
            if plan.work == Work.LIVE and not blocking:
                live.conclude(db, plan.id)
            # One that waits for approval is taken up by Airflow, which asks in the UI.
            if plan.rule_id and not plan.awaits:
                # Single bad files are left to the nightly sync.
                whole_sites = any(problem.is_general for problem in blocking)
                backfills.conclude(db, plan.rule_id, filled=not whole_sites)
        coverage.refresh(ctx.catalog, plan.source, _QUICK_COUNT if plan.work == Work.LIVE else None)
    return not busy


def _has_nodes_to_tend(ctx: Context) -> bool:
    return any(site.has_several for site in ctx.config.sites.values())


def tend_nodes(ctx: Context, *, patient: bool = True) -> None:
    """Take the work from lost nodes, and clear the spools of those that are back.

    Only a `patient` caller looks for the lost ones, which may take a login's timeout.
    """
    if not _has_nodes_to_tend(ctx):
        return
    with ctx.catalog.transaction() as db:
        due = nodes.sites_due(db) - pauses.paused(db)
    recheck(ctx, due if patient else ())
    release_unneeded(ctx)


def _reveal_the_rest(ctx: Context, plan: Plan) -> None:
    """A shot that only lost files needs no volume, and a publish may die before its reveal."""
    if not ctx.config.source(plan.source).tracks_shots:
        return
    with ctx.catalog.transaction() as db:
        wanting = {site for rule in plan.rules(db) for site in rule.sites}
        stores = set(ctx.config.stores) - pauses.paused(db)
    which = live.in_plan(plan.id) if plan.work == Work.LIVE else sa.true()
    for site in sorted(stores & wanting if plan.rule_id else stores):
        try:
            ctx.retrying(functools.partial(reveal, ctx, plan.source, site, which, plan.id), tries=3)
        except CancelledError:
            raise
        except ShotrelayError as error:
            _note(ctx, plan, site, Fault(error.code, str(error)))


def _close_the_rest(ctx: Context, plan: Plan) -> None:
    faults = close_delivered(ctx, plan.source, plan.id)
    # A live shot doesn't wait for what may be millions of changes.
    if plan.work != Work.LIVE:
        faults |= follow_source(ctx, plan.source)
    for site, fault in faults.items():
        _note(ctx, plan, site, fault)


def _note(ctx: Context, plan: Plan, site: str, fault: Fault) -> None:
    problem = Problem(plan.source, Step.PUBLISH, *fault, site, plan_id=plan.id)
    with ctx.catalog.transaction() as db:
        if problem not in outcomes.open_problems(db, plan):
            problems.record(db, [problem])


def _reason_to_plan_again(plan: Plan, blocking: list[Problem], busy: bool) -> str | None:
    if plan.outdated:
        return "a site, a link or a copy has come or gone"
    # Work that runs for weeks must not give a site up for good.
    overdue = datetime.now(UTC) - plan.planned_at > plans.AVOID_BROKEN_FOR
    for problem in blocking:
        if busy and overdue and problem.is_general and problem.site:
            return str(problem)
        if not busy and problem.retryable and not plan.mended:
            return str(problem)
    return None
