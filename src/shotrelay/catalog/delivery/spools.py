"""Finds the volumes that can be removed from the spools."""

from collections import defaultdict
from collections.abc import Collection

import sqlalchemy as sa
from sqlalchemy.orm import aliased

from shotrelay.catalog.delivery.replicas import awaited_downstream
from shotrelay.catalog.models import Plan, Replica, State, Volume, Work
from shotrelay.catalog.models.nodes import Node
from shotrelay.catalog.sites import nodes


def unneeded(
    db: sa.Connection, sites: Collection[str], volume_id: int | None, *, leftovers: bool
) -> dict[tuple[str, str], dict[int, str]]:
    """For each site and node, the replicas that nobody waits for, with their volumes' names.

    With a `volume_id`, other volumes are included only if they failed or were cancelled.
    `leftovers` adds the replicas that an earlier `release` could not reach. At a site with several
    nodes, those are always added once their node is back.
    """
    is_back = sa.exists().where(Node.site == Replica.site, Node.name == Replica.node, nodes.UP)
    reserved = Replica.reserved_bytes > 0
    query = (
        sa.select(Replica.site, Replica.node, Replica.id, Volume.name)
        .join(Volume)
        .where(reserved | Replica.in_spool, Replica.in_spool if leftovers else reserved | is_back)
        .where(Replica.site.in_(list(sites)), Replica.finished_at.is_not(None))
        .where(~awaited_downstream())
        # A step may still be running for a cancelled replica, and would make its folder again.
        .where(sa.or_(Replica.state != State.CANCELLED, Replica.lease_until <= sa.func.now()))
    )
    if volume_id:
        other = aliased(Replica)
        cut_short = sa.exists().where(
            other.volume_id == Replica.volume_id, other.state.in_([State.FAILED, State.CANCELLED])
        )
        query = query.where(sa.or_(Replica.volume_id == volume_id, cut_short))
    found: dict[tuple[str, str], dict[int, str]] = defaultdict(dict)
    for site, node, replica_id, volume in db.execute(query):
        found[site, node][replica_id] = volume
    return found


def abandoned(db: sa.Connection, site: str, volumes: Collection[str]) -> list[str]:
    """Those of these volumes that no replica at the site is using."""
    used = (
        sa.select(Volume.name).join(Replica).where(Replica.site == site, Replica.reserved_bytes > 0)
    )
    return sorted(set(volumes) - set(db.scalars(used))) if volumes else []


def left_behind(db: sa.Connection, source: str, sites: Collection[str]) -> dict[str, list[str]]:
    """For each site but these, the source's volumes that its spool may still have."""
    query = sa.select(Replica.site, sa.func.array_agg(Volume.name)).join(Volume)
    query = query.where(Volume.source == source, Replica.in_spool, Replica.site.not_in(list(sites)))
    return {site: sorted(names) for site, names in db.execute(query.group_by(Replica.site))}


def unfinished_plans(db: sa.Connection, source: str) -> list[int]:
    """The repairs, moves and restores with replicas left. If their runs died, those hold space."""
    query = sa.select(sa.func.max(Plan.id)).select_from(Replica).join(Volume).join(Plan)
    query = query.where(Replica.finished_at.is_(None), Plan.source == source)
    query = query.where(Plan.work.in_([Work.REPAIR, Work.MOVE, Work.RESTORE]))
    return list(db.scalars(query.group_by(Plan.work, Plan.request)))


def is_awaited(db: sa.Connection, replica_id: int) -> bool:
    """Whether a later site still needs this replica's data. That site's release then frees it."""
    return bool(
        db.scalar(
            sa.select(awaited_downstream()).select_from(Replica).where(Replica.id == replica_id)
        )
    )


def record_released(db: sa.Connection, replica_ids: Collection[int], *, removed: bool) -> None:
    """Ends the reservations even if the data remains, so a site that is down blocks nothing."""
    db.execute(
        sa.update(Replica)
        .where(Replica.id.in_(list(replica_ids)), Replica.in_spool)
        .values(reserved_bytes=0, in_spool=not removed)
    )


def record_unstaged(db: sa.Connection, replica_id: int, image_size: int) -> None:
    smaller = sa.func.least(Replica.reserved_bytes, image_size)
    db.execute(sa.update(Replica).where(Replica.id == replica_id).values(reserved_bytes=smaller))
