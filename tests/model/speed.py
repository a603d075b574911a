"""Thousands of commands run in one process, and share the work of starting up."""

import functools
import gc
from collections import defaultdict
from contextlib import contextmanager
from unittest import mock

import psycopg
import sqlalchemy as sa
import typer.main


class _CompiledSql(dict):
    """SQLAlchemy's keys begin with the engine's dialect, and each command makes a new engine."""

    def get(self, key):
        return super().get(key[1:])

    def __setitem__(self, key, compiled):
        super().__setitem__(key[1:], compiled)


_COMPILED = {"compiled_cache": _CompiledSql()}


class _Sessions:
    """Pools sessions as PgBouncer does, since a new backend must first fill its caches."""

    def __init__(self):
        self._idle = defaultdict(list)

    def connect(self, dsn, **options):
        try:
            session = self._idle[dsn].pop()
        except IndexError:
            session = psycopg.Connection.connect(dsn).pgconn
        connection = psycopg.Connection(session)
        connection.autocommit = options.get("autocommit", False)
        connection.close = functools.partial(self._release, connection, dsn)
        return connection

    def _release(self, connection, dsn):
        if not connection.closed:
            session, connection.pgconn = connection.pgconn, psycopg.pq.PGconn.connect(b"closed")
            session.exec_(b"ROLLBACK")
            if session.exec_(b"DISCARD ALL").status == psycopg.pq.ExecStatus.COMMAND_OK:
                self._idle[dsn].append(session)

    def close(self):
        for sessions in self._idle.values():
            for session in sessions:
                session.finish()


@contextmanager
def quick_commands():
    sessions, thresholds = _Sessions(), gc.get_threshold()
    create_engine = functools.partial(sa.create_engine, execution_options=_COMPILED)
    gc.set_threshold(50_000)
    try:
        with (
            mock.patch.object(sa, "create_engine", create_engine),
            mock.patch.object(psycopg, "connect", sessions.connect),
            mock.patch.object(typer.main, "get_command", functools.cache(typer.main.get_command)),
        ):
            yield
    finally:
        gc.set_threshold(*thresholds)
        sessions.close()
