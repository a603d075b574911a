"""One node at a time writes a source into a store on S3, which has no locks."""

from dataclasses import dataclass
from datetime import timedelta

import sqlalchemy as sa
from sqlalchemy.dialects.postgresql import insert

from shotrelay.catalog.models.nodes import StoreLock

TERM = timedelta(seconds=60)
"""Longer than the 30 s for which an agent keeps working after it loses its caller."""


@dataclass(frozen=True)
class LockRequest:
    site: str
    subject: str
    holder: str


def take(db: sa.Connection, request: LockRequest) -> bool:
    """Take or renew the lock. Returns False if somebody else has it."""
    now = sa.func.clock_timestamp()
    mine = {"holder": request.holder, "until": now + TERM}
    new = insert(StoreLock).values(site=request.site, subject=request.subject, **mine)
    free = sa.or_(StoreLock.holder == request.holder, StoreLock.until <= now)
    taken = new.on_conflict_do_update("turn_pk", set_=mine, where=free)
    return db.scalar(taken.returning(StoreLock.holder)) is not None


def give_back(db: sa.Connection, request: LockRequest) -> None:
    db.execute(sa.delete(StoreLock).filter_by(**vars(request)))
