"""The drafts of live shots: what a round should send, and what each site has or can drop."""

from collections import defaultdict
from collections.abc import Collection, Iterable
from datetime import timedelta
from typing import NamedTuple

import sqlalchemy as sa
from sqlalchemy.dialects.postgresql import insert

from shotrelay.catalog.database import any_key, records, try_lock
from shotrelay.catalog.delivery import holdings
from shotrelay.catalog.models import Draft, DraftCopy, Replica, Revision, Shot
from shotrelay.catalog.models.monitoring import SourceSetting
from shotrelay.catalog.models.upkeep import Embargo

ABANDONED_AFTER = timedelta(hours=24)
_RESTS_AFTER = timedelta(seconds=3)
_MOST_AT_ONCE = 20_000

ShotName = tuple[str, bytes]
"""With its source."""


class Due(NamedTuple):
    key: bytes
    shot: bytes
    size: int
    token: str
    sent: int
    """The bytes that all the sites have."""
    resting: bool
    """It has not changed for some seconds."""


class Sent(NamedTuple):
    key: bytes
    shot: bytes
    size: int
    token: str | None


def _shot_of(table: type[Draft] | type[DraftCopy]) -> sa.ColumnElement[bool]:
    return (Shot.source == table.source) & (Shot.name == table.shot)


def _is_alive(within: timedelta) -> sa.ColumnElement[bool]:
    last = sa.case((Shot.waiting.is_(None), Shot.found_at), else_=Shot.changed_at)
    return last > sa.func.now() - within


_ITS_COPY = (DraftCopy.source == Draft.source) & (DraftCopy.key == Draft.key)


def try_rounds_lock(db: sa.Connection, source: str, *, keep: bool) -> bool:
    """Only one run sends a source's drafts. With `keep`, it lasts as long as the connection."""
    return try_lock(db, f"drafts {source}", past_commits=keep)


def due(db: sa.Connection, source: str, sites: Collection[str], within: timedelta) -> list[Due]:
    """The drafts that have more than one of the sites has, in the shots that changed `within`."""
    each = sa.func.unnest(sa.literal(list(sites), sa.ARRAY(sa.Text))).table_valued("site")
    each = each.render_derived()
    behind = DraftCopy.token.is_distinct_from(Draft.token)
    behind &= DraftCopy.size.is_distinct_from(Draft.size)
    # A file that has shrunk was begun again.
    sent = sa.func.min(sa.case((DraftCopy.size <= Draft.size, DraftCopy.size), else_=0))
    query = (
        sa.select(Draft.key, Draft.shot, Draft.size, Draft.token, sent)
        .add_columns(Draft.changed_at < sa.func.now() - _RESTS_AFTER)
        .join_from(Draft, Shot, _shot_of(Draft))
        .join(each, sa.true())
        .outerjoin(DraftCopy, _ITS_COPY & (DraftCopy.site == each.c.site))
        .where(Draft.source == source, ~Draft.taken, _is_alive(within))
        .where(Shot.waiting.is_not(None) | DraftCopy.site.is_not(None))
        .group_by(Draft.source, Draft.key, Shot.id)
        .having(sa.func.bool_or(behind))
        .order_by(Shot.id, sent - Draft.size, Draft.key)
    )
    return records(db, Due, query.limit(_MOST_AT_ONCE))


def record_sent(
    db: sa.Connection, source: str, site: str, files: Iterable[Sent], *, in_spool: bool
) -> None:
    if rows := [file._asdict() for file in files]:
        new = insert(DraftCopy).values(source=source, site=site, in_spool=in_spool)
        values = {name: new.excluded[name] for name in ("shot", "size", "token", "in_spool")}
        db.execute(new.on_conflict_do_update("draft_copy_pk", set_=values), rows)


def at(db: sa.Connection, source: str, site: str, keys: Collection[bytes]) -> dict[bytes, bytes]:
    """Those of the keys that the site has a draft of, each with its shot's name."""
    query = sa.select(DraftCopy.key, DraftCopy.shot).filter_by(source=source, site=site)
    return dict(db.execute(query.where(DraftCopy.key == any_key(keys))).all())


def any_at_a_site(db: sa.Connection, source: str) -> bool:
    return bool(db.scalar(sa.select(sa.exists().where(DraftCopy.source == source))))


def size_at(site: str) -> sa.ScalarSelect[int]:
    """The size of the site's draft of a `revision` row, or null."""
    its = (DraftCopy.source == Revision.source, DraftCopy.key == Revision.key)
    query = sa.select(DraftCopy.size).where(*its, DraftCopy.site == site)
    return query.correlate(Revision).scalar_subquery()


