"""Brings a plan to its end. Airflow and `shotrelay sync` both use it."""

import functools
from dataclasses import replace
from datetime import UTC, datetime, timedelta

from shotrelay.catalog.delivery import copies_alike, hashes
from shotrelay.catalog.models import Step, Work
from shotrelay.catalog.plan import backfills, live, outcomes, plans, restores
from shotrelay.catalog.plan.plans import Plan
from shotrelay.catalog.problems import problems
from shotrelay.catalog.problems.problems import Problem
from shotrelay.catalog.sites import nodes, pauses
from shotrelay.catalog.totals import coverage
from shotrelay.codes import Code, Fault
from shotrelay.errors import CancelledError, ShotrelayError
from shotrelay.steps.ahead.drop_drafts import drop_drafts
from shotrelay.steps.audit.amend_receipts import amend_receipts
from shotrelay.steps.audit.close_copies import close_delivered, follow_source
from shotrelay.steps.context import Context, log
from shotrelay.steps.deliver.release import release_unneeded
from shotrelay.steps.deliver.reveal import reveal
from shotrelay.steps.plan.copy_rules import keep_rules_current
from shotrelay.steps.plan.plan import plan_round
from shotrelay.steps.scan.take_prefixes import take_prefixes
from shotrelay.steps.sites.check_nodes import recheck

# A live plan recounts at most this many files, which takes about a second.
_QUICK_COUNT = 200_000
_QUICK_RECEIPTS = 20


def advance_plan(ctx: Context, plan_id: int) -> bool:
    """Does what a plan needs between its deliveries. Returns whether the plan has now ended.

    Airflow and `shotrelay sync` both call this again and again, while they run the replicas' steps.
    """
    while True:
        with ctx.catalog.snapshot() as db:
            plan = plans.get(db, plan_id)
            delivering = outcomes.has_work_left(db, plan)
        if not (delivering or plan.awaits):
            if _verify_adopted_copies(ctx, plan) or _has_more_to_offer(ctx, plan):
                plan = replace(plan, outdated=True)
            _reveal_remaining_shots(ctx, plan)
            _correct_permissions(ctx, plan)
        with ctx.catalog.snapshot() as db:
            blocking = [problem for problem in outcomes.open_problems(db, plan) if problem.is_open]
        if not _plan_again_if_useful(ctx, plan, blocking, delivering):
            break
    if delivering:
        # A run that died before its release may hold the spool space that the others wait for.
        release_unneeded(ctx)
        return False
    if plan.work.is_urgent:
        amend_receipts(ctx, plan.source, most=_QUICK_RECEIPTS)
    else:
        keep_rules_current(ctx)
    drop_drafts(ctx, plan.source, everywhere=plan.work == Work.SYNC)
    _record_end(ctx, plan, blocking)
    return True


def recover_nodes(ctx: Context, *, check_lost: bool = True) -> None:
    """Moves work away from the nodes that are down, and frees the spools of those that are back.

    `check_lost` first tries to log in to the nodes that are down, which can take until a timeout.
    """
    if not any(site.has_several for site in ctx.config.sites.values()):
        return
    with ctx.catalog.transaction() as db:
        due = nodes.sites_due(db) - pauses.paused(db)
    recheck(ctx, due if check_lost else ())
    release_unneeded(ctx)


def _verify_adopted_copies(ctx: Context, plan: Plan) -> bool:
    """Compares copies that were adopted by size with the hashes that the plan has now read.

    Returns whether there were any. Those that are wrong need another round of planning.
    """
    if plan.work.is_urgent:
        return False
    with ctx.catalog.transaction() as db:
        found = hashes.verify_adopted(db, plan.source)
    amend_receipts(ctx, plan.source)
    return found


def _has_more_to_offer(ctx: Context, plan: Plan) -> bool:
    """Whether files that could not be delivered can be now, from a prefix or under a new key."""
    try:
        if take_prefixes(ctx, plan):
            return True
    except CancelledError:
        raise
    except ShotrelayError as error:
        log.warning("Couldn't look at the files that have changed: %s", error)
    with ctx.catalog.transaction() as db:
        return plan.work.repairs and copies_alike.can_repair_now(
            db, plan.source, plan.id, ctx.config.stores
        )


def _reveal_remaining_shots(ctx: Context, plan: Plan) -> None:
    """Reveals the complete shots that no publish has revealed.

    A shot that only lost files needs no volume, and a publish may die before it reveals.
    """
    if plan.work == Work.RESTORE or not ctx.config.source(plan.source).tracks_shots:
        return
    with ctx.catalog.transaction() as db:
        wanting = {site for rule in plan.rules(db) for site in rule.sites}
        stores = set(ctx.config.stores) - pauses.paused(db)
    which = plan.shots()
    for site in sorted(stores & wanting if plan.rule_id else stores):
        try:
            ctx.retrying(functools.partial(reveal, ctx, plan.source, site, which, plan.id), tries=3)
        except CancelledError:
            raise
        except ShotrelayError as error:
            _record_problem(ctx, plan, site, Fault(error.code, str(error)))


def _correct_permissions(ctx: Context, plan: Plan) -> None:
    """Closes the copies that are more open than their source."""
    faults = close_delivered(ctx, plan.source, plan.id)
    # Urgent work does not wait for this, since millions of modes may have changed.
    if not plan.work.is_urgent:
        faults |= follow_source(ctx, plan.source)
    for site, fault in faults.items():
        _record_problem(ctx, plan, site, fault)


def _record_problem(ctx: Context, plan: Plan, site: str, fault: Fault) -> None:
    problem = Problem(plan.source, Step.PUBLISH, *fault, site, plan_id=plan.id)
    with ctx.catalog.transaction() as db:
        if problem not in outcomes.open_problems(db, plan):
            problems.record(db, [problem])


def _plan_again_if_useful(
    ctx: Context, plan: Plan, blocking: list[Problem], delivering: bool
) -> bool:
    """Plans another round if that may deliver more. Returns whether it did."""
    reason: Problem | str | None = None
    if plan.outdated:
        reason = "the sites, links or copies that it can use have changed"
    elif delivering:
        # A plan that runs for weeks must try a failed site again from time to time.
        if datetime.now(UTC) - plan.planned_at > plans.AVOID_BROKEN_FOR:
            reason = next((one for one in blocking if one.is_general and one.site), None)
    elif not plan.planned_again:
        reason = next((one for one in blocking if one.retryable), None)
    if not reason:
        return False
    log.info("Planning again: %s", reason)
    plan_round(ctx, plan.id)
    if not (delivering or plan.outdated):
        with ctx.catalog.transaction() as db:
            plans.update(db, plan.id, planned_again=True)
    return True


def _record_end(ctx: Context, plan: Plan, blocking: list[Problem]) -> None:
    with ctx.catalog.transaction() as db:
        plans.update(db, plan.id, finished=True)
        if plan.work.is_by_shot and not blocking:
            live.conclude(db, plan.id)
        # A backfill that waits for approval stays open, so that Airflow asks in its UI.
        if plan.rule_id and not plan.awaits:
            # Single files that failed are left to the nightly sync.
            site_failed = any(problem.is_general for problem in blocking)
            over_budget = any(problem.code == Code.EGRESS_BUDGET for problem in blocking)
            wait = timedelta(days=1) if over_budget else backfills.RETRY_AFTER
            backfills.conclude(db, plan.rule_id, filled=not site_failed, wait=wait)
        if plan.work == Work.RESTORE:
            restores.forget_earlier(db, plan)
    coverage.refresh(ctx.catalog, plan.source, _QUICK_COUNT if plan.work.is_urgent else None)
