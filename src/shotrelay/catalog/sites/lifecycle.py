"""Gives a site another name in the catalog, or forgets what it has."""

import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import sqlalchemy as sa

from shotrelay.catalog import models
from shotrelay.catalog.database import lock
from shotrelay.catalog.delivery import holdings, replicas
from shotrelay.catalog.models import Base, Replica, Site, Source, Timing, Volume
from shotrelay.catalog.models.problems import Acknowledgement
from shotrelay.catalog.models.upkeep import Removal
from shotrelay.catalog.plan import backfills, plans, rules
from shotrelay.catalog.problems.handles import handle_of
from shotrelay.catalog.remove import removals
from shotrelay.catalog.totals import coverage
from shotrelay.domain.selection import Selection

_NAMING_A_SITE = ("site", "upstream", "sender", "receiver")
# The next command writes these again from the configuration.
_MIRRORS = ("link_setting", "node")
_FORGOTTEN = (
    *("problem", "acknowledgement", "shot_copy", "draft_copy", "escaped_path"),
    *("audit", "site_space", "rules_copy"),
)


def names(db: sa.Connection) -> list[str]:
    return list(db.scalars(sa.select(Site.name).order_by(Site.name)))


def has_copies(db: sa.Connection, site: str) -> bool:
    return bool(db.scalar(sa.select(sa.exists().where(Replica.site == site, holdings.VERIFIED))))


def lock_all(db: sa.Connection) -> list[str]:
    """Keeps out other removals, plans and changes of rules. Returns the sources."""
    sources = sorted(db.scalars(sa.select(Source.name)))
    for source in sources:
        removals.lock_removals(db, source)
    plans.lock_planning(db, *sources)
    lock(db, "register")
    plans.mark_outdated(db)
    return sources


def _columns() -> Iterator[sa.Column[Any]]:
    for table in Base.metadata.sorted_tables:
        yield from (column for column in table.c if column.name in _NAMING_A_SITE)


def rename(db: sa.Connection, old: str, new: str) -> None:
    """The catalog may know the new name already, but only as a site without copies."""
    sources = lock_all(db)
    for site in (old, new):
        replicas.cancel_site(db, site, f"{old} was renamed")
    # A volume that failed may have been on its way to both names.
    twice = Replica.volume_id.in_(sa.select(Replica.volume_id).where(Replica.site == old))
    db.execute(sa.delete(Replica).where(Replica.site == new, twice))
    row = db.execute(sa.select(Site).where(Site.name == old)).mappings().one()
    known = db.execute(sa.update(Site).where(Site.name == new).values({**row, "name": new}))
    if not known.rowcount:
        db.execute(sa.insert(Site).values({**row, "name": new}))
    for column in _columns():
        if column.table.name in _MIRRORS:
            db.execute(sa.delete(column.table).where(column == old))
            continue
        if column.table.name != "replica":
            db.execute(sa.delete(column.table).where(column == new))
        db.execute(sa.update(column.table).where(column == old).values({column.name: new}))
    db.execute(sa.delete(Site).where(Site.name == old))
    sites = sa.func.array_replace(Volume.sites, old, new)
    db.execute(sa.update(Volume).where(sa.any_(Volume.sites) == old).values(sites=sites))
    place = sa.func.regexp_replace(Timing.place, f"(^|>){re.escape(old)}($|>)", rf"\1{new}\2")
    db.execute(sa.update(Timing).values(place=place))
    _renew_handles(db, new)
    for rule in rules.read(db, sa.any_(models.Rule.sites) == old, ~models.Rule.configured):
        renamed = tuple(sorted({new if site == old else site for site in rule.sites}))
        backfills.replace_by(db, rule, [replace(rule, sites=renamed)])
    for source in sources:
        coverage.outdate(db, source, Selection())


def _renew_handles(db: sa.Connection, site: str) -> None:
    for table in (models.Problem, Acknowledgement):
        what = (table.source, table.step, table.key, table.code)
        for row in db.execute(sa.select(table.handle, *what).filter_by(site=site)).all():
            new = handle_of(row.source, row.step, site, row.key, row.code)
            db.execute(sa.update(table).filter_by(handle=row.handle).values(handle=new))


def retire(db: sa.Connection, site: str, sources: list[str]) -> None:
    """Call `lock_all` first. The site's store is not touched."""
    for source in sources:
        backfills.narrow(db, source, site, Selection())
    replicas.cancel_site(db, site, f"{site} was retired")
    here = sa.select(Replica.id).where(Replica.site == site)
    db.execute(sa.delete(Removal).where(Removal.replica_id.in_(here)))
    for source in sources:
        theirs = Replica.volume_id.in_(sa.select(Volume.id).where(Volume.source == source))
        which = (Replica.site == site, holdings.VERIFIED, theirs)
        removals.record_whole(db, source, f"{site} was retired", *which)
    db.execute(sa.update(Replica).filter_by(site=site).values(in_spool=False, reserved_bytes=0))
    for column in _columns():
        if column.table.name in _FORGOTTEN:
            db.execute(sa.delete(column.table).where(column == site))
    db.execute(
        sa.update(Site).filter_by(name=site).values(store_id=None, ready_at=None, paused=False)
    )
