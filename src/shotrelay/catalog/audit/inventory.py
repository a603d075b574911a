"""Compares what a store should hold with its listing, in temporary tables.

The audit **expects** the newest revision of every key that was verified there. That includes a
damaged copy that isn't repaired yet, since it may be found good again. The store also **keeps** the
revisions that were good when they were replaced.
"""

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, NamedTuple

import sqlalchemy as sa
from sqlalchemy.dialects.postgresql import insert
from sqlalchemy.orm import aliased

from shotrelay.catalog.audit import audits
from shotrelay.catalog.audit.audits import Audit
from shotrelay.catalog.database import any_of, copy_rows, records
from shotrelay.catalog.delivery import hashes, holdings
from shotrelay.catalog.delivery.holdings import GOOD, members
from shotrelay.catalog.delivery.volumes import FILE_COLUMNS, File
from shotrelay.catalog.models import (
    SCHEMA,
    Evidence,
    Exception_,
    Kind,
    Member,
    Replica,
    Revision,
    Shot,
    ShotCopy,
    Source,
    State,
    Volume,
)
from shotrelay.catalog.models.audit import Finding, Flaw, Reading
from shotrelay.catalog.models.upkeep import Removal
from shotrelay.catalog.prefixes import is_folder

UNKNOWN = (
    "the catalog doesn't know this file: remove it or, if it is a "
    "copy of a source's file, adopt it with `shotrelay adopt`"
)

_HASHED = b"%shotrelay%key-"

_temporary = sa.MetaData()


def _table(name: str, *columns: sa.Column[Any]) -> sa.Table:
    return sa.Table(name, _temporary, *columns, prefixes=["TEMPORARY"])


def _id(name: str) -> sa.Column[int]:
    return sa.Column(name, sa.BigInteger, primary_key=True, autoincrement=False)


_listed = _table(
    "listed",
    *(sa.Column("path", sa.LargeBinary), sa.Column("key", sa.LargeBinary)),
    *(sa.Column("kind", sa.Text), sa.Column("size", sa.BigInteger)),
)
_receipts = _table(
    "receipts",
    *(sa.Column("source", sa.Text), sa.Column("name", sa.Text)),
    sa.Column("volume", sa.Text(collation="C"), index=True),
)
_superseded = _table(
    "superseded",
    *(sa.Column("source", sa.Text), sa.Column("path", sa.LargeBinary)),
    *(sa.Column("key", sa.LargeBinary), sa.Column("size", sa.BigInteger)),
)
# A key may be too long for a B-tree.
sa.Index("superseded_key", _superseded.c.key, postgresql_using="hash")
sa.Index("superseded_size", _superseded.c.size, postgresql_where=_superseded.c.key.is_(None))
_kept = _table("kept", _id("replica_id"), _id("revision_id"))
_replaced = _table("replaced", _id("revision_id"))
_suspects = _table("suspects", _id("replica_id"), _id("revision_id"))
# The replicas that were verified before the listing began, and so must be in it.
_covered = _table(
    "covered",
    _id("replica_id"),
    sa.Column("source", sa.Text(collation="C")),
    sa.Column("read_at", sa.DateTime(timezone=True)),
    sa.Column("read_before", sa.Boolean),
    sa.Column("examined", sa.Boolean, server_default=sa.false()),
)
_queue = _table("queue", _id("place"), sa.Column("replica_id", sa.BigInteger))

_ITS_MEMBER = sa.and_(Member.volume_id == Replica.volume_id, Member.revision_id == Revision.id)
_BEING_REMOVED = Replica.id.in_(sa.select(Removal.replica_id))
_BEGUN = Replica.admitted_at.is_not(None) & Replica.state.not_in([State.EVICTED, State.RESTORED])
SENT = sa.and_(Replica.publishes, holdings.VERIFIED | _BEGUN | _BEING_REMOVED)
"""Whether a replica may have put files into the store, even if it failed later."""


class Copy(NamedTuple):
    replica_id: int
    revision_id: int
    key: bytes
    kind: Kind
    size: int
    blake3: bytes
    damaged: bool


