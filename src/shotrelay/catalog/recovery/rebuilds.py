"""Adds a store's receipts to the catalog, one replica at a time.

The ids in a manifest come from a catalog that may be lost, so they are ignored. A volume is matched
by its name, and a revision by its key and change token, as in a scan.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from datetime import datetime
from itertools import product
from typing import Any, NamedTuple

import sqlalchemy as sa
from sqlalchemy.dialects.postgresql import insert

from shotrelay.catalog.database import copy_rows, lock, records
from shotrelay.catalog.delivery import hashes, holdings, replicas
from shotrelay.catalog.models import (
    Exception_,
    Kind,
    Member,
    Plan,
    Replica,
    Revision,
    Shot,
    ShotCopy,
    Site,
    Source,
    State,
    Volume,
    Work,
)
from shotrelay.catalog.plan import plans
from shotrelay.catalog.prefixes import below, is_folder
from shotrelay.catalog.remove import removals
from shotrelay.catalog.scan import listing
from shotrelay.catalog.sites import ownership
from shotrelay.catalog.totals import coverage
from shotrelay.domain.layouts import NO_CAMPAIGN


class Listed(NamedTuple):
    """A revision in a receipt, and what has become of it."""

    key: bytes
    sequence: int
    kind: str
    size: int
    mtime_ns: int
    mode: int
    token: str
    shot: int | None
    diagnostic: str | None
    blake3: bytes
    evidence: str | None
    proof: str | None
    path: bytes | None
    absent: str | None
    """Why the store doesn't hold it."""
    lost: bool
    """The store held it earlier."""
    closed: int
    """The bits of `mode` that the source has taken away since."""
    lies_in: list[str] | None
    moved_to: bytes | None
    late: bool
    evicted: bool


@dataclass(frozen=True)
class Receipt:
    source: str
    site: str
    volume: str
    campaign: str
    manifest_hash: str
    published_at: datetime
    image_size: int
    files: Sequence[Listed]


class Tally(NamedTuple):
    files: int
    size: int


class Loss(NamedTuple):
    source: str
    site: str
    key: bytes
    reason: str


_SQL_TYPES: dict[str, Any] = {
    "bytea": sa.LargeBinary,
    "int8": sa.BigInteger,
    "int2": sa.SmallInteger,
    "text": sa.Text(collation="C"),
    "bool": sa.Boolean,
    "text[]": sa.ARRAY(sa.Text),
}
_OF_REVISION = {
    "key": "bytea",
    "sequence": "int8",
    "kind": "text",
    "size": "int8",
    "mtime_ns": "int8",
    "mode": "int2",
    "token": "text",
    "shot": "int8",
    "diagnostic": "text",
}
_TYPES = _OF_REVISION | {
    "blake3": "bytea",
    "evidence": "text",
    "proof": "text",
    "path": "bytea",
    "absent": "text",
    "lost": "bool",
    "closed": "int2",
    "lies_in": "text[]",
    "moved_to": "bytea",
    "late": "bool",
    "evicted": "bool",
}
_listed = sa.Table(
    "listed",
    sa.MetaData(),
    *(sa.Column(name, _SQL_TYPES[kind]) for name, kind in _TYPES.items()),
    sa.Column("revision_id", sa.BigInteger),
    sa.Column("current", sa.Boolean, server_default=sa.true()),
    prefixes=["TEMPORARY"],
    postgresql_on_commit="DROP",
)
_SETTLED = holdings.VERIFIED | Replica.finished_at.is_(None)
_WAS_READ = sa.exists().where(Member.revision_id == Revision.id, Member.blake3.is_not(None))


def record_store(db: sa.Connection, site: str, store_id: str) -> None:
    unknown = (Site.name == site, Site.store_id.is_(None))
    db.execute(sa.update(Site).where(*unknown).values(store_id=store_id))


