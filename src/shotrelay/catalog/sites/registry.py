"""Brings the configuration's sources, sites and rules into the catalog."""

from datetime import datetime

import sqlalchemy as sa
from sqlalchemy.dialects.postgresql import insert

from shotrelay.catalog.database import lock
from shotrelay.catalog.models import Site, Source
from shotrelay.catalog.plan import rules
from shotrelay.catalog.plan.rules import Rule
from shotrelay.catalog.scan import shot_numbers
from shotrelay.catalog.sites import embargoes, nodes, settings
from shotrelay.catalog.totals import coverage
from shotrelay.config import Config
from shotrelay.domain.selection import Selection


def register(db: sa.Connection, config: Config) -> None:
    lock(db, "register")
    for name in config.sites:
        db.execute(insert(Site).values(name=name).on_conflict_do_nothing())
    for name, source in config.sources.items():
        shot_numbers.register(db, name, source.layout_id)
        _register_rule(db, name, tuple(sorted(source.replicate_to)), Selection(source.campaigns))
    settings.record(db, config)
    nodes.register(db, config)
    embargoes.register(db, config)


def _register_rule(
    db: sa.Connection, source: str, sites: tuple[str, ...], selection: Selection
) -> None:
    known = [rule for rule in rules.of_source(db, source) if rule.configured]
    if [(rule.sites, rule.selection) for rule in known] == ([(sites, selection)] if sites else []):
        return
    for rule in known:
        rules.delete(db, rule.id)
    if sites:
        priority = rules.NIGHTLY_PRIORITY
        rules.insert(db, Rule(source, sites, selection, priority, configured=True, approved=True))
    coverage.outdate(db, source, Selection())


def store_id(db: sa.Connection, site: str) -> str | None:
    return db.scalar(sa.select(Site.store_id).where(Site.name == site))


def record_site(
    db: sa.Connection, site: str, spool_bytes: int, store: str | None, *, ready: bool
) -> None:
    db.execute(
        sa.update(Site)
        .where(Site.name == site)
        .values(spool_bytes=spool_bytes, store_id=sa.func.coalesce(Site.store_id, store))
        .values(ready_at=sa.func.now() if ready else None)
    )


def record_unready(db: sa.Connection, site: str) -> None:
    db.execute(sa.update(Site).where(Site.name == site).values(ready_at=None))


def last_scans(db: sa.Connection, sources: list[str]) -> dict[str, datetime | None]:
    query = sa.select(Source.name, Source.scanned_at).where(Source.name.in_(sources))
    return dict(db.execute(query.order_by(Source.name)).all())
