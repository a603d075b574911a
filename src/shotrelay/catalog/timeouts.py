"""Limits on the catalog's time, for callers who keep a person waiting."""

from collections.abc import Iterator
from contextlib import contextmanager

import psycopg
import sqlalchemy as sa
from sqlalchemy.exc import DBAPIError

from shotrelay.errors import TemporaryError


@contextmanager
def limited(db: sa.Connection, seconds: float) -> Iterator[sa.Connection]:
    """Limit the time of each statement in the transaction, including its waits for locks."""
    db.execute(sa.select(sa.func.set_config("statement_timeout", f"{seconds}s", True)))
    try:
        yield db
    except DBAPIError as error:
        if not isinstance(error.orig, psycopg.errors.QueryCanceled):
            raise
        raise TemporaryError(
            f"the catalog was busy for {seconds:g} s, as it can be while a large plan is made: "
            "nothing was changed, so try again in a moment"
        ) from None
