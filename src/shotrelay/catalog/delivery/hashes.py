"""A revision has one hash, for ever. Every volume that holds the revision repeats it."""

from collections.abc import Collection, Iterable, Mapping
from typing import Any, NamedTuple

import sqlalchemy as sa
from sqlalchemy.dialects.postgresql import distinct_on, insert
from sqlalchemy.orm import aliased

from shotrelay.catalog.database import any_of, lock
from shotrelay.catalog.delivery import holdings
from shotrelay.catalog.models import Evidence, Exception_, Member, Replica, Revision, Volume
from shotrelay.catalog.totals import coverage
from shotrelay.codes import Code
from shotrelay.errors import TemporaryError

_OTHER_BYTES = "its bytes differ from those that this revision had when it was first read"
_TWO_HASHES = (
    "the receipts give this revision two hashes, and only the source can say which is right"
)

_proved = aliased(Member)
UNCHECKED = sa.and_(
    Revision.token.regexp_match("^[0-9a-fA-F]{32}-[0-9]+$"),
    ~sa.exists().where(_proved.revision_id == Revision.id, _proved.proof.is_not(None)),
)
"""Whether a revision is an upload in parts whose hash is not known to match its checksum."""


class Hashed(NamedTuple):
    blake3: bytes
    proof: Evidence | None = None
    """The source's own checksum that those bytes matched."""


def known(db: sa.Connection, revisions: Iterable[int]) -> dict[int, Hashed]:
    """The hashes of those revisions that were read at the source, or matched its checksum."""
    ids = any_of(revisions)
    query = sa.select(Member.revision_id, Member.blake3, Member.proof).where(
        Member.revision_id == ids, Member.blake3.is_not(None), holdings.PROVEN
    )
    scanned = sa.select(Revision.id, Revision.blake3, sa.null()).where(
        Revision.id == ids, Revision.blake3.is_not(None)
    )
    rows = [*db.execute(scanned), *db.execute(query.order_by(Member.proof.is_not(None)))]
    return {revision: Hashed(digest, proof) for revision, digest, proof in rows if digest}


def check_against_known(db: sa.Connection, source: str, found: Mapping[int, Hashed]) -> None:
    """Raises if a new hash differs from a known one. Call it before recording new hashes.

    Another volume with the same revision may have been packed meanwhile.
    """
    lock(db, f"hashes {source}")
    others = {id: old for id, old in known(db, found).items() if old.blake3 != found[id].blake3}
    if any(old.proof or not found[id].proof for id, old in others.items()):
        raise TemporaryError(
            f"two volumes read the same file of {source} at the same time, and got different "
            "bytes: check the source's storage, and sync again",
            Code.SOURCE_DAMAGED,
        )
    disprove(db, source, others)


def prove(db: sa.Connection, source: str, found: Mapping[int, Hashed]) -> None:
    """Records that the bytes with these hashes match the source's own checksums."""
    check_against_known(db, source, found)
    by_size = (
        Member.revision_id == any_of(found),
        Member.volume_id == Volume.id,
        holdings.UNPROVEN,
    )
    campaigns = db.scalars(sa.select(Volume.campaign).where(*by_size).distinct())
    coverage.outdate_campaigns(db, source, campaigns.all())
    _outdate_receipts(db, *by_size)
    rows = sa.func.unnest(
        sa.literal(list(found), sa.ARRAY(sa.BigInteger)),
        sa.literal([one.blake3 for one in found.values()], sa.ARRAY(sa.LargeBinary)),
        sa.literal([one.proof for one in found.values()], sa.ARRAY(sa.Text)),
    ).table_valued("id", "blake3", "proof")
    new = rows.render_derived().c
    evidence = sa.case((holdings.UNPROVEN, new.proof), else_=Member.evidence)
    same = sa.update(Member).where(Member.revision_id == new.id, Member.blake3 == new.blake3)
    db.execute(same.values(proof=new.proof, evidence=evidence))


def disprove(db: sa.Connection, source: str, revisions: Collection[int]) -> None:
    """Withdraws hashes that were never checked, and that the source's own checksum contradicts.

    Their copies count as matched by size only, until the revision has a checked hash.
    """
    if revisions:
        campaigns = sa.select(Revision.campaign).where(Revision.id == any_of(revisions))
        coverage.outdate_campaigns(db, source, db.scalars(campaigns.distinct()).all())
        theirs = (Member.revision_id == any_of(revisions), Member.blake3.is_not(None))
        _outdate_receipts(db, *theirs)
        db.execute(sa.update(Member).where(*theirs).values(evidence=Evidence.SIZE))


