"""Keeps a shot's changes out of the catalog until the shot is complete.

So the catalog always has the last complete version of each shot, and plans needn't check.
"""

from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from typing import Any

import sqlalchemy as sa
from sqlalchemy.dialects.postgresql import insert

from shotrelay.catalog import database
from shotrelay.catalog.database import any_key, byte_array
from shotrelay.catalog.models import Kind, Revision, Shot, Step
from shotrelay.catalog.prefixes import Key, below, below_any
from shotrelay.catalog.problems.problems import Problem
from shotrelay.catalog.scan import written_files
from shotrelay.catalog.scan.accidents import S3_TIME_STEP, Accident, is_marker
from shotrelay.catalog.scan.listing import CHANGES, LISTING, Scope, time_of
from shotrelay.codes import Code
from shotrelay.config import Source
from shotrelay.config.model import USUAL_SETTLE
from shotrelay.domain.layouts import TREE_FILES
from shotrelay.domain.shot_completion import LIVE_FOR, TOO_MANY, Completion, SeenShot, Verdict

_AT_ONCE = 5000
# An object whose upload began longer ago is taken as it is, so an old bucket needn't settle.
_LONGEST_UPLOAD = timedelta(hours=24)


@dataclass
class Held:
    """What a scan kept out of the catalog."""

    shots: int = 0
    keys: set[bytes] = field(default_factory=set)
    """For a watcher: the files or folders that must be looked at again with the next change."""
    again_at: datetime | None = None
    """When the first of those will have waited long enough."""
    settles_in: float | None = None
    """Seconds until the last one has waited long enough, among those with a short wait."""

    def until(self, moment: datetime, now: datetime, keys: Iterable[bytes]) -> None:
        self.keys.update(keys)
        self.again_at = min(moment, self.again_at or moment)
        if moment - now <= USUAL_SETTLE:
            self.settles_in = max((moment - now).total_seconds(), self.settles_in or 0)


def shape_listing(
    db: sa.Connection, scope: Scope, source: Source, unlisted: Sequence[bytes]
) -> None:
    """Adjust LISTING before the comparison, for a layout with shot folders."""
    file = LISTING.c
    # A file outside a shot's folder is part of the shot only if the folder links to it.
    link = LISTING.alias().c
    linked = sa.exists().where(link.shot_name == file.shot_name, link.kind == Kind.SYMLINK)
    unlinked = (~below(file.key, file.shot_name), ~linked)
    if scope.folders is None:
        db.execute(sa.update(LISTING).where(*unlinked).values(shot_name=None))
    else:
        db.execute(sa.delete(LISTING).where(*unlinked))
    # A shot with only folders and the marker left was purged. It is gone, not empty.
    hollow = sa.select(file.shot_name).group_by(file.shot_name)
    hollow = hollow.having(
        sa.func.bool_and(_is_no_data(file.kind, file.key, file.shot_name, source))
    )
    name = hollow.subquery().c.shot_name
    had_data = sa.exists().where(
        *(Revision.source == scope.source, Revision.current, below(Revision.key, name)),
        ~_is_no_data(Revision.kind, Revision.key, name, source),
    )
    purged = sa.select(name).where(had_data, ~_has_any(name, unlisted))
    db.execute(sa.delete(LISTING).where(file.shot_name.in_(purged)))


def _is_no_data(
    kind: sa.SQLColumnExpression[Any], key: Key, folder: Key, source: Source
) -> sa.ColumnElement[bool]:
    return sa.or_(kind == Kind.DIRECTORY, is_marker(key, folder, source.marker))


def _has_any(folder: Key, keys: Collection[bytes]) -> sa.ColumnElement[bool]:
    return sa.exists().where(below(sa.func.unnest(byte_array(keys)).column_valued(), folder))


def shape_changes(db: sa.Connection, scope: Scope, source: Source) -> None:
    """Adjust CHANGES after the comparison, for a layout with shot folders."""
    _assign_gone_files(db, scope)
    _skip_newer_shots(db, scope)
    _renew_returned_files(db, scope)
    _mark_still_missing(db, scope, source.marker)


