"""The PostgreSQL server that tests share. A test that kills a server starts one of its own."""

import functools
import uuid
from contextlib import closing, contextmanager

import psycopg

from shotrelay.catalog import Catalog
from shotrelay.embedded.postgres import Postgres

# Its data is thrown away, and autovacuum would visit each of its many databases every minute.
_TURNED_OFF = ("fsync", "full_page_writes", "autovacuum")


class SharedPostgres(Postgres):
    def __enter__(self):
        super().__enter__()
        self._execute(*(f"ALTER SYSTEM SET {name} = off" for name in _TURNED_OFF))
        self._execute("SELECT pg_reload_conf()")
        return self

    def empty_database(self):
        """Its URL. The first command makes the tables."""
        return self.url(self._copy("template1"))

    def new_catalog(self):
        """The URL of a database with the tables made, which is quicker than migrating it."""
        name = self._copy(self._migrated)
        # Stores tell catalogs apart by this.
        self._execute(f"UPDATE shotrelay.identity SET id = '{uuid.uuid4().hex}'", database=name)
        return self.url(name)

    @contextmanager
    def dropping(self, url):
        yield url
        name = psycopg.conninfo.conninfo_to_dict(url)["dbname"]
        self._execute(f"DROP DATABASE {name} WITH (FORCE)")

    @functools.cached_property
    def _migrated(self):
        name = self._copy("template1")
        with closing(Catalog(self.url(name))) as catalog:
            catalog.prepare()
        return name

    def _copy(self, template):
        name = f"test_{uuid.uuid4().hex}"
        self._execute(f"CREATE DATABASE {name} TEMPLATE {template}")
        return name

    def _execute(self, *statements, database="postgres"):
        with psycopg.connect(self.url(database), autocommit=True) as db:
            for statement in statements:
                db.execute(statement)
