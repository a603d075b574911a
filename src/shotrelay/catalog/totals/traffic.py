"""What each link carries: now, and over time."""

import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from typing import Any

import sqlalchemy as sa
from sqlalchemy.dialects.postgresql import insert
from sqlalchemy.orm import aliased

from shotrelay.catalog.database import now, try_lock
from shotrelay.catalog.models import Replica, State
from shotrelay.catalog.models.monitoring import LinkSample
from shotrelay.catalog.sites import settings

FINEST = 5
REPORT_SECONDS = 2.0
"""How often a running transfer records what it has moved."""
KEPT = {FINEST: timedelta(hours=2), 300: timedelta(days=7), 3600: timedelta(days=400)}
"""How long samples of each length are kept, before they are merged into the next or dropped."""
_LIVE = timedelta(seconds=2 * FINEST)
_HELD_BACK_BELOW = 0.9
_MOST_POINTS = 400
_STEPS = (FINEST, 10, 30, 60, 300, 900, 1800, 3600, 3 * 3600, 6 * 3600, 86_400)
_BUSY = LinkSample.busy_to - LinkSample.busy_from
_EPOCH = datetime.fromtimestamp(0, UTC)


@dataclass(frozen=True)
class Point:
    at: datetime
    """When the interval starts."""
    seconds: int
    rate_bps: float
    """The mean over the whole interval, including idle time."""
    set_bps: int | None
    """None if the link was idle. The same holds for the next two fields."""
    efficiency: float | None
    """What arrived, as a share of what the set rate allows while a transfer runs."""
    bottleneck: str | None


@dataclass(frozen=True)
class LinkState:
    sender: str
    receiver: str
    engine: str
    backwards: bool
    """The configured link runs the other way, and a repair uses it."""
    set_bps: int
    """The rate that the timetable sets now."""
    rate_bps: float
    """Over the last ten seconds."""
    efficiency: float | None
    """Over the last hour."""
    bottleneck: str | None
    """What keeps it below its set rate now, or keeps it idle although volumes wait."""
    transfers: int
    """Volumes that are handed to the engine."""
    volumes_left: int
    sent_bytes: int
    """The total of all transfers that ever finished."""


def record(
    db: sa.Connection,
    ends: tuple[str, str],
    size: int,
    seconds: float,
    set_bps: int,
    bottleneck: str | None,
) -> None:
    """One transfer moved `size` bytes in the `seconds` up to now, by the catalog's clock."""
    link = {"sender": ends[0], "receiver": ends[1], "set_bps": set_bps, "bottleneck": bottleneck}
    parts = _spread(size, now(db).timestamp(), max(seconds, 0.001))
    db.execute(_adding(), [link | part for part in parts])


@functools.cache
def _adding() -> sa.Executable:
    new = insert(LinkSample).values(seconds=FINEST)
    summed = {
        "size": LinkSample.size + new.excluded.size,
        "set_bps": new.excluded.set_bps,
        "busy_from": sa.func.least(LinkSample.busy_from, new.excluded.busy_from),
        "busy_to": sa.func.greatest(LinkSample.busy_to, new.excluded.busy_to),
        "bottleneck": sa.func.coalesce(new.excluded.bottleneck, LinkSample.bottleneck),
    }
    return new.on_conflict_do_update("link_sample_pk", set_=summed)


