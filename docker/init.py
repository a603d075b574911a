"""Makes or upgrades the two databases, before any of Airflow's services starts."""

import os
import subprocess
import sys
import tempfile

import psycopg
from psycopg import sql

from shotrelay.config import Config
from shotrelay.errors import ShotrelayError
from shotrelay.provider.configuration import load

_PASSWORDS = {"airflow": "AIRFLOW_DB_PASSWORD", "shotrelay": "CATALOG_PASSWORD"}


def main() -> None:
    check_backups(load())
    with connect() as db:
        for name, variable in _PASSWORDS.items():
            if not (os.environ[variable].isascii() and os.environ[variable].isalnum()):
                raise ShotrelayError(
                    f"SHOTRELAY_{variable} goes into a URL: give it only letters and digits"
                )
            make_database(db, name, os.environ[variable])
    subprocess.run(["shotrelay", "catalog", "upgrade"], check=True)
    subprocess.run(["airflow", "db", "migrate"], check=True)


def check_backups(config: Config) -> None:
    """Checks the directory now, so that the first nightly backup doesn't fail."""
    folder = config.backup.folder(config.state_dir)
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise ShotrelayError(
            f"can't write backups into {folder}: {error.strerror}: "
            'set backup.directory to "/backups"'
        ) from None


def connect() -> psycopg.Connection:
    """Connects as the superuser, with libpq's PG* variables."""
    try:
        return psycopg.connect(autocommit=True)
    except psycopg.OperationalError as error:
        if "authentication failed" in str(error):
            raise ShotrelayError(
                "PostgreSQL refuses SHOTRELAY_POSTGRES_PASSWORD: "
                "restore the .env that was in use when its volume was created"
            ) from None
        raise ShotrelayError(str(error).partition("\n")[0]) from None


def make_database(db: psycopg.Connection, name: str, password: str) -> None:
    """Creates the database, and a role of the same name. No other role may connect to it."""

    def execute(statement: str) -> None:
        db.execute(sql.SQL(statement).format(name=sql.Identifier(name)))

    if not db.execute("SELECT FROM pg_roles WHERE rolname = %s", [name]).rowcount:
        execute("CREATE ROLE {name} LOGIN")
    # libpq sends only a hash, so the password can't reach the server's log.
    db.pgconn.change_password(name.encode(), password.encode())
    if not db.execute("SELECT FROM pg_database WHERE datname = %s", [name]).rowcount:
        execute("CREATE DATABASE {name} OWNER {name}")
    execute("REVOKE ALL ON DATABASE {name} FROM PUBLIC")


if __name__ == "__main__":
    try:
        main()
    except ShotrelayError as error:
        sys.exit(f"shotrelay: {error}")
    except subprocess.CalledProcessError as error:
        sys.exit(error.returncode)
