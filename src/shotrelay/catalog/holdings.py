"""What is present: a site's verified volumes, less its exceptions."""

from typing import Any

import sqlalchemy as sa

from shotrelay.catalog.models import Exception_, Member, Replica, State, Volume

VERIFIED = Replica.state == State.VERIFIED
ON_ITS_WAY = sa.and_(Replica.publishes, Replica.finished_at.is_(None))


def copies(*columns: sa.SQLColumnExpression[Any]) -> sa.Select[*tuple[Any, ...]]:
    """A query over each revision in each replica that has no exception for it."""
    excepted = sa.exists().where(
        Exception_.replica_id == Replica.id, Exception_.revision_id == Member.revision_id
    )
    return (
        sa.select(*columns)
        .select_from(Member)
        .join(Replica, Replica.volume_id == Member.volume_id)
        .join(Volume, Volume.id == Member.volume_id)
        .where(~excepted)
    )


def by_revision(source: str, campaign: str, state: sa.ColumnElement[bool]) -> sa.Subquery:
    """`revision_id`, and the `sites` with a replica of it in that state."""
    return (
        copies(Member.revision_id, sa.func.array_agg(Replica.site).label("sites"))
        .where(Volume.source == source, Volume.campaign == campaign, state)
        .group_by(Member.revision_id)
        .subquery("held")
    )


def includes(held: sa.Subquery, site: str) -> sa.ColumnElement[bool]:
    return sa.func.coalesce(sa.any_(held.c.sites) == site, False)
