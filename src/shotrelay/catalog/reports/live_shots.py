"""A live source's shots, a page at a time, each with its delays at all sites."""

from collections import defaultdict
from dataclasses import dataclass
from datetime import datetime

import sqlalchemy as sa

from shotrelay.catalog.clock import now
from shotrelay.catalog.models import Shot
from shotrelay.catalog.reports import shot_delays
from shotrelay.catalog.reports.shot_delays import Delay


@dataclass(frozen=True)
class LiveShot:
    id: int
    name: bytes
    number: int | None
    completed_at: datetime
    due_at: datetime | None
    delays: list[Delay]

    @property
    def allowed(self) -> float | None:
        """Seconds from its completion to its deadline."""
        return (self.due_at - self.completed_at).total_seconds() if self.due_at else None

    @property
    def seconds(self) -> float:
        return max((delay.seconds for delay in self.delays), default=0)

    @property
    def verified(self) -> bool:
        return bool(self.delays) and all(delay.verified_at for delay in self.delays)

    @property
    def late(self) -> bool:
        return any(delay.missed for delay in self.delays)


def newest(db: sa.Connection, source: str, most: int, before: int | None = None) -> list[LiveShot]:
    """A page of shots, newest first. `before` is the id of the previous page's last shot."""
    query = sa.select(Shot).where(Shot.source == source, Shot.completed_at.is_not(None))
    if before is not None:
        edge = db.scalar(sa.select(Shot.completed_at).where(Shot.id == before)) or now(db)
        query = query.where(sa.tuple_(Shot.completed_at, Shot.id) < (edge, before))
    shots = db.execute(query.order_by(Shot.completed_at.desc(), Shot.id.desc()).limit(most)).all()
    at_sites = defaultdict(list)
    for delay in shot_delays.read(db, source, Shot.id.in_([shot.id for shot in shots])):
        at_sites[delay.name].append(delay)
    return [
        LiveShot(s.id, s.name, s.number, s.completed_at, s.due_at, at_sites[s.name]) for s in shots
    ]
