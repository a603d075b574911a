"""The copies at a site that may have some of a revision's bytes, or all of them."""

from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

import sqlalchemy as sa
from sqlalchemy.orm import aliased

from shotrelay.catalog.database import any_key, any_of
from shotrelay.catalog.delivery import holdings, volumes
from shotrelay.catalog.delivery.volumes import FILE_COLUMNS, File, Stored
from shotrelay.catalog.models import (
    EscapedPath,
    Exception_,
    Kind,
    Member,
    Problem,
    Replica,
    Revision,
    Step,
    Volume,
)
from shotrelay.catalog.scan.listing import note_modes
from shotrelay.codes import Code


class Copy(NamedTuple):
    file: File
    stored: Stored
    lies_in: list[str]
    """The volumes that have its bytes."""
    campaign: str
    current: bool
    moved_to: bytes | None
    is_same_file: bool = False
    """It is the revision's own predecessor, or has moved to or from the revision's key."""


def find(db: sa.Connection, source: str, site: str, ids: Collection[int]) -> dict[int, list[Copy]]:
    """For each revision that has any, the copies under its own key and under its twin's."""
    like = aliased(Revision)
    related = db.execute(
        sa.select(Revision.id, Revision.key, Revision.moved_to, like.key, like.id)
        .outerjoin_from(Revision, like, like.id == Revision.like_id)
        .where(Revision.id == any_of(ids), Revision.kind == Kind.FILE, Revision.size > 0)
        .where(Revision.like_id.is_not(None) | Revision.moved_to.is_not(None))
    ).all()
    if not related:
        return {}
    held = list(_held(db, source, site, {key for _, *keys, _ in related for key in keys if key}))
    newest = {file.key: copy for file, copy in held}
    by_id = {file.id: copy for file, copy in held}
    found = {}
    for id, own, moved_to, twin, twin_id in related:
        copies = []
        for key in dict.fromkeys(filter(None, (own, moved_to, twin))):
            if copy := newest.get(key):
                same = key == moved_to or copy.moved_to == (None if key == own else own)
                copies.append(copy._replace(is_same_file=same))
        # When a log is rotated, the twin's own key gets other bytes.
        if twin != own and (copy := by_id.get(twin_id)) and copy != newest[twin]:
            copies.append(copy._replace(stored=copy.stored._replace(superseded=True)))
        if copies:
            found[id] = sorted(copies, key=lambda copy: not copy.is_same_file)
    return found


def _held(
    db: sa.Connection, source: str, site: str, keys: Collection[bytes]
) -> Iterator[tuple[File, Copy | None]]:
    """What the site has had under these keys, oldest first. None if it is damaged or dropped."""
    its = (Exception_.replica_id == Replica.id) & (Exception_.revision_id == Revision.id)
    good = Exception_.replica_id.is_(None) | Exception_.hidden
    usable = good & holdings.PROVEN & (Revision.kind == Kind.FILE) & (Revision.size > 0)
    query = (
        sa.select(usable, Member.blake3, Volume.name, EscapedPath.path, Member.lies_in)
        .add_columns(Revision.campaign, Revision.current, Revision.moved_to, *FILE_COLUMNS)
        .join_from(Revision, Member, Member.revision_id == Revision.id)
        .join(Volume, Volume.id == Member.volume_id)
        .join(Replica, Replica.volume_id == Volume.id)
        .outerjoin(Exception_, its)
        .outerjoin(EscapedPath, holdings.ESCAPED)
        .where(Revision.source == source, Revision.key == any_key(keys), Replica.site == site)
        .where(holdings.VERIFIED, good | Exception_.damaged | Exception_.kept)
        .order_by(Revision.sequence, usable, Volume.id)
    )
    # Current and older revisions have separate indexes.
    for which in (~Revision.current, Revision.current):
        for is_usable, blake3, volume, path, lies_in, *rest in db.execute(query.where(which)):
            file, stored = File(*rest[3:]), Stored(blake3, volume, path)
            yield file, Copy(file, stored, lies_in or [volume], *rest[:3]) if is_usable else None


def record_damage(
    db: sa.Connection, source: str, site: str, damaged: Collection[tuple[Copy, str]]
) -> None:
    for campaign in sorted({copy.campaign for copy, _ in damaged}):
        reasons = {copy.file.id: why for copy, why in damaged if copy.campaign == campaign}
        volumes.record_damage(db, source, campaign, site, reasons)


def size_at(site: str) -> sa.ColumnElement[Any]:
    """For a `revision` row, about how much `find` would give at the site. Null if nothing."""
    other = aliased(Revision)
    held = holdings.copies(other.size, hidden_too=True).join(other, other.id == Member.revision_id)
    held = held.where(Replica.site == site, holdings.VERIFIED).limit(1).correlate(Revision)
    twin = held.where(other.id == Revision.like_id)
    older = held.where(other.source == Revision.source, other.key == Revision.key, ~other.current)
    either = sa.func.coalesce(twin.scalar_subquery(), older.scalar_subquery())
    return sa.case((Revision.like_id.is_not(None), either))


def moved_at(site: str) -> sa.ColumnElement[bool]:
    """Whether a `revision` row has moved, and the site has its bytes under the new key."""
    twin, its = aliased(Revision), aliased(Member)
    hashes = sa.select(its.blake3).where(its.revision_id == Revision.id).correlate(Revision)
    held = holdings.copies(twin.id).join(twin, twin.id == Member.revision_id)
    held = held.where(twin.source == Revision.source, twin.key == Revision.moved_to, twin.current)
    held = held.where(Replica.site == site, holdings.VERIFIED, Member.blake3.in_(hashes))
    return sa.case((Revision.moved_to.is_(None), False), else_=held.correlate(Revision).exists())


def can_repair_now(db: sa.Connection, source: str, plan_id: int, sites: Collection[str]) -> bool:
    """Whether a moved file that the plan found no good copy of has arrived under its new key."""
    lost = sa.select(Problem.key).filter_by(plan_id=plan_id, step=Step.PLAN, code=Code.NO_GOOD_COPY)
    moved = (Revision.source == source, Revision.current, Revision.key.in_(lost))
    anywhere = sa.or_(sa.false(), *map(moved_at, sites))
    return db.scalar(sa.select(Revision.id).where(*moved, anywhere).limit(1)) is not None


def give_up(db: sa.Connection, ids: Collection[int]) -> None:
    """Reuse has failed for these revisions, so the next plan sends them whole."""
    which = (Revision.id == any_of(ids), Revision.like_id.is_not(None))
    db.execute(sa.update(Revision).where(*which).values(like_id=None))


def follow_modes(db: sa.Connection, ids: Collection[int]) -> None:
    """These revisions borrow their bytes, so the earlier copies must open with them."""
    like = aliased(Revision)
    other = (Revision.id == any_of(ids), like.id == Revision.like_id, like.mode != Revision.mode)
    note_modes(db, sa.select(Revision.source, Revision.key).where(*other))