def _spread(size: int, end: float, seconds: float) -> Iterator[dict[str, Any]]:
    start, given = end - seconds, 0
    for edge in range(int(start // FINEST) * FINEST, math.ceil(end), FINEST):
        until = min(end, edge + FINEST)
        so_far = size if until == end else round(size * (until - start) / seconds)
        yield {
            "started_at": datetime.fromtimestamp(edge, UTC),
            "size": so_far - given,
            "busy_from": max(start - edge, 0),
            "busy_to": until - edge,
        }
        given = so_far


def thin(db: sa.Connection) -> None:
    """Merge old samples into longer ones, and drop the oldest."""
    if not try_lock(db, "thin samples"):
        return
    moment, lengths = now(db), list(KEPT)
    for length, longer in zip(lengths, [*lengths[1:], None], strict=True):
        edge = _floor(moment - KEPT[length], longer or length)
        old = (LinkSample.seconds == length, LinkSample.started_at < edge)
        if longer:
            ends = (LinkSample.sender, LinkSample.receiver)
            merged = _merged(longer).add_columns(*ends, sa.literal(longer), sa.literal(0))
            columns = ["started_at", "size", "busy_to", "set_bps", "bottleneck"]
            columns += ["sender", "receiver", "seconds", "busy_from"]
            new = insert(LinkSample).from_select(columns, merged.where(*old).group_by(*ends))
            db.execute(new.on_conflict_do_nothing())
        db.execute(sa.delete(LinkSample).where(*old))


def _merged(seconds: int) -> sa.Select[*tuple[Any, ...]]:
    """Start, bytes, busy seconds, set rate and usual bottleneck, for intervals of this length."""
    start = sa.func.to_timestamp(
        sa.func.floor(sa.extract("epoch", LinkSample.started_at) / seconds) * seconds
    ).label("stretch")
    return sa.select(start, *_sums()).group_by(sa.column("stretch"))


def _sums() -> list[sa.ColumnElement[Any]]:
    busy = sa.func.greatest(sa.func.sum(_BUSY), 0.001)
    usual = sa.func.mode().within_group(sa.func.coalesce(LinkSample.bottleneck, ""))
    return [
        sa.cast(sa.func.sum(LinkSample.size), sa.BigInteger),
        busy,
        sa.cast(sa.func.sum(LinkSample.set_bps * _BUSY) / busy, sa.BigInteger),
        sa.func.nullif(usual, ""),
    ]


def _floor(moment: datetime, seconds: int) -> datetime:
    return moment - (moment - _EPOCH) % timedelta(seconds=seconds)


def _reported_until(db: sa.Connection) -> datetime:
    """The end of the last sample that no running transfer will add to."""
    return _floor(now(db) - timedelta(seconds=REPORT_SECONDS + 0.5), FINEST)


def _point(at: datetime, seconds: int, engine: str, sums: tuple[Any, ...] | None) -> Point:
    if not sums or not sums[2]:
        return Point(at, seconds, 0, None, None, None)
    size, busy, set_bps, bottleneck = sums
    efficiency = 8 * size / (set_bps * busy)
    if efficiency >= _HELD_BACK_BELOW:
        bottleneck = None
    elif engine != "native":
        # A tool doesn't say what it waits for.
        bottleneck = f"{engine} tool"
    return Point(at, seconds, 8 * size / seconds, set_bps, efficiency, bottleneck)


def _between(ends: tuple[str, str], start: datetime, end: datetime) -> sa.ColumnElement[bool]:
    return sa.and_(
        *(LinkSample.sender == ends[0], LinkSample.receiver == ends[1]),
        *(LinkSample.started_at >= start, LinkSample.started_at < end),
    )


def history(db: sa.Connection, sender: str, receiver: str, span: timedelta) -> list[Point]:
    """At most 400 points with no gap, from `span` ago until now."""
    ends, end = (sender, receiver), _reported_until(db)
    span = min(span, max(KEPT.values()) - timedelta(days=1))
    stored = min(length for length, kept in KEPT.items() if span <= kept)
    step = next(s for s in _STEPS if s >= max(stored, span.total_seconds() / (_MOST_POINTS - 1)))
    start = _floor(end - span, step)
    found = {at: sums for at, *sums in db.execute(_merged(step).where(_between(ends, start, end)))}
    engines = (k.engine for k in settings.links(db) if {k.sender, k.receiver} == set(ends))
    engine = next(engines, "native")
    length = int((end - start).total_seconds())
    return [
        _point(at, min(step, length - offset), engine, tuple(found.get(at, ())))
        for offset in range(0, length, step)
        for at in [start + timedelta(seconds=offset)]
    ]


def links(db: sa.Connection) -> list[LinkState]:
    """The configured links, and then those that were recently used backwards."""
    end, work = _reported_until(db), _work(db)
    configured = {(link.sender, link.receiver): link for link in settings.links(db)}
    lately = sa.select(LinkSample.sender, LinkSample.receiver).distinct()
    used = {(a, b) for a, b in db.execute(lately.where(LinkSample.started_at > end - KEPT[300]))}
    used |= {ends for ends, row in work.items() if row.left}
    backwards = {
        (b, a): link for (a, b), link in configured.items() if (b, a) in used - configured.keys()
    }

    def last(span: timedelta, ends: tuple[str, str], engine: str) -> Point:
        sums = db.execute(sa.select(*_sums()).where(_between(ends, end - span, end))).one()
        return _point(end - span, int(span.total_seconds()), engine, tuple(sums))

    states = []
    for ends, link in (configured | backwards).items():
        live, row = last(_LIVE, ends, link.engine), work.get(ends)
        bottleneck = live.bottleneck
        if row and row.left and not row.transfers:
            bottleneck = _why_waiting(db, ends, State.PLANNED)
        elif row and row.transfers and (live.efficiency or 0) < _HELD_BACK_BELOW:
            # A transfer starts before its data is there, and no engine names that wait.
            bottleneck = bottleneck or _why_waiting(db, ends, State.ADMITTED)
        states.append(
            LinkState(
                *ends,
                engine=link.engine,
                backwards=ends in backwards,
                set_bps=link.rate_at(end),
                rate_bps=live.rate_bps,
                efficiency=last(timedelta(hours=1), ends, link.engine).efficiency,
                bottleneck=bottleneck,
                transfers=row.transfers if row else 0,
                volumes_left=row.left if row else 0,
                sent_bytes=int(row.sent) if row else 0,
            )
        )
    return states


def _work(db: sa.Connection) -> dict[tuple[str, str], sa.Row[*tuple[Any, ...]]]:
    count = sa.func.count()
    query = sa.select(
        *(Replica.upstream, Replica.site, sa.func.sum(Replica.sent_bytes).label("sent")),
        count.filter(Replica.state == State.ADMITTED).label("transfers"),
        count.filter(Replica.state.in_([State.PLANNED, State.ADMITTED])).label("left"),
    )
    query = query.where(Replica.upstream.is_not(None)).group_by(Replica.upstream, Replica.site)
    return {(str(row.upstream), row.site): row for row in db.execute(query)}


def _why_waiting(db: sa.Connection, ends: tuple[str, str], state: State) -> str | None:
    """What the link waits for, judged by the volume in `state` that is closest to being sent."""
    before = aliased(Replica)
    nearest = db.execute(
        sa.select(before.spooled_at, before.upstream)
        .join(Replica, sa.and_(Replica.volume_id == before.volume_id, before.site == ends[0]))
        .where(Replica.upstream == ends[0], Replica.site == ends[1])
        .where(Replica.state == state, Replica.reserved_bytes > 0)
        .order_by(before.spooled_at.nulls_last())
        .limit(1)
    ).first()
    if nearest is None or (nearest.spooled_at and state == State.ADMITTED):
        return None
    if nearest.spooled_at:
        unpublished = (Replica.site == ends[1], Replica.state == State.SPOOLED, Replica.publishes)
        # Else the volume is about to be admitted.
        return "receiver store" if db.scalar(sa.select(sa.exists().where(*unpublished))) else None
    return "link before" if nearest.upstream else "source"
