"""The content of a replica's receipt, for writing it again."""

from typing import NamedTuple

import sqlalchemy as sa

from shotrelay.catalog.delivery import holdings
from shotrelay.catalog.delivery.volumes import FILE_COLUMNS, File
from shotrelay.catalog.models import Evidence, Exception_, Member, Replica, Revision, Volume

Claim = tuple[bytes, str, str | None]
"""A file's key, its hash, and the evidence if it was adopted or its hash was withdrawn."""


class Line(NamedTuple):
    file: File
    blake3: bytes
    evidence: Evidence | None
    proof: Evidence | None
    hidden: bool
    failed: bool
    lies_in: list[str] | None
    evicted: bool


def lines(db: sa.Connection, site: str, replica_id: int) -> list[Line]:
    hidden = sa.func.coalesce(Exception_.hidden, False)
    # A damaged copy that was replaced must not look newer than its replacement.
    failed = sa.case(
        (holdings.GOOD | hidden, False),
        (Exception_.damaged, holdings.verified_at(site)),
        else_=True,
    )
    evicted = Exception_.evicted.is_(True)
    its = (Member.blake3, Member.evidence, Member.proof, hidden, failed, Member.lies_in, evicted)
    query = holdings.members(site, *FILE_COLUMNS, *its)
    rows = db.execute(query.where(Replica.id == replica_id).order_by(Revision.id))
    return [Line(File(*row[: -len(its)]), *row[-len(its) :]) for row in rows]


def behind(db: sa.Connection, source: str) -> list[tuple[int, str, str, str]]:
    """The id, site, volume and campaign of each replica whose receipt lacks evidence or moves."""
    query = sa.select(Replica.id, Replica.site, Volume.name, Volume.campaign).join(Volume)
    query = query.where(Volume.source == source, Replica.receipt_behind, holdings.VERIFIED)
    return [(*row,) for row in db.execute(query.order_by(Replica.id))]


class Amendment(NamedTuple):
    """What a receipt should say of its files."""

    evidence: list[Claim]
    moved: list[tuple[bytes, bytes]]


def amendment(db: sa.Connection, site: str, replica_id: int) -> Amendment:
    query = holdings.members(site, Revision.key, Member.blake3, Member.evidence, Revision.moved_to)
    rows = db.execute(query.where(Replica.id == replica_id).order_by(Revision.key)).all()
    return Amendment(
        [(key, blake3.hex(), how and str(how)) for key, blake3, how, _ in rows],
        [(key, moved_to) for key, *_, moved_to in rows if moved_to],
    )


def record_amended(db: sa.Connection, site: str, replica_id: int, written: Amendment) -> None:
    """The receipt stays behind if the catalog has changed again meanwhile."""
    mark = sa.update(Replica).where(Replica.id == replica_id)
    db.execute(mark.values(receipt_behind=False))
    if amendment(db, site, replica_id) != written:
        db.execute(mark.values(receipt_behind=True))
