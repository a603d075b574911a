"""Connections to the catalog, and its migrations."""

import re
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from importlib.resources import files
from typing import Any, TypeVar

import psycopg
import sqlalchemy as sa
from psycopg import sql
from sqlalchemy.exc import DBAPIError

from shotrelay.catalog.handles import handle_of
from shotrelay.catalog.models import SCHEMA
from shotrelay.errors import PassingError, ShotrelayError
from shotrelay.text import printable

T = TypeVar("T")
MIGRATIONS = files("shotrelay.sql") / "migrations"
_REFUSALS = re.compile("authentication failed|no password|does not exist|pg_hba|invalid ")


class Catalog:
    def __init__(self, url: str, revive: Callable[[], None] | None = None) -> None:
        """`revive` is called when the server doesn't answer."""
        self._dsn = re.sub(r"^postgres(ql)?\+\w+", "postgresql", url)
        self._revive = revive
        self._engine = sa.create_engine(
            "postgresql+psycopg://",
            creator=self._connect,
            pool_pre_ping=True,
            pool_size=4,
            max_overflow=28,
            hide_parameters=True,
        )

    def _connect(self) -> psycopg.Connection[Any]:
        try:
            options = {"connect_timeout": 15} | psycopg.conninfo.conninfo_to_dict(self._dsn)
        except psycopg.ProgrammingError:
            # psycopg's message would quote the URL, password and all.
            raise ShotrelayError("the catalog's URL is malformed: check its escapes") from None
        dsn = psycopg.conninfo.make_conninfo("", **options)
        try:
            connection = psycopg.connect(dsn)
        except psycopg.OperationalError:
            if not self._revive:
                raise
            self._revive()
            connection = psycopg.connect(dsn)
        # A generic plan can't see that one campaign holds ten files and another a million.
        connection.execute("SET plan_cache_mode = force_custom_plan; SET jit = off")
        # Or the schema would be the default one just when the role has its name.
        connection.execute("SET search_path = public")
        connection.commit()
        return connection

    @contextmanager
    def connection(self) -> Iterator[sa.Connection]:
        """A session of the caller's own, whose locks and temporary tables end with it."""
        with _explained(), self._engine.connect() as db:
            try:
                yield db
            finally:
                db.invalidate()

    @contextmanager
    def transaction(self) -> Iterator[sa.Connection]:
        with _explained(), self._engine.begin() as db:
            yield db

    @contextmanager
    def snapshot(self) -> Iterator[sa.Connection]:
        """Reads that all see the same moment."""
        with _explained(), self._engine.connect() as db:
            yield db.execution_options(isolation_level="REPEATABLE READ")

    def prepare(self) -> None:
        """Make the tables on first use, and refuse a catalog of another version."""
        with self.transaction() as db:
            if _version(db) == newest_version():
                return
            lock(db, "migrate")
            found = _version(db)
            if found is None:
                migrate(db)
            elif found != newest_version():
                raise ShotrelayError(
                    f"the catalog has version {found}, and this shotrelay needs "
                    f"{newest_version()}: install the shotrelay that last wrote it"
                )

    def close(self) -> None:
        self._engine.dispose()


@contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except (DBAPIError, psycopg.Error) as error:
        cause = error.orig if isinstance(error, DBAPIError) else error
        line = printable(str(cause).strip().partition("\n")[0])
        if isinstance(cause, psycopg.errors.InsufficientPrivilege):
            raise ShotrelayError(f"catalog: {line}: grant CREATE on the database") from None
        if not isinstance(cause, psycopg.OperationalError):
            raise
        if _REFUSALS.search(line):
            raise ShotrelayError(f"catalog: {line}: check the catalog's URL") from None
        raise PassingError(f"catalog: {line}: check that PostgreSQL runs") from None


def newest_version() -> str:
    # From the files' names, since importing Alembic would slow every task.
    scripts = (MIGRATIONS / "versions").iterdir()
    return max(script.name[:4] for script in scripts if script.name[:4].isdigit())


def _version(db: sa.Connection) -> str | None:
    table = sa.table("alembic_version", sa.column("version_num"), schema=SCHEMA)
    exists = "SELECT 1 FROM pg_tables WHERE schemaname = :schema AND tablename = :table"
    if not db.scalar(sa.text(exists), {"schema": SCHEMA, "table": table.name}):
        return None
    version: str | None = db.scalar(sa.select(table))
    return version


def migrate(db: sa.Connection) -> None:
    import alembic.command
    import alembic.config

    if not sa.inspect(db).has_schema(SCHEMA):
        db.execute(sa.schema.CreateSchema(SCHEMA))
    config = alembic.config.Config(attributes={"connection": db, "handle_of": handle_of})
    config.set_main_option("script_location", str(MIGRATIONS).replace("%", "%%"))
    alembic.command.upgrade(config, "head")


def lock_number(name: str) -> int:
    # The high half keeps these apart from the locks of an Airflow in the same database.
    return 0x53524C59 << 32 | zlib.crc32(name.encode())


def lock(db: sa.Connection, name: str) -> None:
    """Held until the transaction ends."""
    db.execute(sa.select(sa.func.pg_advisory_xact_lock(lock_number(name))))


def any_of(ids: Iterable[int]) -> sa.ColumnElement[Any]:
    """For `column == any_of(ids)`: one parameter, however many there are."""
    return sa.any_(sa.literal(list(ids), sa.ARRAY(sa.BigInteger)))


def records(db: sa.Connection, kind: Callable[..., T], query: sa.Executable) -> list[T]:
    """Each row as a `kind`, whose fields are in the order of the query's columns."""
    return [kind(*row) for row in db.execute(query)]


def copy_rows(
    db: sa.Connection, table: sa.FromClause, types: dict[str, str], rows: Iterable[Sequence[Any]]
) -> None:
    """Binary COPY. `types` gives each column's PostgreSQL type, in the order of the rows."""
    assert isinstance(table, sa.Table)
    name = sql.Identifier(*filter(None, (table.schema, table.name)))
    columns = sql.SQL(", ").join(map(sql.Identifier, types))
    statement = sql.SQL("COPY {} ({}) FROM STDIN (FORMAT BINARY)").format(name, columns)
    if not db.in_transaction():
        db.begin()
    with db.connection.cursor() as cursor, cursor.copy(statement) as copy:  # type: ignore[attr-defined]
        copy.set_types(list(types.values()))
        for row in rows:
            copy.write_row(row)
