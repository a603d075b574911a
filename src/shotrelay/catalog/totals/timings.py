"""How fast each step has recently been at each site."""

from datetime import timedelta

import sqlalchemy as sa

from shotrelay.catalog.models import Step, Timing

_RECENT = 100
_SHORTEST_TELLING_SECONDS = 3
# A smaller volume's time is mostly the fixed cost of a step.
_SMALLEST_TELLING_BYTES = 32 * 2**20


def record(
    db: sa.Connection, step: Step, place: str, size: int, seconds: float, set_bps: int | None
) -> None:
    """Record one run of a step. `place` is a site or a link, and `set_bps` its rate limit."""
    if size < _SMALLEST_TELLING_BYTES:
        return
    here = (Timing.step == step, Timing.place == place)
    recent = sa.select(Timing.id).where(*here).order_by(Timing.id.desc()).limit(_RECENT - 1)
    db.execute(sa.delete(Timing).where(*here, Timing.id.not_in(recent)))
    now = sa.func.now()
    db.execute(
        sa.insert(Timing)
        .values(step=step, place=place, size=size, set_bps=set_bps)
        .values(started_at=now - timedelta(seconds=seconds), ended_at=now)
    )


def measured_bps(db: sa.Connection, step: Step, place: str, set_bps: int | None) -> float | None:
    """The recent rate. Volumes overlap, so it counts the time in which any of them was running."""
    query = sa.select(Timing.started_at, Timing.ended_at, Timing.size).where(
        Timing.step == step, Timing.place == place, Timing.set_bps.is_not_distinct_from(set_bps)
    )
    size, busy, until = 0, timedelta(), None
    for start, end, moved in db.execute(query.order_by(Timing.started_at)):
        size += moved
        start = max(start, until or start)
        until = max(end, start)
        busy += until - start
    seconds = busy.total_seconds()
    return 8 * size / seconds if seconds >= _SHORTEST_TELLING_SECONDS else None
