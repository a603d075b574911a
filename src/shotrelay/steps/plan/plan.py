"""plan: cuts what is missing into volumes, and makes a replica for each site on their route."""

from collections.abc import Iterator, Sequence

from shotrelay import text
from shotrelay.catalog import Connection, history
from shotrelay.catalog.delivery import admission, replicas, spools
from shotrelay.catalog.history import Action
from shotrelay.catalog.models import Step, Work
from shotrelay.catalog.plan import approvals, backfills, live, outcomes, plans, rules
from shotrelay.catalog.plan.plans import Plan, Proposed, Request
from shotrelay.catalog.plan.rules import Rule
from shotrelay.catalog.problems import problems, unproven
from shotrelay.catalog.problems.problems import Problem
from shotrelay.catalog.sites import pauses, registry
from shotrelay.catalog.totals import coverage
from shotrelay.codes import Code
from shotrelay.domain.embargo import Embargo
from shotrelay.domain.selection import Selection
from shotrelay.steps.audit.close_copies import follow_source
from shotrelay.steps.context import Context, log
from shotrelay.steps.deliver.release import release_unneeded
from shotrelay.steps.plan.load import Load
from shotrelay.steps.plan.proposal import Proposal
from shotrelay.steps.plan.routing import Router
from shotrelay.steps.remove.delete import finish_removals_everywhere


def plan(ctx: Context, source: str, rule: Rule | None = None, *, approved: bool = False) -> int:
    """Plans a backfill's rule or, without one, the nightly sync. Returns the plan's id.

    A plan above `confirm_above` gets no volumes until it is approved.
    """
    return _start(ctx, source, Work.BACKFILL if rule else Work.SYNC, rule, approved)


def plan_repair(ctx: Context, source: str) -> int:
    """Plans only the replacement of damaged copies. Returns the plan's id."""
    return _start(ctx, source, Work.REPAIR, None, approved=True)


def plan_live(ctx: Context, source: str) -> int:
    """Plans the complete shots that no live plan has claimed yet. Returns the plan's id."""
    ctx.config.source(source)
    with ctx.catalog.transaction() as db:
        registry.register(db, ctx.config)
    with ctx.catalog.transaction() as db:
        plan_id = live.plan_of(db, source, ctx.holder)
        plan_id = plan_id or create(ctx, db, source, Work.LIVE, None, approved=True)
        live.claim(db, source, plan_id)
    plan_round(ctx, plan_id)
    return plan_id


def _start(ctx: Context, source: str, work: Work, rule: Rule | None, approved: bool) -> int:
    most = ctx.config.source(source).confirm_above
    follow_configuration(ctx)
    with ctx.catalog.transaction() as db:
        plan_id = create(ctx, db, source, work, rule, approved)
    plan_round(ctx, plan_id)
    if approved and most is not None and work != Work.REPAIR:
        with ctx.catalog.transaction() as db:
            if (size := outcomes.count_volumes(db, plans.get(db, plan_id)).size) > most:
                what = f"{source} would move {text.size(size)}, which is above confirm_above"
                history.record(db, ctx.person, Action.APPROVE, source, what)
    return plan_id


def follow_configuration(ctx: Context) -> None:
    """Cancels the work that the configuration no longer allows."""
    with ctx.catalog.transaction() as db:
        registry.register(db, ctx.config)
    with ctx.catalog.transaction() as db:
        replicas.cancel_other_sources(db, ctx.config.sources)
        replicas.cancel_other_routes(db, ctx.config)


def create(
    ctx: Context,
    db: Connection,
    source: str,
    work: Work,
    rule: Rule | None,
    approved: bool,
    request: Request | None = None,
) -> int:
    new = plans.create(db, source, work, rule, request)
    plans.update(db, new.id, approved=approved)
    plans.record_run(db, new.id, ctx.holder)
    return new.id


def approve(ctx: Context, plan_id: int) -> None:
    with ctx.catalog.transaction() as db:
        approvals.approve(db, plan_id, ctx.person)
    plan_round(ctx, plan_id)


def reject(ctx: Context, plan_id: int) -> str:
    """Returns what became of the plan's work."""
    with ctx.catalog.transaction() as db:
        return approvals.reject(db, plan_id, ctx.person)


def plan_round(ctx: Context, plan_id: int) -> None:
    """Replaces the plan's unstarted volumes with volumes for what is missing now."""
    with ctx.catalog.transaction() as db:
        plan = plans.get(db, plan_id)
    if not plan.work.is_urgent:
        # Close folders before new files arrive in them. `advance_plan` reports any errors.
        follow_source(ctx, plan.source)
        release_unneeded(ctx, leftovers=True)
        finish_removals_everywhere(ctx, plan.source)
        coverage.refresh(ctx.catalog, plan.source)
    with ctx.catalog.transaction() as db:
        plans.begin_round(db, plan)
        awaits = _add_volumes(ctx, db, plan)
        admission.keep_for_live(db, ctx.config)
        left = outcomes.count_volumes(db, plan)
    if not plan.work.is_urgent:
        with ctx.catalog.transaction() as db:
            plans.update_statistics(db, plan)
        # Approving a rule makes its campaigns' totals out of date, and deliveries update only
        # totals that are current.
        coverage.refresh(ctx.catalog, plan.source)
    volumes = text.count(left.volumes_left, "volume")
    log.info(
        "%s", awaits or f"{plan.source} has {volumes} to deliver ({text.size(left.size_left)})"
    )


