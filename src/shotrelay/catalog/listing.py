"""Takes a source's listing in through COPY, and diffs it in the database."""

import time
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Any

import sqlalchemy as sa
from sqlalchemy.dialects.postgresql import distinct_on

from shotrelay.catalog import coverage
from shotrelay.catalog.database import copy_rows, lock, lock_number, records
from shotrelay.catalog.models import Revision, Source
from shotrelay.catalog.prefixes import below_any, starts_with_any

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
    shot_name = sa.Column("shot_name", sa.LargeBinary)
    return sa.Table(name, _temporary, *columns, shot_name, *more, prefixes=["TEMPORARY"])


LISTING = _temporary_table("listing")
CHANGES = _temporary_table(
    "changes",
    sa.Column("old_id", sa.BigInteger),
    sa.Column("old_key", sa.LargeBinary),
    sa.Column("same", sa.Boolean),
)
"""How the listing differs from the catalog. What is gone has no `key`."""
# What a rewritten shot has dropped is no loss.
_LOST = sa.and_(CHANGES.c.key.is_(None), CHANGES.c.shot_name.is_(None))
# Below this, autovacuum's statistics are good enough for the plan that follows.
_ANALYZE_SHARE = 0.1


@dataclass(frozen=True)
class Changes:
    new: int
    revised: int
    gone: int


@dataclass(frozen=True)
class Scope:
    """What a listing answers for."""

    source: str
    campaigns: Collection[str] | None
    folders: Sequence[bytes] | None
    """Each ends in `/`. Only a watcher lists single ones."""
    sequence: int
    began_at: datetime
    """What another scan has found since then is newer than this listing."""

    def known(self) -> list[sa.ColumnElement[bool]]:
        tests = [sa.and_(Revision.source == self.source, Revision.current)]
        if self.campaigns is not None:
            tests.append(Revision.campaign.in_(list(self.campaigns)))
        if self.folders is not None:
            tests.append(below_any(Revision.key, self.folders))
        return tests


def take_turn(db: sa.Connection, source: str) -> bool:
    """Become the only one who lists the whole source, for as long as the connection lasts."""
    mine = db.scalar(sa.select(sa.func.pg_try_advisory_lock(lock_number(f"scan {source}"))))
    db.commit()
    return bool(mine)


def begin(
    db: sa.Connection,
    source: str,
    campaigns: Collection[str] | None,
    folders: Sequence[bytes] | None = None,
) -> Scope:
    _temporary.create_all(db, checkfirst=False)
    so_far = sa.select(Source.sequence, sa.func.now()).where(Source.name == source)
    scope = Scope(source, campaigns, folders, *db.execute(so_far).one())
    db.commit()
    return scope


def add(db: sa.Connection, rows: Iterable[Sequence[Any]]) -> None:
    """Rows of key, kind, size, mtime_ns, mode, token, campaign, shot, diagnostic and shot name."""
    copy_rows(db, LISTING, _COLUMNS | {"shot_name": "bytea"}, rows)
    # A listing can take hours, and an open transaction would hold up every vacuum.
    db.commit()


def compare(db: sa.Connection, scope: Scope, unlisted: Sequence[bytes]) -> int:
    """Fill CHANGES, and return the sequence number of what is new in it.

    Nothing that starts with one of the `unlisted` prefixes counts as gone.
    """
    lock(db, f"changes {scope.source}")
    db.execute(sa.text("SET LOCAL work_mem = '64MB'"))
    db.execute(sa.text("ANALYZE listing"))
    differences = _differences(scope, unlisted)
    db.execute(sa.insert(CHANGES).from_select(differences.selected_columns.keys(), differences))
    db.execute(sa.text("ANALYZE changes"))
    advance = sa.update(Source).where(Source.name == scope.source)
    if scope.folders is None:
        advance = advance.values(scanned_at=sa.func.now())
    later = sa.func.greatest(Source.sequence + 1, time.time_ns() // 1000)
    return db.execute(advance.values(sequence=later).returning(Source.sequence)).scalar_one()


def losses(db: sa.Connection, scope: Scope, wanted: sa.ColumnElement[bool]) -> tuple[int, int]:
    """How many `wanted` files would be marked as gone, and of how many."""
    gone = sa.select(CHANGES.c.old_id).where(_LOST)
    files = sa.select(sa.func.count()).select_from(Revision).where(wanted)
    lost = db.execute(files.where(Revision.id.in_(gone))).scalar_one()
    return lost, lost and db.execute(files.where(*scope.known())).scalar_one()


def ignore_losses(db: sa.Connection) -> None:
    db.execute(sa.delete(CHANGES).where(_LOST))


def record(db: sa.Connection, scope: Scope, sequence: int) -> Changes:
    """Make the catalog take what is left in CHANGES."""
    listed, known = CHANGES.c.key.is_not(None), CHANGES.c.old_id.is_not(None)
    revised = sa.and_(listed, known, ~CHANGES.c.same)
    old = sa.update(Revision).where(Revision.id == CHANGES.c.old_id)
    db.execute(old.where(revised).values(current=False))
    db.execute(old.where(~listed).values(gone_at=sa.func.now()))
    db.execute(old.where(CHANGES.c.same).values(gone_at=None))

    fresh = (
        sa.select(sa.literal(scope.source), sa.literal(sequence), *(CHANGES.c[n] for n in _COLUMNS))
        .where(listed, ~CHANGES.c.same)
        # A directory that changes while it is read can list a name twice.
        .ext(distinct_on(CHANGES.c.key))
        .order_by(CHANGES.c.key)
    )
    db.execute(sa.insert(Revision).from_select(["source", "sequence", *_COLUMNS], fresh))

    touched = db.scalars(sa.select(CHANGES.c.campaign).distinct()).all()
    coverage.outdate_campaigns(db, scope.source, touched)
    counts = (sa.func.count().filter(which) for which in (~known, revised, ~listed))
    changes = records(db, Changes, sa.select(*counts))[0]
    _analyze_if_grown(db, changes.new)
    return changes


def _differences(scope: Scope, unlisted: Sequence[bytes]) -> sa.Select[*tuple[Any, ...]]:
    old, new = sa.select(Revision).where(*scope.known()).subquery("old").c, LISTING.c
    same = sa.func.coalesce(sa.and_(new.token == old.token, new.size == old.size), False)
    newly_gone = sa.and_(old.gone_at.is_(None), ~starts_with_any(old.key, unlisted))
    overtaken = sa.or_(old.sequence > scope.sequence, old.gone_at > scope.began_at)
    return (
        sa.select(
            *(new[name] for name in (*_COLUMNS, "shot_name") if name != "campaign"),
            sa.func.coalesce(new.campaign, old.campaign).label("campaign"),
            old.id.label("old_id"),
            sa.case((new.key.is_(None), old.key)).label("old_key"),
            same.label("same"),
        )
        .outerjoin_from(LISTING, old.id.table, new.key == old.key, full=True)
        .where(
            sa.case((new.key.is_(None), newly_gone), else_=sa.or_(~same, old.gone_at.is_not(None)))
        )
        .where(overtaken.is_not(True))
    )


def _analyze_if_grown(db: sa.Connection, added: int) -> None:
    table = Revision.__table__.fullname  # type: ignore[attr-defined]
    size = "SELECT reltuples FROM pg_class WHERE oid = CAST(:table AS regclass)"
    rows = db.execute(sa.text(size), {"table": table}).scalar_one()
    if added and added > _ANALYZE_SHARE * rows:
        db.execute(sa.text(f"ANALYZE {table}"))
