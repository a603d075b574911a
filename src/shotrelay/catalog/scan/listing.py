"""Loads a source's listing with COPY, and compares it with the catalog in the database."""

import time
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from datetime import datetime
from typing import Any

import sqlalchemy as sa
from sqlalchemy.dialects.postgresql import distinct_on, insert

from shotrelay.catalog.database import analyze_if_grown, any_key, copy_rows, lock, records, try_lock
from shotrelay.catalog.models import ModeChange, Revision, Source
from shotrelay.catalog.prefixes import Key, below_any, starts_with_any
from shotrelay.catalog.totals import coverage

LONGEST_KEY = 2600
"""In bytes. A longer key doesn't fit into an index entry."""

COLUMNS = {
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
    columns = (sa.Column(column, Revision.__table__.c[column].type) for column in COLUMNS)
    shot_name = sa.Column("shot_name", sa.LargeBinary)
    return sa.Table(name, _temporary, *columns, shot_name, *more, prefixes=["TEMPORARY"])


LISTING = _temporary_table("listing")
CHANGES = _temporary_table(
    "changes",
    sa.Column("old_id", sa.BigInteger),
    sa.Column("old_key", sa.LargeBinary),
    sa.Column("same", sa.Boolean),
    sa.Column("accident", sa.Text),
    sa.Column("held", sa.Boolean, server_default=sa.false()),
    sa.Column("standing", sa.Boolean, server_default=sa.false()),
    sa.Column("kept", sa.Boolean, server_default=sa.false()),
)
"""How the listing differs from the catalog. What is gone has no `key`.

What is `held` waits for a person, and is `standing` if an earlier scan held it too. It is `kept`
if it is acknowledged, or can't change without something that is.
"""
CHANGED_KEY = sa.func.coalesce(CHANGES.c.key, CHANGES.c.old_key)
ALIKE = _temporary_table(
    "alike",
    sa.Column("id", sa.BigInteger, sa.Identity(), primary_key=True),
    *(sa.Column(name, sa.BigInteger) for name in ("old_id", "like_id")),
    *(sa.Column(name, sa.LargeBinary) for name in ("expected", "content")),
)
"""The changed and new files that look like a revision in the catalog.

`content` is the file's hash, or null if it can't be read. In S3 it is the ETag. If only the ctime
has changed, the file should still have the `expected` hash.
"""
TWINS = _temporary_table(
    "twins",
    sa.Column("id", sa.BigInteger, primary_key=True, autoincrement=False),
    sa.Column("leaving", sa.Boolean),
    *(sa.Column(name, sa.LargeBinary) for name in ("content", "moved_to")),
)
"""The revisions that those look like. One that is `leaving` the source may have moved."""
SETTLED = sa.Table(
    "settled",
    _temporary,
    *(sa.Column("start", sa.LargeBinary), sa.Column("end", sa.LargeBinary)),
    prefixes=["TEMPORARY"],
)
"""Ranges of keys in which the catalog already matches the listing. `end` is exclusive."""


@dataclass(frozen=True)
class Changes:
    new: int
    revised: int
    gone: int

    def __add__(self, more: "Changes") -> "Changes":
        return Changes(self.new + more.new, self.revised + more.revised, self.gone + more.gone)


@dataclass(frozen=True)
class Scope:
    """The part of a source that a listing covers."""

    source: str
    campaigns: Collection[str] | None
    folders: Sequence[bytes] | None
    """Each ends in `/`. Only a watcher lists single folders."""
    sequence: int
    began_at: datetime
    """What another scan has found since then is newer than this listing."""
    keys: frozenset[bytes] = frozenset()
    """Single files beside the `folders`."""

    @property
    def next_sequence(self) -> int:
        return max(self.sequence + 1, int(self.began_at.timestamp() * 1e6))

    def known(self) -> list[sa.ColumnElement[bool]]:
        tests = [sa.and_(Revision.source == self.source, Revision.current)]
        if self.campaigns is not None:
            tests.append(Revision.campaign.in_(list(self.campaigns)))
        if self.folders is not None:
            tests.append(self.watched(Revision.key))
        return tests

    def watched(self, key: Key) -> sa.ColumnElement[bool]:
        return below_any(key, self.folders or ()) | (key == any_key(self.keys))

    def covers(self, key: bytes) -> bool:
        return self.folders is None or key.startswith(tuple(self.folders)) or key in self.keys


def try_scan_lock(db: sa.Connection, source: str) -> bool:
    """Become the only one who lists the whole source, for as long as the connection lasts."""
    mine = try_lock(db, f"scan {source}", past_commits=True)
    db.commit()
    return mine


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
    copy_rows(db, LISTING, COLUMNS | {"shot_name": "bytea"}, rows)


@contextmanager
def in_index_order(db: sa.Connection) -> Iterator[None]:
    """Force the index on keys. A new source has no statistics, so the planner may pick another."""
    db.execute(sa.text("SET enable_sort = off"))
    yield
    db.execute(sa.text("RESET enable_sort"))


def finish(db: sa.Connection, scope: Scope) -> None:
    """Finish the listing, after the last `add`."""
    if scope.folders is not None:
        # A file or link that has taken a folder's place is listed under the folder's name.
        db.execute(sa.delete(LISTING).where(~scope.watched(LISTING.c.key)))
    db.execute(sa.text("ANALYZE listing"))


def compare(db: sa.Connection, scope: Scope, unlisted: Sequence[bytes]) -> int:
    """Fill CHANGES, and return the sequence number of what is new in it.

    Nothing that starts with one of the `unlisted` prefixes counts as gone.
    """
    _diff(db, scope, unlisted)
    advance = sa.update(Source).where(Source.name == scope.source)
    if scope.folders is None:
        advance = advance.values(scanned_at=sa.func.now())
    later = sa.func.greatest(Source.sequence + 1, time.time_ns() // 1000, scope.next_sequence)
    return db.execute(advance.values(sequence=later).returning(Source.sequence)).scalar_one()


@contextmanager
def preview(db: sa.Connection, scope: Scope, unlisted: Sequence[bytes]) -> Iterator[None]:
    """Fill CHANGES for the block. It takes no lock and changes nothing, so it may be outdated."""
    _fill_changes(db, scope, unlisted)
    yield
    db.execute(sa.text("TRUNCATE changes"))


def keep_only_modes(db: sa.Connection, scope: Scope, closed: Mapping[bytes, int]) -> None:
    """Undo the comparison, but keep the mode changes, so that copies close with their source."""
    db.rollback()
    _diff(db, scope, ())
    narrow(db, scope.source, closed)
    db.commit()


def narrow(db: sa.Connection, source: str, closed: Mapping[bytes, int]) -> None:
    """Limit the modes of the files at or below these keys, which can't be listed."""
    lock(db, f"changes {source}")
    for key, mode in closed.items():
        within = Revision.key == key
        within |= below_any(Revision.key, [key.removesuffix(b"/") + b"/"]) if key else sa.true()
        wider = (
            *(Revision.source == source, Revision.current, Revision.gone_at.is_(None), within),
            Revision.mode.bitwise_and(0o077 & ~mode) != 0,
        )
        note_modes(db, sa.select(Revision.source, Revision.key).where(*wider))
        db.execute(sa.update(Revision).where(*wider).values(mode=Revision.mode.bitwise_and(mode)))


def note_modes(db: sa.Connection, changed: sa.Select[str, bytes]) -> None:
    """The next sync changes the modes of these keys' copies at every site."""
    new = insert(ModeChange).from_select(["source", "key"], changed)
    db.execute(new.on_conflict_do_update("mode_change_pk", set_={"found_at": sa.func.now()}))


def _diff(db: sa.Connection, scope: Scope, unlisted: Sequence[bytes]) -> None:
    lock(db, f"changes {scope.source}")
    _fill_changes(db, scope, unlisted)
    _take_modes(db, scope.source)


def _fill_changes(db: sa.Connection, scope: Scope, unlisted: Sequence[bytes]) -> None:
    db.execute(sa.text("SET LOCAL work_mem = '64MB'"))
    known = sa.select(Revision).where(*scope.known()).subquery("old")
    if by_ranges := db.scalar(sa.select(sa.exists().select_from(SETTLED))):
        known = _unsettled(db, scope)
    differences = _differences(scope, known, unlisted)
    with in_index_order(db) if by_ranges else nullcontext():
        db.execute(sa.insert(CHANGES).from_select(differences.selected_columns.keys(), differences))
    db.execute(sa.text("ANALYZE changes"))


def _take_modes(db: sa.Connection, source: str) -> None:
    """Apply mode changes. A change that comes from a file's folders makes no new revision."""
    its = Revision.id == CHANGES.c.old_id
    in_place = CHANGES.c.same & (Revision.mode != CHANGES.c.mode)
    narrower = Revision.mode.bitwise_and(CHANGES.c.mode.bitwise_not()).bitwise_and(0o077) != 0
    changed = sa.select(sa.literal(source), CHANGES.c.key).where(its, in_place | narrower)
    note_modes(db, changed.distinct())
    closing = _closing_around_losses(db, sa.select(CHANGES.c.key).where(its, narrower))
    # The copies of a replaced revision close too, even if its successor never arrives.
    mode = sa.case((in_place, CHANGES.c.mode), else_=Revision.mode.bitwise_and(CHANGES.c.mode))
    db.execute(sa.update(Revision).where(its, in_place | narrower).values(mode=mode))
    db.execute(sa.delete(CHANGES).where(its, CHANGES.c.same, Revision.gone_at.is_(None)))
    for folder in sorted(closing):
        _close_losses(db, source, folder)


def _closing_around_losses(db: sa.Connection, closed: sa.Select[bytes]) -> set[bytes]:
    """The folders, at any depth, that have both a closed key and one that is missing."""

    def above(keys: sa.Select[bytes]) -> set[bytes]:
        rows = db.scalars(keys.execution_options(yield_per=20_000))
        parents = {key[: key.rfind(b"/") + 1] for key in rows}
        ends = ((p, n) for p in parents for n in range(len(p) + 1))
        return {p[:n] for p, n in ends if not n or p[:n].endswith(b"/")}

    lost = above(sa.select(CHANGES.c.old_key).where(CHANGES.c.key.is_(None)))
    return lost and lost & above(closed)


def _close_losses(db: sa.Connection, source: str, folder: bytes) -> None:
    """Narrow the modes of missing files, which would otherwise keep the folder's copies open."""

    def inside(key: Key) -> sa.ColumnElement[bool]:
        return below_any(key, [folder]) if folder else key.is_not(None)

    living = (Revision.source == source, Revision.current, Revision.gone_at.is_(None))
    here = (*living, inside(Revision.key))
    lost = (CHANGES.c.old_id == Revision.id, CHANGES.c.key.is_(None))
    missing = sa.exists().where(*lost).correlate(Revision)
    for bits in (0o070, 0o007):
        reads = Revision.mode.bitwise_and(bits & 0o044) != 0
        new = (inside(CHANGES.c.key), CHANGES.c.mode.bitwise_and(bits & 0o044) != 0)
        still_open = sa.exists().where(*here, ~missing, reads) | sa.exists().where(*new)
        if not db.scalar(sa.select(still_open)):
            wider = (*here, missing, reads)
            note_modes(db, sa.select(Revision.source, Revision.key).where(*wider))
            narrower = Revision.mode.bitwise_and(0o7777 & ~bits)
            db.execute(sa.update(Revision).where(*wider).values(mode=narrower))


def ignore_losses(db: sa.Connection) -> None:
    db.execute(sa.delete(CHANGES).where(CHANGES.c.key.is_(None), CHANGES.c.shot_name.is_(None)))


def time_of(nanoseconds: sa.SQLColumnExpression[Any]) -> sa.ColumnElement[datetime]:
    return sa.func.to_timestamp(nanoseconds / 1e9)


def record(
    db: sa.Connection, scope: Scope, sequence: int, inserted: int = 0, into: Collection[str] = ()
) -> Changes:
    """Apply CHANGES to the catalog. `inserted` files were added earlier, `into` these campaigns."""
    listed, known = CHANGES.c.key.is_not(None), CHANGES.c.old_id.is_not(None)
    revised = sa.and_(listed, known, ~CHANGES.c.same)
    old = sa.update(Revision).where(Revision.id == CHANGES.c.old_id)
    db.execute(old.where(revised).values(current=False))
    db.execute(old.where(~listed).values(gone_at=sa.func.now()))
    db.execute(old.where(CHANGES.c.same).values(gone_at=None))

    fresh = (
        sa.select(sa.literal(scope.source), sa.literal(sequence), *(CHANGES.c[n] for n in COLUMNS))
        .add_columns(CHANGES.c.old_id)
        .where(listed, ~CHANGES.c.same)
        # A directory that changes while it is read can list a name twice.
        .ext(distinct_on(CHANGES.c.key))
        .order_by(CHANGES.c.key)
    )
    db.execute(sa.insert(Revision).from_select(["source", "sequence", *COLUMNS, "like_id"], fresh))

    touched = db.scalars(sa.select(CHANGES.c.campaign).distinct()).all()
    coverage.outdate_campaigns(db, scope.source, {*touched, *into})
    new, *others = (sa.func.count().filter(which) for which in (~known, revised, ~listed))
    changes = records(db, Changes, sa.select(new + inserted, *others))[0]
    analyze_if_grown(db, Revision.__table__, changes.new)
    return changes


def _unsettled(db: sa.Connection, scope: Scope) -> sa.Subquery:
    """The revisions between the settled ranges, and any that is listed again."""
    lowest, highest = b"", b"\xff" * LONGEST_KEY
    if scope.campaigns is not None:
        # Otherwise the first and last gaps would cover all other campaigns.
        keys = _sortable(Revision.key)
        ends = db.execute(sa.select(sa.func.min(keys), sa.func.max(keys)).where(*scope.known()))
        lowest, highest = (bytes.fromhex(key or "") for key in ends.one())
    db.execute(sa.insert(SETTLED).values(start=b"", end=lowest))
    so_far = sa.func.max(_sortable(SETTLED.c.end)).over(order_by=SETTLED.c.start)
    following = sa.func.lead(SETTLED.c.start, 1, highest + b"\0").over(order_by=SETTLED.c.start)
    gaps = sa.union_all(
        sa.select(sa.func.decode(so_far, "hex").label("start"), following.label("end")),
        sa.select(LISTING.c.key, LISTING.c.key.op("||")(b"\0")),
    ).subquery()
    within = (Revision.key >= gaps.c.start, Revision.key < gaps.c.end)
    rows = sa.select(Revision).where(*scope.known(), *within).order_by(Revision.key).lateral()
    return sa.select(rows).join_from(gaps, rows, sa.true()).distinct().subquery("old")


def _sortable(key: sa.SQLColumnExpression[bytes]) -> sa.ColumnElement[str]:
    # bytea has no min and max before PostgreSQL 18.
    return sa.func.encode(key, "hex").collate("C")


def _differences(
    scope: Scope, known: sa.Subquery, unlisted: Sequence[bytes]
) -> sa.Select[*tuple[Any, ...]]:
    old, new = known.c, LISTING.c
    # A file that moves back is a new revision, since the receipts say that the old one has moved.
    same = sa.and_(new.token == old.token, new.size == old.size, old.moved_to.is_(None))
    same = sa.func.coalesce(same, False)
    newly_gone = sa.and_(old.gone_at.is_(None), ~starts_with_any(old.key, unlisted))
    differs = sa.or_(~same, old.gone_at.is_not(None), old.mode != new.mode)
    since = (old.gone_at > scope.began_at, old.seen_at > scope.began_at)
    overtaken = sa.or_(old.sequence > scope.sequence, *since)
    return (
        sa.select(
            *(new[name] for name in (*COLUMNS, "shot_name") if name != "campaign"),
            # A key keeps its campaign when the layout changes.
            sa.func.coalesce(old.campaign, new.campaign).label("campaign"),
            old.id.label("old_id"),
            sa.case((new.key.is_(None), old.key)).label("old_key"),
            same.label("same"),
        )
        .outerjoin_from(LISTING, known, new.key == old.key, full=True)
        .where(sa.case((new.key.is_(None), newly_gone), else_=differs))
        .where(overtaken.is_not(True))
    )
