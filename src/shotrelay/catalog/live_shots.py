"""How long each live shot took to reach its sites, against its deadline."""

from collections import defaultdict
from dataclasses import dataclass
from datetime import datetime

import sqlalchemy as sa

from shotrelay.catalog import rules
from shotrelay.catalog.clock import now
from shotrelay.catalog.models import Shot, ShotCopy


@dataclass(frozen=True)
class Delay:
    site: str
    seconds: float
    """Up to now, while it isn't verified."""
    verified: bool
    late: bool


@dataclass(frozen=True)
class LiveShot:
    id: int
    name: bytes
    number: int | None
    completed_at: datetime
    allowed: float | None
    """Seconds from its completion to its deadline."""
    delays: list[Delay]

    @property
    def seconds(self) -> float:
        return max((delay.seconds for delay in self.delays), default=0)

    @property
    def verified(self) -> bool:
        return bool(self.delays) and all(delay.verified for delay in self.delays)

    @property
    def late(self) -> bool:
        return any(delay.late for delay in self.delays)


def newest(db: sa.Connection, source: str, most: int, before: int | None = None) -> list[LiveShot]:
    """The last to be complete comes first. `before` is the id of the last on the page before."""
    query = sa.select(Shot).where(Shot.source == source, Shot.completed_at.is_not(None))
    if before is not None:
        edge = db.scalar(sa.select(Shot.completed_at).where(Shot.id == before)) or now(db)
        query = query.where(sa.tuple_(Shot.completed_at, Shot.id) < (edge, before))
    shots = db.execute(query.order_by(Shot.completed_at.desc(), Shot.id.desc()).limit(most)).all()
    verified: dict[int, dict[str, datetime]] = defaultdict(dict)
    copies = sa.select(ShotCopy).join(Shot).where(ShotCopy.sequence == Shot.sequence)
    for copy in db.execute(copies.where(Shot.id.in_([shot.id for shot in shots]))):
        verified[copy.shot_id][copy.site] = copy.verified_at
    nightly = [rule for rule in rules.in_force(db, source) if rule.nightly]
    moment, found = now(db), []
    for shot in shots:
        wanting = [rule for rule in nightly if _among(shot.number, rule.selection.shots)]
        delays = []
        for site in rules.sites_of(wanting, shot.campaign):
            end = verified[shot.id].get(site, moment)
            seconds = max(0, (end - shot.completed_at).total_seconds())
            late = shot.due_at is not None and end > shot.due_at
            delays.append(Delay(site, seconds, site in verified[shot.id], late))
        allowed = shot.due_at and (shot.due_at - shot.completed_at).total_seconds()
        found.append(LiveShot(shot.id, shot.name, shot.number, shot.completed_at, allowed, delays))
    return found


def _among(number: int | None, shots: tuple[int, int] | None) -> bool:
    return shots is None or (number is not None and shots[0] <= number <= shots[1])


def waiting(db: sa.Connection, source: str, most: int) -> list[tuple[bytes, str | None]]:
    """The shots that aren't complete yet, each with what it waits for."""
    query = sa.select(Shot.name, Shot.waiting).where(Shot.source == source)
    query = query.where(Shot.waiting.is_not(None)).order_by(Shot.changed_at.desc())
    return [(name, reason) for name, reason in db.execute(query.limit(most))]
