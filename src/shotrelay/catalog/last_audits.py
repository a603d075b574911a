"""What the last audit of each store found."""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from datetime import datetime

import sqlalchemy as sa

from shotrelay.catalog import holdings
from shotrelay.catalog.database import records
from shotrelay.catalog.findings import DAMAGE
from shotrelay.catalog.models import Problem, Replica, Step
from shotrelay.catalog.models.audit import Audit, Finding, Flaw, Reading

MOST_FINDINGS = 50


@dataclass(frozen=True)
class Report:
    id: int
    holder: str
    started_at: datetime
    finished_at: datetime | None
    awaits: str | None
    error: str | None
    held_files: int
    read_files: int
    read_bytes: int
    missing: int
    corrupt: int
    unknown: int
    receipts: int
    repaired: int

    @property
    def stopped(self) -> str | None:
        """Why it didn't finish."""
        return self.awaits or self.error

    @property
    def damaged(self) -> int:
        return self.missing + self.corrupt - self.repaired


@dataclass(frozen=True)
class Flawed:
    flaw: Flaw
    source: str | None
    name: bytes
    reason: str


@dataclass(frozen=True)
class Audited:
    site: str
    finished: Report | None
    unfinished: Report | None
    """A later one, which runs, waits for approval or failed."""
    read_since: datetime | None
    """Every volume there has been hashed since."""


def of_sites(db: sa.Connection, sites: Sequence[str]) -> list[Audited]:
    read_at = sa.func.min(sa.func.coalesce(Reading.read_at, Replica.finished_at))
    oldest = sa.select(Replica.site, read_at).outerjoin(Reading).where(holdings.VERIFIED)
    read_since = dict(db.execute(oldest.group_by(Replica.site)).all())

    def newest(site: str, *which: sa.ColumnElement[bool]) -> Report | None:
        query = sa.select(*(getattr(Audit, field.name) for field in fields(Report)))
        query = query.where(Audit.site == site, *which).order_by(Audit.id.desc()).limit(1)
        return next(iter(records(db, Report, query)), None)

    found = []
    for site in sites:
        finished = newest(site, Audit.finished_at.is_not(None))
        later = newest(site, Audit.id > (finished.id if finished else 0))
        found.append(Audited(site, finished, later, read_since.get(site)))
    return found


def to_repeat(db: sa.Connection, which: sa.ColumnElement[bool]) -> list[str]:
    """The sites where one of these problems ends only with another audit. A sync repairs files."""
    damage = (Problem.reason.startswith(f"{flaw} at ") for flaw in DAMAGE)
    query = sa.select(Problem.site).distinct().where(which, Problem.step == Step.AUDIT)
    return sorted(filter(None, db.scalars(query.where(~sa.or_(*damage)))))


def findings(db: sa.Connection, audit_id: int, sources: Sequence[str]) -> list[Flawed]:
    """The first that aren't mended, in these sources or outside all."""
    query = (
        sa.select(Finding.flaw, Finding.source, Finding.name, Finding.reason)
        .where(Finding.audit_id == audit_id, ~Finding.mended)
        .where(Finding.source.is_(None) | Finding.source.in_(sources))
        .order_by(Finding.revision_id.nulls_last())
    )
    return records(db, Flawed, query.limit(MOST_FINDINGS))
