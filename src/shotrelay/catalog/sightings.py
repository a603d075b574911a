"""Keeps a shot's changes out of the catalog until it is complete.

So the catalog always has each shot as it last was complete, and plans need not ask.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from typing import Any

import sqlalchemy as sa
from sqlalchemy.dialects.postgresql import insert

from shotrelay import text
from shotrelay.catalog import clock
from shotrelay.catalog.listing import CHANGES, LISTING, Scope
from shotrelay.catalog.models import Revision, Shot, Step
from shotrelay.catalog.prefixes import below, below_any
from shotrelay.catalog.problems import Problem
from shotrelay.codes import Code
from shotrelay.completion import TOO_MANY, Completion, Sighting, Verdict
from shotrelay.config import Source

LIVE_FOR = timedelta(hours=24)
"""A shot that has been complete for longer has no deadline, and is left to the nightly sync."""
_AT_ONCE = 5000
_S3_TIME_STEP = timedelta(seconds=1)


@dataclass
class Held:
    """What a scan kept out of the catalog."""

    shots: int = 0
    keys: set[bytes] = field(default_factory=set)
    """For a watcher: the files or folders that only wait for time to pass."""
    again_at: datetime | None = None
    """When the first of those will have waited enough."""

    def until(self, moment: datetime, keys: Iterable[bytes]) -> None:
        self.keys.update(keys)
        self.again_at = min(moment, self.again_at or moment)


def hold_back(
    db: sa.Connection,
    scope: Scope,
    sequence: int,
    source: Source,
    since: datetime | None,
    unlisted: Sequence[bytes],
) -> Held:
    """Take what must wait out of CHANGES. `since` is when a watcher last looked."""
    watched, exact = scope.folders is not None, source.keys.has_folders
    slack = _S3_TIME_STEP if watched and source.in_s3 else timedelta()
    completion = Completion(source.settle, source.marker, scope.began_at, watched, since, slack)
    now, held, complete = clock.now(db), Held(), 0
    if exact:
        _name_the_dropped(db, scope)
        _leave_the_overtaken(db, scope)
        _renew_the_returned(db, scope)
    _stop_waiting(db, scope, exact)
    query = _sightings(scope, completion, unlisted, exact).execution_options(yield_per=_AT_ONCE)
    for rows in db.execute(query).partitions():
        done, waiting = [], []
        for seen in map(Sighting._make, rows):
            if not (verdict := completion.judge(seen, now)).waiting:
                done.append(_completed(seen, verdict, sequence, source, scope, now))
                continue
            waiting.append(_waiting(seen, verdict))
            if watched and verdict.again_at:
                its_keys = sa.select(CHANGES.c.key).where(CHANGES.c.shot_name == seen.name)
                held.until(verdict.again_at, [seen.name] if exact else db.scalars(its_keys))
        _save(db, scope.source, done)
        _save(db, scope.source, waiting)
        complete, held.shots = complete + len(done), held.shots + len(waiting)
    mine = Shot.source == scope.source
    if complete:
        db.execute(
            sa.update(Shot).where(mine, Shot.sequence == sequence).values(found_at=sa.func.now())
        )
    names = sa.select(Shot.name).where(mine, Shot.waiting.is_not(None))
    db.execute(sa.delete(CHANGES).where(CHANGES.c.shot_name.in_(names)))
    # Files outside any shot may be what a shot's symlinks point to, so they go with one.
    if completion.quiet and not (complete and watched):
        # One from the far future must not wait for ever.
        recent = (scope.began_at - completion.quiet, now + completion.quiet)
        young = (CHANGES.c.shot_name.is_(None), _time(CHANGES.c.mtime_ns).between(*recent))
        loose = db.scalars(sa.delete(CHANGES).where(*young).returning(CHANGES.c.key)).all()
        if loose:
            held.until(now + completion.quiet, loose)
    return held


def _save(db: sa.Connection, source: str, rows: Sequence[dict[str, Any]]) -> None:
    if rows:
        new = insert(Shot).values(source=source)
        # Setting the name would take a lock that a reveal may wait for.
        values = {column: new.excluded[column] for column in rows[0] if column != "name"}
        db.execute(new.on_conflict_do_update("shot_source_name_uq", set_=values), rows)


def oversized(db: sa.Connection, scope: Scope) -> Iterator[Problem]:
    """They would wait for ever, so a person must know."""
    query = sa.select(Shot.name, Shot.campaign).where(Shot.source == scope.source)
    for name, campaign in db.execute(query.where(Shot.oversized)).all():
        if scope.campaigns is None or campaign in scope.campaigns:
            yield Problem(
                scope.source, Step.SCAN, Code.TOO_LARGE, TOO_MANY, key=name, campaign=campaign
            )


def _waiting(seen: Sighting, verdict: Verdict) -> dict[str, Any]:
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
    seen: Sighting, verdict: Verdict, sequence: int, source: Source, scope: Scope, now: datetime
) -> dict[str, Any]:
    completed_at = verdict.completed_at or now
    wanted = source.campaigns is None or seen.campaign in source.campaigns
    recent = wanted and now - completed_at < LIVE_FOR
    return _waiting(seen, verdict) | {
        "sequence": sequence,
        "completed_at": completed_at,
        "due_at": completed_at + source.deadline if recent and source.deadline else None,
        "live": source.live and (recent or scope.folders is not None),
        "plan_id": None,
    }


def _name_the_dropped(db: sa.Connection, scope: Scope) -> None:
    """A file that is gone from a folder which is still there is a change to that shot."""
    gone = CHANGES.c.key.is_(None)
    if not db.scalar(sa.select(sa.exists().where(gone))):
        return
    db.execute(sa.text("CREATE INDEX ON listing (shot_name)"))
    folders = LISTING.c.shot_name
    nearest = sa.select(folders).where(folders <= CHANGES.c.old_key).order_by(folders.desc())
    db.execute(sa.update(CHANGES).where(gone).values(shot_name=nearest.limit(1).scalar_subquery()))
    elsewhere = ~below(CHANGES.c.old_key, CHANGES.c.shot_name)
    db.execute(sa.update(CHANGES).where(gone, elsewhere).values(shot_name=None))


def _renew_the_returned(db: sa.Connection, scope: Scope) -> None:
    """A file that was dropped is new when it comes back, or a store would take it for late."""
    dropped = sa.exists().where(
        *(Revision.id == CHANGES.c.old_id, Revision.gone_at <= Shot.found_at),
        *(Shot.source == scope.source, Shot.name == CHANGES.c.shot_name),
    )
    db.execute(sa.update(CHANGES).where(CHANGES.c.same, dropped).values(same=False))


def _leave_the_overtaken(db: sa.Connection, scope: Scope) -> None:
    """Another scan has seen these shots since this listing began."""
    newer = sa.select(Shot.name).where(Shot.source == scope.source, _overtaken(scope))
    for table in (CHANGES, LISTING):
        db.execute(sa.delete(table).where(table.c.shot_name.in_(newer)))


def _overtaken(scope: Scope) -> sa.ColumnElement[bool]:
    return sa.or_(Shot.sequence > scope.sequence, Shot.changed_at > scope.began_at).is_(True)


def _stop_waiting(db: sa.Connection, scope: Scope, exact: bool) -> None:
    """For the shots that are gone, or are as the catalog has them."""
    if scope.folders is not None and not exact:
        return
    changed = sa.exists().where(CHANGES.c.shot_name == Shot.name)
    which = [Shot.source == scope.source, Shot.waiting.is_not(None), ~changed, ~_overtaken(scope)]
    if scope.campaigns is not None:
        which.append(Shot.campaign.in_(list(scope.campaigns)))
    if scope.folders is not None:
        which.append(below_any(Shot.name, scope.folders))
    db.execute(sa.delete(Shot).where(*which, Shot.sequence.is_(None)))
    db.execute(sa.update(Shot).where(*which).values(waiting=None, oversized=False, digest=None))


def _sightings(
    scope: Scope, completion: Completion, unlisted: Sequence[bytes], exact: bool
) -> sa.Select[*tuple[Any, ...]]:
    def is_marker(table: sa.Table) -> sa.ColumnElement[bool]:
        if not completion.marker:
            return sa.false()
        return table.c.key == table.c.shot_name.op("||")(text.encode(completion.marker))

    change = sa.func.concat(CHANGES.c.key, CHANGES.c.token, CHANGES.c.old_id)
    changed = (
        sa.select(CHANGES.c.shot_name, sa.func.bool_or(is_marker(CHANGES)).label("marked"))
        .add_columns(sa.cast(sa.func.sum(sa.func.hashtext(change)), sa.BigInteger).label("digest"))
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
            _time(sa.func.max(file.mtime_ns).filter(~is_marker(LISTING))).label("written_at"),
            _time(sa.func.max(file.mtime_ns).filter(is_marker(LISTING))).label("marked_at"),
        )
        .where(file.shot_name.is_not(None))
        .group_by(file.shot_name)
        .subquery()
    )
    name = listed.c.shot_name
    hidden = sa.func.unnest(sa.literal(list(unlisted), sa.ARRAY(sa.LargeBinary))).column_valued()
    # A folder whose files came by a rebuild of the catalog has no changes, and no row yet.
    unknown = Shot.sequence.is_(None) if exact else sa.false()
    return (
        sa.select(
            *(name, listed.c.campaign, listed.c.number, sa.func.coalesce(changed.c.digest, 0)),
            *(listed.c.written_at, listed.c.marked_at, changed.c.marked.is_(True)),
            sa.exists().where(below(hidden, name)) if exact else sa.false(),
            *(listed.c.files, Shot.digest, Shot.changed_at),
        )
        .outerjoin_from(listed, changed, changed.c.shot_name == name)
        .outerjoin(Shot, sa.and_(Shot.source == scope.source, Shot.name == name))
        .where(sa.or_(changed.c.shot_name.is_not(None), unknown))
    )


def _time(nanoseconds: sa.ColumnElement[Any]) -> sa.ColumnElement[datetime]:
    return sa.func.to_timestamp(nanoseconds / 1e9)
