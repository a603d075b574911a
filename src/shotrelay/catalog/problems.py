"""What a person may need to look at."""

from collections.abc import Collection, Iterable
from dataclasses import asdict, dataclass, fields

import sqlalchemy as sa

from shotrelay.catalog import models
from shotrelay.catalog.models import Step
from shotrelay.text import printable


@dataclass(frozen=True)
class Problem:
    source: str
    step: Step
    reason: str
    site: str | None = None
    key: bytes | None = None
    volume: str | None = None
    plan_id: int | None = None
    blocking: bool = True
    mendable: bool = False
    campaign: str | None = None

    def __str__(self) -> str:
        subject = printable(self.key) if self.key is not None else self.volume
        return f"{subject}: {self.reason}" if subject else self.reason


def record(db: sa.Connection, found: Iterable[Problem]) -> None:
    rows = [asdict(problem) | {"reason": printable(problem.reason)} for problem in found]
    if rows:
        db.execute(sa.insert(models.Problem), rows)


def clear(db: sa.Connection, *which: sa.ColumnElement[bool]) -> None:
    db.execute(sa.delete(models.Problem).where(*which))


def clear_scan(db: sa.Connection, source: str, campaigns: Collection[str] | None = None) -> None:
    """Those of the whole source, and those in the campaigns (None: in any)."""
    table = models.Problem
    within = sa.true() if campaigns is None else table.campaign.in_(campaigns)
    clear(db, table.source == source, table.step == Step.SCAN, table.campaign.is_(None) | within)


def read(db: sa.Connection, *which: sa.ColumnElement[bool]) -> list[Problem]:
    table = models.Problem
    columns = (getattr(table, field.name) for field in fields(Problem))
    # A whole site's fault comes before the files that it may explain.
    order = (table.source, ~table.blocking, table.key.nulls_first(), table.id)
    return [Problem(*row) for row in db.execute(sa.select(*columns).where(*which).order_by(*order))]


def of_sources(db: sa.Connection, sources: Iterable[str]) -> list[Problem]:
    return read(db, models.Problem.source.in_(list(sources)))
