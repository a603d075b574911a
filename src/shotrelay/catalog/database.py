"""Connections to the catalog, its migrations, and helpers for locks and queries."""

import re
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from datetime import UTC, datetime
from importlib.resources import files
from typing import Any, TypeVar

import psycopg
import sqlalchemy as sa
from psycopg import sql
from psycopg.errors import DeadlockDetected, InvalidSchemaName, QueryCanceled, UndefinedTable
from psycopg.sql import Literal
from sqlalchemy.exc import DBAPIError

from shotrelay.cancel import Cancel
from shotrelay.catalog.models import SCHEMA
from shotrelay.catalog.problems.handles import handle_of
from shotrelay.codes import Code
from shotrelay.errors import ShotrelayError, TemporaryError, VersionError, fix_for_limit
from shotrelay.text import printable

T = TypeVar("T")
MIGRATIONS = files("shotrelay.sql") / "migrations"
# Read from the files' names, since importing Alembic would slow every task. Read at import, so
# that a running process keeps its own version when a newer shotrelay is installed over it.
_NEWEST = max(s.name[:4] for s in (MIGRATIONS / "versions").iterdir() if s.name[:4].isdigit())
_VERSIONS = f"{SCHEMA}.alembic_version"
_REFUSALS = re.compile("authentication failed|no password|does not exist|pg_hba|invalid ")
_DISK_FULL = re.compile("No space left|quota exceeded")
# Keepalives at both ends, or a machine that dies would hold its locks for hours.
_KEEPALIVES = {"keepalives_idle": 20, "keepalives_interval": 5, "keepalives_count": 6}
_OPTIONS: dict[str, Any] = {"connect_timeout": 15} | _KEEPALIVES
_LOCK_TRIES = 40
# A scan keeps its session, its transaction and its locks for as long as the source takes.
_NO_TIMEOUTS = """SELECT set_config(name, '0', false) FROM unnest(ARRAY[
    'idle_in_transaction_session_timeout', 'idle_session_timeout', 'lock_timeout',
    'statement_timeout', 'transaction_timeout']) AS name WHERE current_setting(name, true) <> '0'"""


class Catalog:
    def __init__(
        self,
        url: str,
        revive: Callable[[], None] | None = None,
        place: str = "its server",
        holder: str = "",
    ) -> None:
        """`revive` restarts a server that doesn't answer. `place` names its disk in messages.

        The problems that are recorded through it name `holder` as the run that found them.
        """
        self._place, self._holder = place, holder
        self._dsn = re.sub(r"^postgres(ql)?\+\w+", "postgresql", url)
        self._revive = revive
        self._has_sessions = False
        self._engine = sa.create_engine(
            "postgresql+psycopg://",
            creator=self._connect,
            pool_pre_ping=True,
            pool_size=12,
            max_overflow=20,
            hide_parameters=True,
        )

    def options(self) -> dict[str, Any]:
        """The connection's options for libpq. They may include the password."""
        try:
            return _OPTIONS | psycopg.conninfo.conninfo_to_dict(self._dsn)
        except psycopg.ProgrammingError:
            # psycopg's message would quote the URL, password and all.
            raise ShotrelayError("the catalog's URL is malformed: check its % escapes") from None

    def _connect(self) -> psycopg.Connection[Any]:
        dsn = psycopg.conninfo.make_conninfo("", **self.options())
        try:
            connection = psycopg.connect(dsn)
        except psycopg.OperationalError:
            if not self._revive:
                raise
            self._revive()
            connection = psycopg.connect(dsn)
        if not self._has_sessions:
            _refuse_shared_sessions(connection, dsn)
            self._has_sessions = True
        connection.execute(_NO_TIMEOUTS)
        # A generic plan can't see that one campaign holds ten files and another a million.
        settings = ["plan_cache_mode = force_custom_plan", "jit = off"]
        # Otherwise our schema would be the default one whenever the role has the same name.
        settings += ["search_path = public", *(f"tcp_{k} = {n}" for k, n in _KEEPALIVES.items())]
        settings.append(f"shotrelay.holder = {Literal(self._holder).as_string(connection)}")
        connection.execute("; ".join(f"SET {setting}" for setting in settings))
        connection.commit()
        return connection

    @contextmanager
    def connection(self) -> Iterator[sa.Connection]:
        """A private session. Its locks and temporary tables end when it closes."""
        with _explained(self._place), self._engine.connect() as db:
            try:
                yield db
            finally:
                db.invalidate()

    @contextmanager
    def transaction(self) -> Iterator[sa.Connection]:
        with _explained(self._place), self._engine.begin() as db:
            yield db

    @contextmanager
    def snapshot(self) -> Iterator[sa.Connection]:
        """A transaction in which all reads see the catalog as it was at one moment."""
        with _explained(self._place), self._engine.connect() as db:
            yield db.execution_options(isolation_level="REPEATABLE READ")

    @contextmanager
    def migrating(self) -> Iterator[sa.Connection]:
        """One transaction for a change of the schema. Processes that start meanwhile wait."""
        with self.connection() as db:
            lock(db, "migrate")
            yield db
            db.commit()

    def prepare(self) -> None:
        """Create the tables on first use. Every later transaction checks the catalog's version."""
        with self.transaction() as db:
            found = version(db)
        if found != newest_version():
            with self.migrating() as db:
                if version(db) is None:
                    migrate(db)
                _require_newest(version(db))
        # The event "begin" isn't enough: after it refuses a connection, it doesn't fire again.
        self._engine.dialect.do_begin = _hold_version  # type: ignore[method-assign]

    def close(self) -> None:
        self._engine.dispose()


