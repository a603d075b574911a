"""All the problems of a choice, in constant memory."""

from collections.abc import Iterator

import sqlalchemy as sa

from shotrelay.catalog import models
from shotrelay.catalog.database import Catalog, any_of
from shotrelay.catalog.problems import problems
from shotrelay.catalog.problems.problems import Problem

_BATCH = 2000


def every(catalog: Catalog, which: sa.ColumnElement[bool]) -> Iterator[Problem]:
    """No connection is held between batches, since the reader may be slow, or leave."""
    number, last = models.Problem.id, 0
    while True:
        with catalog.snapshot() as db:
            query = sa.select(number).where(which, number > last).order_by(number)
            ids = db.scalars(query.limit(_BATCH)).all()
            batch = problems.read(db, number == any_of(ids))
        if not ids:
            return
        yield from batch
        last = ids[-1]
