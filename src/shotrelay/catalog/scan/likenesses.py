"""Finds the files in a listing whose bytes the catalog knows: touched, moved or linked ones.

A file is hashed only if it looks like a revision, by its size and its mtime or name. So a first
copy takes no extra read. In S3 the ETag stands for the bytes until they are downloaded.
"""

from collections.abc import Collection, Mapping
from typing import Any

import sqlalchemy as sa
from sqlalchemy.dialects.postgresql import distinct_on, insert
from sqlalchemy.orm import aliased

from shotrelay.catalog.database import any_key, byte_array, lock, number_array, records
from shotrelay.catalog.delivery.volumes import File
from shotrelay.catalog.models import Kind, Member, Replica, Revision, Volume
from shotrelay.catalog.scan.accidents import known_hash, was_written
from shotrelay.catalog.scan.listing import ALIKE, CHANGES, TWINS, Scope, note_modes
from shotrelay.config import Source

_COLUMNS = ("key", "kind", "size", "mtime_ns", "mode", "token", "shot")
_FILES_AT_ONCE, _BYTES_AT_ONCE = 20_000, 2**40
_LATEST_REVISIONS = 50_000
_GONE = CHANGES.c.key.is_(None)


def are_possible(db: sa.Connection, source: str) -> bool:
    sealed = sa.exists().where(Volume.source == source, Volume.manifest_hash.is_not(None))
    return bool(db.scalar(sa.select(sealed)))


def _of(table: Any) -> list[Any]:
    return [getattr(table, name) for name in _COLUMNS]


def _look(file: Any, in_s3: bool) -> list[Any]:
    return [file.size, file.token if in_s3 else file.mtime_ns]


def _name(file: Any) -> list[Any]:
    """What stays if a file is copied to another folder, and gets a new time."""
    last = sa.func.substring(sa.func.encode(file.key, "escape"), "[^/]*$")
    return [file.size, last, sa.func.coalesce(file.shot, -1)]


def _etag(file: Any) -> sa.ColumnElement[bytes]:
    return sa.func.convert_to(file.token, "UTF8")


def _matches(ours: list[Any], theirs: list[Any]) -> sa.ColumnElement[bool]:
    return sa.tuple_(*ours).in_(sa.select(*theirs).correlate(None))


def collect(db: sa.Connection, scope: Scope, source: Source, inserted: bool) -> None:
    """Fills ALIKE and TWINS from CHANGES, and from the revisions that this scan has `inserted`."""
    new, in_s3 = CHANGES.c, source.in_s3
    fresh = (new.key.is_not(None), ~new.same, new.kind != Kind.DIRECTORY)
    its = (Revision.id == new.old_id, Revision.kind == new.kind)
    touched = (*its, Revision.size == new.size, Revision.mtime_ns == new.mtime_ns)
    stays = sa.exists().where(*touched, Revision.gone_at.is_(None), Revision.moved_to.is_(None))
    arrivals: Any = sa.select(*_of(new), new.old_id).where(*fresh, sa.true() if in_s3 else ~stays)
    if inserted:
        mine = (*scope.known(), Revision.sequence == scope.next_sequence)
        files = sa.select(*_of(Revision), sa.null()).where(*mine, Revision.kind != Kind.DIRECTORY)
        arrivals = sa.union_all(arrivals, files)
    arrived = arrivals.subquery().c
    if db.scalar(sa.select(sa.exists().where(arrived.key.is_not(None)))):
        _find_twins(db, scope, source, arrived)
        content = _etag(arrived) if in_s3 else sa.cast(sa.null(), sa.LargeBinary)
        leaving = sa.select(TWINS).where(TWINS.c.leaving).subquery().c
        like = sa.select(*arrived, content)
        alike = sa.union(
            like.where(_matches(_look(arrived, in_s3), _look(TWINS.c, in_s3))),
            like.where(_matches(_name(arrived), _name(leaving))),
        )
        db.execute(sa.insert(ALIKE).from_select([*_COLUMNS, "old_id", "content"], alike))
    if not in_s3:
        expected = known_hash("size", "mtime_ns")
        same = (*fresh, *touched, ~was_written(CHANGES), expected.is_not(None))
        db.execute(sa.update(ALIKE).where(*same, ALIKE.c.key == new.key).values(expected=expected))
        others = sa.select(*_of(new), new.old_id, expected).where(*same)
        others = others.where(~sa.exists().where(ALIKE.c.key == new.key)).order_by(new.key)
        db.execute(sa.insert(ALIKE).from_select([*_COLUMNS, "old_id", "expected"], others))
    db.execute(sa.text("ANALYZE alike"))