def hold_back(
    db: sa.Connection,
    scope: Scope,
    sequence: int,
    source: Source,
    since: datetime | None,
    unlisted: Sequence[bytes],
    dangling: Collection[bytes],
    accept: bool,
) -> Held:
    """Remove incomplete shots from CHANGES, but leave those that are held for an accident.

    `since` is when a watcher last looked. `dangling` are the shots with a link that has no target.
    """
    watched, exact = scope.folders is not None, source.keys.has_folders
    slack = S3_TIME_STEP if watched and source.in_s3 else timedelta()
    completion = Completion(source.settle, source.marker, scope.began_at, watched, since, slack)
    now, held, complete = database.now(db), Held(), 0
    _stop_waiting(db, scope, exact)
    query = _seen_shots(scope, source, unlisted, dangling).execution_options(yield_per=_AT_ONCE)
    harmed, stuck = [], []
    for rows in db.execute(query).partitions():
        done, waiting = [], []
        for seen in map(SeenShot._make, rows):
            if not (verdict := completion.judge(seen, now)).waiting:
                done.append(_completed(seen, verdict, sequence, source, scope, now))
                continue
            waiting.append(_waiting(seen, verdict))
            if verdict.held:
                harmed.append(seen.name)
                # So that a change in another of its folders is judged together with these.
                held.keys.update(_keys(db, seen.name, exact) if watched and not exact else ())
            elif verdict.again_at:
                held.until(verdict.again_at, now, _keys(db, seen.name, exact) if watched else ())
            elif accept:
                stuck.append(seen.name)
        _save(db, scope.source, done)
        _save(db, scope.source, waiting)
        complete, held.shots = complete + len(done), held.shots + len(waiting)
    mine, name = Shot.source == scope.source, CHANGES.c.shot_name
    if complete:
        db.execute(
            sa.update(Shot).where(mine, Shot.sequence == sequence).values(found_at=sa.func.now())
        )
    # These shots get no new version, so their lost files are only marked as gone.
    lost = (CHANGES.c.accident == Accident.GONE, name == any_key(stuck))
    db.execute(sa.update(CHANGES).where(*lost).values(shot_name=None))
    names = sa.select(Shot.name).where(mine, Shot.waiting.is_not(None))
    names = names.where(Shot.name != sa.all_(byte_array(harmed)))
    if source.sends_ahead:
        written_files.note(db, scope, source, names.where(Shot.changed_at > now - LIVE_FOR))
    db.execute(sa.delete(CHANGES).where(name.in_(names)))
    # Files outside any shot may be what a shot's symlinks point to, so they go with one.
    if completion.quiet and (not complete if watched else source.settle):
        # A file whose mtime is far in the future must not wait for ever.
        written = time_of(CHANGES.c.mtime_ns)
        recent = written.between(scope.began_at - completion.quiet, now + completion.quiet)
        young = sa.delete(CHANGES).where(name.is_(None), recent)
        if not (watched or source.in_s3):
            logs = written_files.logs(db, scope, completion.quiet, name.is_(None) & recent)
            young = young.where(CHANGES.c.key.not_in(logs))
        unsettled = db.execute(young.returning(CHANGES.c.key, written)).all()
        for key, at in unsettled:
            held.until(now + completion.quiet if watched else at + completion.quiet, now, [key])
        others = source.keys.trees(key for key, _ in unsettled)
        db.execute(sa.delete(CHANGES).where(CHANGES.c.key == any_key(others), ~CHANGES.c.held))
    return held


def _keys(db: sa.Connection, name: bytes, exact: bool) -> Iterable[bytes]:
    its_own = sa.select(CHANGES.c.key).where(CHANGES.c.shot_name == name)
    return [name] if exact else db.scalars(its_own)


def _save(db: sa.Connection, source: str, rows: Sequence[dict[str, Any]]) -> None:
    if rows:
        new = insert(Shot).values(source=source)
        # Setting the name would take a lock that a reveal may wait for.
        values = {column: new.excluded[column] for column in rows[0] if column != "name"}
        db.execute(new.on_conflict_do_update("shot_source_name_uq", set_=values), rows)


def oversized(db: sa.Connection, scope: Scope) -> Iterator[Problem]:
    """A problem for each shot with too many files, which would otherwise wait for ever."""
    query = sa.select(Shot.name, Shot.campaign).where(Shot.source == scope.source)
    for name, campaign in db.execute(query.where(Shot.oversized)).all():
        if scope.campaigns is None or campaign in scope.campaigns:
            yield Problem(
                scope.source, Step.SCAN, Code.TOO_LARGE, TOO_MANY, key=name, campaign=campaign
            )