def known(db: sa.Connection, source: str, site: str) -> list[str]:
    """The volumes whose receipts at the site would tell the catalog nothing new."""
    query = sa.select(Volume.name).join(Replica)
    return list(db.scalars(query.where(Volume.source == source, Replica.site == site, _SETTLED)))


def exclude_scans(db: sa.Connection, sources: Sequence[str]) -> None:
    for source, others in product(sources, ("scan", "changes")):
        lock(db, f"{others} {source}")


def take_in(db: sa.Connection, receipt: Receipt) -> Tally | None:
    """Add a receipt, and return what the site gains. None if its volume is already known there."""
    exclude_scans(db, [receipt.source])
    plans.lock_planning(db, receipt.source)
    volume = db.execute(sa.select(Volume).where(Volume.name == receipt.volume)).one_or_none()
    same = volume is not None and volume.manifest_hash == receipt.manifest_hash
    had = None
    if volume is not None:
        if removals.is_due(db, volume.id, receipt.site):
            return None
        rivals = sa.select(Replica.id).where(Replica.volume_id == volume.id, _SETTLED)
        here = rivals.where(Replica.site == receipt.site)
        had = db.scalar(here.where(holdings.VERIFIED)) if same else None
        if not had and db.scalar(here if same else rivals):
            return None
    _listed.create(db, checkfirst=False)
    copy_rows(db, _listed, _TYPES, receipt.files)
    db.execute(sa.text("ANALYZE listed"))
    if same and volume is not None:
        volume_id = volume.id
        _match_members(db, volume_id)
        # The catalog may be from before the hash was withdrawn.
        doubted = sa.select(_listed.c.revision_id, _listed.c.blake3).filter_by(evidence="size")
        hashes.withdraw_in(db, volume_id, doubted)
    else:
        _match_revisions(db, receipt)
        volume_id = _add_volume(db, receipt)
    coverage.outdate_campaigns(db, receipt.source, [receipt.campaign])
    _record_paths(db, receipt)
    _close(db)
    _record_moves(db)
    if had:
        _add_absences(db, had, _listed.c.current | _listed.c.evicted)
        return None
    return _add_replica(db, receipt, volume_id)


def forget_shots(db: sa.Connection, source: str) -> None:
    """Forget the source's shots, which may be newer in a store. The next scan renumbers them."""
    folders = (Shot.source == source, is_folder(Shot.name))
    # What a refused sync has scanned may have a lower sequence than its folder's record.
    unsent = (
        Revision.source == source,
        Revision.current,
        below(Revision.key, Shot.name),
        ~_WAS_READ,
    )
    later = (
        sa.update(Revision).where(*folders, *unsent).values(sequence=ownership.advance(db, source))
    )
    renumbered = later.returning(Revision.campaign).cte()
    coverage.outdate_campaigns(db, source, db.scalars(sa.select(renumbered).distinct()).all())
    db.execute(sa.delete(ShotCopy).where(ShotCopy.shot_id.in_(sa.select(Shot.id).where(*folders))))
    db.execute(sa.delete(Shot).where(*folders))


def _match_members(db: sa.Connection, volume_id: int) -> None:
    db.execute(
        sa.update(_listed)
        .where(Member.volume_id == volume_id, Revision.id == Member.revision_id)
        .where(Revision.key == _listed.c.key)
        .values(revision_id=Revision.id, current=Revision.current)
    )