def _find_twins(db: sa.Connection, scope: Scope, source: Source, arrived: Any) -> None:
    in_s3 = source.in_s3
    content = _etag(Revision) if in_s3 else known_hash("size", "mtime_ns")
    known = sa.select(Revision.id, *_of(Revision), content).where(
        *(Revision.source == scope.source, Revision.current, Revision.kind != Kind.DIRECTORY),
        Revision.sequence != scope.next_sequence,
    )
    if scope.folders is not None:
        # A watcher has no time to search the whole catalog.
        newest = db.scalar(sa.select(sa.func.max(Revision.id))) or 0
        shots = db.scalars(sa.select(arrived.shot).where(arrived.shot.is_not(None)).distinct())
        near = Revision.shot == sa.any_(number_array(shots))
        known = known.where(near | (Revision.id > newest - _LATEST_REVISIONS))

    def add(leaving: sa.ColumnElement[bool], *which: sa.ColumnElement[bool]) -> None:
        rows = known.add_columns(leaving & Revision.moved_to.is_(None)).where(*which)
        new = insert(TWINS).from_select(["id", *_COLUMNS, "content", "leaving"], rows)
        db.execute(new.on_conflict_do_nothing())

    by_look = _matches(_look(Revision, in_s3), _look(arrived, in_s3))
    by_name = _matches(_name(Revision), _name(arrived))
    just_gone = Revision.id.in_(sa.select(CHANGES.c.old_id).where(_GONE))
    add(sa.true(), just_gone, by_look)
    add(sa.true(), just_gone, by_name)
    gone = Revision.gone_at.is_not(None)
    # All empty objects have the same ETag.
    add(gone, by_look, Revision.size > 0 if in_s3 else sa.true())
    if source.tracks_shots:
        # A shot that has moved may have had to settle since.
        add(gone, gone, by_name)
    listed = TWINS.c.id.in_(sa.select(CHANGES.c.old_id).where(~_GONE))
    db.execute(sa.update(TWINS).where(TWINS.c.leaving, listed).values(leaving=False))
    db.execute(sa.delete(TWINS).where(TWINS.c.content.is_(None)))
    db.execute(sa.text("ANALYZE twins"))


def unwatched_twins(db: sa.Connection, scope: Scope) -> list[bytes]:
    """The keys of the twins that a watcher's listing says nothing about."""
    outside = (~TWINS.c.leaving, ~scope.watched(TWINS.c.key))
    return list(db.scalars(sa.select(TWINS.c.key).where(*outside)))


def note_absent(db: sa.Connection, keys: Collection[bytes]) -> None:
    unmoved = sa.exists().where(Revision.id == TWINS.c.id, Revision.moved_to.is_(None))
    db.execute(sa.update(TWINS).where(TWINS.c.key == any_key(keys), unmoved).values(leaving=True))


def next_to_hash(db: sa.Connection, after: int) -> list[File]:
    """The next batch of ALIKE, under that table's ids."""
    new = ALIKE.c
    query = sa.select(new.id, new.key, sa.literal(0), new.kind, new.size, new.mtime_ns, new.mode)
    query = query.add_columns(new.token, new.shot, sa.null()).where(new.id > after)
    batch: list[File] = []
    size = 0
    for file in records(db, File, query.order_by(new.id).limit(_FILES_AT_ONCE)):
        if (size := size + file.size) > _BYTES_AT_ONCE and batch:
            break
        batch.append(file)
    return batch


def record_hashes(db: sa.Connection, scope: Scope, hashes: Mapping[int, bytes]) -> None:
    """A file whose ctime alone has changed keeps its revision, which gets the new token."""
    arrays = sa.func.unnest(number_array(hashes), byte_array(hashes.values()))
    found, new = arrays.table_valued("id", "blake3").render_derived().c, ALIKE.c
    db.execute(sa.update(ALIKE).where(new.id == found.id).values(content=found.blake3))
    lock(db, f"changes {scope.source}")
    db.execute(
        sa.update(Revision)
        .where(new.id == found.id, Revision.id == new.old_id, new.content == new.expected)
        .where(Revision.current, Revision.moved_to.is_(None), Revision.mode == new.mode)
        .where(sa.func.coalesce(Revision.seen_at < scope.began_at, True))
        .values(token=new.token, seen_at=scope.began_at)
    )


def pair(db: sa.Connection, scope: Scope, in_s3: bool) -> None:
    """Gives each file in ALIKE a twin. A twin that is leaving has moved to at most one of them."""
    new, old = ALIKE.c, TWINS.c
    unpaired = (new.like_id.is_(None), new.content.is_not(None))
    if db.scalar(sa.select(sa.exists().select_from(TWINS))):
        for group in (_name, lambda file: _look(file, in_s3)):
            some = new.size > 0 if in_s3 and group is not _name else sa.true()
            touched = sa.exists().where(Revision.id == new.old_id, Revision.moved_to.is_(None))
            elsewhere = new.content.is_distinct_from(new.expected) | ~touched
            ours = _ranked(new, group(new), *unpaired, some, elsewhere)
            theirs = _ranked(old, group(old), old.leaving, old.moved_to.is_(None))
            equal = (a == b for a, b in zip(ours.c[1:], theirs.c[1:], strict=True))
            first = sa.update(ALIKE).where(new.id == ours.c.id, *equal)
            db.execute(first.values(like_id=theirs.c.id))
            db.execute(sa.update(TWINS).where(old.id == new.like_id).values(moved_to=new.key))
        twins = sa.select(old.id, old.kind, old.content).ext(distinct_on(old.kind, old.content))
        twin = twins.order_by(old.kind, old.content, old.id).subquery().c
        same = (twin.kind == new.kind, twin.content == new.content)
        db.execute(sa.update(ALIKE).where(*unpaired, new.size > 0, *same).values(like_id=twin.id))
    if scope.folders is None and db.scalar(sa.select(sa.exists().where(_GONE))):
        _find_outlived(db, scope)


