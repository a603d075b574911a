"""Pools sessions as PgBouncer does, since a new backend must first fill its caches."""

import functools
from collections import defaultdict
from contextlib import closing, contextmanager
from unittest import mock

import psycopg


class _Sessions:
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
def pooled_sessions():
    with closing(_Sessions()) as sessions, mock.patch.object(psycopg, "connect", sessions.connect):
        yield
