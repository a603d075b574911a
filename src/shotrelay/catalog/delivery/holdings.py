"""Queries for what a site has: the files of its verified volumes, without their exceptions."""

from collections.abc import Sequence
from typing import Any

import sqlalchemy as sa

from shotrelay.catalog.models import (
    EscapedPath,
    Evidence,
    Exception_,
    Kind,
    Member,
    Replica,
    Revision,
    State,
    Volume,
)
from shotrelay.catalog.models.audit import Finding

VERIFIED = Replica.state == State.VERIFIED
ESCAPED = sa.and_(
    EscapedPath.source == Revision.source,
    EscapedPath.key == Revision.key,
    EscapedPath.site == Replica.site,
)
PROVEN = Member.evidence.is_distinct_from(Evidence.SIZE)
# As a literal, so that PostgreSQL can use the partial index.
UNPROVEN = Member.evidence == sa.literal_column("'size'")
ON_ITS_WAY = sa.and_(Replica.publishes, Replica.finished_at.is_(None))
LOST = sa.and_(
    *(Revision.current, Revision.gone_at.is_not(None), Revision.moved_to.is_(None)),
    Revision.kind != Kind.DIRECTORY,
)
"""A file that the source no longer has under any name."""
EXCEPTION = sa.and_(
    Exception_.replica_id == Replica.id, Exception_.revision_id == Member.revision_id
)
GOOD = Exception_.replica_id.is_(None)
SOUND = GOOD | Exception_.kept
"""The store has the right bytes of one of the `members`, at its path or in `superseded/`."""
HELD = SOUND | Exception_.hidden | Exception_.damaged


def members(site: str, *columns: sa.SQLColumnExpression[Any]) -> sa.Select[*tuple[Any, ...]]:
    """A query over each revision in each of the site's replicas, with its exception if any."""
    return (
        sa.select(*columns)
        .select_from(Member)
        .join(Replica, Replica.volume_id == Member.volume_id)
        .join(Revision, Revision.id == Member.revision_id)
        .outerjoin(Exception_, EXCEPTION)
        .where(Replica.site == site)
    )


def held(site: str, *columns: sa.SQLColumnExpression[Any]) -> sa.Select[*tuple[Any, ...]]:
    """A query over all that takes room in the site's store, even if it is hidden or damaged."""
    return members(site, *columns).where(VERIFIED, HELD)


def copies(
    *columns: sa.SQLColumnExpression[Any], hidden_too: bool = False, unproven_too: bool = False
) -> sa.Select[*tuple[Any, ...]]:
    """A query over each revision in each replica that has no exception for it.

    `hidden_too` adds those that only wait for the rest of their shot, and `unproven_too` those
    that were adopted by their size alone.
    """
    excepted = sa.exists().where(
        Exception_.replica_id == Replica.id, Exception_.revision_id == Member.revision_id
    )
    if hidden_too:
        excepted = excepted.where(~Exception_.hidden)
    return (
        sa.select(*columns)
        .select_from(Member)
        .join(Replica, Replica.volume_id == Member.volume_id)
        .join(Volume, Volume.id == Member.volume_id)
        .where(~excepted, sa.true() if unproven_too else PROVEN)
    )


def sites_of_revision() -> sa.Select[*tuple[Any, ...]]:
    """One row, whose `sites` are those at which a `revision` row is verified, or null."""
    found = copies(sa.func.array_agg(Replica.site.distinct()).label("sites"))
    return found.where(Member.revision_id == Revision.id, VERIFIED).correlate(Revision)


def last_resort(site: str, *columns: sa.SQLColumnExpression[Any]) -> sa.Select[*tuple[Any, ...]]:
    """A query over copies that no longer count as verified, although their bytes were right.

    They have moved to `superseded/`, or another part of their image is damaged.
    """
    intact = sa.select(Finding.replica_id, Finding.revision_id).where(Finding.intact)
    sound = Exception_.kept | sa.tuple_(Exception_.replica_id, Exception_.revision_id).in_(intact)
    its = sa.and_(Member.volume_id == Volume.id, Member.revision_id == Exception_.revision_id)
    return (
        sa.select(*columns)
        .join_from(Exception_, Replica)
        .join(Volume, Volume.id == Replica.volume_id)
        .join(Member, its)
        .where(sound, Replica.site == site, VERIFIED, PROVEN)
        .correlate(None)
    )


def _copies_at(site: str, **forms: bool) -> sa.Select[*tuple[Any, ...]]:
    here = (Member.revision_id == Revision.id, Replica.site == site, VERIFIED)
    return copies(Member.revision_id, **forms).where(*here).correlate(Revision)


def verified_at(site: str) -> sa.Exists:
    """Whether a `revision` row is verified at the site."""
    return _copies_at(site).exists()


def arrived_at(site: str) -> sa.Exists:
    """Whether a `revision` row is verified at the site, or waits there for the rest of its shot."""
    # OFFSET makes it a lookup for each row. As a join, it may read all copies for each shot.
    return _copies_at(site, hidden_too=True).offset(0).exists()


def present_at(site: str) -> sa.Exists:
    """Whether the site has a `revision` row in any form, so that it need not be sent again."""
    return _copies_at(site, hidden_too=True, unproven_too=True).exists()


def damaged(*where: sa.ColumnElement[bool]) -> sa.Select[int]:
    """The revisions that were verified and later found damaged, including those repaired since."""
    query = sa.select(Exception_.revision_id).join(Replica).where(Exception_.damaged, *where)
    return query.correlate(None)


def sites_with(db: sa.Connection, *volumes: sa.ColumnElement[bool]) -> Sequence[str]:
    """The sites that have a verified replica of any of these volumes."""
    query = sa.select(Replica.site).distinct().join(Volume)
    return db.scalars(query.where(VERIFIED, *volumes)).all()


def lenders() -> sa.Select[str]:
    """The names of the volumes that a `member` row borrows from."""
    name = sa.func.unnest(Member.lies_in, type_=sa.Text).collate("C").label("name")
    return sa.select(name).where(Member.lies_in.is_not(None)).distinct()


def by_revision(
    source: str,
    campaign: str,
    state: sa.ColumnElement[bool],
    *chosen: sa.ColumnElement[bool],
    present: bool = False,
) -> sa.Subquery:
    """A subquery of where each revision of the campaign is.

    `sites` lists the sites with a replica in that state, and `chosen` those that also meet the
    `chosen` conditions. With `present`, hidden copies and copies adopted by size count too.
    """
    sites = sa.func.array_agg(Replica.site)
    columns = (Member.revision_id, sites.label("sites"), sites.filter(*chosen).label("chosen"))
    return (
        copies(*columns, hidden_too=present, unproven_too=present)
        .where(Volume.source == source, Volume.campaign == campaign, state)
        .group_by(Member.revision_id)
        .subquery("held")
    )


def among(sites: sa.ColumnElement[Any], site: str) -> sa.ColumnElement[bool]:
    return sa.func.coalesce(sa.any_(sites) == site, False)
