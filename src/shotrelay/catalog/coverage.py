"""Wanted and verified totals for each campaign and site, so that no report counts files.

A scan or a change of rules marks a campaign stale, and it is counted again. A publish adds to
the totals in the transaction that records it.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import sqlalchemy as sa
from sqlalchemy.dialects.postgresql import insert

from shotrelay.catalog import holdings, rules
from shotrelay.catalog.database import Catalog
from shotrelay.catalog.models import Campaign, Coverage, Kind, Member, Replica, Revision
from shotrelay.layouts import campaign_order
from shotrelay.selection import Selection


@dataclass(frozen=True)
class Totals:
    source: str
    campaign: str
    site: str
    wanted_files: int
    wanted_bytes: int
    wanted_directories: int
    verified_files: int
    verified_bytes: int
    verified_directories: int

    @property
    def complete(self) -> bool:
        wanted = (self.wanted_files, self.wanted_directories)
        return wanted == (self.verified_files, self.verified_directories)


def read(db: sa.Connection, sources: Iterable[str]) -> list[Totals]:
    rows = db.execute(sa.select(Coverage).where(Coverage.source.in_(list(sources))))
    totals = [Totals(**row._asdict()) for row in rows]
    return sorted(totals, key=lambda row: (row.source, campaign_order(row.campaign), row.site))


def campaigns(db: sa.Connection, source: str, selection: Selection) -> list[str]:
    """Those that a scan has found."""
    known = db.scalars(sa.select(Campaign.name).where(Campaign.source == source))
    return sorted(filter(selection.touches, known), key=campaign_order)


def outdate(db: sa.Connection, source: str, selection: Selection) -> None:
    outdate_campaigns(db, source, campaigns(db, source, selection))


def outdate_campaigns(db: sa.Connection, source: str, names: Iterable[str]) -> None:
    # In one order, so that two of these can't deadlock.
    for name in sorted(names):
        new = insert(Campaign).values(source=source, name=name, stale=True)
        db.execute(new.on_conflict_do_update("campaign_pk", set_={"stale": True}))


def refresh(catalog: Catalog, source: str) -> None:
    with catalog.transaction() as db:
        query = sa.select(Campaign.name).where(Campaign.source == source, Campaign.stale)
        stale = db.scalars(query).all()
    for campaign in stale:
        with catalog.transaction() as db:
            if lock_campaign(db, source, campaign):
                recount(db, source, campaign)


def lock_campaign(db: sa.Connection, source: str, campaign: str) -> bool:
    """Returns whether it is stale."""
    query = sa.select(Campaign.stale).where(Campaign.source == source, Campaign.name == campaign)
    return bool(db.scalar(query.with_for_update()))


def recount(db: sa.Connection, source: str, campaign: str) -> None:
    standing = rules.in_force(db, source)
    db.execute(sa.delete(Coverage).where(Coverage.source == source, Coverage.campaign == campaign))
    for site in rules.sites_of(standing, campaign):
        present = sa.and_(holdings.VERIFIED, Replica.site == site)
        held = holdings.by_revision(source, campaign, present)
        verified = held.c.revision_id.is_not(None)
        totals = db.execute(
            sa.select(*_sums("wanted", sa.true()), *_sums("verified", verified))
            .outerjoin_from(Revision, held, held.c.revision_id == Revision.id)
            .where(Revision.source == source, Revision.campaign == campaign, Revision.current)
            .where(rules.wanted(standing, site))
        ).one()
        if totals.wanted_files or totals.wanted_directories:
            place = {"source": source, "campaign": campaign, "site": site}
            db.execute(insert(Coverage).values(place | totals._asdict()))
    this = (Campaign.source == source, Campaign.name == campaign)
    db.execute(sa.update(Campaign).where(*this).values(stale=False))


def add(db: sa.Connection, source: str, campaign: str, site: str, replica_id: int) -> None:
    """Count what the replica brings. Call it just before the replica becomes verified."""
    if lock_campaign(db, source, campaign):
        return
    brought = holdings.copies(Member.revision_id).where(Replica.id == replica_id).correlate(None)
    gained = db.execute(
        sa.select(*_sums("verified", sa.true()))
        .where(Revision.id.in_(brought), ~holdings.verified_at(site))
        .where(rules.wanted(rules.in_force(db, source), site))
    ).one()
    db.execute(
        sa.update(Coverage)
        .where(Coverage.source == source, Coverage.campaign == campaign, Coverage.site == site)
        .values({name: getattr(Coverage, name) + n for name, n in gained._asdict().items()})
    )


def _sums(prefix: str, counted: sa.ColumnElement[bool]) -> list[sa.Label[Any]]:
    is_file = Revision.kind != Kind.DIRECTORY
    size = sa.func.coalesce(sa.func.sum(Revision.size).filter(counted), 0)
    return [
        sa.func.count().filter(counted, is_file).label(f"{prefix}_files"),
        sa.cast(size, sa.BigInteger).label(f"{prefix}_bytes"),
        sa.func.count().filter(counted, ~is_file).label(f"{prefix}_directories"),
    ]
