"""A running audit's findings, until they are recorded as damage or dismissed."""

from collections import defaultdict
from collections.abc import Collection, Iterable
from itertools import groupby
from typing import Any, NamedTuple

import sqlalchemy as sa
from sqlalchemy.dialects.postgresql import insert
from sqlalchemy.orm import aliased

from shotrelay.catalog.audit.audits import Audit
from shotrelay.catalog.audit.inventory import SENT, Copy, expected_copies
from shotrelay.catalog.database import any_of
from shotrelay.catalog.delivery import hashes, volumes
from shotrelay.catalog.delivery.holdings import GOOD, UNPROVEN, lenders, members
from shotrelay.catalog.models import (
    Exception_,
    Kind,
    Member,
    Replica,
    Revision,
    Shot,
    ShotCopy,
    State,
    Volume,
)
from shotrelay.catalog.models.audit import DAMAGE, Finding, Flaw
from shotrelay.catalog.prefixes import below
from shotrelay.catalog.totals import coverage
from shotrelay.codes import Code

_PAGE = 10_000
_DAMAGED = Finding.flaw.in_(DAMAGE)
_ITS_COPY = sa.and_(Replica.id == Finding.replica_id, Member.revision_id == Finding.revision_id)
_EXCEPTED = sa.exists().where(
    Exception_.replica_id == Finding.replica_id, Exception_.revision_id == Finding.revision_id
)


class PendingFinding(NamedTuple):
    source: str | None
    flaw: Flaw
    name: bytes
    reason: str
    replica_id: int | None = None
    revision_id: int | None = None
    blake3: bytes | None = None
    intact: bool = False
    absent: bool = False
    code: Code | None = None


_TYPES: list[sa.types.TypeEngine[Any]] = [
    *(sa.Text(), sa.Text(), sa.LargeBinary(), sa.Text()),
    *(sa.BigInteger(), sa.BigInteger(), sa.LargeBinary(), sa.Boolean(), sa.Boolean(), sa.Text()),
]


def add(db: sa.Connection, audit: Audit, found: Iterable[PendingFinding]) -> None:
    """A copy that was read twice keeps its first finding."""
    if not (columns := list(zip(*found, strict=True))):
        return
    arrays = (sa.literal(list(c), sa.ARRAY(t)) for c, t in zip(columns, _TYPES, strict=True))
    rows = sa.func.unnest(*arrays).table_valued(*PendingFinding._fields).render_derived()
    new = insert(Finding).from_select(
        ["audit_id", *PendingFinding._fields], sa.select(sa.literal(audit.id), *rows.c)
    )
    db.execute(new.on_conflict_do_nothing())


def forget_receipts(db: sa.Connection, audit: Audit, replicas: Collection[int]) -> None:
    """Delete the findings about these replicas' receipts, which are being read again."""
    theirs = (Finding.revision_id.is_(None), Finding.replica_id == any_of(replicas))
    db.execute(sa.delete(Finding).where(Finding.audit_id == audit.id, *theirs))


def forget_repeats(db: sa.Connection, audit: Audit) -> None:
    """Keep one finding for each path that is too open. Several volumes may report one folder."""
    mine = (Finding.audit_id == audit.id, Finding.flaw == Flaw.TOO_OPEN)
    position = sa.func.row_number().over(partition_by=Finding.name).label("position")
    found = sa.select(Finding.id, position).where(*mine).subquery().c
    db.execute(
        sa.delete(Finding).where(Finding.id.in_(sa.select(found.id).where(found.position > 1)))
    )


def with_withdrawn_hash(db: sa.Connection, site: str, copies: Collection[Copy]) -> set[Copy]:
    """The copies for which it proves nothing to match their own hash."""
    if not copies:
        return set()
    theirs = Revision.id == any_of(copy.revision_id for copy in copies)
    query = members(site, Replica.id, Revision.id).where(theirs, UNPROVEN, hashes.UNCHECKED)
    found = {tuple(row) for row in db.execute(query)}
    return {copy for copy in copies if (copy.replica_id, copy.revision_id) in found}


def restore(db: sa.Connection, source: str, copies: Collection[Copy]) -> None:
    """Count these damaged copies as verified again, since they were found good."""
    by_replica = defaultdict(list)
    for copy in copies:
        by_replica[copy.replica_id].append(copy.revision_id)
    for replica, revisions in by_replica.items():
        theirs = (Exception_.replica_id == replica, Exception_.revision_id == any_of(revisions))
        db.execute(sa.delete(Exception_).where(*theirs, Exception_.damaged))
    campaigns = sa.select(Volume.campaign).join(Replica).where(Replica.id == any_of(by_replica))
    coverage.outdate_campaigns(db, source, set(db.scalars(campaigns)))


def any_about_copies(db: sa.Connection, audit: Audit) -> bool:
    query = sa.select(Finding.id).where(Finding.audit_id == audit.id, _DAMAGED)
    return db.scalar(query.limit(1)) is not None


