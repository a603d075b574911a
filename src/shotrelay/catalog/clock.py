"""The catalog's clock, on which all its users agree."""

from datetime import UTC, datetime

import sqlalchemy as sa


def now(db: sa.Connection) -> datetime:
    moment: datetime = db.execute(sa.select(sa.func.clock_timestamp())).scalar_one()
    return moment.astimezone(UTC)
