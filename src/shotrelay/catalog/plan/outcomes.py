"""How far a plan has got, and its result.

A plan covers its own volumes, and those of earlier plans for the same work that were still on their
way when it was made.
"""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import sqlalchemy as sa

from shotrelay import text
from shotrelay.catalog import models
from shotrelay.catalog.models import Replica, State, Step, Volume
from shotrelay.catalog.plan import rules
from shotrelay.catalog.plan.plans import Plan
from shotrelay.catalog.problems import problems
from shotrelay.catalog.problems.problems import Counts, Problem
from shotrelay.codes import Code


@dataclass(frozen=True)
class VolumeCounts:
    volumes: int
    volumes_left: int
    size: int
    size_left: int


@dataclass(frozen=True)
class Outcome:
    source: str
    files: int
    size: int
    volumes: int
    sent: dict[tuple[str, str], int]
    """The bytes sent over each link."""
    problems: list[Problem]
    """The plan's problems, up to a limit. The open ones come first."""
    volumes_left: int
    unlisted: Counts = field(default_factory=Counts)
    """How many more problems there are."""
    reused: int = 0
    """The part of `size` that the sites had already."""
    ahead: dict[tuple[str, str], int] = field(default_factory=dict)
    """The bytes of incomplete shots that were sent over each link."""

    @property
    def ok(self) -> bool:
        return not self.volumes_left and not any(problem.is_open for problem in self.problems)

    def summary(self) -> Iterator[str]:
        if self.volumes:
            files, volumes = text.count(self.files, "file"), text.count(self.volumes, "volume")
            yield f"{self.source}: verified {files} ({text.size(self.size)}) in {volumes}"
        else:
            yield f"{self.source}: nothing {'new to deliver' if self.ok else 'was delivered'}"
        if self.reused:
            yield f"{self.source}: reused {text.size(self.reused)} that the sites had already"
        for (sender, receiver), size in self.sent.items():
            yield f"{sender}>{receiver}: sent {text.size(size)}"
        for (sender, receiver), size in self.ahead.items():
            yield f"{sender}>{receiver}: sent {text.size(size)} ahead, of incomplete shots"

    def shortfall(self) -> str:
        blocking = [problem for problem in self.problems if problem.is_open]
        if not blocking:
            return f"{text.count(self.volumes_left, 'volume')} still on the way"
        return f"{text.count(len(blocking) + self.unlisted.open, 'problem')}, first: {blocking[0]}"


def _replicas(plan: Plan, *columns: sa.SQLColumnExpression[Any]) -> sa.Select[*tuple[Any, ...]]:
    since = sa.or_(Replica.finished_at.is_(None), Replica.finished_at >= plan.created_at)
    query = sa.select(*columns).join_from(Replica, Volume)
    return query.where(plan.volumes(), since)


def has_work_left(db: sa.Connection, plan: Plan) -> bool:
    return bool(
        db.scalar(_replicas(plan, Replica.id).where(Replica.finished_at.is_(None)).limit(1))
    )


def count_volumes(db: sa.Connection, plan: Plan) -> VolumeCounts:
    left = sa.func.bool_or(Replica.finished_at.is_(None)).label("left")
    volumes = _replicas(plan, Volume.size, left).group_by(Volume.id).subquery().c
    row = db.execute(
        sa.select(
            *(sa.func.count(), sa.func.count().filter(volumes.left)),
            *(sa.func.sum(volumes.size), sa.func.sum(volumes.size).filter(volumes.left)),
        )
    ).one()
    return VolumeCounts(*(int(value or 0) for value in row))


def open_problems(db: sa.Connection, plan: Plan, most: int = 100) -> list[Problem]:
    """The plan's first few problems. Those that need action come first."""
    if plan.rule_id and not plan.rules(db):
        return [
            Problem(plan.source, Step.PLAN, Code.RULE_DROPPED, f"rule {plan.rule_id} was dropped")
        ]
    concerning = list(_concerning(db, plan))
    if not plan.rule_id:
        # A rejected plan needs nobody any more, but it has failed.
        found = problems.read(db, *concerning, most=most)
        return [replace(p, blocking=True) if p.code == Code.APPROVAL else p for p in found]
    # If a whole site or link failed, a backfill is unfinished even if that is acknowledged.
    whole = problems.GENERAL & problems.BLOCKING
    faults = [
        replace(p, acknowledged=None) for p in problems.read(db, *concerning, whole, most=most)
    ]
    return faults + problems.read(db, *concerning, ~whole, most=most - len(faults))


def _concerning(db: sa.Connection, plan: Plan) -> Iterator[sa.ColumnElement[bool]]:
    table = models.Problem
    yield table.source == plan.source
    its_own = table.plan_id.in_(plan.same_work())
    yield its_own if plan.work.is_partial else its_own | table.plan_id.is_(None)
    if plan.rule_id:
        # A backfill may be what lets the copies that break an embargo go.
        yield table.code != Code.EMBARGO
    # The nightly sync repairs what audits found, unless the site is paused.
    paused = sa.exists().where(models.Site.name == table.site, models.Site.paused)
    yield sa.or_(table.step != Step.AUDIT, sa.false() if plan.rule_id else ~paused)
    # A scan's problems in other campaigns do not concern this plan.
    if (campaigns := rules.campaigns_of(plan.rules(db))) is not None:
        yield sa.or_(table.campaign.is_(None), table.campaign.in_(campaigns))


def _unlisted(db: sa.Connection, plan: Plan, listed: list[Problem]) -> Counts:
    if len(listed) < problems.MOST_REPORTED:
        return Counts()
    shown = Counter(problem.status for problem in listed)
    every = problems.count(db, *_concerning(db, plan))
    return Counts(**{status: getattr(every, status) - shown[status] for status in problems.Status})


def outcome(db: sa.Connection, plan: Plan, holder: str | None = None) -> Outcome:
    """The plan's result. With a `holder`, only what that holder delivered is counted."""
    mine = Replica.holder == holder if holder else sa.true()
    most = (sa.func.max(Replica.verified_files), sa.func.max(Replica.verified_bytes))
    arrived = _replicas(plan, *most, Volume.reused_bytes).where(
        mine, Replica.state.in_([State.VERIFIED, State.RESTORED])
    )
    files, size, reused = arrived.group_by(Volume.id).subquery().c
    sums = (sa.func.sum(files), sa.func.sum(size), sa.func.count(), sa.func.sum(reused))
    totals = db.execute(sa.select(*sums)).one()
    links = (
        _replicas(plan, Replica.upstream, Replica.site, sa.func.sum(Replica.sent_bytes))
        .where(mine, Replica.upstream.is_not(None), Replica.spooled_at >= plan.created_at)
        .group_by(Replica.upstream, Replica.site)
    )
    found = open_problems(db, plan, problems.MOST_REPORTED)
    return Outcome(
        plan.source,
        files=int(totals[0] or 0),
        size=int(totals[1] or 0),
        volumes=totals[2],
        reused=min(int(totals[3] or 0), int(totals[1] or 0)),
        sent={(sender, receiver): int(sent) for sender, receiver, sent in db.execute(links)},
        problems=found,
        unlisted=_unlisted(db, plan, found),
        volumes_left=count_volumes(db, plan).volumes_left,
    )
