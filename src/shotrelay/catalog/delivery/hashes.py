"""A revision has one hash, for ever. Every volume that holds the revision repeats it."""

from collections.abc import Collection, Iterable, Mapping
from typing import NamedTuple

import sqlalchemy as sa
from sqlalchemy.dialects.postgresql import distinct_on, insert
from sqlalchemy.orm import aliased

from shotrelay.catalog.database import any_of, lock
from shotrelay.catalog.delivery import holdings
from shotrelay.catalog.models import Evidence, Exception_, Member, Replica, Revision, Volume
from shotrelay.catalog.totals import coverage
from shotrelay.codes import Code
from shotrelay.errors import TemporaryError

_OTHER_BYTES = "its bytes aren't those that this revision was first read with"


class Hashed(NamedTuple):
    blake3: bytes
    proof: Evidence | None = None
    """The source's own checksum that those bytes matched."""


def known(db: sa.Connection, revisions: Iterable[int]) -> dict[int, Hashed]:
    """Of those that were ever read at the source, or matched with its checksum."""
    query = sa.select(Member.revision_id, Member.blake3, Member.proof).where(
        Member.revision_id == any_of(revisions), Member.blake3.is_not(None), holdings.PROVEN
    )
    rows = db.execute(query.order_by(Member.proof.is_not(None)))
    return {revision: Hashed(digest, proof) for revision, digest, proof in rows if digest}


def check_against_known(db: sa.Connection, source: str, found: Mapping[int, Hashed]) -> None:
    """Call it before new hashes are recorded. Another volume may have been read meanwhile."""
    lock(db, f"hashes {source}")
    others = {id: old for id, old in known(db, found).items() if old.blake3 != found[id].blake3}
    if any(old.proof or not found[id].proof for id, old in others.items()):
        raise TemporaryError("a file was read twice at once, with other bytes", Code.SOURCE_DAMAGED)
    disprove(db, source, others)


def disprove(db: sa.Connection, source: str, revisions: Collection[int]) -> None:
    """Their hashes were never checked, and the source's own checksum speaks against them.

    So their copies only have the right size, until the revision has a hash that was checked.
    """
    if revisions:
        campaigns = sa.select(Revision.campaign).where(Revision.id == any_of(revisions))
        coverage.outdate_campaigns(db, source, db.scalars(campaigns.distinct()).all())
        theirs = sa.update(Member).where(Member.revision_id == any_of(revisions))
        db.execute(theirs.where(Member.blake3.is_not(None)).values(evidence=Evidence.SIZE))


def verify_adopted(db: sa.Connection, source: str) -> bool:
    """Judge the copies that were adopted by size, where their hash is known by now.

    Returns whether there were any.
    """
    other = aliased(Member)
    first = sa.select(other.revision_id, other.blake3).where(
        other.blake3.is_not(None), other.evidence.is_distinct_from(Evidence.SIZE)
    )
    return _impose_hash(db, source, first.subquery(), holdings.UNPROVEN)


def reconcile(db: sa.Connection, source: str) -> None:
    """Receipts may give a revision two hashes. The one that was verified first stands."""
    members = (
        sa.select(Member.revision_id, Member.blake3)
        .join(Replica, Replica.volume_id == Member.volume_id)
        .join(Volume)
        .where(Volume.source == source, holdings.VERIFIED, holdings.PROVEN)
    )
    disputed = members.with_only_columns(Member.revision_id).group_by(Member.revision_id)
    disputed = disputed.having(sa.func.count(Member.blake3.distinct()) > 1).correlate(None)
    first = members.where(Member.revision_id.in_(disputed)).ext(distinct_on(Member.revision_id))
    first = first.order_by(Member.revision_id, Replica.finished_at, Volume.name)
    _impose_hash(db, source, first.subquery(), holdings.PROVEN)
    verify_adopted(db, source)


def _impose_hash(
    db: sa.Connection, source: str, first: sa.Subquery, which: sa.ColumnElement[bool]
) -> bool:
    """Give these members the `first` hash. Copies that had another are damaged."""
    theirs = [Member.revision_id == first.c.revision_id, Member.volume_id == Volume.id, which]
    theirs.append(Volume.source == source)
    if not (campaigns := set(db.scalars(sa.select(Volume.campaign).where(*theirs).distinct()))):
        return False
    coverage.outdate_campaigns(db, source, campaigns)
    wrong = sa.select(Replica.id, Member.revision_id, sa.literal(_OTHER_BYTES), sa.true()).where(
        *theirs, Member.blake3 != first.c.blake3, Replica.volume_id == Volume.id, holdings.VERIFIED
    )
    new = insert(Exception_).from_select(["replica_id", "revision_id", "reason", "damaged"], wrong)
    db.execute(new.on_conflict_do_nothing())
    evidence = sa.case((holdings.UNPROVEN, Evidence.BLAKE3.value), else_=Member.evidence)
    db.execute(sa.update(Member).where(*theirs).values(blake3=first.c.blake3, evidence=evidence))
    return True
