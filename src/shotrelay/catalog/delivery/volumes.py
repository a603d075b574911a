"""A volume's files."""

from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import sqlalchemy as sa
from sqlalchemy.dialects.postgresql import insert

from shotrelay.catalog.database import any_of, copy_rows, records
from shotrelay.catalog.delivery import holdings
from shotrelay.catalog.delivery.hashes import Hashed
from shotrelay.catalog.models import (
    EscapedPath,
    Evidence,
    Exception_,
    Kind,
    Member,
    Replica,
    Revision,
    Volume,
)
from shotrelay.catalog.totals import coverage


class File(NamedTuple):
    id: int
    key: bytes
    sequence: int
    kind: Kind
    size: int
    mtime_ns: int
    mode: int
    token: str
    shot: int | None
    diagnostic: str | None


FILE_COLUMNS = [getattr(Revision, name) for name in File._fields]


class Stored(NamedTuple):
    """Where a store keeps a revision, and with which hash."""

    blake3: bytes
    volume: str
    path: bytes | None
    superseded: bool = False
    key: bytes | None = None
    """Set if the file has moved, and this is the copy under its new key."""


_STORED = (Member.revision_id, Member.blake3, Volume.name, EscapedPath.path)


def files(db: sa.Connection, volume_id: int) -> list[File]:
    """The volume's files that must still be packed.

    Since planning, some may have been revised, removed, or delivered by other work.
    """
    sites = db.scalars(
        sa.select(Replica.site).where(Replica.volume_id == volume_id, holdings.ON_ITS_WAY)
    ).all()
    mine = sa.select(Member.revision_id).where(Member.volume_id == volume_id)
    kind = sa.select(Volume.from_store, Volume.superseded).where(Volume.id == volume_id)
    from_store, superseded = db.execute(kind).one()
    query = sa.select(*FILE_COLUMNS).where(Revision.id.in_(mine))
    if not superseded:
        query = query.where(
            Revision.current, sa.true() if from_store else Revision.gone_at.is_(None)
        )
        query = query.where(sa.or_(sa.false(), *(~holdings.arrived_at(site) for site in sites)))
    return records(db, File, query.order_by(Revision.shot, Revision.key))


class Ordered(NamedTuple):
    """A member of a sealed volume, which publish must find in the data that arrived."""

    id: int
    key: bytes
    sequence: int
    kind: Kind
    size: int
    blake3: bytes
    md5: str | None


def order(db: sa.Connection, volume_id: int) -> list[Ordered]:
    from_store = sa.select(Volume.from_store).where(Volume.id == volume_id).scalar_subquery()
    md5 = sa.case(((Member.proof == Evidence.MD5) & ~from_store, sa.func.lower(Revision.token)))
    query = sa.select(
        *(getattr(Revision, name) for name in Ordered._fields[:-2]), Member.blake3, md5
    )
    query = query.join_from(Member, Revision, Revision.id == Member.revision_id)
    return records(db, Ordered, query.where(Member.volume_id == volume_id))


def stored(
    db: sa.Connection, site: str, revisions: Collection[int], *, hidden_too: bool = False
) -> dict[int, Stored]:
    return _stored(db, holdings.copies(*_STORED, hidden_too=hidden_too), site, revisions)


def superseded(db: sa.Connection, site: str, revisions: Collection[int]) -> dict[int, Stored]:
    return _stored(db, holdings.last_resort(site, *_STORED, sa.true()), site, revisions)


def _stored(
    db: sa.Connection, copies: sa.Select[*tuple[Any, ...]], site: str, revisions: Collection[int]
) -> dict[int, Stored]:
    query = (
        copies.join(Revision, Revision.id == Member.revision_id)
        .outerjoin(EscapedPath, holdings.ESCAPED)
        .where(Member.revision_id == any_of(revisions), Replica.site == site, holdings.VERIFIED)
        .order_by(Volume.id)
    )
    return {row[0]: Stored(*row[1:]) for row in db.execute(query)}


def record_damage(
    db: sa.Connection,
    source: str,
    campaign: str,
    site: str,
    damaged: Mapping[int, str],
    replica_id: int | None = None,
) -> None:
    """Records that the site's copies of these revisions are missing or corrupt.

    In a store of volumes, `replica_id` names the one image that is bad.
    """
    found = sa.func.unnest(
        sa.literal(list(damaged), sa.ARRAY(sa.BigInteger)),
        sa.literal(list(damaged.values()), sa.ARRAY(sa.Text)),
    ).table_valued("id", "reason")
    found = found.render_derived()
    copies = (
        holdings.copies(
            Replica.id, Member.revision_id, found.c.reason, sa.true(), unproven_too=True
        )
        .join(found, found.c.id == Member.revision_id)
        .where(Replica.site == site, holdings.VERIFIED)
    )
    if replica_id:
        copies = copies.where(Replica.id == replica_id)
    columns = ["replica_id", "revision_id", "reason", "damaged"]
    db.execute(insert(Exception_).from_select(columns, copies).on_conflict_do_nothing())
    coverage.outdate_campaigns(db, source, [campaign])


def shots(db: sa.Connection, replica_id: int) -> list[int]:
    """The numbers of the shots of which the replica has verified any file."""
    query = holdings.copies(Revision.shot).join(Revision, Revision.id == Member.revision_id)
    query = query.where(Replica.id == replica_id, Revision.shot.is_not(None))
    return list(db.scalars(query.distinct().order_by(Revision.shot)))


def shows_any(db: sa.Connection, replica_id: int) -> bool:
    query = holdings.copies(Member.revision_id).where(Replica.id == replica_id)
    return bool(db.scalar(sa.select(query.exists())))


def leave_out(db: sa.Connection, volume_id: int, revisions: Collection[int]) -> None:
    ids = any_of(revisions)
    db.execute(sa.delete(Member).where(Member.volume_id == volume_id, Member.revision_id == ids))


def seal(
    db: sa.Connection,
    volume_id: int,
    packed: Collection[File],
    hashes: Mapping[int, Hashed],
    manifest_hash: str,
    image_size: int,
    borrowed: Mapping[int, list[str]] | None = None,
) -> None:
    """Records the hashes. From now on the volume's members are exactly the packed files."""
    db.execute(sa.delete(Member).where(Member.volume_id == volume_id))
    types = {"volume_id": "int8", "revision_id": "int8", "blake3": "bytea", "proof": "text"}
    lies_in = (borrowed or {}).get
    rows = ((volume_id, file.id, *hashes[file.id], lies_in(file.id)) for file in packed)
    copy_rows(db, Member.__table__, types | {"lies_in": "text[]"}, rows)
    db.execute(
        sa.update(Volume)
        .where(Volume.id == volume_id)
        .values(
            files=sum(file.kind != Kind.DIRECTORY for file in packed),
            size=sum(file.size for file in packed),
            manifest_hash=manifest_hash,
            image_size=image_size,
        )
    )
