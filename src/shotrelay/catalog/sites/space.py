"""How full each site's spool and store are."""

from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from typing import NamedTuple

import sqlalchemy as sa
from sqlalchemy.dialects.postgresql import insert

from shotrelay.catalog.database import records
from shotrelay.catalog.delivery import holdings
from shotrelay.catalog.models import Plan, Replica, Site, Volume, Work
from shotrelay.catalog.models.monitoring import SiteSetting, SiteSpace
from shotrelay.catalog.models.nodes import Node
from shotrelay.catalog.sites.nodes import UP
from shotrelay.text import printable

GROWTH_OVER = timedelta(days=30)
_FURTHEST_FORECAST = timedelta(days=36_500)
# For the store's own records.
_KEPT_FREE = 256 * 2**10
TAKES = sa.func.greatest(0, Volume.size - Volume.reused_bytes) + 2048 * Volume.files
"""About how much room a volume takes in a store."""


@dataclass(frozen=True)
class SiteState:
    name: str
    spool: str
    store: str | None
    store_format: str
    paused: bool
    ready_at: datetime | None
    fault: str | None
    """The error from the site's last check."""
    measured_at: datetime | None
    spool_bytes: int
    """The spool space that volumes may use. 0 until the site is first checked."""
    spool_reserved: int
    spool_free: int | None
    """Free space on the spool's file system, when it was last measured."""
    store_bytes: int
    """All that was verified there, with the revisions that have since been replaced."""
    store_free: int | None
    """As last measured, less what has arrived since. None for a store in S3."""
    nodes: int
    nodes_down: int
    growth: int
    """What the store has gained during `GROWTH_OVER`."""

    @property
    def full_at(self) -> datetime | None:
        """When the store will be full if it goes on growing like that."""
        if self.store_free is None or not self.growth:
            return None
        periods = self.store_free / self.growth
        is_near = periods < _FURTHEST_FORECAST / GROWTH_OVER
        return datetime.now(UTC) + periods * GROWTH_OVER if is_near else None

    @property
    def is_full_soon(self) -> bool:
        return bool(self.full_at and self.full_at < datetime.now(UTC) + timedelta(days=60))

    @property
    def spool_fill(self) -> float | None:
        return self.spool_reserved / self.spool_bytes if self.spool_bytes else None

    @property
    def store_fill(self) -> float | None:
        """How full the store is. Other people's files on the same disk don't count."""
        if self.store_free is None:
            return None
        return self.store_bytes / (self.store_bytes + self.store_free) if self.store_free else 1.0


def record(
    db: sa.Connection, site: str, fault: str | None, free: tuple[int, int | None] | None
) -> None:
    """Record a check. `free` is the spool's and the store's free space. None keeps the old ones."""
    found: dict[str, object] = {"fault": fault and printable(fault)}
    if free:
        found |= {"spool_free": free[0], "store_free": free[1], "measured_at": sa.func.now()}
    new = insert(SiteSpace).values(site=site, **found)
    db.execute(new.on_conflict_do_update("site_space_pk", set_=found))


class Room(NamedTuple):
    free: int
    """What is left for new volumes."""
    is_exact: bool
    """Nothing is on its way there. What is may count twice, in the measurement and as reserved."""


def room(db: sa.Connection, site: str) -> Room | None:
    """None if the store has no limit, or was never measured."""
    measured = sa.select(SiteSpace.store_free, SiteSpace.measured_at).filter_by(site=site)
    free, since = db.execute(measured).one_or_none() or (None, None)
    if free is None:
        return None
    taken = sa.select(sa.func.coalesce(sa.func.sum(TAKES), 0)).join_from(Replica, Volume).join(Plan)
    taken = taken.where(Replica.site == site, Plan.work.not_in([Work.ADOPTION, Work.RESTORE]))
    arrived = taken.where(holdings.VERIFIED, Replica.finished_at > since)
    reserved = taken.where(holdings.ON_ITS_WAY, Replica.reserved_bytes > 0)
    gone, coming = db.execute(sa.select(arrived.label(None), reserved.label(None))).one()
    return Room(max(0, int(free - gone - coming) - _KEPT_FREE), not coming)


def sites(db: sa.Connection) -> list[SiteState]:
    """The state of each configured site."""
    verified = sa.func.sum(Replica.verified_bytes)
    since = Replica.finished_at > SiteSpace.measured_at
    new = sa.func.greatest(0, Replica.verified_bytes - Volume.reused_bytes)
    adopted = sa.select(Plan.id).where(Plan.work == Work.ADOPTION)
    lately = (Replica.finished_at > sa.func.now() - GROWTH_OVER) & Volume.plan_id.not_in(adopted)
    held = (
        sa.select(Replica.site, sa.func.sum(Replica.reserved_bytes).label("reserved"))
        .add_columns(verified.filter(holdings.VERIFIED).label("stored"))
        .add_columns(sa.func.sum(new).filter(holdings.VERIFIED, since).label("arrived"))
        .add_columns(sa.func.sum(new).filter(holdings.VERIFIED, lately).label("growth"))
        .join(Volume)
        .outerjoin(SiteSpace, SiteSpace.site == Replica.site)
        .group_by(Replica.site)
        .subquery()
    )
    reserved, stored, arrived, growth = (
        sa.cast(sa.func.coalesce(total, 0), sa.BigInteger)
        for total in (held.c.reserved, held.c.stored, held.c.arrived, held.c.growth)
    )
    store_free = SiteSpace.store_free - sa.func.least(arrived, SiteSpace.store_free)
    of_nodes = (
        sa.select(Node.site, sa.func.count().label("all"), sa.func.count(Node.fault).label("down"))
        .add_columns(sa.cast(sa.func.sum(Node.spool_bytes).filter(UP), sa.BigInteger).label("size"))
        .group_by(Node.site)
        .subquery()
    )
    size = sa.func.coalesce(of_nodes.c.size, Site.spool_bytes)
    query = (
        sa.select(
            *(Site.name, SiteSetting.spool, SiteSetting.store, SiteSetting.store_format),
            *(Site.paused, Site.ready_at, SiteSpace.fault, SiteSpace.measured_at),
            *(size, reserved, SiteSpace.spool_free, stored, store_free),
            *(sa.func.coalesce(of_nodes.c.all, 1), sa.func.coalesce(of_nodes.c.down, 0), growth),
        )
        .join_from(SiteSetting, Site, Site.name == SiteSetting.name)
        .outerjoin(SiteSpace, SiteSpace.site == Site.name)
        .outerjoin(held, held.c.site == Site.name)
        .outerjoin(of_nodes, of_nodes.c.site == Site.name)
        .order_by(Site.name)
    )
    return records(db, SiteState, query)
