"""Which files a restore brings back to their source."""

from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

import sqlalchemy as sa
from sqlalchemy.orm import aliased

from shotrelay.catalog.database import any_of, copy_rows, number_array
from shotrelay.catalog.delivery import holdings, leases
from shotrelay.catalog.delivery.leases import Lease
from shotrelay.catalog.delivery.replicas import Replica
from shotrelay.catalog.models import Exception_, Kind, Member, Revision, State, Step
from shotrelay.catalog.models import Replica as ReplicaTable
from shotrelay.catalog.models.upkeep import PlanFile
from shotrelay.catalog.plan import plans, rules
from shotrelay.catalog.plan.plans import Plan, Request
from shotrelay.catalog.problems import problems
from shotrelay.codes import Code, Fault

_AT_ONCE = 50_000


class Candidate(NamedTuple):
    """A file that the source has, or has had."""

    key: bytes
    is_file: bool
    revision: int | None
    """The revision of it that the store shows."""
    size: int | None
    elsewhere: list[str] | None
    """The sites that have its newest revision, if this store doesn't."""


def candidates(db: sa.Connection, source: str, request: Request) -> Iterator[list[Candidate]]:
    old, site = aliased(Revision), request.sender
    older = holdings.copies(old.id, old.size).join(old, old.id == Member.revision_id)
    older = older.where(old.source == Revision.source, old.key == Revision.key, ~old.current)
    older = older.where(ReplicaTable.site == site, holdings.VERIFIED, Revision.gone_at.is_(None))
    # If the store has had the newest, the older ones are no longer at their paths.
    had = sa.select(Exception_.revision_id).join(ReplicaTable).where(ReplicaTable.site == site)
    had = had.where(Exception_.revision_id == Revision.id, Exception_.damaged).correlate(Revision)
    last = older.where(~had.exists()).order_by(old.sequence.desc()).limit(1)
    earlier = last.correlate(Revision).lateral()
    found = holdings.sites_of_revision().lateral()
    here = holdings.among(found.c.sites, site)
    anywhere = sa.func.cardinality(found.c.sites) > 0
    expected = (Revision.gone_at.is_(None), anywhere, had.exists())
    query = (
        sa.select(Revision.key, Revision.kind != Kind.DIRECTORY)
        .add_columns(sa.case((here, Revision.id), else_=earlier.c.id))
        .add_columns(sa.case((here, Revision.size), else_=earlier.c.size))
        .add_columns(sa.case((~here, found.c.sites)))
        .join_from(Revision, found, sa.true())
        .outerjoin(earlier, ~here)
        .where(Revision.source == source, Revision.current, Revision.moved_to.is_(None))
        .where(rules.matches(request.selection), sa.or_(*expected))
    )
    with db.execute(query.execution_options(yield_per=_AT_ONCE)) as rows:
        for some in rows.partitions():
            yield [Candidate(*row) for row in some]


def forget_earlier(db: sa.Connection, plan: Plan) -> None:
    db.execute(sa.delete(PlanFile).where(PlanFile.plan_id.in_(plan.same_work())))


def add(db: sa.Connection, plan: Plan, revisions: Iterable[int]) -> None:
    rows = ((plan.id, revision) for revision in revisions)
    copy_rows(db, PlanFile.__table__, {"plan_id": "int8", "revision_id": "int8"}, rows)


def waiting(plan: Plan) -> sa.Select[int]:
    query = sa.select(Revision.id).join(PlanFile, PlanFile.revision_id == Revision.id)
    return query.where(PlanFile.plan_id.in_(plan.same_work()))


def record_restored(
    db: sa.Connection,
    lease: Lease,
    replica: Replica,
    tokens: Mapping[int, str],
    failed: Mapping[int, Fault],
) -> None:
    """With their new tokens, the next scan takes the files for the revisions that they are."""
    leases.renew(db, lease)
    arrays = sa.func.unnest(
        number_array(tokens), sa.literal(list(tokens.values()), sa.ARRAY(sa.Text))
    )
    new = arrays.table_valued("id", "token").render_derived().c
    retoken = sa.update(Revision).where(Revision.id == new.id, Revision.current)
    db.execute(retoken.values(token=new.token, seen_at=sa.func.clock_timestamp()))
    its = sa.select(Member.revision_id).where(Member.volume_id == replica.volume_id)
    done = (PlanFile.revision_id.in_(its), ~(PlanFile.revision_id == any_of(failed)))
    same_work = plans.get(db, replica.plan_id).same_work()
    db.execute(sa.delete(PlanFile).where(PlanFile.plan_id.in_(same_work), *done))
    keys = db.execute(sa.select(Revision.id, Revision.key).where(Revision.id == any_of(failed)))
    problems.record(
        db,
        [
            replica.problem(Step.PUBLISH, failed[id], key, failed[id].code == Code.SPOOL_DAMAGED)
            for id, key in keys
        ],
    )
    totals = sa.select(sa.func.count(), sa.func.coalesce(sa.func.sum(Revision.size), 0))
    totals = totals.where(Revision.id == any_of(tokens), Revision.kind != Kind.DIRECTORY)
    files, size = db.execute(totals).one()
    leases.update(
        db,
        lease,
        state=State.RESTORED,
        finished_at=sa.func.clock_timestamp(),
        verified_files=files,
        verified_bytes=size,
        code=None,
        reason=None,
        failed_step=None,
    )
