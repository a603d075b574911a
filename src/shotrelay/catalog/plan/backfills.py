"""A backfill's rule, from the request until it is finished or dropped."""

from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from datetime import timedelta

import sqlalchemy as sa

from shotrelay.catalog import history, models
from shotrelay.catalog.database import Catalog, holding, is_held, lock, try_lock
from shotrelay.catalog.delivery import replicas
from shotrelay.catalog.history import Action
from shotrelay.catalog.models import Plan, Revision, Volume
from shotrelay.catalog.plan import plans, rules
from shotrelay.catalog.plan.rules import Rule
from shotrelay.catalog.problems import problems
from shotrelay.catalog.totals import coverage
from shotrelay.domain.selection import Selection
from shotrelay.errors import UsageError

BETWEEN_TASKS = timedelta(minutes=2)
"""How long a run in Airflow keeps its claim on a rule after its last task."""
RETRY_AFTER = timedelta(hours=1)
INDEFINITELY = timedelta(days=36_500)
_MOST_DIAGNOSTICS_NAMED = 200


@dataclass(frozen=True)
class Contents:
    first_shot: int | None
    last_shot: int | None
    diagnostics: list[str]


def size_of(db: sa.Connection, source: str, selection: Selection) -> int | None:
    """The size of the selection in bytes, or None if it selects nothing."""
    query = sa.select(sa.func.sum(Revision.size))
    size = db.scalar(query.where(Revision.source == source, rules.selected(selection)))
    return None if size is None else int(size)


def has_known(db: sa.Connection, source: str, selection: Selection) -> bool:
    its = (Revision.source == source, Revision.current, rules.matches(selection))
    return bool(db.scalar(sa.select(sa.exists().where(*its))))


def contents(db: sa.Connection, source: str, campaigns: frozenset[str] | None) -> Contents:
    there = (Revision.source == source, rules.selected(Selection(campaigns)))
    ends = sa.select(sa.func.min(Revision.shot), sa.func.max(Revision.shot)).where(*there)
    first, last = db.execute(ends).one()
    names = sa.select(Revision.diagnostic).distinct().where(*there).order_by(Revision.diagnostic)
    return Contents(first, last, [n for n in db.scalars(names.limit(_MOST_DIAGNOSTICS_NAMED)) if n])


def find(db: sa.Connection, new: Rule) -> Rule | None:
    for rule in rules.of_source(db, new.source):
        if not rule.configured and (rule.sites, rule.selection) == (
            new.sites,
            new.selection,
        ):
            return rule
    return None


def add(db: sa.Connection, new: Rule) -> Rule:
    """Adds the rule. If the same sites and selection already have one, starts that one again."""
    lock(db, "register")
    rule = find(db, new) or replace(new, id=rules.insert(db, new))
    # With a later time, this wins over the copies of the rule in the stores.
    again = {
        "filled": False,
        "proposed": False,
        "retry_at": None,
        "created_at": rules.next_moment(db),
    }
    rules.update(db, rule.id, priority=new.priority, **again)
    return replace(rule, priority=new.priority, filled=False, proposed=False)


def approve(db: sa.Connection, rule: Rule) -> None:
    if not rule.approved:
        rules.update(db, rule.id, approved=True, proposed=False, retry_at=None)
        coverage.outdate(db, rule.source, rule.selection)


def drop(db: sa.Connection, rule: Rule) -> None:
    """Deletes the rule and cancels its work. Files that have arrived stay, and stay verified."""
    plans.lock_planning(db, rule.source)
    rules.record_dropped(db, rule, rules.next_moment(db))
    rules.delete(db, rule.id)
    if rule.filled:
        # The nightly plan has its volumes by now, and deletes the unstarted ones in its next round.
        plans.mark_outdated(db, Plan.source == rule.source, Plan.rule_id.is_(None))
    its_own = sa.select(Plan.id).where(Plan.rule_id == rule.id)
    replicas.cancel_volumes(db, "its rule was dropped", Volume.plan_id.in_(its_own))
    problems.clear(db, models.Problem.plan_id.in_(its_own))
    coverage.outdate(db, rule.source, rule.selection)


def named(db: sa.Connection, rule_id: int) -> Rule:
    """The backfill that a person has named."""
    if not (rule := rules.get(db, rule_id)):
        raise UsageError(f"there is no rule {rule_id}: look at the list again (`shotrelay rules`)")
    if rule.configured:
        raise UsageError(
            f"rule {rule_id} comes from the configuration: "
            f"change sources.{rule.source}.replicate_to instead"
        )
    return rule