class Kept(NamedTuple):
    copy: Copy
    paths: list[bytes]
    """The paths in `superseded/` that may hold it."""


class Shown(NamedTuple):
    """The version of a shot that the store's shot record should name."""

    folder: bytes
    shot: int | None
    sequence: int


@dataclass(frozen=True)
class Held:
    """A verified replica."""

    id: int
    source: str
    campaign: str
    volume: str
    manifest_hash: str
    files: int
    size: int
    receipts: list[str] | None


def expected_copies(
    site: str, *columns: sa.SQLColumnExpression[Any]
) -> sa.Select[*tuple[Any, ...]]:
    """A query over the copies that the audit expects at the site."""
    unrepaired = sa.case((Exception_.damaged, ~holdings.verified_at(site)), else_=False)
    replaced = sa.exists().where(_replaced.c.revision_id == Member.revision_id)
    return members(site, *columns).where(holdings.VERIFIED, GOOD | unrepaired, ~replaced)


def _kept_query(*columns: sa.SQLColumnExpression[Any]) -> sa.Select[*tuple[Any, ...]]:
    return sa.select(*columns).join_from(_kept, Revision, Revision.id == _kept.c.revision_id)


def _may_have(keyed: bool) -> sa.Select[bytes]:
    """The paths in `superseded/` that may hold a revision. A hashed S3 path shows no key."""
    listed = _superseded.c
    key = listed.key == Revision.key if keyed else listed.key.is_(None)
    alike = (listed.source == Revision.source, listed.size == Revision.size, key)
    return sa.select(listed.path).where(*alike).correlate(Revision)


def _either(*choices: sa.Select[int]) -> sa.Select[int]:
    # With OR, the listing would be searched once for each replica.
    return sa.select(sa.union(*choices).subquery().c[0])


