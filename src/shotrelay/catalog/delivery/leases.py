"""One holder at a time works on a replica. The lease's number rises with each holder."""

from dataclasses import dataclass
from datetime import timedelta

import sqlalchemy as sa

from shotrelay.catalog.models import Replica, State
from shotrelay.errors import FencedError

TERM = timedelta(seconds=10)


@dataclass
class Lease:
    replica_id: int
    number: int
    arrived: int = 0
    """The bytes that its transfer has brought. Each renewal records them."""


def take(db: sa.Connection, replica_id: int, holder: str) -> Lease | None:
    """Takes the replica's lease. Returns None while somebody else holds it."""
    now = sa.func.clock_timestamp()
    number = db.scalar(
        sa.update(Replica)
        .where(Replica.id == replica_id)
        .where(sa.or_(Replica.lease_until.is_(None), Replica.lease_until <= now))
        .values(lease=Replica.lease + 1, lease_until=now + TERM)
        # A finished replica keeps the name of the holder that delivered it.
        .values(holder=sa.case((Replica.finished_at.is_(None), holder), else_=Replica.holder))
        .returning(Replica.lease)
    )
    return None if number is None else Lease(replica_id, number)


def renew(db: sa.Connection, lease: Lease) -> None:
    arrived = sa.func.greatest(Replica.arrived_bytes, lease.arrived)
    update(db, lease, lease_until=sa.func.clock_timestamp() + TERM, arrived_bytes=arrived)


def give_back(db: sa.Connection, lease: Lease) -> None:
    # Ending a replica raises the number by one, and release should not wait for the term then.
    ended = (Replica.lease == lease.number + 1) & Replica.state.in_([State.FAILED, State.CANCELLED])
    mine = (Replica.id == lease.replica_id, (Replica.lease == lease.number) | ended)
    db.execute(sa.update(Replica).where(*mine).values(lease_until=sa.func.clock_timestamp()))


def update(db: sa.Connection, lease: Lease, **values: object) -> None:
    """Changes the replica. Raises FencedError if the lease has been taken over."""
    held = (Replica.id == lease.replica_id, Replica.lease == lease.number)
    if not db.execute(sa.update(Replica).where(*held).values(values)).rowcount:
        raise FencedError(
            "this delivery was cancelled, or another run has taken it over: "
            "the next sync brings whatever is still missing"
        )