def withdraw_in(db: sa.Connection, volume_id: int, doubted: sa.Select[Any, Any]) -> None:
    """Withdraws these revisions' hashes in one volume, if they were never checked."""
    theirs = (
        *(Member.volume_id == volume_id, Member.revision_id == Revision.id, UNCHECKED),
        *(holdings.PROVEN, sa.tuple_(Member.revision_id, Member.blake3).in_(doubted)),
    )
    _outdate_receipts(db, *theirs)
    db.execute(sa.update(Member).where(*theirs).values(evidence=Evidence.SIZE))


def verify_adopted(db: sa.Connection, source: str) -> bool:
    """Checks the copies adopted by size whose hash is now known. Returns whether there were any."""
    other = aliased(Member)
    first = sa.select(other.revision_id, other.blake3).where(
        other.blake3.is_not(None), other.evidence.is_distinct_from(Evidence.SIZE)
    )
    return _impose_hash(db, source, first.subquery(), holdings.UNPROVEN)


def reconcile(db: sa.Connection, source: str) -> None:
    """Where receipts give a revision two hashes, keeps the checked one, or else the first.

    A receipt doesn't say which hash of an upload in parts was checked. Neither counts then, and the
    next sync fetches the object again.
    """
    members = (
        sa.select(Member.revision_id, Member.blake3)
        .join(Replica, Replica.volume_id == Member.volume_id)
        .join(Volume)
        .where(Volume.source == source, holdings.VERIFIED, holdings.PROVEN)
    )
    disputed = members.with_only_columns(Member.revision_id).group_by(Member.revision_id)
    disputed = disputed.having(sa.func.count(Member.blake3.distinct()) > 1).correlate(None)
    undecided = Revision.id.in_(disputed) & UNCHECKED
    if withdrawn := db.scalars(sa.select(Revision.id).where(undecided)).all():
        copies = members.with_only_columns(Replica.id, Member.revision_id)
        _mark_damaged(db, copies.where(Member.revision_id == any_of(withdrawn)), _TWO_HASHES)
        disprove(db, source, withdrawn)
    first = members.where(Member.revision_id.in_(disputed)).ext(distinct_on(Member.revision_id))
    first = first.order_by(
        Member.revision_id, Member.proof.is_(None), Replica.finished_at, Volume.name
    )
    _impose_hash(db, source, first.subquery(), holdings.PROVEN)
    verify_adopted(db, source)


def _impose_hash(
    db: sa.Connection, source: str, first: sa.Subquery, which: sa.ColumnElement[bool]
) -> bool:
    """Gives these members the hash in `first`, and marks copies with another hash as damaged."""
    theirs = [Member.revision_id == first.c.revision_id, Member.volume_id == Volume.id, which]
    theirs.append(Volume.source == source)
    if not (campaigns := set(db.scalars(sa.select(Volume.campaign).where(*theirs).distinct()))):
        return False
    coverage.outdate_campaigns(db, source, campaigns)
    wrong = sa.select(Replica.id, Member.revision_id).where(
        *theirs, Member.blake3 != first.c.blake3, Replica.volume_id == Volume.id, holdings.VERIFIED
    )
    _mark_damaged(db, wrong, _OTHER_BYTES)
    _outdate_receipts(db, *theirs, holdings.UNPROVEN | (Member.blake3 != first.c.blake3))
    evidence = sa.case((holdings.UNPROVEN, Evidence.BLAKE3.value), else_=Member.evidence)
    db.execute(sa.update(Member).where(*theirs).values(blake3=first.c.blake3, evidence=evidence))
    return True


def _outdate_receipts(db: sa.Connection, *members: sa.ColumnElement[bool]) -> None:
    """`get` and a rebuild go by the receipts, so the stores must learn what the catalog has."""
    theirs = Replica.volume_id.in_(sa.select(Member.volume_id).where(*members))
    db.execute(sa.update(Replica).where(theirs, Replica.publishes).values(receipt_behind=True))


def _mark_damaged(db: sa.Connection, copies: sa.Select[int, int], reason: str) -> None:
    rows = copies.add_columns(sa.literal(reason), sa.true())
    new = insert(Exception_).from_select(["replica_id", "revision_id", "reason", "damaged"], rows)
    db.execute(new.on_conflict_do_nothing())
