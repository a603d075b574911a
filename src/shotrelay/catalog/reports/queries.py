"""Runs a person's own SQL, which can only read."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import psycopg
import sqlalchemy as sa
from psycopg.rows import dict_row

from shotrelay.catalog.models import SCHEMA
from shotrelay.errors import UsageError
from shotrelay.text import printable

VIEWS = f"""
    SELECT relname::text AS view, obj_description(oid, 'pg_class') AS description FROM pg_class
    WHERE relkind = 'v' AND relnamespace = '{SCHEMA}'::regnamespace ORDER BY 1
"""


@contextmanager
def rows_of(db: sa.Connection, query: str) -> Iterator[tuple[list[str], Iterator[dict[str, Any]]]]:
    """The names of the columns, and the rows. A cursor takes one query, and nothing that writes."""
    db.execute(sa.text(f"SET TRANSACTION READ ONLY; SET LOCAL search_path = {SCHEMA}"))
    try:
        with db.connection.cursor("asked", row_factory=dict_row) as cursor:  # type: ignore[attr-defined]
            cursor.execute(query.strip().removesuffix(";"))
            names = [column.name for column in cursor.description]
            if len(set(names)) < len(names):
                raise UsageError("two columns have the same name: rename one with AS")
            yield names, iter(cursor)
    except psycopg.OperationalError:
        raise
    except (psycopg.Error, UnicodeEncodeError) as error:
        cause = printable(str(error).partition("\n")[0])
        raise UsageError(
            f"{cause}. Write one SELECT; `shotrelay catalog sql` alone lists the views"
        ) from None
