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
"""An older shot that is still missing shows as lag."""


@dataclass(frozen=True)
class Punctuality:
    """Of the shots that were given a deadline in the last week."""

    site: str
    delivered: int
    """Verified there lately."""
    late: int
    """Of those."""
    overdue: int
    """Past their deadline and still not verified."""
    last_seconds: float | None
    """The delay of the newest that was delivered."""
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
