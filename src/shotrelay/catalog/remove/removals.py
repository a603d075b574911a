"""A removal is first recorded, so that its copies no longer count, and then done at the store."""

from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

import sqlalchemy as sa
from sqlalchemy.orm import aliased

from shotrelay.catalog.database import any_key, any_of, lock, lock_number, records, try_lock
from shotrelay.catalog.delivery import holdings, replicas
from shotrelay.catalog.models import Exception_, Kind, Member, Replica, Revision, State, Volume
from shotrelay.catalog.models.audit import Finding
from shotrelay.catalog.models.upkeep import Removal
from shotrelay.catalog.totals import coverage

REMOVED = "a person has removed it"
EVICTED = {"reason": REMOVED, "evicted": True, "hidden": False, "damaged": False, "kept": False}
"""The exception of a copy that was removed from a volume of which others stay."""
_FILES_AT_ONCE = 50_000


def lock_removals(db: sa.Connection, source: str) -> None:
    """One at a time, so that no two count on each other's copies. Take it before all others."""
    lock(db, f"remove {source}")


def try_deleting_lock(db: sa.Connection, source: str, site: str) -> bool:
    """It lasts as long as the connection."""
    mine = try_lock(db, f"delete {source} {site}", past_commits=True)
    db.commit()
    return mine


def record_whole(
    db: sa.Connection, source: str, reason: str, *which: sa.ColumnElement[bool]
) -> None:
    """Records that these replicas have nothing left."""
    evict = sa.update(Replica).where(*which, Replica.state != State.EVICTED)
    evict = evict.values(state=State.EVICTED, reason=reason, receipt_behind=False)
    ids = any_of(db.scalars(evict.returning(Replica.id)))
    db.execute(sa.delete(Exception_).where(Exception_.replica_id == ids))
    db.execute(sa.delete(Finding).where(Finding.replica_id == ids))
    campaigns = sa.select(Volume.campaign).join(Replica).where(Replica.id == ids).distinct()
    coverage.outdate_campaigns(db, source, db.scalars(campaigns).all())


def _due(source: str, *columns: sa.SQLColumnExpression[Any]) -> sa.Select[*tuple[Any, ...]]:
    query = sa.select(*columns).select_from(Removal).join(Replica).join(Volume)
    return query.where(Volume.source == source)


def sites_with_any(db: sa.Connection, source: str) -> list[str]:
    return sorted(db.scalars(_due(source, Replica.site).distinct()))


def is_due(db: sa.Connection, volume_id: int, site: str) -> bool:
    its = sa.select(Removal.id).join(Replica).filter_by(volume_id=volume_id, site=site)
    return bool(db.scalar(sa.select(its.exists())))


def may_affect(db: sa.Connection, replica: replicas.Replica, *, whole_shots: bool) -> bool:
    """Whether an unfinished removal could delete what the replica brings, or borrows."""
    db.execute(
        sa.select(sa.func.pg_advisory_xact_lock_shared(lock_number(f"remove {replica.source}")))
    )
    going = _due(replica.source, sa.func.unnest(Removal.revision_ids))
    going = going.where(Replica.site == replica.site)
    if not db.scalar(sa.select(going.exists())):
        return False
    new, old = aliased(Revision), aliased(Revision)
    keys = sa.select(new.key).join(Member, Member.revision_id == new.id)
    keys = keys.where(Member.volume_id == replica.volume_id)
    shared = sa.exists().where(old.id.in_(going), old.key.in_(keys))
    return whole_shots or bool(replica.reused or db.scalar(sa.select(shared)))


class Due(NamedTuple):
    id: int
    volume: str
    campaign: str
    whole: bool
    files: int


class Going(NamedTuple):
    removal_id: int
    key: bytes
    kind: Kind
    sequence: int
    shot: int | None
    pruned: bool
    is_last: bool
    """The site keeps no revision of its key."""


def due(db: sa.Connection, source: str, site: str) -> Iterator[list[Due]]:
    """In batches, each of one campaign."""
    whole, files = Replica.state == State.EVICTED, sa.func.cardinality(Removal.revision_ids)
    query = _due(source, Removal.id, Volume.name, Volume.campaign, whole, files)
    query = query.where(Replica.site == site).order_by(Volume.campaign, Removal.id)
    batch: list[Due] = []
    for one in records(db, Due, query):
        is_full = sum(other.files for other in batch) + one.files > _FILES_AT_ONCE
        if batch and (is_full or len(batch) == 1000 or batch[0].campaign != one.campaign):
            yield batch
            batch = []
        batch.append(one)
    if batch:
        yield batch


def _has_key(
    site: str, file: type[Revision], coming: sa.ColumnElement[bool]
) -> sa.ColumnElement[bool]:
    there = sa.or_(holdings.VERIFIED & holdings.HELD, holdings.ON_ITS_WAY & coming)
    same = holdings.members(site, Revision.id).where(there)
    same = same.where(Revision.source == file.source, Revision.key == file.key)
    same = same.correlate_except(Member, Replica, Revision, Exception_)
    # Current and older revisions have separate indexes.
    return same.where(Revision.current).exists() | same.where(~Revision.current).exists()


def going(db: sa.Connection, site: str, ids: Collection[int]) -> list[Going]:
    file = aliased(Revision)
    query = sa.select(Removal.id, file.key, file.kind, file.sequence, file.shot, Removal.pruned)
    query = query.add_columns(~_has_key(site, file, Removal.pruned.is_(True)))
    query = query.join_from(Removal, file, file.id == sa.any_(Removal.revision_ids))
    return records(db, Going, query.where(Removal.id == any_of(ids)).order_by(file.key))


def held_directories(db: sa.Connection, source: str, site: str, keys: set[bytes]) -> list[bytes]:
    theirs = (Revision.source == source, Revision.current, Revision.key == any_key(keys))
    return list(db.scalars(holdings.held(site, Revision.key).where(*theirs).distinct()))


def finish(db: sa.Connection, ids: Collection[int]) -> None:
    db.execute(sa.delete(Removal).where(Removal.id == any_of(ids)))


class Version(NamedTuple):
    """A revision that a site has, or had."""

    key: bytes
    size: int
    blake3: bytes
    stays: bool
    is_shown: bool


_GOING = sa.Table(
    "being_removed",
    sa.MetaData(),
    sa.Column("revision_id", sa.BigInteger, primary_key=True, autoincrement=False),
    prefixes=["TEMPORARY"],
)


def note_going(db: sa.Connection, ids: Collection[int]) -> None:
    """Call it once on this connection, before `versions`."""
    _GOING.create(db)
    every = sa.select(sa.func.unnest(Removal.revision_ids)).where(Removal.id == any_of(ids))
    db.execute(sa.insert(_GOING).from_select(["revision_id"], every.distinct()))
    db.execute(sa.text("ANALYZE being_removed"))


def versions(db: sa.Connection, source: str, site: str, keys: Collection[bytes]) -> list[Version]:
    """The keys' revisions that stay at the site, and those that are being removed."""
    stays = (holdings.VERIFIED & holdings.HELD) | holdings.ON_ITS_WAY
    living = Revision.current & Revision.gone_at.is_(None)
    shown = holdings.VERIFIED & living & (holdings.GOOD | Exception_.damaged)
    query = holdings.members(site, Revision.key, Revision.size, Member.blake3)
    query = query.add_columns(stays.is_(True), shown.is_(True))
    query = query.where(Revision.source == source, Revision.key == any_key(keys))
    query = query.where(stays | Revision.id.in_(sa.select(_GOING)))
    return records(
        db, Version, sa.union(query.where(Revision.current), query.where(~Revision.current))
    )