def _match_revisions(db: sa.Connection, receipt: Receipt) -> None:
    """Match each file with its key's current revision, or add a row, which is current if newer."""
    new = _listed.c
    its_key = (Revision.source == receipt.source, Revision.key == new.key, Revision.current)
    found = sa.select(Revision.id).where(*its_key).scalar_subquery()
    db.execute(sa.update(_listed).values(revision_id=found))
    paired, newer = Revision.id == new.revision_id, new.sequence > Revision.sequence
    alike = sa.and_(Revision.token == new.token, Revision.size == new.size)
    # A scan with a later layout doesn't know the campaign that the key has in the stores.
    unsent = (paired, Revision.campaign != receipt.campaign, ~_WAS_READ.correlate(Revision))
    if db.execute(sa.update(Revision).where(*unsent).values(campaign=receipt.campaign)).rowcount:
        coverage.outdate_campaigns(db, receipt.source, [NO_CAMPAIGN])
    # A scan that didn't know this revision couldn't hold a suspicious change of it back.
    # The next one finds the change again.
    same_look = (Revision.size == new.size) & (Revision.mtime_ns == new.mtime_ns)
    newer |= ~alike & (same_look | (Revision.size == 0)) & ~_WAS_READ.correlate(Revision)
    # Otherwise this store would refuse a later delivery of it as late.
    db.execute(sa.update(Revision).where(paired, alike, newer).values(sequence=new.sequence))
    replaced = sa.select(Revision.id).where(paired, newer)
    db.execute(
        sa.update(Exception_)
        .where(Exception_.revision_id.in_(replaced))
        .values(damaged=False, kept=Exception_.kept | Exception_.damaged)
    )
    db.execute(sa.update(Revision).where(paired, newer).values(current=False))
    db.execute(sa.update(_listed).where(paired, ~alike).values(revision_id=None, current=newer))

    place = (sa.literal(receipt.source), sa.literal(receipt.campaign), new.current)
    fresh = sa.select(*place, *(new[name] for name in _OF_REVISION))
    added = (
        sa.insert(Revision)
        .from_select(
            ["source", "campaign", "current", *_OF_REVISION],
            fresh.where(new.revision_id.is_(None)).order_by(new.key),
        )
        .returning(Revision.id, Revision.key)
        .cte()
    )
    db.execute(sa.update(_listed).where(new.key == added.c.key).values(revision_id=added.c.id))
    highest = sa.func.greatest(Source.sequence, sa.select(sa.func.max(new.sequence)).label(None))
    db.execute(
        sa.update(Source)
        .where(Source.name == receipt.source)
        .values(sequence=highest, renumber=True)
    )


def _add_volume(db: sa.Connection, receipt: Receipt) -> int:
    """Add the volume. One that a restored catalog had only planned gets the receipt's content."""
    sealed = _tally(receipt.files)._asdict() | {
        "image_size": receipt.image_size,
        "manifest_hash": receipt.manifest_hash,
    }
    new = insert(Volume).values(name=receipt.volume, plan_id=_plan(db, receipt.source), **sealed)
    new = new.values(source=receipt.source, campaign=receipt.campaign, sites=[receipt.site])
    again = new.on_conflict_do_update("volume_name_uq", set_=sealed)
    volume_id = db.execute(again.returning(Volume.id)).scalar_one()
    db.execute(sa.delete(Member).where(Member.volume_id == volume_id))
    columns = ("revision_id", "blake3", "evidence", "proof", "lies_in")
    members = sa.select(sa.literal(volume_id), *(_listed.c[name] for name in columns))
    db.execute(sa.insert(Member).from_select(["volume_id", *columns], members))
    return volume_id


def _plan(db: sa.Connection, source: str) -> int:
    """The plan for rebuilt volumes. Like adopted ones, this catalog didn't deliver them."""
    known = sa.select(Plan.id).where(Plan.source == source, Plan.work == Work.ADOPTION)
    if not (plan_id := db.scalar(known.limit(1))):
        plan_id = plans.create(db, source, Work.ADOPTION).id
        plans.update(db, plan_id, finished=True)
    return plan_id


def _add_replica(db: sa.Connection, receipt: Receipt, volume_id: int) -> Tally:
    held = _tally([file for file in receipt.files if not file.absent])
    verified = {
        "state": State.VERIFIED,
        "publishes": True,
        "reason": None,
        "failed_step": None,
        "verified_files": held.files,
        "verified_bytes": held.size,
        "admitted_at": receipt.published_at,
        "finished_at": receipt.published_at,
    }
    new = insert(Replica).values(volume_id=volume_id, site=receipt.site, **verified)
    again = new.on_conflict_do_update("replica_volume_id_site_uq", set_=verified)
    replica_id = db.execute(again.returning(Replica.id)).scalar_one()
    _add_absences(db, replica_id)
    return held


