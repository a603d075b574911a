"""Who may read a site's copies, according to the source's current modes.

A replaced revision is never more open than it was, or than its key is now.
"""

from collections.abc import Collection, Iterable, Iterator
from typing import Any, NamedTuple

import sqlalchemy as sa
from sqlalchemy.orm import aliased

from shotrelay.catalog.audit.inventory import SENT
from shotrelay.catalog.database import any_of, byte_array, lock, records
from shotrelay.catalog.delivery import holdings
from shotrelay.catalog.delivery.holdings import GOOD, members
from shotrelay.catalog.models import Exception_, Kind, Member, ModeChange, Replica, Revision, Volume
from shotrelay.catalog.plan.rules import matches
from shotrelay.catalog.prefixes import below
from shotrelay.catalog.scan.listing import note_modes
from shotrelay.domain.selection import Selection

_FILES_AT_ONCE = 50_000
_EVERYBODY, _GROUP, _OWNER = 0o644, 0o640, 0o600

Keys = sa.Select[bytes]

_changed = sa.Table(
    "changed",
    sa.MetaData(),
    sa.Column("key", sa.LargeBinary, primary_key=True),
    sa.Column("found_at", sa.DateTime(timezone=True)),
    sa.Column("on_its_way", sa.Boolean, server_default=sa.false()),
    prefixes=["TEMPORARY"],
)


class Sent(NamedTuple):
    id: int
    name: str
    campaign: str
    files: int


class Known(NamedTuple):
    volume_id: int | None
    key: bytes
    sequence: int
    kind: Kind
    size: int
    mtime_ns: int
    shot: int | None
    current: bool
    mode: int
    shown: bool
    """Whether it is among the chosen keys, and a store of files has it at its key's path."""


def take_changes(db: sa.Connection, source: str) -> Keys | None:
    """Copy the keys whose modes changed into a temporary table, and select them."""
    mine = sa.select(ModeChange.key, ModeChange.found_at).where(ModeChange.source == source)
    if not db.scalar(sa.select(mine.exists())):
        return None
    _pass_to_former_copies(db, source)
    _changed.create(db)
    db.execute(sa.insert(_changed).from_select(["key", "found_at"], mine))
    # A volume that is already packed carries the old modes.
    begun = Replica.admitted_at.is_not(None) | Volume.manifest_hash.is_not(None)
    coming = sa.select(Revision.key).join(Member, Member.revision_id == Revision.id)
    coming = coming.join(Volume, Volume.id == Member.volume_id).join(Replica)
    coming = coming.where(Volume.source == source, holdings.ON_ITS_WAY, begun)
    db.execute(sa.update(_changed).where(_changed.c.key.in_(coming)).values(on_its_way=True))
    db.execute(sa.text("ANALYZE changed"))
    db.commit()
    return sa.select(_changed.c.key)


def _pass_to_former_copies(db: sa.Connection, source: str) -> None:
    """A file's former names close with it. They and its older revisions also open with it if they
    have the same bytes, since it may have borrowed those.
    """
    lock(db, f"changes {source}")
    now, ours, theirs = aliased(Revision), aliased(Member), aliased(Member)
    same = sa.exists().where(ours.revision_id == now.id, theirs.revision_id == Revision.id)
    same = same.where(ours.blake3 == theirs.blake3).correlate(Revision, now)
    changed = sa.select(ModeChange.key).where(ModeChange.source == source)
    living = (now.source == source, now.current, now.key.in_(changed), Revision.source == source)
    narrowed = Revision.mode.bitwise_and(now.mode)
    for former, mode in (
        (Revision.moved_to == now.key, sa.case((same, now.mode), else_=narrowed)),
        ((Revision.key == now.key) & ~Revision.current & same, now.mode),
    ):
        which = (*living, former, Revision.mode != mode)
        note_modes(db, sa.select(Revision.source, Revision.key).where(*which).distinct())
        db.execute(sa.update(Revision).where(*which).values(mode=mode))


def forget_changes(db: sa.Connection, source: str) -> None:
    """Forget the changes that `take_changes` returned, once every site has applied them."""
    same = (ModeChange.key == _changed.c.key, ModeChange.found_at == _changed.c.found_at)
    done = (ModeChange.source == source, ~_changed.c.on_its_way)
    db.execute(sa.delete(ModeChange).where(*same, *done))


def closed_in(db: sa.Connection, plan_id: int) -> Keys | None:
    """The keys in the plan's volumes that not everybody may read, if there are any."""
    keys = sa.select(Revision.key).join(Member, Member.revision_id == Revision.id)
    keys = keys.join(Volume, Volume.id == Member.volume_id).correlate(None)
    keys = keys.where(Volume.plan_id == plan_id, Revision.mode.bitwise_and(0o044) != 0o044)
    return keys if db.scalar(sa.select(keys.exists())) else None