def _refuse_shared_sessions(connection: psycopg.Connection[Any], dsn: str) -> None:
    """Locks and temporary tables last for a session, which a pooler may hand to other clients."""

    def server_of(client: psycopg.Connection[Any]) -> int:
        (pid,) = client.execute("SELECT pg_backend_pid()").fetchone() or (0,)
        client.commit()
        return int(pid)

    # A pooler makes up the number that it greets with.
    if (mine := server_of(connection)) == connection.info.backend_pid:
        return
    with psycopg.connect(dsn) as other:
        theirs = {server_of(other), server_of(other)}
    if len(theirs) > 1 or mine in theirs or server_of(connection) != mine:
        connection.close()
        raise ShotrelayError(
            "catalog: its URL leads to a pooler in transaction mode, such as PgBouncer, but "
            "shotrelay needs whole sessions: connect to PostgreSQL itself, or set "
            "pool_mode = session for this database",
            Code.CATALOG,
        )


@contextmanager
def _explained(place: str) -> Iterator[None]:
    try:
        yield
    except sa.exc.TimeoutError:
        reason = "catalog: all of this process's connections are busy: check PostgreSQL's load"
        raise TemporaryError(reason, Code.CATALOG) from None
    except (DBAPIError, psycopg.Error) as error:
        cause = error.orig if isinstance(error, DBAPIError) else error
        line = printable(str(cause).strip().partition("\n")[0])
        if isinstance(cause, psycopg.errors.InsufficientPrivilege):
            raise ShotrelayError(
                f"catalog: {line}: grant CREATE on the database", Code.CATALOG
            ) from None
        if not isinstance(cause, psycopg.OperationalError):
            raise
        full = _DISK_FULL.search(line) and f"free some space or inodes on the disk of {place}"
        if fix := full or fix_for_limit(line):
            raise TemporaryError(f"catalog: {line}: {fix}", Code.CATALOG) from None
        if _REFUSALS.search(line):
            raise ShotrelayError(
                f"catalog: {line}: check the catalog's URL", Code.CATALOG
            ) from None
        raise TemporaryError(f"catalog: {line}: check that PostgreSQL runs", Code.CATALOG) from None


def newest_version() -> str:
    return _NEWEST


def version(db: sa.Connection) -> str | None:
    table = sa.table("alembic_version", sa.column("version_num"), schema=SCHEMA)
    exists = "SELECT 1 FROM pg_tables WHERE schemaname = :schema AND tablename = :table"
    if not db.scalar(sa.text(exists), {"schema": SCHEMA, "table": table.name}):
        return None
    found: str | None = db.scalar(sa.select(table))
    return found


