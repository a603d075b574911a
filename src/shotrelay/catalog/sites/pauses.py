"""A paused site gets no work and relays none."""

import sqlalchemy as sa

from shotrelay.catalog import history
from shotrelay.catalog.delivery import replicas, shots
from shotrelay.catalog.history import Action
from shotrelay.catalog.models import Problem, Site, Source
from shotrelay.catalog.plan import backfills, plans
from shotrelay.catalog.problems import problems
from shotrelay.codes import Code


def paused(db: sa.Connection) -> frozenset[str]:
    return frozenset(db.scalars(sa.select(Site.name).where(Site.paused)))


def set_paused(db: sa.Connection, site: str, pause: bool, person: str) -> None:
    """Pause or resume the site. Running plans are made again, to avoid the site or to use it."""
    plans.lock_planning(db, *db.scalars(sa.select(Source.name)))
    plans.mark_outdated(db)
    if not pause and site in paused(db):
        shots.waive_deadlines(db, site)
    db.execute(sa.update(Site).where(Site.name == site).values(paused=pause))
    history.record(db, person, Action.PAUSE if pause else Action.RESUME, None, site)
    if pause:
        replicas.cancel_site(db, site, f"{site} was paused")
    else:
        backfills.retry_now(db)
        # The next plans find out which sites still wait for another one.
        its = Problem.site.is_(None) | Problem.site.not_in(paused(db))
        problems.clear(db, Problem.code == Code.PAUSED, its)
