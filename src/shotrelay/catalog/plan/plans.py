"""Plans, and the volumes and replicas with which they deliver what is missing."""

import json
import secrets
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, fields
from datetime import datetime, timedelta
from typing import Any, NamedTuple

import sqlalchemy as sa

from shotrelay.catalog import models
from shotrelay.catalog.database import analyze_if_grown, any_of, copy_rows, lock, records
from shotrelay.catalog.models import (
    Member,
    Replica,
    State,
    Step,
    Volume,
    Work,
)
from shotrelay.catalog.models.monitoring import PlanRun
from shotrelay.catalog.plan import rules
from shotrelay.catalog.plan.rules import Rule
from shotrelay.catalog.problems import problems
from shotrelay.codes import Code
from shotrelay.domain.routes import Route
from shotrelay.domain.selection import Selection
from shotrelay.domain.volume_cuts import Cut
from shotrelay.errors import ShotrelayError

LIVE_PRIORITY = 2 * rules.NIGHTLY_PRIORITY
AVOID_BROKEN_FOR = timedelta(hours=1)
"""A running plan avoids a broken link for this long, and then tries it again."""
_FILES_AT_ONCE = 20_000


class Request(NamedTuple):
    """What a move or a restore takes from one store, and to which site."""

    selection: Selection
    sender: str
    receiver: str

    def text(self) -> str:
        return json.dumps([self.selection.as_json(), self.sender, self.receiver])


@dataclass(frozen=True)
class Plan:
    id: int
    source: str
    work: Work
    rule_id: int | None
    approved: bool
    awaits: str | None
    """Why the plan needs approval, if it does."""
    planned_again: bool
    """It has planned again after a retryable problem, which a plan does only once."""
    outdated: bool
    """Something has changed that calls for another round of planning."""
    created_at: datetime
    planned_at: datetime
    request: str | None
    finished: bool

    @property
    def requested(self) -> Request:
        selection, sender, receiver = json.loads(self.request or "")
        return Request(Selection.from_json(selection), sender, receiver)

    def same_work(self) -> sa.Select[int]:
        """The ids of all plans for the same work. Each takes over what the earlier ones left."""
        table = models.Plan
        if self.work.is_by_shot:
            return sa.select(table.id).where(table.id == self.id)
        same_rule = table.rule_id.is_not_distinct_from(self.rule_id)
        return sa.select(table.id).where(
            table.source == self.source,
            table.work == self.work,
            same_rule,
            table.request.is_not_distinct_from(self.request),
        )

    def asked(self, db: sa.Connection) -> list[Rule]:
        """Its rules as they were made."""
        every = [] if self.request else rules.of_source(db, self.source)
        return [r for r in every if (r.id == self.rule_id if self.rule_id else r.nightly)]

    def rules(self, db: sa.Connection) -> list[Rule]:
        return rules.under_embargoes(db, self.source, self.asked(db))

    def volumes(self) -> sa.ColumnElement[bool]:
        return Volume.plan_id.in_(self.same_work())

    def shots(self) -> sa.ColumnElement[bool]:
        """Selects the shots of its source that this plan may deliver."""
        return models.Shot.plan_id == self.id if self.work.is_by_shot else sa.true()


_FIELDS = [getattr(models.Plan, field.name) for field in fields(Plan)]


def create(
    db: sa.Connection,
    source: str,
    work: Work,
    rule: Rule | None = None,
    request: Request | None = None,
) -> Plan:
    priority = rule.priority if rule else rules.NIGHTLY_PRIORITY
    if work == Work.MOVE:
        priority = rules.USUAL_PRIORITY
    if work.is_urgent:
        priority = LIVE_PRIORITY
    new = sa.insert(models.Plan).values(source=source, work=work, priority=priority)
    new = new.values(rule_id=rule and rule.id, request=request and request.text())
    return records(db, Plan, new.returning(*_FIELDS))[0]


def get(db: sa.Connection, plan_id: int) -> Plan:
    for plan in records(db, Plan, sa.select(*_FIELDS).where(models.Plan.id == plan_id)):
        return plan
    raise ShotrelayError(f"the catalog has no plan {plan_id}: start a new run")


def volumes_of(db: sa.Connection, plan_ids: Iterable[int]) -> sa.ColumnElement[bool]:
    """Selects the volumes that these plans wait for."""
    return sa.or_(sa.false(), *(get(db, plan_id).volumes() for plan_id in plan_ids))


def update(db: sa.Connection, plan_id: int, **values: Any) -> None:
    db.execute(sa.update(models.Plan).where(models.Plan.id == plan_id).values(values))


def mark_outdated(db: sa.Connection, *which: sa.ColumnElement[bool]) -> None:
    db.execute(sa.update(models.Plan).where(~models.Plan.finished, *which).values(outdated=True))


def lock_planning(db: sa.Connection, *sources: str) -> None:
    """Blocks other planners until the transaction ends. Take it before `lock_admission`."""
    for source in sorted(sources):
        lock(db, f"plan {source}")


def begin_round(db: sa.Connection, plan: Plan) -> None:
    """Locks planning for the source, and clears the problems that this round will try again."""
    lock_planning(db, plan.source)
    db.execute(sa.text("SET LOCAL work_mem = '64MB'"))
    update(db, plan.id, outdated=False, finished=False, awaits=None, planned_at=sa.func.now())
    retried: sa.ColumnElement[bool] = models.Problem.plan_id.in_(plan.same_work())
    if plan.work == Work.RESTORE:
        # It looks only once for what its store lacks.
        retried &= (models.Problem.plan_id != plan.id) | (models.Problem.code != Code.NO_GOOD_COPY)
    problems.clear(db, retried)
    if plan.work == Work.SYNC:
        # The sync takes over what finished backfills, repairs and live plans left undone.
        table = models.Plan
        filled = [rule.id for rule in rules.of_source(db, plan.source) if rule.filled]
        ended = sa.and_(table.work.in_([work for work in Work if work.is_partial]), table.finished)
        theirs = sa.select(table.id).where(
            table.source == plan.source, table.rule_id.in_(filled) | ended
        )
        problems.clear(db, models.Problem.plan_id.in_(theirs))