def refuse_newer(found: str | None) -> None:
    if found and found > newest_version():
        raise VersionError(
            f"the catalog has version {found}, and this shotrelay knows only {newest_version()}: "
            "install the newer shotrelay that wrote it, and restart"
        )


def _hold_version(dbapi_connection: Any) -> None:
    """Checks the version as a transaction begins, and makes an upgrade wait until it ends."""
    # The lock comes first, so that a snapshot is taken after an upgrade that it waited for.
    script = f"LOCK {_VERSIONS} IN ACCESS SHARE MODE; SELECT version_num FROM {_VERSIONS}"
    with dbapi_connection.cursor() as cursor:
        try:
            cursor.execute(script, prepare=False).nextset()
            (found,) = cursor.fetchone() or (None,)
        except (UndefinedTable, InvalidSchemaName):
            found = None
    _require_newest(found)


def _require_newest(found: str | None) -> None:
    refuse_newer(found)
    if found is None:
        raise TemporaryError(
            "the catalog's tables are missing: run `shotrelay catalog restore`", Code.CATALOG
        )
    if found != newest_version():
        raise VersionError(
            f"the catalog has version {found}, and this shotrelay needs {newest_version()}: "
            "run `shotrelay catalog upgrade`"
        )


def _tables(db: sa.Connection) -> str:
    query = "SELECT format('%I.%I', schemaname, tablename) FROM pg_tables WHERE schemaname = :name"
    return ", ".join(sorted(db.scalars(sa.text(query), {"name": SCHEMA})))


def lock_tables(db: sa.Connection, cancel: Cancel) -> None:
    """Locks all tables until the transaction ends. Work that is running always goes first."""
    if not (tables := _tables(db)):
        return
    for _ in range(_LOCK_TRIES):
        try:
            with db.begin_nested():
                # Less than one second, after which PostgreSQL would cancel one side of a deadlock.
                db.execute(sa.text("SET LOCAL statement_timeout = '700ms'"))
                db.execute(sa.text(f"LOCK TABLE {tables}"))
                db.execute(sa.text("SET LOCAL statement_timeout = 0"))
            return
        except DBAPIError as error:
            if not isinstance(error.orig, QueryCanceled | DeadlockDetected):
                raise
        cancel.sleep(1)
    raise ShotrelayError(
        "the catalog is busy, so nothing was changed: "
        "wait until the running scans, plans and backups have finished, and try again"
    )


def analyze(db: sa.Connection) -> None:
    """Updates the statistics after a large insert, without waiting for autovacuum."""
    db.execute(sa.text(f"ANALYZE {_tables(db)}"))


def analyze_if_grown(db: sa.Connection, table: sa.FromClause, added: int) -> None:
    """Updates the table's statistics if it has grown by more than 10%."""
    assert isinstance(table, sa.Table)
    size = "SELECT reltuples FROM pg_class WHERE oid = CAST(:table AS regclass)"
    if added and added > db.execute(sa.text(size), {"table": table.fullname}).scalar_one() / 10:
        db.execute(sa.text(f"ANALYZE {table.fullname}"))


def migrate(db: sa.Connection, to: str = "head") -> None:
    import alembic.command
    import alembic.config

    if not sa.inspect(db).has_schema(SCHEMA):
        db.execute(sa.schema.CreateSchema(SCHEMA))
    config = alembic.config.Config(attributes={"connection": db, "handle_of": handle_of})
    config.set_main_option("script_location", str(MIGRATIONS).replace("%", "%%"))
    alembic.command.upgrade(config, to)


def lock_number(name: str) -> int:
    # The high half keeps these apart from the locks of an Airflow in the same database.
    return 0x53524C59 << 32 | zlib.crc32(name.encode())


def lock(db: sa.Connection, name: str) -> None:
    """Wait for a named lock, which is held until the transaction ends."""
    db.execute(sa.select(sa.func.pg_advisory_xact_lock(lock_number(name))))