def unusual(source: str, embargoed: Iterable[Selection]) -> Keys:
    """The keys that not everybody may read, or that more than their owner may write."""
    bits = sa.case((Revision.kind == Kind.FILE, 0o066), else_=0o044)
    odd = sa.or_(Revision.mode.bitwise_and(bits) != 0o044, *map(matches, embargoed))
    return sa.select(Revision.key).where(Revision.source == source, odd).correlate(None)


def volumes(db: sa.Connection, source: str, site: str, keys: Keys | None) -> Iterator[list[Sent]]:
    """Yield, in batches, the volumes that may have brought one of the keys (None: any key)."""
    query = sa.select(Volume.id, Volume.name, Volume.campaign, Volume.files).join(Replica)
    query = query.where(Volume.source == source, Replica.site == site, SENT)
    if keys is not None:
        theirs = sa.select(Member.volume_id).join(Revision, Revision.id == Member.revision_id)
        theirs = theirs.where(Revision.source == source, Revision.key.in_(keys))
        # Current and older revisions have separate indexes.
        both = sa.union(theirs.where(Revision.current), theirs.where(~Revision.current))
        query = query.where(Volume.id.in_(both))
    batch: list[Sent] = []
    size = 0
    for volume in records(db, Sent, query.order_by(Volume.id)):
        if batch and size + volume.files > _FILES_AT_ONCE:
            yield batch
            batch, size = [], 0
        batch.append(volume)
        size += volume.files + 1
    if batch:
        yield batch


def files(db: sa.Connection, site: str, ids: Collection[int], keys: Keys | None) -> list[Known]:
    """All files in these volumes. Only those among the `keys` (None: any) count as shown."""
    old, now = aliased(Revision), aliased(Revision)
    same_key = (Revision.source == old.source, Revision.key == old.key)
    newer = members(site, Revision.id).where(*same_key, Revision.sequence > old.sequence)
    newer = newer.where(holdings.VERIFIED, GOOD | Exception_.damaged).correlate(old)
    replaced = newer.where(Revision.current).exists() | newer.where(~Revision.current).exists()
    present = sa.select(now.mode).where(now.source == old.source, now.key == old.key, now.current)
    narrowed = old.mode.bitwise_and(sa.func.coalesce(present.scalar_subquery(), 0o777))
    mode = sa.case((old.current, old.mode), else_=narrowed)
    shown = sa.and_(old.kind == Kind.FILE, sa.case((old.current, True), else_=~replaced))
    if keys is not None:
        shown &= keys.where(keys.selected_columns[0] == old.key).correlate(old).exists()
    member = aliased(Member)
    query = sa.select(member.volume_id, *_columns(old), mode, shown)
    query = query.join_from(member, old, old.id == member.revision_id)
    return records(db, Known, query.where(member.volume_id == any_of(ids)).order_by(old.key))


def files_of_shots(db: sa.Connection, source: str, folders: Collection[bytes]) -> list[Known]:
    """All files of these shots, whichever volume brought them."""
    each = _each(folders)
    query = sa.select(sa.null(), *_columns(Revision), Revision.mode, sa.false())
    query = query.join_from(each, Revision, below(Revision.key, each.c.folder))
    return records(db, Known, query.where(Revision.source == source, Revision.current))


def of_folders(db: sa.Connection, source: str, folders: Collection[bytes]) -> dict[bytes, int]:
    """The mode of each folder. Whoever may read a file below it may list it.

    Files that are gone from the source count only if the folder has no other files.
    """

    def mode(inside: sa.ColumnElement[bool]) -> sa.ColumnElement[int]:
        every = sa.exists().where(Revision.source == source, Revision.current, inside)
        living = every.where(Revision.gone_at.is_(None))
        cases = []
        for some in (living, every):
            for readers in (_EVERYBODY, _GROUP):
                bits = readers & 0o044
                cases.append((some.where(Revision.mode.bitwise_and(bits) == bits), readers))
            cases.append((some, _OWNER))
        return sa.case(*cases, else_=_OWNER)

    each = _each([folder for folder in folders if folder])
    inside = below(Revision.key, each.c.folder)
    found = dict(db.execute(sa.select(each.c.folder, mode(inside)).select_from(each)).all())
    if b"" in folders:
        found[b""] = db.execute(sa.select(mode(sa.true()))).scalar_one()
    return found


def with_any_of(
    db: sa.Connection, source: str, folders: Collection[bytes], campaigns: Collection[str]
) -> set[bytes]:
    """Those of the folders that have a file of one of these campaigns."""
    theirs = sa.exists().where(Revision.source == source, Revision.current)
    theirs = theirs.where(Revision.campaign.in_(campaigns))
    each = _each([folder for folder in folders if folder])
    query = sa.select(each.c.folder).where(theirs.where(below(Revision.key, each.c.folder)))
    return {b"", *db.scalars(query)} if campaigns else set()


def _each(folders: Collection[bytes]) -> sa.TableValuedAlias:
    return sa.func.unnest(byte_array(folders)).table_valued("folder").render_derived()


def _columns(table: type[Revision]) -> list[Any]:
    names = ("key", "sequence", "kind", "size", "mtime_ns", "shot", "current")
    return [getattr(table, name) for name in names]
