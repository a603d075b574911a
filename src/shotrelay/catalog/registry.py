"""Brings the configuration's sources, sites and rules into the catalog."""

from datetime import datetime

import sqlalchemy as sa
from sqlalchemy.dialects.postgresql import insert

from shotrelay.catalog import coverage
from shotrelay.catalog.database import lock
from shotrelay.catalog.models import Rule, Site, Source
from shotrelay.config import Config
from shotrelay.errors import UsageError
from shotrelay.layouts import campaign_order


def register(db: sa.Connection, config: Config) -> None:
    lock(db, "register")
    for name in config.sites:
        db.execute(insert(Site).values(name=name).on_conflict_do_nothing())
    for name, source in config.sources.items():
        _register_source(db, name, source.layout)
        campaigns = sorted(source.campaigns, key=campaign_order) if source.campaigns else None
        _register_rule(db, name, sorted(source.replicate_to), campaigns)


def _register_source(db: sa.Connection, name: str, layout: str) -> None:
    known = db.execute(sa.select(Source).where(Source.name == name)).one_or_none()
    if known is None:
        db.execute(insert(Source).values(name=name, layout=layout))
    elif known.layout != layout:
        if known.scanned_at:
            raise UsageError(
                f"sources.{name}.layout: its files were catalogued as {known.layout}; "
                "set that again, or give the source a new name"
            )
        db.execute(sa.update(Source).where(Source.name == name).values(layout=layout))


def _register_rule(
    db: sa.Connection, source: str, sites: list[str], campaigns: list[str] | None
) -> None:
    mine = Rule.source == source
    known = db.execute(sa.select(Rule.sites, Rule.campaigns).where(mine)).all()
    if list(map(tuple, known)) == ([(sites, campaigns)] if sites else []):
        return
    db.execute(sa.delete(Rule).where(mine))
    if sites:
        db.execute(insert(Rule).values(source=source, sites=sites, campaigns=campaigns))
    coverage.outdate(db, source)


def store_id(db: sa.Connection, site: str) -> str | None:
    return db.scalar(sa.select(Site.store_id).where(Site.name == site))


def record_site(db: sa.Connection, site: str, spool_bytes: int, store: str | None) -> None:
    values = {"spool_bytes": spool_bytes, "store_id": sa.func.coalesce(Site.store_id, store)}
    db.execute(sa.update(Site).where(Site.name == site).values(values))


def last_scans(db: sa.Connection, sources: list[str]) -> dict[str, datetime | None]:
    query = sa.select(Source.name, Source.scanned_at).where(Source.name.in_(sources))
    return dict(db.execute(query.order_by(Source.name)).all())
