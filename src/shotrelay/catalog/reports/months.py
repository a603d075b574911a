"""The sums of the monthly report."""

import re
from datetime import UTC, date, datetime
from typing import Any, NamedTuple

import sqlalchemy as sa

from shotrelay.catalog.database import records
from shotrelay.catalog.models import Kind, Plan, Replica, Revision, State, Volume, Work
from shotrelay.catalog.models.audit import Audit
from shotrelay.catalog.models.upkeep import Egress
from shotrelay.config.units import as_typed
from shotrelay.errors import UsageError


class Month(NamedTuple):
    """By UTC."""

    first: date

    @classmethod
    def of(cls, moment: datetime) -> "Month":
        return cls(moment.astimezone(UTC).date().replace(day=1))

    @classmethod
    def parse(cls, typed: str | None) -> "Month":
        if typed is None:
            return cls.of(datetime.now(UTC))
        if not (parts := re.fullmatch(r"([12]\d{3})[-/.](0?[1-9]|1[0-2])", as_typed(typed))):
            raise UsageError(f"month: {typed!r} is not a month: write it like 2031-03")
        return cls(date(int(parts[1]), int(parts[2]), 1))

    @property
    def start(self) -> datetime:
        return datetime(self.first.year, self.first.month, 1, tzinfo=UTC)

    @property
    def end(self) -> datetime:
        return self.shifted(1).start

    def shifted(self, months: int) -> "Month":
        year, month = divmod(12 * self.first.year + self.first.month - 1 + months, 12)
        return Month(date(year, month + 1, 1))

    def __str__(self) -> str:
        return f"{self.first:%Y-%m}"


class Arrival(NamedTuple):
    day: date
    source: str
    site: str
    files: int
    size: int
    reused: int


class Changes(NamedTuple):
    source: str
    new_files: int
    revised_files: int
    gone_files: int
    moved_files: int


class Audited(NamedTuple):
    site: str
    audits: int
    read_files: int
    read_bytes: int
    damaged_files: int
    """Each audit counts again those that were not repaired."""
    repaired_files: int


def _sum(column: Any) -> sa.ColumnElement[int]:
    return sa.cast(sa.func.coalesce(sa.func.sum(column), 0), sa.BigInteger)


def arrivals(db: sa.Connection, since: datetime, until: datetime) -> list[Arrival]:
    """What was verified on each day, including what has been removed since."""
    day = sa.cast(sa.func.timezone("UTC", Replica.finished_at), sa.Date).label("day")
    files = Replica.verified_files + Replica.removed_files
    size = Replica.verified_bytes + Replica.removed_bytes
    reused = sa.func.least(Volume.reused_bytes, size)
    query = sa.select(day, Volume.source, Replica.site).select_from(Replica).join(Volume).join(Plan)
    query = query.add_columns(*map(_sum, (files, size, reused)))
    query = query.where(
        Replica.state.in_([State.VERIFIED, State.EVICTED]), Plan.work != Work.ADOPTION
    )
    query = query.where(Replica.finished_at >= since, Replica.finished_at < until)
    return records(db, Arrival, query.group_by("day", Volume.source, Replica.site).order_by("day"))


def changes(db: sa.Connection, month: Month) -> list[Changes]:
    """What the month's scans found."""
    first, last = (int(moment.timestamp() * 1e6) for moment in (month.start, month.end))
    found = (Revision.sequence >= first) & (Revision.sequence < last)
    left = (Revision.gone_at >= month.start) & (Revision.gone_at < month.end)
    oldest = sa.select(Revision.source, Revision.key, sa.func.min(Revision.sequence).label("first"))
    old = oldest.where(~Revision.current).group_by(Revision.source, Revision.key).subquery()
    is_revised = sa.func.coalesce(old.c.first < Revision.sequence, False)
    has_moved = Revision.moved_to.is_not(None)
    kinds = (found & ~is_revised, found & is_revised, left & ~has_moved, left & has_moved)
    query = sa.select(Revision.source, *(sa.func.count().filter(kind) for kind in kinds))
    query = query.outerjoin(old, (old.c.source == Revision.source) & (old.c.key == Revision.key))
    query = query.where(found | left, Revision.kind != Kind.DIRECTORY).group_by(Revision.source)
    return records(db, Changes, query.order_by(Revision.source))


def audits(db: sa.Connection, month: Month) -> list[Audited]:
    sums = (Audit.read_files, Audit.read_bytes, Audit.missing + Audit.corrupt, Audit.repaired)
    query = sa.select(Audit.site, sa.func.count(), *map(_sum, sums)).group_by(Audit.site)
    query = query.where(Audit.finished_at >= month.start, Audit.finished_at < month.end)
    return records(db, Audited, query.order_by(Audit.site))


def egress(db: sa.Connection) -> dict[tuple[str, Month], int]:
    query = sa.select(Egress.source, Egress.month, _sum(Egress.size))
    rows = db.execute(query.group_by(Egress.source, Egress.month))
    return {(source, Month(first)): size for source, first, size in rows}