def _waiting(seen: SeenShot, verdict: Verdict) -> dict[str, Any]:
    return {
        "name": seen.name,
        "campaign": seen.campaign,
        "number": seen.number,
        "changed_at": verdict.changed_at,
        "waiting": verdict.waiting,
        "oversized": verdict.oversized,
        "digest": seen.digest if verdict.waiting else None,
    }


def _completed(
    seen: SeenShot, verdict: Verdict, sequence: int, source: Source, scope: Scope, now: datetime
) -> dict[str, Any]:
    completed_at = verdict.completed_at or now
    wanted = source.campaigns is None or seen.campaign in source.campaigns
    recent = wanted and now - completed_at < LIVE_FOR
    # A watcher of single files may have come upon a folder with a whole archive in it.
    return _waiting(seen, verdict) | {
        "sequence": sequence,
        "completed_at": completed_at,
        "due_at": completed_at + source.deadline if recent and source.deadline else None,
        "live": source.live and (recent or bool(scope.folders)),
        "plan_id": None,
    }


def _assign_gone_files(db: sa.Connection, scope: Scope) -> None:
    """Assign each file that is gone to its shot, if the shot's folder still exists."""
    gone = CHANGES.c.key.is_(None)
    if not db.scalar(sa.select(sa.exists().where(gone))):
        return
    db.execute(sa.text("CREATE INDEX ON listing (shot_name)"))
    folders = LISTING.c.shot_name
    nearest = sa.select(folders).where(folders <= CHANGES.c.old_key).order_by(folders.desc())
    db.execute(sa.update(CHANGES).where(gone).values(shot_name=nearest.limit(1).scalar_subquery()))
    elsewhere = ~below(CHANGES.c.old_key, CHANGES.c.shot_name)
    db.execute(sa.update(CHANGES).where(gone, elsewhere).values(shot_name=None))


def _renew_returned_files(db: sa.Connection, scope: Scope) -> None:
    """Make a dropped file that comes back a new revision. A store would refuse it as late."""
    dropped = sa.exists().where(
        *(Revision.id == CHANGES.c.old_id, Revision.gone_at <= Shot.found_at),
        *(Shot.source == scope.source, Shot.name == CHANGES.c.shot_name),
    )
    db.execute(sa.update(CHANGES).where(CHANGES.c.same, dropped).values(same=False))


def _mark_still_missing(db: sa.Connection, scope: Scope, marker: str | None) -> None:
    """When a lost shot comes back in part, mark the files that are still missing as gone."""
    back = sa.select(CHANGES.c.shot_name).correlate(None)
    rest = (
        sa.select(Revision.id, Revision.key, Revision.campaign, Shot.name, sa.false())
        .join_from(Shot, Revision, below(Revision.key, Shot.name))
        .where(Shot.source == scope.source, Shot.name.in_(back), *scope.known())
        .where(Revision.gone_at > Shot.found_at)
        .where(~sa.exists().where(CHANGES.c.old_id == Revision.id))
    )
    if marker:
        rest = rest.where(sa.exists().where(is_marker(LISTING.c.key, Shot.name, marker)))
    columns = ["old_id", "old_key", "campaign", "shot_name", "same"]
    db.execute(sa.insert(CHANGES).from_select(columns, rest))


def _skip_newer_shots(db: sa.Connection, scope: Scope) -> None:
    """Skip the shots that another scan has seen since this listing began."""
    newer = sa.select(Shot.name).where(Shot.source == scope.source, _seen_since(scope))
    for table in (CHANGES, LISTING):
        db.execute(sa.delete(table).where(table.c.shot_name.in_(newer)))


def _seen_since(scope: Scope) -> sa.ColumnElement[bool]:
    return sa.or_(Shot.sequence > scope.sequence, Shot.changed_at > scope.began_at).is_(True)