def _close(db: sa.Connection) -> None:
    """No scan could do this for a file that has left the source, so its copies would reopen."""
    closed = _listed.c.closed
    wider = (Revision.id == _listed.c.revision_id, Revision.mode.bitwise_and(closed) != 0)
    listing.note_modes(db, sa.select(Revision.source, Revision.key).where(*wider))
    narrower = Revision.mode.bitwise_and(closed.bitwise_not())
    db.execute(sa.update(Revision).where(*wider).values(mode=narrower))


def _record_moves(db: sa.Connection) -> None:
    """Otherwise the next scan would take the former names for a loss."""
    moved = (Revision.id == _listed.c.revision_id, _listed.c.moved_to.is_not(None))
    unknown = sa.update(Revision).where(*moved, Revision.moved_to.is_(None))
    db.execute(unknown.values(moved_to=_listed.c.moved_to))


def _record_paths(db: sa.Connection, receipt: Receipt) -> None:
    """Update the escaped paths. A file and a folder may have swapped names since the backup."""
    present = sa.select(_listed.c.key).where(_listed.c.absent.is_(None))
    escaped = {file.key: file.path for file in receipt.files if file.path and not file.absent}
    replicas.record_escaped(db, receipt.source, receipt.site, escaped, present)


def _add_absences(db: sa.Connection, replica_id: int, *which: sa.ColumnElement[bool]) -> None:
    file = _listed.c
    absent = sa.select(
        sa.literal(replica_id),
        file.revision_id,
        file.absent,
        file.lost & file.current,
        (file.lost & ~file.current) | file.late,
        file.evicted,
    ).where(file.absent.is_not(None), file.revision_id.is_not(None), *which)
    columns = ["replica_id", "revision_id", "reason", "damaged", "kept", "evicted"]
    new = insert(Exception_).from_select(columns, absent)
    db.execute(
        new.on_conflict_do_update("exception_pk", set_=removals.EVICTED, where=new.excluded.evicted)
    )


def take_in_evictions(db: sa.Connection, source: str, site: str, volumes: Collection[str]) -> None:
    """A catalog from a backup may still count on these volumes."""
    named = Volume.name == sa.any_(sa.literal(list(volumes), sa.ARRAY(sa.Text)))
    theirs = sa.select(Volume.id).where(Volume.source == source, named)
    which = (Replica.site == site, Replica.volume_id.in_(theirs), Replica.finished_at.is_not(None))
    removals.record_whole(db, source, removals.REMOVED, *which)


def _tally(files: Sequence[Listed]) -> Tally:
    return Tally(sum(f.kind != Kind.DIRECTORY for f in files), sum(f.size for f in files))


def losses(db: sa.Connection, sites: Collection[str], most: int) -> tuple[int, list[Loss]]:
    """How many current revisions these stores had and now lack, and the first of them."""
    count, first = 0, list[Loss]()
    for site in sites:
        theirs = sa.select(Replica.id).where(Replica.site == site)
        lost = (
            sa.select(
                Revision.source, sa.literal(site), Revision.key, sa.func.max(Exception_.reason)
            )
            .join_from(Exception_, Revision, Revision.id == Exception_.revision_id)
            .where(Exception_.damaged, Exception_.replica_id.in_(theirs))
            .where(Revision.current, ~holdings.present_at(site))
            .group_by(Revision.source, Revision.key)
        )
        count += db.execute(sa.select(sa.func.count()).select_from(lost.subquery())).scalar_one()
        first += records(db, Loss, lost.order_by(Revision.key).limit(most - len(first)))
    return count, first