def delete_unstarted_volumes(db: sa.Connection, plan: Plan) -> int:
    """Deletes the volumes that have not started, so that their files can be planned again.

    Returns the bytes of those that were still waiting.
    """
    unstarted = db.execute(
        sa.select(Volume.id, sa.case((Replica.finished_at.is_(None), Volume.size), else_=0))
        .join_from(Replica, Volume)
        .where(plan.volumes())
        .where(Replica.upstream.is_(None), Replica.admitted_at.is_(None))
        .with_for_update(of=Replica)
    ).all()
    ids = any_of(volume for volume, _ in unstarted)
    db.execute(sa.delete(Member).where(Member.volume_id == ids))
    db.execute(sa.delete(Volume).where(Volume.id == ids))
    return sum(size for _, size in unstarted)


class BrokenLink(NamedTuple):
    sender: str
    receiver: str
    volume: str
    code: Code
    reason: str


def broken_links(db: sa.Connection, plan: Plan) -> list[BrokenLink]:
    query = (
        sa.select(Replica.upstream, Replica.site, Volume.name, Replica.code, Replica.reason)
        .join(Volume)
        .where(Volume.plan_id == plan.id, Replica.finished_at > sa.func.now() - AVOID_BROKEN_FOR)
        .where(Replica.state == State.FAILED, Replica.failed_step == Step.TRANSFER)
    )
    return list({link[:2]: link for link in records(db, BrokenLink, query)}.values())


@dataclass(frozen=True)
class VolumeRoute:
    """How a volume is made, and where it goes."""

    tree: Route
    """Each site on the route, with the site that sends to it. The first site packs the volume."""
    destinations: tuple[str, ...]
    from_store: bool
    downloaded: bool
    """The files come from S3, so the first spool reserves twice their size."""

    @property
    def start(self) -> str:
        return next(iter(self.tree))


def name_volumes(db: sa.Connection, source: str, count: int) -> list[tuple[int, str]]:
    sequence = sa.func.pg_get_serial_sequence(f"{models.SCHEMA}.volume", "id")
    each = sa.select(sa.func.nextval(sequence)).select_from(sa.func.generate_series(1, count))
    # The random part keeps the name different from a lost catalog's volumes in the store.
    return [(n, f"{source}-{n:06}-{secrets.token_hex(3)}") for n in sorted(db.scalars(each))]


class Proposed(NamedTuple):
    campaign: str
    cut: Cut
    route: VolumeRoute
    oversized: bool
    superseded: bool = False


def add_volumes(db: sa.Connection, plan: Plan, proposed: Iterable[Proposed]) -> None:
    """Inserts the volumes in batches, since one statement costs as much as a hundred files."""
    batch: list[Proposed] = []
    files = 0
    for volume in proposed:
        batch.append(volume)
        if (files := files + len(volume.cut.revisions)) >= _FILES_AT_ONCE:
            _insert(db, plan, batch)
            batch, files = [], 0
    if batch:
        _insert(db, plan, batch)


def record_run(db: sa.Connection, plan_id: int, holder: str) -> None:
    db.execute(sa.insert(PlanRun).values(plan_id=plan_id, holder=holder))


def of_run(db: sa.Connection, holder: str) -> list[Plan]:
    query = sa.select(*_FIELDS).join(PlanRun).where(PlanRun.holder == holder)
    return records(db, Plan, query.order_by(models.Plan.id))


def holders(db: sa.Connection, *which: sa.ColumnElement[bool]) -> list[str]:
    """The runs that made these plans, the latest first."""
    query = sa.select(PlanRun.holder).join(models.Plan).where(*which)
    return list(db.scalars(query.order_by(models.Plan.id.desc()).limit(20)))


def update_statistics(db: sa.Connection, plan: Plan) -> None:
    """Updates PostgreSQL's statistics after a large plan, or small queries would read all of it."""
    files = db.scalar(sa.select(sa.func.sum(Volume.files)).where(Volume.plan_id == plan.id))
    if files and files >= _FILES_AT_ONCE:
        analyze_if_grown(db, Member.__table__, int(files))


def _insert(db: sa.Connection, plan: Plan, batch: Sequence[Proposed]) -> None:
    named = list(zip(name_volumes(db, plan.source, len(batch)), batch, strict=True))
    db.execute(
        sa.insert(Volume).values(plan_id=plan.id, source=plan.source),
        [
            {"id": number, "name": name, "campaign": campaign, "sites": list(route.tree)}
            | {"files": cut.files, "size": cut.size, "image_size": cut.image_size}
            | {"from_store": route.from_store, "downloaded": route.downloaded}
            | {"oversized": oversized, "superseded": superseded, "reused_bytes": cut.reusable}
            for (number, name), (campaign, cut, route, oversized, superseded) in named
        ],
    )
    db.execute(
        sa.insert(Replica).values(state=State.PLANNED),
        [
            {"volume_id": number, "site": site, "upstream": upstream}
            | {"publishes": site in volume.route.destinations}
            for (number, _), volume in named
            for site, upstream in volume.route.tree.items()
        ],
    )
    members = ((number, each) for (number, _), volume in named for each in volume.cut.revisions)
    copy_rows(db, Member.__table__, {"volume_id": "int8", "revision_id": "int8"}, members)
