"""What the last audit of each store found."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import NamedTuple

import sqlalchemy as sa

from shotrelay.catalog.audit import audits
from shotrelay.catalog.audit.audits import Audit
from shotrelay.catalog.audit.findings import Found
from shotrelay.catalog.database import is_held, records
from shotrelay.catalog.delivery import holdings
from shotrelay.catalog.models import Problem, Replica, Step
from shotrelay.catalog.models import audit as tables
from shotrelay.catalog.models.audit import DAMAGE, Finding, Flaw, Reading
from shotrelay.codes import Code

MOST_FINDINGS = 50


@dataclass(frozen=True)
class Audited:
    site: str
    finished: Audit | None
    unfinished: Audit | None
    """A later audit that is running, waits for approval or has failed."""
    read_since: datetime | None
    """Every volume there has been read and hashed since this time."""


def of_sites(db: sa.Connection, sites: Sequence[str]) -> list[Audited]:
    read_at = sa.func.min(sa.func.coalesce(Reading.read_at, Replica.finished_at))
    oldest = sa.select(Replica.site, read_at).outerjoin(Reading).where(holdings.VERIFIED)
    read_since = dict(db.execute(oldest.group_by(Replica.site)).all())

    found = []
    for site in sites:
        finished, last = audits.latest(db, site, finished=True), audits.latest(db, site)
        later = last if last and not last.finished_at else None
        found.append(Audited(site, finished, later, read_since.get(site)))
    return found


_NEEDS_AUDIT = (Problem.step == Step.AUDIT) & Problem.code.not_in([Code.MISSING, Code.CORRUPT])


def to_repeat(db: sa.Connection, which: sa.ColumnElement[bool]) -> list[str]:
    """The sites where only another audit can clear one of these problems. A sync repairs files."""
    query = sa.select(Problem.site).distinct().where(which, _NEEDS_AUDIT)
    return sorted(filter(None, db.scalars(query)))


def left_to_syncs(db: sa.Connection, which: sa.ColumnElement[bool]) -> list[str]:
    """The sources of the other problems."""
    return sorted(db.scalars(sa.select(Problem.source).distinct().where(which, ~_NEEDS_AUDIT)))


def findings(db: sa.Connection, audit_id: int, sources: Sequence[str]) -> list[Found]:
    """The first findings that aren't fixed, in these sources or outside every source."""
    query = (
        sa.select(Finding.source, Finding.flaw, Finding.name, Finding.reason)
        .where(Finding.audit_id == audit_id, ~Finding.repaired)
        .where(Finding.source.is_(None) | Finding.source.in_(sources))
        .order_by(Finding.revision_id.nulls_last())
    )
    return records(db, Found, query.limit(MOST_FINDINGS))


class Repaired(NamedTuple):
    name: bytes
    flaw: Flaw
    found_at: datetime


def repairs(db: sa.Connection, site: str, sources: Sequence[str]) -> list[Repaired]:
    """The latest files that were found damaged, and are good again."""
    table = tables.Audit
    its = sa.select(Finding.name, Finding.flaw).where(
        Finding.audit_id == table.id, Finding.repaired
    )
    its = its.where(Finding.flaw.in_(DAMAGE), Finding.source.in_(sources))
    first = its.order_by(Finding.id).limit(MOST_FINDINGS).lateral()
    query = sa.select(*first.c, table.finished_at).join_from(table, first, sa.true())
    query = query.where(table.site == site, table.repaired > 0).order_by(table.id.desc())
    return records(db, Repaired, query.limit(MOST_FINDINGS))


def is_running(db: sa.Connection, site: str) -> bool:
    return is_held(db, f"audit {site}")