def stop(db: sa.Connection, rule: Rule, person: str) -> None:
    drop(db, rule)
    history.record(db, person, Action.DROP, rule.source, str(rule))


def prioritize(db: sa.Connection, rule: Rule, priority: int, person: str) -> None:
    """It applies to the volumes that have not started yet."""
    lock(db, "register")
    rules.update(db, rule.id, priority=priority, created_at=rules.next_moment(db))
    db.execute(sa.update(Plan).where(Plan.rule_id == rule.id).values(priority=priority))
    history.record(db, person, Action.PRIORITIZE, rule.source, f"{rule}: {priority}")


def narrow(db: sa.Connection, source: str, site: str, selection: Selection) -> None:
    """Takes the selection out of what the source's backfills want at the site."""
    lock(db, "register")
    for rule in rules.of_source(db, source):
        if rule.configured or site not in rule.sites or not rule.selection.meets(selection):
            continue
        left = rule.selection.minus(selection)
        others = tuple(other for other in rule.sites if other != site)
        parts = [replace(rule, sites=others)] * bool(others)
        parts += [replace(rule, sites=(site,), selection=left)] if left else []
        replace_by(db, rule, parts)


def replace_by(db: sa.Connection, rule: Rule, parts: list[Rule]) -> None:
    """The first part keeps the rule's id, and its work."""
    kept = False
    for part in parts:
        if same := find(db, part):
            approved = same.approved or rule.approved
            rules.update(db, same.id, approved=approved, created_at=rules.next_moment(db))
        elif kept:
            state = {"filled": rule.filled, "proposed": rule.proposed}
            rules.update(db, rules.insert(db, part), **state, created_at=rules.next_moment(db))
        else:
            rules.redefine(db, rule, part)
            kept = True
    if not kept:
        drop(db, rule)
    plans.mark_outdated(db, Plan.source == rule.source)
    coverage.outdate(db, rule.source, rule.selection)


def conclude(
    db: sa.Connection, rule_id: int, *, filled: bool, wait: timedelta = RETRY_AFTER
) -> None:
    retry_at = None if filled else sa.func.now() + wait
    rules.update(db, rule_id, filled=filled, retry_at=retry_at, attended_until=None)


def postpone(db: sa.Connection, rule_id: int, wait: timedelta) -> None:
    """Keeps Airflow from starting a run for the rule during `wait`."""
    rules.update(db, rule_id, retry_at=sa.func.now() + wait)


def retry_now(db: sa.Connection) -> None:
    table = models.Rule
    soon = table.retry_at <= sa.func.now() + RETRY_AFTER
    db.execute(sa.update(table).where(soon).values(retry_at=None))


def extend_claim(db: sa.Connection, rule_id: int) -> None:
    rules.update(db, rule_id, attended_until=sa.func.now() + BETWEEN_TASKS)


def claiming(catalog: Catalog, rule_id: int) -> AbstractContextManager[None]:
    """Keeps other runs from claiming the rule, until the block ends or the process dies."""
    return holding(catalog, f"rule {rule_id}")


def is_claimed(db: sa.Connection, rule_id: int) -> bool:
    return is_held(db, f"rule {rule_id}")


def unclaimed(
    db: sa.Connection, source: str, *which: sa.ColumnExpressionArgument[bool]
) -> list[Rule]:
    """The unfinished backfills that no run is working on."""
    table = models.Rule
    lapsed = sa.func.coalesce(table.attended_until < sa.func.now(), True)
    return [
        rule
        for rule in rules.read(
            db, table.source == source, ~table.configured, ~table.filled, lapsed, *which
        )
        if try_lock(db, f"rule {rule.id}")
    ]


def claim_due(db: sa.Connection, source: str, *, expired_too: bool) -> Rule | None:
    """Claims a rule for which Airflow should start a run.

    `expired_too` includes the rules whose run has stopped extending its claim.
    """
    table = models.Rule
    due = sa.func.coalesce(table.retry_at < sa.func.now(), True)
    for rule in unclaimed(
        db, source, due, sa.true() if expired_too else table.attended_until.is_(None)
    ):
        extend_claim(db, rule.id)
        return rule
    return None
