"""One node at a time writes a source into a store on S3, which has no locks."""

from dataclasses import dataclass
from datetime import timedelta

import sqlalchemy as sa
from sqlalchemy.dialects.postgresql import insert

from shotrelay.catalog.models.nodes import StoreLock

TERM = timedelta(seconds=60)
"""Longer than the 30 s for which an agent keeps working after it loses its caller."""


@dataclass(frozen=True)
class Ticket:
    site: str
    subject: str
    holder: str


def take(db: sa.Connection, ticket: Ticket) -> bool:
    """Take or renew the lock. Returns False if somebody else has it."""
    now = sa.func.clock_timestamp()
    mine = {"holder": ticket.holder, "until": now + TERM}
    new = insert(StoreLock).values(site=ticket.site, subject=ticket.subject, **mine)
    free = sa.or_(StoreLock.holder == ticket.holder, StoreLock.until <= now)
    taken = new.on_conflict_do_update("turn_pk", set_=mine, where=free)
    return db.scalar(taken.returning(StoreLock.holder)) is not None


def give_back(db: sa.Connection, ticket: Ticket) -> None:
    db.execute(sa.delete(StoreLock).filter_by(**vars(ticket)))