def _add_volumes(ctx: Context, db: Connection, plan: Plan) -> str | None:
    """Adds the plan's volumes. If the plan needs approval, adds none, asks and returns why."""
    plan_rules = plan.rules(db)
    for rule in (rule for rule in plan_rules if rule.proposed and not plan.approved):
        why = (
            f"backfill {rule.id} wants {plan.source} at {', '.join(rule.sites)}, and was restored "
            "from a copy of the rules that not all stores agree with"
        )
        approvals.ask(db, plan, why)
        return why
    most = ctx.config.sources[plan.source].confirm_above
    if plan.approved or (plan.rule_id and all(_is_allowed(db, rule, most) for rule in plan_rules)):
        most = None
    ready = live.ready_spools(db) if plan.work.is_urgent else None
    embargoes = rules.embargoes(db, plan.source)
    router = Router(
        *(ctx, plan.source, pauses.paused(db), plans.broken_links(db, plan)),
        live=ready,
        embargoes=embargoes,
        restoring=plan.work == Work.RESTORE,
    )
    if not plan.work.is_partial:
        wanting = {site for rule in plan_rules for site in rule.sites}
        router.confirm(wanting.intersection(ctx.config.stores))
    proposal = Proposal(ctx, db, plan.source, router, plan)
    load = Load()

    def within_the_limit(allowed: int) -> Iterator[Proposed]:
        for volume in proposal.volumes(plan_rules):
            load.add(volume)
            if most is None or load.size - allowed <= most:
                yield volume

    with db.begin_nested() as draft:
        # Bytes that were approved for an earlier plan need no second approval.
        allowed = plans.delete_unstarted_volumes(db, plan) + approvals.take_allowance(db, plan)
        plans.add_volumes(db, plan, within_the_limit(allowed))
        if is_large := most is not None and load.size - allowed > most:
            draft.rollback()
    if is_large:
        who = plan.source
        for rule in plan.asked(db) if plan.rule_id else ():
            who = f"backfill {rule.id} ({rule.selection} of {who}, at {', '.join(rule.sites)})"
        why = f"{who} would move {load}, which is above confirm_above ({text.size(most or 0)})"
        approvals.ask(db, plan, why, load.size, load.lines(), load.first_revisions)
        return why
    problems.record(db, proposal.problems())
    if not plan.work.is_partial:
        problems.record(db, list(unproven.problems(db, plan.source, plan_rules, plan.id)))
        problems.record(db, list(_remarks(ctx, db, plan, embargoes)))
    # Files without a route were not counted, so a later round must check the limit again.
    if most is None or not router.unserved:
        plans.update(db, plan.id, approved=True)
        for rule in plan_rules:
            backfills.approve(db, rule)
    return None


def _remarks(
    ctx: Context, db: Connection, plan: Plan, embargoes: Sequence[Embargo]
) -> Iterator[Problem]:
    def note(code: Code, reason: str, site: str) -> Problem:
        return Problem(plan.source, Step.PLAN, code, reason, site, plan_id=plan.id, blocking=False)

    asked = plan.asked(db)
    withheld = {
        site: embargo
        for embargo in embargoes
        for rule in asked
        if rule.selection.meets(embargo.selection)
        for site in set(rule.sites) - embargo.sites
    }
    scanned = coverage.campaigns(db, plan.source, Selection())
    for site, embargo in sorted(withheld.items()):
        reason = f"{embargo}, so {site} gets none of that"
        if embargo.campaigns and embargo.campaigns.isdisjoint(scanned):
            reason += ". No scanned campaign has such a name: check it if the data exists already"
        yield note(Code.WITHHELD, reason, site)
    for site, names in spools.left_behind(db, plan.source, ctx.config.sites).items():
        reason = (
            f"{site} is no longer configured, but its spool may still have "
            f"{text.count(len(names), 'volume')}, such as {names[0]}: remove its spool by hand, "
            f"and run `shotrelay site retire {site}`"
        )
        yield from [note(Code.SPOOL_LEFT, reason, site)] * (plan.work == Work.SYNC)


def _is_allowed(db: Connection, rule: Rule, most: int | None) -> bool:
    if rule.approved or most is None:
        return True
    return (backfills.size_of(db, rule.source, rule.selection) or 0) <= most
