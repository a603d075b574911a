"""How well each site has lately kept a live source's deadline."""

from dataclasses import dataclass
from datetime import timedelta

import sqlalchemy as sa

from shotrelay.catalog.clock import now
from shotrelay.catalog.models import Shot
from shotrelay.catalog.plan import rules
from shotrelay.catalog.reports import shot_delays

LATELY = timedelta(hours=24)
_REMEMBERED = timedelta(days=7)
"""A shot that is older than this and still missing is reported as lag."""


@dataclass(frozen=True)
class Punctuality:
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


def of_source(db: sa.Connection, source: str) -> list[Punctuality]:
    moment = now(db)
    live = (Shot.due_at.is_not(None), Shot.completed_at > moment - _REMEMBERED)
    every = shot_delays.read(db, source, *live)
    nightly = rules.nightly(db, source)
    found = []
    for site in sorted({site for rule in nightly for site in rule.sites}):
        here = [delay for delay in every if delay.site == site]
        delivered = [d for d in here if d.verified_at and d.verified_at > moment - LATELY]
        found.append(
            Punctuality(
                site,
                delivered=len(delivered),
                late=sum(delay.missed for delay in delivered),
                overdue=sum(delay.missed and not delay.verified_at for delay in here),
                last_seconds=delivered[0].seconds if delivered else None,
                worst_seconds=max((delay.seconds for delay in delivered), default=None),
            )
        )
    return found