def dismiss_removed(db: sa.Connection, audit: Audit) -> None:
    """Dismiss the findings about what a person has removed during the audit."""
    whole = sa.exists().where(Replica.id == Finding.replica_id, Replica.state == State.EVICTED)
    its = (Exception_.replica_id == Finding.replica_id) & Exception_.evicted
    single = sa.exists().where(its, Exception_.revision_id == Finding.revision_id)
    db.execute(sa.delete(Finding).where(Finding.audit_id == audit.id, whole | single))


def dismiss_work_in_flight(db: sa.Connection, audit: Audit, *, in_place: bool) -> None:
    """Dismiss the findings that a delivery during the audit explains.

    A store changes before the catalog does. `in_place` is for a store of files, where a newer
    revision takes the path of the older one.
    """
    about_copies = (Finding.audit_id == audit.id, _DAMAGED)
    still_due = expected_copies(audit.site, Member.revision_id).where(_ITS_COPY)
    db.execute(sa.delete(Finding).where(*about_copies, ~still_due.correlate(Finding).exists()))
    if not in_place:
        return
    its = aliased(Revision)
    arriving = (Replica.state == State.SPOOLED) & Replica.finished_at.is_(None)
    replaced = (
        members(audit.site, Finding.id)
        .join(its, (its.source == Revision.source) & (its.key == Revision.key))
        .join(Finding, Finding.revision_id == its.id)
        .where(*about_copies, ~its.current, its.sequence < Revision.sequence, SENT)
        .where(arriving | (Member.blake3 == Finding.blake3))
    )
    db.execute(sa.delete(Finding).where(Finding.id.in_(replaced.correlate(None))))
    # A file that the next version of its shot lacks leaves when the folders are exchanged.
    exchanged = (
        sa.select(Shot.id)
        .join(ShotCopy)
        .join(its, (its.source == Shot.source) & (its.shot.is_not_distinct_from(Shot.number)))
        .where(its.id == Finding.revision_id, its.gone_at.is_not(None))
        .where(below(its.key, Shot.name))
        .where(ShotCopy.site == audit.site, ShotCopy.sequence < Shot.sequence)
    )
    missing = Finding.flaw == Flaw.MISSING
    db.execute(sa.delete(Finding).where(*about_copies, missing, exchanged.exists()))


def newly_lost(db: sa.Connection, audit: Audit) -> dict[str, int]:
    """For each source, how many files count as verified but are missing or corrupt."""
    query = (
        sa.select(Revision.source, sa.func.count(Revision.id.distinct()))
        .join(Finding, Finding.revision_id == Revision.id)
        .where(Finding.audit_id == audit.id, _DAMAGED, ~Finding.intact, ~_EXCEPTED)
        .where(Revision.kind != Kind.DIRECTORY)
    )
    return dict(db.execute(query.group_by(Revision.source)).all())


def record_damage(db: sa.Connection, audit: Audit, *, in_place: bool) -> None:
    """Record the findings as damage. With `in_place`, all replicas of a revision share one copy."""
    mine = Finding.audit_id == audit.id
    order = (Finding.revision_id, Finding.replica_id)
    query = (
        sa.select(Volume.source, Volume.campaign, Finding.reason, *order)
        .join_from(Finding, Replica, Replica.id == Finding.replica_id)
        .join(Volume)
        .where(mine, _DAMAGED, ~_EXCEPTED)
        .order_by(*order)
        .limit(_PAGE)
    )
    last = (0, 0)
    while page := db.execute(query.where(sa.tuple_(*order) > last)).all():
        last = (page[-1].revision_id, page[-1].replica_id)
        places = sorted((r.source, r.campaign, r.replica_id, r.revision_id, r.reason) for r in page)
        for (source, campaign, replica), rows in groupby(places, key=lambda row: row[:3]):
            damaged = {revision: reason for *_, revision, reason in rows}
            only = None if in_place else replica
            volumes.record_damage(db, source, campaign, audit.site, damaged, only)
    # The same bytes are just as wrong at every other site.
    contradicted = (
        sa.select(Revision.source, sa.func.array_agg(Revision.id))
        .join(Finding, Finding.revision_id == Revision.id)
        .where(mine, _DAMAGED, Finding.code == Code.CHECKSUM, hashes.UNCHECKED)
    )
    for source, revisions in db.execute(contradicted.group_by(Revision.source)).all():
        hashes.disprove(db, source, revisions)

    later = aliased(Finding)
    repeated = sa.exists().where(
        later.audit_id == Finding.audit_id,
        later.revision_id == Finding.revision_id,
        later.flaw == Finding.flaw,
        later.replica_id > Finding.replica_id,
    )
    db.execute(sa.delete(Finding).where(mine, repeated))
    # A volume with no good copy left needs no receipt, unless others borrow from it.
    useful = expected_copies(audit.site, Replica.id).where(Replica.id == Finding.replica_id, GOOD)
    lending = sa.select(Replica.id).join(Volume).where(Volume.name.in_(lenders()))
    needless = (
        Finding.absent,
        ~useful.correlate(Finding).exists(),
        Finding.replica_id.not_in(lending),
    )
    db.execute(sa.delete(Finding).where(mine, Finding.revision_id.is_(None), *needless))