class Inventory:
    """One audit's comparison. Every method commits, since a long transaction blocks vacuum."""

    def __init__(self, db: sa.Connection, audit: Audit, sources: Iterable[str]) -> None:
        self.db, self.audit, self.site = db, audit, audit.site
        db.execute(sa.text("SET work_mem = '64MB'"))
        _temporary.create_all(db, checkfirst=False)
        read_at = sa.func.coalesce(Reading.read_at, Replica.finished_at)
        replicas = sa.select(Replica.id, Volume.source, read_at, Reading.read_at.is_not(None))
        replicas = replicas.join_from(Replica, Volume)
        replicas = replicas.outerjoin(Reading).where(Replica.site == self.site, holdings.VERIFIED)
        self._fill(_covered, replicas.where(Volume.source.in_(list(sources))))
        self._note_replaced()
        self._note_kept()

    def catch_up(self) -> None:
        """Before judging the findings, take in the deliveries since the start, and analyze."""
        self.db.execute(sa.text(f"ANALYZE {SCHEMA}.finding"))
        self._note_replaced()

    def _note_replaced(self) -> None:
        """Find the revisions that a newer one has replaced at the site."""
        older = aliased(Revision)
        same_key = (older.source == Revision.source) & (older.key == Revision.key)
        query = members(self.site, older.id).where(holdings.VERIFIED, GOOD | Exception_.damaged)
        query = query.join(older, same_key & ~older.current & (older.sequence < Revision.sequence))
        self._fill(_replaced, query.distinct())

    def _note_kept(self) -> None:
        """Find the replaced revisions that the store keeps. It runs before the store is listed."""
        old, its = aliased(Revision), aliased(Member)
        # Identical content is kept only once.
        same = members(self.site, Member.revision_id).where(
            *(Revision.source == old.source, Revision.key == old.key),
            *(Revision.sequence > old.sequence, Member.blake3 == its.blake3),
            *(holdings.VERIFIED, GOOD | Exception_.damaged | Exception_.kept),
        )
        same = same.correlate(old, its)
        repeated = same.where(Revision.current).exists() | same.where(~Revision.current).exists()
        replaced = members(self.site, Replica.id, Member.revision_id)
        replaced = replaced.join(_replaced, _replaced.c.revision_id == Member.revision_id)
        dropped = sa.select(Exception_.replica_id, Exception_.revision_id).where(Exception_.kept)
        both = sa.union(replaced.where(GOOD), dropped).subquery()
        replica, revision = both.c
        sent = aliased(Replica)
        query = (
            sa.select(sa.func.max(replica), revision)
            .join_from(both, _covered, _covered.c.replica_id == replica)
            .join(sent, sent.id == replica)
            .join(its, (its.volume_id == sent.volume_id) & (its.revision_id == revision))
            .join(old, old.id == revision)
            .where(old.kind != Kind.DIRECTORY, ~repeated)
            .where(its.evidence.is_distinct_from(Evidence.SIZE))
            .group_by(revision)
        )
        self._fill(_kept, query)

    def sources(self) -> dict[str, bool]:
        """Every source, and whether the site has had any of it."""
        has = Source.name.in_(sa.select(_covered.c.source))
        return dict(self.db.execute(sa.select(Source.name, has).order_by(Source.name)).all())

    def held(self, source: str) -> tuple[int, int]:
        """The number of files and bytes that the store should hold."""
        each = expected_copies(self.site, Revision.id, Revision.size).distinct()
        files = each.where(Revision.source == source, Revision.kind != Kind.DIRECTORY).subquery()
        totals = sa.select(sa.func.count(), sa.func.coalesce(sa.func.sum(files.c.size), 0))
        count, size = self.db.execute(totals).one()
        return count, int(size)

    def begin_listing(self) -> None:
        self.db.execute(sa.text("TRUNCATE listed"))

    def add_listed(
        self, source: str, files: Iterable[Sequence[Any]], receipts: Iterable[Sequence[str]]
    ) -> None:
        """Rows of path, key, kind and size, and rows of a receipt's name and volume."""
        types = {"path": "bytea", "key": "bytea", "kind": "text", "size": "int8"}
        copy_rows(self.db, _listed, types, files)
        types = dict.fromkeys(("source", "name", "volume"), "text")
        copy_rows(self.db, _receipts, types, ((source, *row) for row in receipts))
        self.db.commit()

    def compare_files(self, source: str, with_kinds: bool) -> Iterator[list[Copy]]:
        """Record the unknown files. Yield the copies that are not listed as expected."""
        self.db.execute(sa.text("ANALYZE listed, receipts"))
        mine = Revision.source == source
        self._find_hashed_keys(mine)
        there = Exception_.evicted.is_not(True) | _BEING_REMOVED
        sent = members(self.site, Member.revision_id).where(SENT, mine, there)
        self._record_unknown(source, sent.where(Revision.key == _listed.c.key).exists())
        kind = sa.cast(Revision.kind, sa.Text)
        alike = sa.exists().where(
            _listed.c.key == Revision.key,
            _listed.c.size == Revision.size,
            _listed.c.kind == kind if with_kinds else sa.true(),
            GOOD,
        )
        pairs = expected_copies(self.site, Replica.id, Revision.id)
        for within in self._pages(pairs.where(mine, ~alike)):
            yield self._copies(sa.tuple_(Replica.id, Member.revision_id).in_(within))

    def compare_images(self, source: str, folder_of: Callable[[str], str]) -> sa.Select[int]:
        """Record the unknown files. Select the replicas whose images are not listed as expected."""
        self.db.execute(sa.text("ANALYZE listed, receipts"))
        campaigns = sa.select(Volume.campaign).where(Volume.source == source).distinct()
        folders = {campaign: folder_of(campaign) for campaign in self.db.scalars(campaigns)}
        folder = sa.case(folders, value=Volume.campaign) if folders else sa.literal("")
        path = sa.func.convert_to(sa.func.concat(folder, "/", Volume.name, ".erofs"), "UTF8")
        here = sa.select(Replica.id).join(Volume)
        here = here.where(Replica.site == self.site, Volume.source == source)
        self._record_unknown(source, here.where(SENT, path == _listed.c.path).exists())
        # An adopted or rebuilt volume may not know the size of its image.
        sized = (_listed.c.size == Volume.image_size) | (Volume.image_size == 0)
        alike = sa.exists().where(_listed.c.path == path, sized)
        damaged = expected_copies(self.site, Replica.id).where(Exception_.damaged).correlate(None)
        lost = self._last_found(Flaw.SUPERSEDED, Finding.replica_id)
        # An image may only have bytes that later volumes borrow.
        names = here.with_only_columns(Volume.name).where(holdings.VERIFIED).correlate(None)
        doubted = sa.union(names.where(~alike), names.where(Replica.id.in_(damaged)))
        lent = holdings.lenders().add_columns(Member.volume_id).subquery().c
        borrowers = sa.select(lent.volume_id).where(lent.name.in_(doubted))
        return _either(
            here.where(~alike),
            here.where(Volume.id.in_(borrowers)),
            *(here.where(Replica.id.in_(q)) for q in (damaged, lost)),
        )

    def keeps_any(self, source: str) -> bool:
        mine = sa.select(_kept).join(_covered, _covered.c.replica_id == _kept.c.replica_id)
        return bool(self.db.scalar(sa.select(mine.where(_covered.c.source == source).exists())))

    def add_superseded(self, source: str, files: Iterable[Sequence[Any]]) -> None:
        """Rows of path, key and size."""
        types = {"source": "text", "path": "bytea", "key": "bytea", "size": "int8"}
        copy_rows(self.db, _superseded, types, ((source, *row) for row in files))
        self.db.commit()

    def kept_to_check(self, source: str) -> Iterator[list[Kept]]:
        """The kept revisions that are not listed, or that the last audit found lost."""
        self.db.execute(sa.text("ANALYZE superseded"))
        listed = sa.exists().where(_listed.c.key == Revision.key, _listed.c.size == Revision.size)
        # In S3, a file that was removed from its shot stays at its path.
        unlisted = _kept_query(*_kept.c).where(
            ~_may_have(True).exists(), ~_may_have(False).exists()
        )
        unlisted = unlisted.where(Revision.source == source)
        lost = self._last_found(Flaw.SUPERSEDED, Finding.replica_id, Finding.revision_id)
        both = sa.union(
            unlisted.where(~Revision.current),
            unlisted.where(Revision.current, ~listed),
            lost.where(Finding.source == source),
        )
        for within in self._pages(sa.select(both.subquery())):
            yield self._kept(sa.tuple_(*_kept.c).in_(within))

    def kept_in(self, replicas: Collection[int]) -> list[Kept]:
        return self._kept(_kept.c.replica_id == any_of(replicas))

    def _kept(self, which: sa.ColumnElement[bool]) -> list[Kept]:
        columns = (_kept.c.replica_id, Revision.id, Revision.key, Revision.kind, Revision.size)
        paths = (sa.func.array(_may_have(keyed).scalar_subquery()) for keyed in (True, False))
        query = _kept_query(*columns, Member.blake3, sa.false(), sa.func.array_cat(*paths))
        query = query.join(Replica, Replica.id == _kept.c.replica_id).join(Member, _ITS_MEMBER)
        rows = self.db.execute(query.where(which).order_by(Revision.key)).all()
        self.db.commit()
        return [Kept(Copy(*row[:-1]), row[-1]) for row in rows]

    def _last_found(
        self, flaw: Flaw, *columns: sa.SQLColumnExpression[Any]
    ) -> sa.Select[*tuple[Any, ...]]:
        last = audits.latest(self.db, self.site, finished=True)
        found = (Finding.audit_id == (last.id if last else 0), Finding.flaw == flaw)
        return sa.select(*columns).where(*found)

    def _pages(self, pairs: sa.Select[*tuple[Any, ...]]) -> Iterator[sa.Select[*tuple[Any, ...]]]:
        """Split a query for pairs of replica and revision into pages."""
        self._fill(_suspects, pairs)
        pair, last = sa.tuple_(*_suspects.c), (0, 0)
        while page := self.db.execute(
            sa.select(_suspects).where(pair > last).order_by(*_suspects.c).limit(10_000)
        ).all():
            yield sa.select(_suspects).where(pair > last, pair <= tuple(page[-1]))
            last = (page[-1].replica_id, page[-1].revision_id)

    def receipts_to_check(self, source: str) -> sa.Select[int]:
        """Selects the replicas that have no receipt listed, or a damaged one at the last audit."""
        damaged = self._last_found(Flaw.RECEIPT, Finding.replica_id)
        listed = sa.exists().where(_receipts.c.volume == Volume.name)
        here = sa.select(Replica.id).join(Volume)
        here = here.where(Replica.site == self.site, Volume.source == source)
        return _either(here.where(~listed), here.where(Replica.id.in_(damaged)))

    def shots(self, source: str) -> Iterator[list[Shown]]:
        """The shots that should have a record in the store: those with a folder of their own."""
        query = sa.select(Shot.name, Shot.number, ShotCopy.sequence).join_from(Shot, ShotCopy)
        query = query.where(Shot.source == source, ShotCopy.site == self.site, is_folder(Shot.name))
        query, last = query.order_by(Shot.name).limit(1000), b""
        while page := records(self.db, Shown, query.where(Shot.name > last)):
            self.db.commit()
            yield page
            last = page[-1].folder

    def enqueue(self, replicas: sa.Select[int]) -> None:
        chosen = _covered.c.replica_id.in_(replicas), ~_covered.c.examined
        place = sa.func.row_number().over(order_by=_covered.c.replica_id)
        self._fill(_queue, sa.select(place, _covered.c.replica_id).where(*chosen))

    def enqueue_slice(self, share: float, least: int, overdue_after: timedelta) -> int:
        """Queue this share of the bytes, and all overdue replicas. Returns the bytes queued.

        Replicas that no audit has read come first, and then those that were read longest ago.
        """
        replicas = _covered.join(Replica, Replica.id == _covered.c.replica_id)
        _, total = audits.totals(self.db, Replica.id.in_(sa.select(_covered.c.replica_id)))
        order = (_covered.c.read_before, _covered.c.read_at, _covered.c.replica_id)
        read_by_now = sa.exists().where(
            Reading.replica_id == Replica.id, Reading.read_at >= self.audit.started_at
        )
        size = Replica.verified_bytes
        # A slice overshoots its budget. On a retry, that must not leave out a damaged volume.
        beyond = self.db.scalar(
            sa.select(sa.func.max(size)).select_from(replicas).where(read_by_now)
        )
        budget = max(least, share * total) - self.audit.read_bytes + (beyond or 0)
        ranked = (
            sa.select(sa.func.row_number().over(order_by=order).label("place"), *order)
            .add_columns((sa.func.sum(size).over(order_by=order) - size).label("before"))
            .select_from(replicas)
            .where(~_covered.c.examined, ~read_by_now)
            .subquery()
        ).c
        due = (ranked.before < budget) | (ranked.read_at <= sa.func.now() - overdue_after)
        due |= ranked.replica_id.in_(self._last_found(Flaw.UNREADABLE, Finding.replica_id))
        everything = sa.true() if share >= 1 else due
        self._fill(_queue, sa.select(ranked.place, ranked.replica_id).where(everything))
        queued = Replica.id.in_(sa.select(_queue.c.replica_id))
        return audits.totals(self.db, queued)[1]

    def queued(self) -> Iterator[Held]:
        names = sa.select(sa.func.array_agg(_receipts.c.name)).where(
            _receipts.c.volume == Volume.name, _receipts.c.source == Volume.source
        )
        query = (
            sa.select(_queue.c.place, Replica.id, Volume.source, Volume.campaign, Volume.name)
            .add_columns(Volume.manifest_hash, Volume.files, Replica.verified_bytes)
            .add_columns(names.scalar_subquery())
            .join_from(_queue, Replica, Replica.id == _queue.c.replica_id)
            .join(Volume)
            .order_by(_queue.c.place)
            .limit(1000)
        )
        last = 0
        while page := self.db.execute(query.where(_queue.c.place > last)).all():
            yield from (Held(*row[1:]) for row in page)
            last = page[-1].place

    def copies_in(self, replicas: Collection[int]) -> list[Copy]:
        return self._copies(Replica.id == any_of(replicas))

    def unchecked(self, copies: Iterable[Copy]) -> list[File]:
        """Their revisions that the source still has, and whose checksum is yet to be compared."""
        theirs = Revision.id == any_of(copy.revision_id for copy in copies)
        there = (Revision.current, Revision.gone_at.is_(None), Revision.size > 0)
        query = sa.select(*FILE_COLUMNS).where(theirs, *there, hashes.UNCHECKED)
        found = records(self.db, File, query)
        self.db.commit()
        return found

    def note_examined(self, replicas: Collection[int], sound: Collection[int]) -> None:
        """Mark replicas as examined. Only the `sound` ones count as read before the audit ends."""
        self.record_read(sound)
        chosen = _covered.c.replica_id == any_of(replicas)
        self.db.execute(sa.update(_covered).where(chosen).values(examined=True))
        self.db.execute(
            sa.update(_covered).where(_covered.c.replica_id == any_of(sound)).values(read_at=None)
        )
        self.db.commit()

    def record_read(self, replicas: Collection[int]) -> None:
        files = expected_copies(self.site, sa.func.count()).where(Revision.kind != Kind.DIRECTORY)
        number = self.db.execute(files.where(Replica.id == any_of(replicas))).scalar_one()
        audits.record_read(self.db, self.audit.id, replicas, number)

    def with_findings(self) -> list[int]:
        """The replicas that were read and have findings, except the unreadable ones."""
        waiting = (_covered.c.examined, _covered.c.read_at.is_not(None))
        refused = sa.select(Finding.replica_id).where(
            Finding.audit_id == self.audit.id, Finding.flaw == Flaw.UNREADABLE
        )
        return list(
            self.db.scalars(sa.select(_covered.c.replica_id).where(*waiting).except_(refused))
        )

    def _copies(self, which: sa.ColumnElement[bool]) -> list[Copy]:
        columns = (Replica.id, Revision.id, Revision.key, Revision.kind, Revision.size)
        query = expected_copies(self.site, *columns, Member.blake3, ~GOOD).where(which)
        found = records(self.db, Copy, query.order_by(Replica.id, Revision.key))
        self.db.commit()
        return found

    def _find_hashed_keys(self, revisions: sa.ColumnElement[bool]) -> None:
        """In S3, a key that is too long for a path is stored under its hash."""
        keyless = _listed.c.key.is_(None)
        hashed = sa.func.substr(_listed.c.path, 1, len(_HASHED)) == _HASHED
        if self.db.scalar(sa.select(sa.exists().where(keyless, hashed))):
            digest = sa.func.convert_to(sa.func.encode(sa.func.sha256(Revision.key), "hex"), "UTF8")
            its = _listed.c.path == sa.literal(_HASHED).op("||")(digest)
            self.db.execute(
                sa.update(_listed).where(keyless, its, revisions).values(key=Revision.key)
            )

    def _record_unknown(self, source: str, known: sa.Exists) -> None:
        path = sa.literal(f"{source}/".encode()).op("||")(_listed.c.path)
        about = {"audit_id": self.audit.id, "source": source, "flaw": str(Flaw.UNKNOWN)}
        values = map(sa.literal, (*about.values(), UNKNOWN))
        rows = sa.select(*values, path).where(~known.correlate(_listed))
        self.db.execute(insert(Finding).from_select([*about, "reason", "name"], rows))
        self.db.commit()

    def _fill(self, table: sa.Table, rows: sa.Select[*tuple[Any, ...]]) -> None:
        self.db.execute(sa.text(f"TRUNCATE {table.name}"))
        names = [column.name for column in table.c][: len(rows.selected_columns)]
        self.db.execute(sa.insert(table).from_select(names, rows))
        self.db.execute(sa.text(f"ANALYZE {table.name}"))
        self.db.commit()
