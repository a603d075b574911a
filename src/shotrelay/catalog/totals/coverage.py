"""Wanted and verified totals for each campaign and site, so that no report counts files.

A scan or a change of rules marks a campaign stale, and it is counted again. A publish adds to
the totals in the transaction that records it.
"""

from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import sqlalchemy as sa
from sqlalchemy.dialects.postgresql import insert

from shotrelay.catalog.database import Catalog, records
from shotrelay.catalog.delivery import holdings
from shotrelay.catalog.models import Campaign, Coverage, Member, Replica, Revision, Volume
from shotrelay.catalog.plan import rules
from shotrelay.catalog.sites import ownership
from shotrelay.catalog.totals import subtotals
from shotrelay.domain.layouts import campaign_order
from shotrelay.domain.selection import Selection

_COUNTED_AT_ONCE = 2
_WANTED = ("wanted_files", "wanted_bytes", "wanted_directories")
_VERIFIED = ("verified_files", "verified_bytes", "verified_directories")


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


def read(db: sa.Connection, sources: Iterable[str], *, away_too: bool = False) -> list[Totals]:
    """The totals. An unavailable store counts as empty, unless `away_too` is set."""
    away = sa.false() if away_too else ownership.is_away(Coverage.source, Coverage.site)
    verified = (sa.case((away, 0), else_=getattr(Coverage, name)) for name in _VERIFIED)
    query = sa.select(Coverage.source, Coverage.campaign, Coverage.site)
    query = query.add_columns(*(getattr(Coverage, name) for name in _WANTED), *verified)
    totals = records(db, Totals, query.where(Coverage.source.in_(list(sources))))
    return sorted(totals, key=lambda row: (row.source, campaign_order(row.campaign), row.site))


def campaigns(db: sa.Connection, source: str, selection: Selection) -> list[str]:
    """The selected campaigns that a scan has found."""
    known = db.scalars(sa.select(Campaign.name).where(Campaign.source == source))
    return sorted(filter(selection.touches, known), key=campaign_order)


def campaigns_with_copies(db: sa.Connection, source: str) -> set[str]:
    query = sa.select(Volume.campaign).join(Replica).distinct()
    return set(db.scalars(query.where(Volume.source == source, holdings.VERIFIED)))


def outdate(db: sa.Connection, source: str, selection: Selection) -> None:
    outdate_campaigns(db, source, campaigns(db, source, selection))


def outdate_campaigns(db: sa.Connection, source: str, names: Iterable[str]) -> None:
    # In one order, so that two of these can't deadlock.
    for name in sorted(names):
        new = insert(Campaign).values(source=source, name=name, stale=True)
        db.execute(new.on_conflict_do_update("campaign_pk", set_={"stale": True}))


def refresh(catalog: Catalog, source: str, most_files: int | None = None) -> None:
    """Recount stale campaigns. Those with over `most_files` are skipped, to avoid a long lock."""
    with catalog.transaction() as db:
        query = sa.select(Campaign.name).where(Campaign.source == source, Campaign.stale)
        if most_files is not None:
            large = sa.select(Coverage.campaign).where(
                Coverage.source == source, Coverage.wanted_files > most_files
            )
            query = query.where(Campaign.name.not_in(large))
        stale = db.scalars(query).all()

    def count(campaign: str) -> None:
        with catalog.transaction() as db:
            if lock_campaign(db, source, campaign):
                recount(db, source, campaign)

    with ThreadPoolExecutor(_COUNTED_AT_ONCE) as pool:
        list(pool.map(count, stale))


def lock_campaign(db: sa.Connection, source: str, campaign: str) -> bool:
    """Lock the campaign's totals, and return whether they are stale."""
    query = sa.select(Campaign.stale).where(Campaign.source == source, Campaign.name == campaign)
    return bool(db.scalar(query.with_for_update()))


def recount(db: sa.Connection, source: str, campaign: str) -> None:
    standing = rules.in_force(db, source)
    db.execute(sa.delete(Coverage).where(Coverage.source == source, Coverage.campaign == campaign))
    for site, counts in subtotals.recount(db, source, campaign, standing).items():
        place = {"source": source, "campaign": campaign, "site": site}
        db.execute(insert(Coverage).values(place | {n: counts[n] for n in _WANTED + _VERIFIED}))
    this = (Campaign.source == source, Campaign.name == campaign)
    db.execute(sa.update(Campaign).where(*this).values(stale=False))


def add(db: sa.Connection, source: str, campaign: str, site: str, replica_id: int) -> None:
    """Count what the replica brings. Call it just before the replica becomes verified."""
    brought = holdings.copies(Member.revision_id).where(Replica.id == replica_id).correlate(None)
    add_revisions(db, source, campaign, site, brought)


def add_revisions(
    db: sa.Connection, source: str, campaign: str, site: str, brought: sa.Select[int]
) -> None:
    if lock_campaign(db, source, campaign):
        return
    if db.scalar(sa.select(sa.exists().where(Revision.id.in_(brought), holdings.LOST))):
        outdate_campaigns(db, source, [campaign])
        return
    gained = subtotals.add(db, source, campaign, site, brought)
    db.execute(
        sa.update(Coverage)
        .where(Coverage.source == source, Coverage.campaign == campaign, Coverage.site == site)
        .values({name: getattr(Coverage, name) + gained[name] for name in _VERIFIED})
    )
