"""How long each shot took from complete to verified at each site, against its deadline."""

from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass
from datetime import datetime, timedelta

import sqlalchemy as sa

from shotrelay import text
from shotrelay.catalog.database import any_of, now
from shotrelay.catalog.delivery import drafts
from shotrelay.catalog.models import Shot, ShotCopy, Work
from shotrelay.catalog.plan import plans, rules
from shotrelay.catalog.sites import pauses

_RECENT = timedelta(hours=24)
_REMEMBERED = timedelta(days=7)
"""A shot that is older than this and still missing is reported as lag."""


@dataclass(frozen=True)
class Delay:
    source: str
    name: bytes
    number: int | None
    site: str
    completed_at: datetime
    due_at: datetime | None
    verified_at: datetime | None
    seconds: float
    """The delay. It keeps growing until the shot is verified."""
    missed: bool
    blocked: bool
    """It can't arrive for now: the site is paused, or the shot is changing again."""

    @property
    def awaited(self) -> bool:
        return self.due_at is not None and not (self.verified_at or self.blocked)

    def __str__(self) -> str:
        took = text.duration(self.seconds)
        state = f"verified after {took}" if self.verified_at else f"not verified after {took}"
        line = f"{label(self.name, self.number)} at {self.site}: {state}"
        if self.missed and self.due_at:
            deadline = text.duration((self.due_at - self.completed_at).total_seconds())
            line += f", and missed its deadline of {deadline}"
        return line


@dataclass(frozen=True)
class Waiting:
    source: str
    name: bytes
    number: int | None
    reason: str
    changed_at: datetime
    written: int
    """The bytes of its files that can go ahead."""
    ahead: dict[str, int]
    """How many of those each site has."""

    def __str__(self) -> str:
        line = f"{label(self.name, self.number)} waits: {self.reason}"
        if self.ahead:
            sites = ", ".join(f"{text.size(size)} at {site}" for site, size in self.ahead.items())
            line += f". Of its {text.size(self.written)} so far, drafts have {sites}"
        return line


def label(name: bytes, number: int | None) -> str:
    return text.printable(name[:-1]) if name.endswith(b"/") else f"shot {number}"


def read(
    db: sa.Connection, source: str, *which: sa.ColumnElement[bool], most: int | None = None
) -> list[Delay]:
    """The delays of the last `most` shots to be completed, newest first."""
    query = sa.select(Shot).where(Shot.source == source, Shot.completed_at.is_not(None), *which)
    found = db.execute(query.order_by(Shot.completed_at.desc()).limit(most)).all()
    copies = sa.select(ShotCopy).where(ShotCopy.shot_id == any_of(shot.id for shot in found))
    verified = {(c.shot_id, c.sequence, c.site): c.verified_at for c in db.execute(copies)}
    nightly = rules.nightly(db, source)
    moment, paused, delays = now(db), pauses.paused(db), []
    for shot in found:
        wanting = [rule for rule in nightly if rule.selection.has_shot(shot.campaign, shot.number)]
        for site in rules.sites_of(wanting, shot.campaign):
            verified_at = verified.get((shot.id, shot.sequence, site))
            end = verified_at or moment
            blocked = not verified_at and (site in paused or shot.waiting is not None)
            missed = shot.due_at is not None and end > shot.due_at and not blocked
            seconds = max(0, (end - shot.completed_at).total_seconds())
            times = (shot.completed_at, shot.due_at, verified_at)
            delays.append(
                Delay(source, shot.name, shot.number, site, *times, seconds, missed, blocked)
            )
    return delays


def of_plan(db: sa.Connection, plan_id: int) -> list[Delay]:
    """The delays of a live plan's shots. For another plan, of the shots verified since it began."""
    plan = plans.get(db, plan_id)
    if plan.work == Work.LIVE:
        return read(db, plan.source, Shot.plan_id == plan_id)
    arrived = sa.select(ShotCopy.shot_id).where(ShotCopy.verified_at >= plan.created_at)
    return [delay for delay in read(db, plan.source, Shot.id.in_(arrived)) if delay.verified_at]


def recent(db: sa.Connection, source: str, most: int, missed_since: datetime) -> list[Delay]:
    """The last few shots, and all since then that missed a deadline."""
    last = read(db, source, most=most)
    seen = {(delay.name, delay.site) for delay in last}
    earlier = read(db, source, Shot.due_at.is_not(None), Shot.completed_at > missed_since)
    return last + [d for d in earlier if d.missed and (d.name, d.site) not in seen]


def waiting(db: sa.Connection, sources: Collection[str], most: int) -> list[Waiting]:
    query = sa.select(Shot.source, Shot.name, Shot.number, Shot.waiting, Shot.changed_at)
    query = query.where(Shot.source.in_(list(sources)), Shot.waiting.is_not(None))
    found = db.execute(query.order_by(Shot.changed_at.desc()).limit(most)).all()
    written, ahead = drafts.progress(db, sources)
    return [
        Waiting(source, name, number, why, at, written.get((source, name), 0), ahead[source, name])
        for source, name, number, why, at in found
        if why
    ]


@dataclass(frozen=True)
class DeadlineStats:
    """How well a site kept the deadlines of the last week's shots."""

    site: str
    delivered: int
    """Shots that were verified there in the last 24 hours."""
    late: int
    """How many of the delivered shots were late."""
    overdue: int
    """Past their deadline and still not verified."""
    last_seconds: float | None
    """The delay of the newest delivered shot."""
    worst_seconds: float | None


def deadline_stats(db: sa.Connection, source: str) -> list[DeadlineStats]:
    moment = now(db)
    live = (Shot.due_at.is_not(None), Shot.completed_at > moment - _REMEMBERED)
    every = read(db, source, *live)
    nightly = rules.nightly(db, source)
    found = []
    for site in sorted({site for rule in nightly for site in rule.sites}):
        here = [delay for delay in every if delay.site == site]
        delivered = [d for d in here if d.verified_at and d.verified_at > moment - _RECENT]
        found.append(
            DeadlineStats(
                site,
                delivered=len(delivered),
                late=sum(delay.missed for delay in delivered),
                overdue=sum(delay.missed and not delay.verified_at for delay in here),
                last_seconds=delivered[0].seconds if delivered else None,
                worst_seconds=max((delay.seconds for delay in delivered), default=None),
            )
        )
    return found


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


def newest_shots(
    db: sa.Connection, source: str, most: int, before: int | None = None
) -> list[LiveShot]:
    """A page of shots, newest first. `before` is the id of the previous page's last shot."""
    query = sa.select(Shot).where(Shot.source == source, Shot.completed_at.is_not(None))
    if before is not None:
        edge = db.scalar(sa.select(Shot.completed_at).where(Shot.id == before)) or now(db)
        query = query.where(sa.tuple_(Shot.completed_at, Shot.id) < (edge, before))
    shots = db.execute(query.order_by(Shot.completed_at.desc(), Shot.id.desc()).limit(most)).all()
    at_sites = defaultdict(list)
    for delay in read(db, source, Shot.id.in_([shot.id for shot in shots])):
        at_sites[delay.name].append(delay)
    return [
        LiveShot(s.id, s.name, s.number, s.completed_at, s.due_at, at_sites[s.name]) for s in shots
    ]
