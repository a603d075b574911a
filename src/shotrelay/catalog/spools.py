"""Which spool copies may go."""

from collections import defaultdict
from collections.abc import Collection

import sqlalchemy as sa

from shotrelay.catalog.models import Replica, Volume
from shotrelay.catalog.replicas import awaited_downstream


def unneeded(
    db: sa.Connection, sites: Collection[str], *, leftovers: bool
) -> dict[str, dict[int, str]]:
    """For each site, the replicas that nobody waits for, with their volumes' names.

    `leftovers` adds those that an earlier release couldn't reach.
    """
    query = (
        sa.select(Replica.site, Replica.id, Volume.name)
        .join(Volume)
        .where(Replica.in_spool if leftovers else Replica.reserved_bytes > 0)
        .where(Replica.site.in_(list(sites)), Replica.finished_at.is_not(None))
        .where(~awaited_downstream())
    )
    found: dict[str, dict[int, str]] = defaultdict(dict)
    for site, replica_id, volume in db.execute(query):
        found[site][replica_id] = volume
    return found


def record_released(db: sa.Connection, replica_ids: Collection[int], *, removed: bool) -> None:
    """The reservation ends either way, so that a site that is down can't block new work."""
    db.execute(
        sa.update(Replica)
        .where(Replica.id.in_(list(replica_ids)), Replica.in_spool)
        .values(reserved_bytes=0, in_spool=not removed)
    )


def record_unstaged(db: sa.Connection, replica_id: int, image_size: int) -> None:
    smaller = sa.func.least(Replica.reserved_bytes, image_size)
    db.execute(sa.update(Replica).where(Replica.id == replica_id).values(reserved_bytes=smaller))
