"""Takes a source's listing in through COPY, and diffs it in the database."""

import time
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import sqlalchemy as sa
from sqlalchemy.dialects.postgresql import distinct_on

from shotrelay.catalog import coverage
from shotrelay.catalog.database import copy_rows, lock_number, records
from shotrelay.catalog.models import Revision, Source

LONGEST_KEY = 2600
"""Bytes. A longer one doesn't fit into an index entry."""

_COLUMNS = {
    "key": "bytea",
    "kind": "text",
    "size": "int8",
    "mtime_ns": "int8",
    "mode": "int2",
    "token": "text",
    "campaign": "text",
    "shot": "int8",
    "diagnostic": "text",
}
_temporary = sa.MetaData()


def _temporary_table(name: str, *more: sa.Column[Any]) -> sa.Table:
    columns = (sa.Column(column, Revision.__table__.c[column].type) for column in _COLUMNS)
    return sa.Table(name, _temporary, *columns, *more, prefixes=["TEMPORARY"])


_listing = _temporary_table("listing")
_changes = _temporary_table(
    "changes", sa.Column("old_id", sa.BigInteger), sa.Column("same", sa.Boolean)
)
# Below this, autovacuum's statistics are good enough for the plan that follows.
_ANALYZE_SHARE = 0.1


@dataclass(frozen=True)
class Changes:
    new: int
    revised: int
    gone: int


def try_begin(db: sa.Connection, source: str) -> bool:
    """Become the source's only scanner for as long as the connection lasts."""
    mine = db.scalar(sa.select(sa.func.pg_try_advisory_lock(lock_number(f"scan {source}"))))
    if mine:
        _temporary.create_all(db, checkfirst=False)
    db.commit()
    return bool(mine)


def add(db: sa.Connection, rows: Iterable[Sequence[Any]]) -> None:
    """Rows of key, kind, size, mtime_ns, mode, token, campaign, shot and diagnostic."""
    copy_rows(db, _listing, _COLUMNS, rows)
    # A listing can take hours, and an open transaction would hold up every vacuum.
    db.commit()


def apply(
    db: sa.Connection, source: str, campaigns: Collection[str] | None, unlisted: Sequence[bytes]
) -> Changes:
    """Record how the listing of these campaigns differs from the catalog.

    Nothing that starts with one of the `unlisted` prefixes is marked as gone.
    """
    db.execute(sa.text("SET LOCAL work_mem = '64MB'"))
    db.execute(sa.text("ANALYZE listing"))
    differences = _differences(source, campaigns, unlisted)
    db.execute(sa.insert(_changes).from_select(differences.selected_columns.keys(), differences))
    db.execute(sa.text("ANALYZE changes"))

    listed, known = _changes.c.key.is_not(None), _changes.c.old_id.is_not(None)
    revised = sa.and_(listed, known, ~_changes.c.same)
    old = sa.update(Revision).where(Revision.id == _changes.c.old_id)
    db.execute(old.where(revised).values(current=False))
    db.execute(old.where(~listed).values(gone_at=sa.func.now()))
    db.execute(old.where(_changes.c.same).values(gone_at=None))

    sequence = db.execute(
        sa.update(Source)
        .where(Source.name == source)
        .values(sequence=sa.func.greatest(Source.sequence + 1, time.time_ns() // 1000))
        .values(scanned_at=sa.func.now())
        .returning(Source.sequence)
    ).scalar_one()
    fresh = (
        sa.select(sa.literal(source), sa.literal(sequence), *(_changes.c[n] for n in _COLUMNS))
        .where(listed, ~_changes.c.same)
        # A directory that changes while it is read can list a name twice.
        .ext(distinct_on(_changes.c.key))
        .order_by(_changes.c.key)
    )
    db.execute(sa.insert(Revision).from_select(["source", "sequence", *_COLUMNS], fresh))

    coverage.outdate_campaigns(
        db, source, db.scalars(sa.select(_changes.c.campaign).distinct()).all()
    )
    counts = (sa.func.count().filter(which) for which in (~known, revised, ~listed))
    changes = records(db, Changes, sa.select(*counts))[0]
    _analyze_if_grown(db, changes.new)
    return changes


def _differences(
    source: str, campaigns: Collection[str] | None, unlisted: Sequence[bytes]
) -> sa.Select[*tuple[Any, ...]]:
    known = sa.select(Revision).where(Revision.source == source, Revision.current)
    if campaigns is not None:
        known = known.where(Revision.campaign.in_(list(campaigns)))
    old, new = known.subquery("old").c, _listing.c
    same = sa.func.coalesce(sa.and_(new.token == old.token, new.size == old.size), False)
    prefix = sa.func.unnest(sa.literal(list(unlisted), sa.ARRAY(sa.LargeBinary))).column_valued()
    hidden = sa.exists().where(sa.func.substr(old.key, 1, sa.func.length(prefix)) == prefix)
    newly_gone = sa.and_(old.gone_at.is_(None), ~hidden)
    return (
        sa.select(
            *(new[name] for name in _COLUMNS if name != "campaign"),
            sa.func.coalesce(new.campaign, old.campaign).label("campaign"),
            old.id.label("old_id"),
            same.label("same"),
        )
        .outerjoin_from(_listing, old.id.table, new.key == old.key, full=True)
        .where(
            sa.case((new.key.is_(None), newly_gone), else_=sa.or_(~same, old.gone_at.is_not(None)))
        )
    )


def _analyze_if_grown(db: sa.Connection, added: int) -> None:
    table = Revision.__table__.fullname  # type: ignore[attr-defined]
    size = "SELECT reltuples FROM pg_class WHERE oid = CAST(:table AS regclass)"
    if added > _ANALYZE_SHARE * db.execute(sa.text(size), {"table": table}).scalar_one():
        db.execute(sa.text(f"ANALYZE {table}"))
