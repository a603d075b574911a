"""Dumps the catalog's schema with pg_dump, and loads it again."""

import os
import re
import shutil
import subprocess
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import psycopg
import sqlalchemy as sa

from shotrelay import programs
from shotrelay.cancel import POLL_SECONDS, Cancel
from shotrelay.catalog import models
from shotrelay.catalog.database import Catalog, version
from shotrelay.catalog.delivery import replicas
from shotrelay.catalog.models import SCHEMA
from shotrelay.catalog.sites import ownership
from shotrelay.errors import ShotrelayError, TemporaryError, fix_for_limit
from shotrelay.text import printable

_COPY = re.compile(rb"COPY .* FROM stdin;\n")
# Lines that only psql or a newer server understands.
_NOT_FOR_US = (b"\\restrict ", b"\\unrestrict ", b"SET transaction_timeout ")
_CHUNK = 1 << 20


def dump(catalog: Catalog, into: Path, pg_dump: str | None, cancel: Cancel) -> None:
    """Write a consistent dump, without blocking other work."""
    with catalog.transaction() as db:
        info = _driver(db).info
        reached = {name: getattr(info, name) for name in ("host", "port", "user", "dbname")}
        encrypted, password = _driver(db).pgconn.ssl_in_use, info.password
    options = {name: value for name, value in catalog.options().items() if "password" not in name}
    if options.get("hostaddr"):
        options["hostaddr"] = None  # It may list the addresses of other hosts.
    # The bundled pg_dump has no TLS, and would fall back to an unencrypted connection.
    program = pg_dump or (shutil.which("pg_dump") if encrypted else programs.postgres("pg_dump"))
    if not program:
        raise ShotrelayError(
            "the catalog is reached over TLS, which the bundled pg_dump lacks: "
            "install PostgreSQL's client, or set backup.pg_dump"
        )
    argv = [program, "--format=custom", f"--schema={SCHEMA}", "--no-password"]
    argv += ["--file", into, "--dbname", psycopg.conninfo.make_conninfo("", **(options | reached))]
    env = os.environ | ({"PGPASSWORD": password} if password else {})
    with _running(argv, stdout=subprocess.DEVNULL, env=env) as (process, first_error):
        while process.poll() is None:
            cancel.check()
            with suppress(subprocess.TimeoutExpired):
                process.wait(POLL_SECONDS)
        if process.returncode:
            why = first_error()
            if "version mismatch" in why:
                raise ShotrelayError(
                    f"{why}: set backup.pg_dump to a pg_dump that is at least as new as the server"
                )
            raise TemporaryError(f"the backup failed: {why}: fix that, and try again")


def has_content(db: sa.Connection) -> bool:
    """Whether the catalog has any files or backfills."""
    if version(db) is None:
        return False
    backfills = sa.select(models.Rule.id).where(~models.Rule.configured)
    return any(db.scalar(query.limit(1)) for query in (sa.select(models.Revision.id), backfills))


def load(db: sa.Connection, archive: Path, pg_dump: str | None) -> None:
    """Replace the schema, in the caller's transaction.

    pg_restore only unpacks. The statements go over our own connection, so they work with TLS and
    with a server that is older than pg_restore.
    """
    beside = pg_dump and shutil.which("pg_restore", path=os.path.dirname(pg_dump) or None)
    argv = [beside or programs.postgres("pg_restore"), "--no-owner", "--no-privileges", "--file=-"]
    db.execute(sa.schema.DropSchema(SCHEMA, cascade=True, if_exists=True))
    db.execute(sa.schema.CreateSchema(SCHEMA))
    # With --schema, nothing outside ours is touched, whatever else the archive has.
    argv += [f"--schema={SCHEMA}", "--", archive]
    with _running(argv, stdout=subprocess.PIPE) as (process, first_error):
        assert process.stdout
        complete = _execute(_driver(db), iter(process.stdout))
        if process.wait() or not complete:
            raise ShotrelayError(
                f"{archive} is not a complete backup ({first_error()}): choose another"
            )
    db.execute(sa.text("SET search_path = public"))
    if version(db) is None:
        raise ShotrelayError(
            f"{archive} holds no catalog: choose a file that `shotrelay catalog backup` wrote"
        )


def distrust_sites(db: sa.Connection) -> None:
    """After a restore, cancel the unfinished volumes and count no store until it is checked."""
    replicas.cancel_volumes(db, "the catalog was restored from a backup", sa.true())
    reason = (
        "the store hasn't been checked since the catalog was restored: "
        "run `shotrelay catalog rebuild` or `shotrelay sync`"
    )
    ownership.mark_all_away(db, reason)


def _execute(connection: psycopg.Connection[Any], script: Iterator[bytes]) -> bool:
    """Run the script. Returns False if it ends in the middle of a table."""
    statements: list[bytes] = []
    for line in script:
        if not _COPY.fullmatch(line):
            statements += [] if line.startswith(_NOT_FOR_US) else [line]
            continue
        connection.execute(b"".join(statements))
        statements.clear()
        try:
            with connection.cursor() as cursor, cursor.copy(line) as copy:
                for chunk in _rows(script):
                    copy.write(chunk)
        except (EOFError, psycopg.DataError):
            for _ in script:
                pass  # At the end, pg_restore says what is wrong.
            return False
    connection.execute(b"".join(statements))
    return True


def _rows(script: Iterator[bytes]) -> Iterator[bytes]:
    chunk = bytearray()
    for line in script:
        if line == b"\\.\n":
            yield bytes(chunk)
            return
        chunk += line
        if len(chunk) > _CHUNK:
            yield bytes(chunk)
            chunk.clear()
    raise EOFError


def _driver(db: sa.Connection) -> psycopg.Connection[Any]:
    connection = db.connection.driver_connection
    assert isinstance(connection, psycopg.Connection)
    return connection


@contextmanager
def _running(
    argv: Sequence[str | Path], **options: Any
) -> Iterator[tuple["subprocess.Popen[bytes]", Callable[[], str]]]:
    """Run a program. Yields the process, and a function that returns its first error line."""
    with tempfile.TemporaryFile() as errors:

        def first_error() -> str:
            errors.seek(0)
            return printable(errors.readline().strip()) or f"status {process.returncode}"

        try:
            process = subprocess.Popen(argv, stdin=subprocess.DEVNULL, stderr=errors, **options)
        except OSError as error:
            fix = fix_for_limit(error) or "check backup.pg_dump"
            raise ShotrelayError(f"can't run {argv[0]}: {error.strerror}: {fix}") from None
        with process:
            try:
                yield process, first_error
            finally:
                process.kill()
