"""Each audit's own record, and when each replica was last read."""

from collections.abc import Collection
from dataclasses import dataclass, fields
from datetime import datetime
from typing import Any

import sqlalchemy as sa
from sqlalchemy.dialects.postgresql import insert

from shotrelay.catalog.database import any_of, records
from shotrelay.catalog.delivery import holdings
from shotrelay.catalog.models import Replica, Site, Volume
from shotrelay.catalog.models import audit as models
from shotrelay.catalog.models.audit import Finding, Reading

_TABLE = models.Audit


@dataclass(frozen=True)
class Audit:
    id: int
    site: str
    holder: str
    full: bool
    started_at: datetime
    finished_at: datetime | None
    awaits: str | None
    error: str | None
    held_files: int
    held_bytes: int
    read_files: int
    read_bytes: int
    missing: int
    corrupt: int
    unknown: int
    receipts: int
    too_open: int
    unreadable: int
    superseded: int
    repaired: int

    @property
    def stopped(self) -> str | None:
        """Why it didn't finish."""
        return self.awaits or self.error

    @property
    def damaged(self) -> int:
        return self.missing + self.corrupt - self.repaired


_FIELDS = [getattr(_TABLE, field.name) for field in fields(Audit)]


def get(db: sa.Connection, audit_id: int) -> Audit:
    return records(db, Audit, sa.select(*_FIELDS).where(_TABLE.id == audit_id))[0]


def latest(db: sa.Connection, site: str, *, finished: bool = False) -> Audit | None:
    query = sa.select(*_FIELDS).where(_TABLE.site == site).order_by(_TABLE.id.desc()).limit(1)
    if finished:
        query = query.where(_TABLE.finished_at.is_not(None))
    return next(iter(records(db, Audit, query)), None)


def begin(db: sa.Connection, site: str, holder: str, full: bool) -> Audit:
    """Start an audit, or continue the holder's unfinished one. Findings always start empty."""
    unfinished = sa.select(_TABLE.id).where(_TABLE.site == site, _TABLE.finished_at.is_(None))
    db.execute(sa.delete(Finding).where(Finding.audit_id.in_(unfinished)))
    last = latest(db, site)
    if last and last.holder == holder and not last.finished_at:
        update(db, last.id, full=full, awaits=None, error=None)
        return get(db, last.id)
    new = sa.insert(_TABLE).values(site=site, holder=holder, full=full)
    return records(db, Audit, new.returning(*_FIELDS))[0]


def update(db: sa.Connection, audit_id: int, **values: Any) -> None:
    db.execute(sa.update(_TABLE).where(_TABLE.id == audit_id).values(values))


def record_read(db: sa.Connection, audit_id: int, replicas: Collection[int], files: int) -> None:
    """`files` counts those that the store should hold, without replaced or repaired copies."""
    chosen = Replica.id == any_of(replicas)
    rows = sa.select(Replica.id, sa.func.clock_timestamp()).where(chosen)
    new = insert(Reading).from_select(["replica_id", "read_at"], rows)
    db.execute(new.on_conflict_do_update("reading_pk", set_={"read_at": new.excluded.read_at}))
    # A store of volumes may have a file in two images.
    every = sa.func.least(_TABLE.read_files + files, _TABLE.held_files)
    update(db, audit_id, read_files=every, read_bytes=_TABLE.read_bytes + totals(db, chosen)[1])


def totals(db: sa.Connection, replicas: sa.ColumnElement[bool]) -> tuple[int, int]:
    """The verified files and bytes of these replicas."""
    sums = (sa.func.sum(Replica.verified_files), sa.func.sum(Replica.verified_bytes))
    files, size = db.execute(sa.select(*sums).where(replicas)).one()
    return int(files or 0), int(size or 0)


def sources_at(db: sa.Connection, site: str) -> list[str]:
    query = sa.select(Volume.source).join(Replica).where(Replica.site == site, holdings.VERIFIED)
    return list(db.scalars(query.distinct()))


def accept_store(db: sa.Connection, site: str, store_id: str | None) -> None:
    db.execute(sa.update(Site).where(Site.name == site).values(store_id=store_id))
