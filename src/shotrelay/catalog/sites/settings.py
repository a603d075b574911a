"""A copy of the configuration in the catalog, for readers that have only the catalog."""

from collections.abc import Sequence
from datetime import time
from typing import Any

import sqlalchemy as sa
from sqlalchemy.dialects.postgresql import insert

from shotrelay.catalog.models import Base, Site
from shotrelay.catalog.models.monitoring import LinkSetting, SiteSetting, SiteSpace, SourceSetting
from shotrelay.catalog.sites import ownership
from shotrelay.config import Config, Link
from shotrelay.config.model import Period

_Row = dict[str, Any]
_OF_SOURCES = {"url", "origin", "schedule", "timezone", "live", "deadline", "egress_budget"}


def record(db: sa.Connection, config: Config) -> None:
    """Copy the configuration into the catalog, writing only what has changed."""
    sources = [
        {"name": name} | source.model_dump(include=_OF_SOURCES)
        for name, source in config.sources.items()
    ]
    for old, new in _mirror(db, SourceSetting, sources):
        if (old["schedule"], old["timezone"]) != (new["schedule"], new["timezone"]):
            this = sa.update(SourceSetting).where(SourceSetting.name == new["name"])
            db.execute(this.values(scheduled_at=sa.func.now()))
    sites = [
        {"name": name} | site.model_dump(include={"spool", "store", "store_format"})
        for name, site in config.sites.items()
    ]
    for old, new in _mirror(db, SiteSetting, sites):
        if old["store"] != new["store"]:
            reason = "the store's path has changed: the next sync will check the new path"
            ownership.record_away(
                db, new["name"], config.sources, dict.fromkeys(config.sources, reason)
            )
        # The last check was of the old spool and store, so forget it.
        db.execute(sa.update(Site).where(Site.name == new["name"]).values(ready_at=None))
        db.execute(sa.delete(SiteSpace).where(SiteSpace.site == new["name"]))
    _mirror(db, LinkSetting, [_link_row(link) for link in config.links])


def _mirror(db: sa.Connection, table: type[Base], rows: Sequence[_Row]) -> list[tuple[_Row, _Row]]:
    """Make the table hold just these rows. Returns the changed ones, before and after."""
    key = [column.name for column in table.__table__.primary_key]
    known = {
        tuple(row[name] for name in key): dict(row)
        for row in db.execute(sa.select(table)).mappings()
    }
    changed = []
    for row in rows:
        old = known.pop(tuple(row[name] for name in key), None)
        if old is None or old | row != old:
            db.execute(insert(table).values(row).on_conflict_do_update(None, key, set_=row))
            changed += [(old, row)] if old else []
    for gone in known:
        db.execute(sa.delete(table).filter_by(**dict(zip(key, gone, strict=True))))
    return changed


def _link_row(link: Link) -> _Row:
    timetable = [
        {"days": sorted(p.days), "from": str(p.start), "to": str(p.end), "rate_bps": p.rate}
        for p in link.timetable
    ]
    plain = link.model_dump(include={"sender", "receiver", "engine", "timezone"})
    return plain | {"rate_bps": link.rate, "timetable": timetable}


def links(db: sa.Connection) -> list[Link]:
    """The links. Only their sites, engine, rate and timetable are filled in."""
    return [
        Link.model_construct(
            sender=row.sender,
            receiver=row.receiver,
            engine=row.engine,
            rate=row.rate_bps,
            timezone=row.timezone,
            timetable=[_period(period) for period in row.timetable],
        )
        for row in db.execute(
            sa.select(LinkSetting).order_by(LinkSetting.sender, LinkSetting.receiver)
        )
    ]


def _period(stored: _Row) -> Period:
    return Period.model_construct(
        days=frozenset(stored["days"]),
        start=time.fromisoformat(stored["from"]),
        end=time.fromisoformat(stored["to"]),
        rate=stored["rate_bps"],
    )


def source_names(db: sa.Connection) -> list[str]:
    return list(db.scalars(sa.select(SourceSetting.name).order_by(SourceSetting.name)))