def _ranked(file: Any, group: list[Any], *which: sa.ColumnElement[bool]) -> sa.Subquery:
    """The ids, with what a pair has in common: the bytes, the group and the place within it."""
    common = [file.kind, file.content, *group]
    place = sa.func.row_number().over(partition_by=common, order_by=file.key)
    labelled = (column.label(f"c{at}") for at, column in enumerate([*common, place]))
    return sa.select(file.id, *labelled).where(*which).subquery()


def _find_outlived(db: sa.Connection, scope: Scope) -> None:
    """A file has also moved if it was linked or copied first, and removed after a later scan."""
    twin = aliased(Revision)
    lost = sa.select(CHANGES.c.old_id).where(_GONE, CHANGES.c.old_id.is_not(None))
    rows = (
        sa.select(Revision.id, *_of(Revision), twin.key)
        .join_from(Revision, twin, twin.like_id == Revision.id)
        .where(Revision.id.in_(lost), Revision.moved_to.is_(None), twin.source == scope.source)
        .where(twin.current, twin.gone_at.is_(None), twin.key != Revision.key)
        .where(~sa.exists().where(CHANGES.c.old_id == twin.id))
    )
    new = insert(TWINS).from_select(["id", *_COLUMNS, "moved_to"], rows)
    db.execute(new.on_conflict_do_nothing())


def keep_shots_whole(db: sa.Connection, scope: Scope) -> None:
    """A shot that stays has lost a file, even if another shot now has the same bytes."""
    old, twin = TWINS.c, aliased(Revision)
    in_a_shot = (CHANGES.c.old_id == old.id, _GONE, CHANGES.c.shot_name.is_not(None))
    listed = (ALIKE.c.key == old.moved_to, ALIKE.c.shot.is_not_distinct_from(old.shot))
    known = (twin.source == scope.source, twin.key == old.moved_to, twin.current)
    same_shot = twin.shot.is_not_distinct_from(old.shot)
    elsewhere = (~sa.exists().where(*listed), ~sa.exists().where(*known, same_shot))
    db.execute(sa.update(TWINS).where(*in_a_shot, *elsewhere).values(moved_to=None))


def _former_names(scope: Scope) -> list[sa.ColumnElement[bool]]:
    """Joins a twin that has moved to the revisions that had moved to it, and to its own."""
    old = TWINS.c
    mine = (Revision.source == scope.source) & old.moved_to.is_not(None)
    return [
        mine & (Revision.moved_to == old.key),
        mine & (Revision.id == old.id) & Revision.current,
    ]


def outdate_receipts(db: sa.Connection, scope: Scope) -> None:
    """`get` learns of moves from the receipts. Call it before any campaign is locked."""
    if db.scalar(sa.select(sa.exists().where(TWINS.c.moved_to.is_not(None)))):
        for former in _former_names(scope):
            theirs = sa.select(Member.volume_id).where(Member.revision_id == Revision.id, former)
            stored = sa.update(Replica).where(Replica.volume_id.in_(theirs), Replica.publishes)
            db.execute(stored.values(receipt_behind=True))


def record(db: sa.Connection, scope: Scope, sequence: int, in_s3: bool) -> None:
    """After the scan's changes, tells the new revisions their twins, and records the moves."""
    new, old, mine = ALIKE.c, TWINS.c, Revision.source == scope.source
    db.execute(
        sa.update(Revision)
        .where(mine, Revision.current, Revision.key == new.key, Revision.token == new.token)
        .where(Revision.sequence.in_([sequence, scope.next_sequence]))
        .where(new.like_id.is_not(None) | (new.content == new.expected))
        .values(like_id=sa.func.coalesce(new.like_id, Revision.like_id))
        .values(blake3=None if in_s3 else new.content)
    )
    twin = aliased(Revision)
    arrived = (twin.source == scope.source, twin.key == old.moved_to, twin.current)
    # Its new key may still be held back. Then a later scan finds the move again.
    db.execute(sa.delete(TWINS).where(~sa.exists().where(*arrived, twin.like_id == old.id)))
    if not db.scalar(sa.select(sa.exists().select_from(TWINS))):
        return
    for former in _former_names(scope):
        db.execute(sa.update(Revision).where(former).values(moved_to=old.moved_to))
    note_modes(db, sa.select(twin.source, twin.key).where(*arrived, twin.mode != old.mode))
