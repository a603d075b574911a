"""Who did what."""

import enum
from collections.abc import Collection
from datetime import datetime
from typing import NamedTuple

import sqlalchemy as sa

from shotrelay.catalog.database import records
from shotrelay.catalog.models import upkeep
from shotrelay.text import printable


class Action(enum.StrEnum):
    PAUSE = enum.auto()
    RESUME = enum.auto()
    BACKFILL = enum.auto()
    APPROVE = enum.auto()
    REJECT = enum.auto()
    PRIORITIZE = enum.auto()
    DROP = enum.auto()
    STOP = enum.auto()
    ACCEPT = enum.auto()
    ACKNOWLEDGE = enum.auto()
    WITHDRAW = enum.auto()
    EVICT = enum.auto()
    MOVE = enum.auto()
    PRUNE = enum.auto()
    RESTORE = enum.auto()
    RENAME = enum.auto()
    RETIRE = enum.auto()


class Event(NamedTuple):
    at: datetime
    by: str
    action: str
    source: str | None
    subject: str

    def as_json(self) -> dict[str, object]:
        return self._asdict() | {"at": self.at.isoformat()}


def record(
    db: sa.Connection, person: str, action: Action, source: str | None, subject: str
) -> None:
    """Call it in the transaction that makes the change."""
    said = {"person": printable(person), "action": str(action), "subject": printable(subject)}
    db.execute(sa.insert(upkeep.Event).values(at=sa.func.clock_timestamp(), source=source, **said))


def read(
    db: sa.Connection,
    since: datetime | None = None,
    until: datetime | None = None,
    sources: Collection[str] | None = None,
) -> list[Event]:
    """The oldest comes first. Events about a site belong to every source."""
    table = upkeep.Event
    query = sa.select(table.at, table.person, table.action, table.source, table.subject)
    if since:
        query = query.where(table.at >= since)
    if until:
        query = query.where(table.at < until)
    if sources is not None:
        query = query.where(table.source.is_(None) | table.source.in_(list(sources)))
    return [Event(*row) for row in db.execute(query.order_by(table.id))]


def newest(db: sa.Connection, sources: Collection[str], most: int, skip: int) -> list[Event]:
    table = upkeep.Event
    query = sa.select(table.at, table.person, table.action, table.source, table.subject)
    query = query.where(table.source.is_(None) | table.source.in_(list(sources)))
    return records(db, Event, query.order_by(table.id.desc()).limit(most).offset(skip))