def size_of(db: sa.Connection, source: str, revisions: sa.ColumnElement[bool]) -> int:
    """The most bytes of these revisions that have gone ahead to one site."""
    its = (DraftCopy.source == Revision.source, DraftCopy.key == Revision.key, Revision.current)
    query = sa.select(sa.func.sum(DraftCopy.size)).where(DraftCopy.source == source, *its)
    return int(max(db.scalars(query.where(revisions).group_by(DraftCopy.site)), default=0))


def take(db: sa.Connection, source: str, keys: Collection[bytes]) -> None:
    """Ends the rounds of these keys' shots."""
    shots = sa.select(Draft.shot).where(Draft.source == source, Draft.key == any_key(keys))
    theirs = (Draft.source == source, Draft.shot.in_(shots.correlate(None)), ~Draft.taken)
    db.execute(sa.update(Draft).where(*theirs).values(taken=True))


def forget(db: sa.Connection, source: str, site: str, keys: Collection[bytes]) -> None:
    theirs = sa.delete(DraftCopy).filter_by(source=source, site=site)
    db.execute(theirs.where(DraftCopy.key == any_key(keys)))


def in_spools(db: sa.Connection) -> dict[str, int]:
    """The bytes of the drafts in each site's spool."""
    query = sa.select(DraftCopy.site, sa.func.sum(DraftCopy.size)).where(DraftCopy.in_spool)
    return {site: int(size) for site, size in db.execute(query.group_by(DraftCopy.site))}


def promised(db: sa.Connection, site: str) -> int:
    """The bytes of the volumes that are on their way to the site's store."""
    query = sa.select(sa.func.sum(Replica.reserved_bytes))
    return int(db.scalar(query.where(Replica.site == site, holdings.ON_ITS_WAY)) or 0)


def _is_needed(table: type[Draft] | type[DraftCopy], site: str) -> sa.ColumnElement[bool]:
    """Whether the file's shot is still being written, or the site still waits for the file."""
    its = (Revision.source == table.source, Revision.key == table.key, Revision.current)
    awaited = sa.exists().where(*its, Revision.gone_at.is_(None), ~holdings.arrived_at(site))
    either = Shot.waiting.is_not(None) | awaited.correlate(table)
    alive = sa.exists().where(_shot_of(table), _is_alive(ABANDONED_AFTER), either)
    origin = sa.exists().where(SourceSetting.name == table.source, SourceSetting.origin == site)
    barred = sa.exists().where(Embargo.source == table.source, sa.all_(Embargo.sites) != site)
    return alive.correlate(table) & (origin.correlate(table) | ~barred.correlate(table))


def sites_with_any(db: sa.Connection, source: str) -> set[str]:
    return set(db.scalars(sa.select(DraftCopy.site).filter_by(source=source).distinct()))


def needless(db: sa.Connection, source: str, site: str) -> list[bytes]:
    """The keys of the drafts that the site can drop."""
    query = sa.select(DraftCopy.key).filter_by(source=source, site=site)
    return list(db.scalars(query.where(~_is_needed(DraftCopy, site))))


def needed_shots(db: sa.Connection, source: str, site: str) -> list[bytes]:
    """The shots whose drafts the site keeps. A first round may be on its way."""
    both = (
        sa.select(Draft.shot).where(Draft.source == source, _is_needed(Draft, site)),
        sa.select(DraftCopy.shot)
        .filter_by(source=source, site=site)
        .where(_is_needed(DraftCopy, site)),
    )
    return list(db.scalars(sa.union(*both)))


def forget_ended(db: sa.Connection, source: str) -> None:
    """Forgets the drafts that no site has, unless their shot is still being written."""
    written = (_shot_of(Draft), Shot.waiting.is_not(None), _is_alive(ABANDONED_AFTER))
    ended = (~sa.exists().where(*written), ~sa.exists().where(_ITS_COPY))
    db.execute(sa.delete(Draft).where(Draft.source == source, *ended))


def progress(
    db: sa.Connection, sources: Collection[str]
) -> tuple[dict[ShotName, int], defaultdict[ShotName, dict[str, int]]]:
    """The bytes that each shot's drafts have at the source, and at each site."""
    shots = sa.select(Draft.source, Draft.shot).where(Draft.source.in_(list(sources)))
    shots = shots.group_by(Draft.source, Draft.shot)
    written = db.execute(shots.add_columns(sa.func.sum(Draft.size))).all()
    there = shots.add_columns(
        DraftCopy.site, sa.func.sum(sa.func.least(DraftCopy.size, Draft.size))
    )
    ahead = defaultdict[ShotName, dict[str, int]](dict)
    there = there.where(_ITS_COPY).group_by(DraftCopy.site).order_by(DraftCopy.site)
    for source, shot, site, size in db.execute(there):
        ahead[source, shot][site] = int(size)
    return {(source, shot): int(size) for source, shot, size in written}, ahead
