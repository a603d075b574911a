"""What a source has, and which stores have how much of it, whether or not a rule wants it."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import sqlalchemy as sa

from shotrelay.catalog.delivery import holdings
from shotrelay.catalog.models import Kind, Member, Replica, Revision, Volume
from shotrelay.catalog.models.monitoring import CopyTotal
from shotrelay.catalog.plan import rules
from shotrelay.catalog.sites import ownership
from shotrelay.domain.layouts import campaign_order
from shotrelay.domain.selection import Selection


@dataclass
class Contents:
    """A file that the source has lost counts for as long as a store has it."""

    campaign: str
    files: int = 0
    size: int = 0
    gone_files: int = 0
    single_copy_files: int = 0
    """Exactly one store has them."""
    only_at: Counter[str] = field(default_factory=Counter)
    """The same files, by that store."""
    uncopied_files: int = 0
    site_files: Counter[str] = field(default_factory=Counter)
    site_bytes: Counter[str] = field(default_factory=Counter)

    def add(self, sites: Collection[str], gone: bool, files: int, size: int) -> None:
        if gone and not sites:
            return
        self.files += files
        self.size += size
        self.gone_files += files * gone
        self.single_copy_files += files * (len(sites) == 1)
        self.only_at += Counter(dict.fromkeys(sites, files * (len(sites) == 1)))
        self.uncopied_files += files * (not sites)
        self.site_files.update(dict.fromkeys(sites, files))
        self.site_bytes.update(dict.fromkeys(sites, size))


def of_campaigns(
    db: sa.Connection, source: str, selection: Selection, stores: Collection[str]
) -> list[Contents]:
    """Whole campaigns come from their totals, so refresh those first."""
    counting = set(stores) - ownership.away(db, source).keys()
    found: dict[str, Contents] = {}
    groups = _totals if selection.is_by_campaign else _counted
    for campaign, sites, gone, files, size in groups(db, source, selection):
        its = found.setdefault(campaign, Contents(campaign))
        its.add(counting.intersection(sites or ()), gone, files, int(size))
    return sorted((c for c in found.values() if c.files), key=lambda c: campaign_order(c.campaign))


def _totals(db: sa.Connection, source: str, selection: Selection) -> Iterator[tuple[Any, ...]]:
    for row in db.execute(sa.select(CopyTotal).where(CopyTotal.source == source)):
        if selection.touches(row.campaign):
            yield row.campaign, row.site.split(","), False, row.files, row.bytes
            yield row.campaign, row.site.split(","), True, row.gone_files, row.gone_bytes


def _files(source: str, selection: Selection) -> tuple[sa.Select[*tuple[Any, ...]], Any]:
    """The selected files, and the sites at which each is verified."""
    found = holdings.sites_of_revision().lateral()
    query = sa.select(found.c.sites).select_from(Revision).join(found, sa.true())
    query = query.where(Revision.source == source, Revision.current, rules.matches(selection))
    return query.where(Revision.kind != Kind.DIRECTORY, Revision.moved_to.is_(None)), found.c.sites


def _counted(db: sa.Connection, source: str, selection: Selection) -> Iterator[tuple[Any, ...]]:
    files, sites = _files(source, selection)
    groups = (Revision.campaign, sites, Revision.gone_at.is_not(None))
    query = files.with_only_columns(*groups, sa.func.count(), sa.func.sum(Revision.size))
    return (tuple(row) for row in db.execute(query.group_by(*groups)))


class Group(NamedTuple):
    """Selected files of one shot that are verified at the same sites."""

    sites: frozenset[str]
    gone: bool


def by_shot(db: sa.Connection, source: str, selection: Selection) -> dict[int | None, list[Group]]:
    files, sites = _files(source, selection)
    query = files.with_only_columns(Revision.shot, sites, Revision.gone_at.is_not(None)).distinct()
    found = defaultdict(list)
    for shot, at, gone in db.execute(query):
        found[shot].append(Group(frozenset(at or ()), gone))
    return found


def keys_of_shot(
    db: sa.Connection, source: str, selection: Selection, shot: int | None
) -> Iterator[tuple[bytes, Group]]:
    files, sites = _files(source, selection)
    query = files.with_only_columns(Revision.key, sites, Revision.gone_at.is_not(None))
    for key, at, gone in db.execute(query.where(Revision.shot == shot)):
        yield key, Group(frozenset(at or ()), gone)


def older_revisions(db: sa.Connection, source: str, selection: Selection) -> Counter[str]:
    """For each site, how many replaced revisions of the selected files it has."""
    query = holdings.copies(Replica.site, sa.func.count()).join(
        Revision, Revision.id == Member.revision_id
    )
    query = query.where(Revision.source == source, ~Revision.current, rules.matches(selection))
    query = query.where(Volume.source == source, holdings.VERIFIED).group_by(Replica.site)
    return Counter(dict(db.execute(query).all()))