def _stop_waiting(db: sa.Connection, scope: Scope, exact: bool) -> None:
    """End the wait of the shots that are gone, or that no longer differ from the catalog."""
    if scope.folders is not None and not exact:
        return
    changed = sa.exists().where(CHANGES.c.shot_name == Shot.name)
    which = [Shot.source == scope.source, Shot.waiting.is_not(None), ~changed, ~_seen_since(scope)]
    if scope.campaigns is not None:
        which.append(Shot.campaign.in_(list(scope.campaigns)))
    if scope.folders is not None:
        which.append(below_any(Shot.name, scope.folders))
    db.execute(sa.delete(Shot).where(*which, Shot.sequence.is_(None)))
    db.execute(sa.update(Shot).where(*which).values(waiting=None, oversized=False, digest=None))


def _seen_shots(
    scope: Scope, source: Source, unlisted: Sequence[bytes], dangling: Collection[bytes]
) -> sa.Select[*tuple[Any, ...]]:
    def marks(table: sa.Table) -> sa.ColumnElement[bool]:
        return is_marker(table.c.key, table.c.shot_name, source.marker)

    exact, new = source.keys.has_folders, CHANGES.c
    lately = time_of(new.mtime_ns) > scope.began_at - _LONGEST_UPLOAD
    # Other shots needn't arrive as a unit, so only the damaged file is held.
    harmed = new.held if source.keys.has_whole_shots else sa.false()
    signs = {
        "in_parts": new.token.contains("-") & lately if source.in_s3 else sa.false(),
        "dangling": new.shot_name == any_key(dangling),
        "lacks_a_file": _lacks_a_file(source),
        "looks_damaged": harmed,
        "lost_a_file": harmed & (new.accident == Accident.GONE),
        "already_held": harmed & new.standing,
    }
    change = sa.func.concat(CHANGES.c.key, CHANGES.c.token, CHANGES.c.old_id)
    changed = (
        sa.select(CHANGES.c.shot_name, sa.func.bool_or(marks(CHANGES)).label("marked"))
        .add_columns(sa.cast(sa.func.sum(sa.func.hashtext(change)), sa.BigInteger).label("digest"))
        .add_columns(*(sa.func.bool_or(sign).label(label) for label, sign in signs.items()))
        .group_by(CHANGES.c.shot_name)
        .subquery()
    )
    file = LISTING.c
    listed = (
        sa.select(
            file.shot_name,
            sa.func.count().label("files"),
            sa.func.min(file.campaign).label("campaign"),
            sa.func.min(file.shot).label("number"),
            time_of(sa.func.max(file.mtime_ns).filter(~marks(LISTING))).label("written_at"),
            time_of(sa.func.max(file.mtime_ns).filter(marks(LISTING))).label("marked_at"),
        )
        .where(file.shot_name.is_not(None))
        .group_by(file.shot_name)
        .subquery()
    )
    name = listed.c.shot_name
    # A folder whose files came by a rebuild of the catalog has no changes, and no row yet.
    unknown = Shot.sequence.is_(None) if exact else sa.false()
    return (
        sa.select(
            *(name, listed.c.campaign, listed.c.number, sa.func.coalesce(changed.c.digest, 0)),
            *(listed.c.written_at, listed.c.marked_at, changed.c.marked.is_(True)),
            _has_any(name, unlisted) if exact else sa.false(),
            *(listed.c.files, Shot.digest, Shot.changed_at),
            *(changed.c[label].is_(True) for label in signs),
        )
        .outerjoin_from(listed, changed, changed.c.shot_name == name)
        .outerjoin(Shot, sa.and_(Shot.source == scope.source, Shot.name == name))
        .where(sa.or_(changed.c.shot_name.is_not(None), unknown))
    )


def _lacks_a_file(source: Source) -> sa.ColumnElement[bool]:
    """For a change to one file of an MDSplus tree: whether the listing lacks one of the others."""
    if not source.keys.has_shots_anywhere:
        return sa.false()
    keys = LISTING.c.key
    trees = (
        sa.select(_tree_of(keys))
        .where(LISTING.c.shot_name.in_(sa.select(CHANGES.c.shot_name).correlate(None)))
        .group_by(_tree_of(keys))
        .having(sa.func.count() < len(TREE_FILES))
    )
    return _tree_of(CHANGES.c.key).in_(trees)


def _tree_of(key: Key) -> sa.ColumnElement[str]:
    # Without parameters, so that PostgreSQL sees the same expression in GROUP BY.
    as_text = sa.func.encode(key, sa.text("'escape'"))
    return sa.func.regexp_replace(as_text, sa.text("'[.][a-z]+$'"), sa.text("''"))