def try_lock(db: sa.Connection, name: str, *, past_commits: bool = False) -> bool:
    """Try a named lock. It lasts for the transaction or, with `past_commits`, the connection."""
    take = sa.func.pg_try_advisory_lock if past_commits else sa.func.pg_try_advisory_xact_lock
    return bool(db.scalar(sa.select(take(lock_number(name)))))


@contextmanager
def holding(catalog: Catalog, *names: str) -> Iterator[None]:
    """Shares these locks, until the block ends or the process dies."""
    with catalog.connection() as db:
        db.execute(sa.select(*(sa.func.pg_advisory_lock_shared(lock_number(n)) for n in names)))
        db.commit()
        yield


def is_held(db: sa.Connection, name: str) -> bool:
    """It only looks, so it keeps nobody from taking the lock."""
    query = """SELECT EXISTS (
        SELECT FROM pg_locks JOIN pg_database ON pg_database.oid = database
        WHERE locktype = 'advisory' AND granted AND datname = current_database()
            AND (classid::bigint << 32 | objid::bigint) = :number)"""
    return bool(db.scalar(sa.text(query), {"number": lock_number(name)}))


class _Numbers(sa.types.UserDefinedType[str]):
    cache_ok = render_bind_cast = True

    def get_col_spec(self, **_: object) -> str:
        return "BIGINT[]"


def number_array(values: Iterable[int]) -> sa.ColumnElement[Any]:
    """As text, since the driver takes ten times as long for a list."""
    return sa.literal(f"{{{','.join(map(str, values))}}}", _Numbers())


def any_of(ids: Iterable[int]) -> sa.ColumnElement[Any]:
    """For `column == any_of(ids)`: one parameter, however many there are."""
    return sa.any_(number_array(ids))


def byte_array(values: Iterable[bytes]) -> sa.ColumnElement[Any]:
    return sa.literal(list(values), sa.ARRAY(sa.LargeBinary))


def any_key(keys: Iterable[bytes]) -> sa.ColumnElement[Any]:
    """Like `any_of`, for keys and paths."""
    return sa.any_(byte_array(keys))


def records(
    db: sa.Connection, kind: Callable[..., T], query: sa.Executable, **values: object
) -> list[T]:
    """Each row as a `kind`, whose fields are in the order of the query's columns."""
    return [kind(*row) for row in db.execute(query, values).all()]


def copy_rows(
    db: sa.Connection, table: sa.FromClause, types: dict[str, str], rows: Iterable[Sequence[Any]]
) -> int:
    """Insert with binary COPY, and return the number of rows.

    `types` lists the columns in order.
    """
    assert isinstance(table, sa.Table)
    name = sql.Identifier(*filter(None, (table.schema, table.name)))
    columns = sql.SQL(", ").join(map(sql.Identifier, types))
    statement = sql.SQL("COPY {} ({}) FROM STDIN (FORMAT BINARY)").format(name, columns)
    if not db.in_transaction():
        db.begin()
    with db.connection.cursor() as cursor:  # type: ignore[attr-defined]
        with cursor.copy(statement) as copy:
            copy.set_types(list(types.values()))
            for row in rows:
                copy.write_row(row)
        return int(cursor.rowcount)


def now(db: sa.Connection) -> datetime:
    """The time by the catalog's clock, which is the same for all its users."""
    moment: datetime = db.execute(sa.select(sa.func.clock_timestamp())).scalar_one()
    return moment.astimezone(UTC)


@contextmanager
def time_limit(db: sa.Connection, seconds: float) -> Iterator[sa.Connection]:
    """Limit the time of each statement in the transaction, including its waits for locks."""
    db.execute(sa.select(sa.func.set_config("statement_timeout", f"{seconds}s", True)))
    try:
        yield db
    except DBAPIError as error:
        if not isinstance(error.orig, QueryCanceled):
            raise
        raise TemporaryError(
            f"the catalog was busy for {seconds:g} s, as it can be while a large plan is made: "
            "nothing was changed, so try again in a moment"
        ) from None
