"""The embedded PostgreSQL server: started by its first user, and stopped by its last.

It listens only on a socket in a directory that no other account can enter.
"""

import contextlib
import errno
import fcntl
import functools
import hashlib
import os
import re
import shutil
import signal
import subprocess
import threading
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Self
from urllib.parse import quote

import psycopg
from psycopg import sql

from shotrelay import programs, text
from shotrelay.config import Config
from shotrelay.errors import ShotrelayError, fix_for_limit

_USER = "shotrelay"
_LONGEST_SOCKET_DIRECTORY = 90
_NOBODY = 65534
_START_SECONDS = 120
_STOP_SECONDS = 60
_LEAST_FREE_BYTES = 2**16
# After a crash, the old server's children take a moment to end, or the new one is recovering.
_BUSY = re.compile("already exists|still in use|did not start in time|system is (?!shut down)")
_FULL = re.compile("No space left|quota exceeded")
_SETTINGS = {
    "listen_addresses": "",
    "port": "5432",
    "max_connections": "300",
    "shared_buffers": "256MB",
    "maintenance_work_mem": "128MB",
    "max_wal_size": "4GB",
    "wal_buffers": "64MB",
    "random_page_cost": "1.1",
    "log_checkpoints": "off",
}


class Postgres:
    def __init__(self, state_dir: Path) -> None:
        self._home = Path(os.path.realpath(state_dir / "postgres"))
        self._data = self._home / "data"
        self._pid_file = self._data / "postmaster.pid"
        self.log = self._home / "log"
        self._sockets = self._home
        if len(os.fsencode(self._home)) > _LONGEST_SOCKET_DIRECTORY or "," in str(self._home):
            name = hashlib.sha256(os.fsencode(self._home)).hexdigest()[:16]
            self._sockets = Path(f"/tmp/shotrelay-{os.geteuid()}-{name}")

    def url(self, database: str = "postgres") -> str:
        host = quote(str(self._sockets), safe="")
        return f"postgresql://{_USER}@/{database}?host={host}&port={_SETTINGS['port']}"

    def __enter__(self) -> Self:
        with self._explained():
            self._home.parent.mkdir(parents=True, exist_ok=True)
            _private_directory(self._home)
            # The kernel drops this lock when its process dies, so it counts the living users.
            self._users = (self._home / "users.lock").open("a")
            with self._control():
                fcntl.flock(self._users, fcntl.LOCK_SH)
                self._start()
        return self

    def __exit__(self, *_: object) -> None:
        with contextlib.suppress(FileNotFoundError, BlockingIOError), self._control(), self._users:
            fcntl.flock(self._users, fcntl.LOCK_EX | fcntl.LOCK_NB)
            self._stop()
            if self._sockets != self._home:
                shutil.rmtree(self._sockets, ignore_errors=True)
        self._users.close()

    def revive(self) -> None:
        with self._explained(), self._control():
            self._start()

    def create_database(self, name: str) -> None:
        with (
            psycopg.connect(self.url(), autocommit=True) as db,
            contextlib.suppress(psycopg.errors.DuplicateDatabase),
        ):
            db.execute(sql.SQL("CREATE DATABASE {}").format(sql.Identifier(name)))

    @contextlib.contextmanager
    def _control(self) -> Iterator[None]:
        with (self._home / "control.lock").open("a") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            yield

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if error.errno in (errno.ENOSPC, errno.EDQUOT):
                raise self._disk_full() from None
            if fix_for_limit(error.strerror):
                raise  # The directory is not the cause.
            raise ShotrelayError(
                f"can't use {error.filename or self._home}: {error.strerror}: "
                "set state_dir to a directory that you can write to"
            ) from None

    def _disk_full(self) -> ShotrelayError:
        return ShotrelayError(
            f"the disk of state_dir {self._home.parent} has run out of space or inodes: "
            "free some (see `df -h` and `df -i`), or move state_dir to a larger disk"
        )

    def _failure(self, what: str, output: str, fix: str) -> ShotrelayError:
        """On a full disk PostgreSQL can't write its log, so this also looks at the disk."""
        disk = os.statvfs(self._home)
        no_space = disk.f_blocks and disk.f_bavail * disk.f_frsize < _LEAST_FREE_BYTES
        if _FULL.search(output) or no_space or (disk.f_files and not disk.f_favail):
            return self._disk_full()
        found = re.search(r"(?:FATAL|PANIC): +(.*)", output)
        cause = text.printable(found[1] if found else output.strip().partition("\n")[0])
        fix = fix_for_limit(cause) or fix
        return ShotrelayError(f"can't {what} the embedded catalog ({cause}): {fix}")

    def _answers(self) -> bool:
        try:
            psycopg.connect(self.url(), connect_timeout=15).close()
        except psycopg.OperationalError:
            return False
        return True

    def _start(self) -> None:
        _private_directory(self._sockets)
        if self._answers():
            return
        if not self._data.exists():
            self._create()
        if (made_by := (self._data / "PG_VERSION").read_text().strip()) != programs.POSTGRES:
            raise ShotrelayError(
                f"the embedded catalog in {self._home} was made by PostgreSQL {made_by}, and this "
                f"shotrelay has {programs.POSTGRES}: run `shotrelay catalog backup` with the "
                "shotrelay that made it, and restore that backup with a new state_dir"
            )
        settings = _SETTINGS | {"unix_socket_directories": f'"{self._sockets}"'}
        lines = ("{} = '{}'\n".format(k, v.replace("'", "''")) for k, v in settings.items())
        (self._data / "shotrelay.conf").write_text("".join(lines))
        deadline = time.monotonic() + _START_SECONDS
        while not self._answers():
            self._forget_dead_server()
            logged = self.log.stat().st_size if self.log.exists() else 0
            result = self._run("pg_ctl", "start", "--pgdata", self._data, "--log", "log")
            if self._answers():
                return
            output = self._log_from(logged) + result.stderr
            if time.monotonic() > deadline or _FULL.search(output) or not _BUSY.search(output):
                raise self._failure("start", output, f"see {self.log}")
            time.sleep(0.5)

    def _forget_dead_server(self) -> None:
        """PostgreSQL refuses to start while any process has its old pid, even a zombie."""
        with contextlib.suppress(OSError, ValueError, IndexError):
            if not _is_postgres(self._pid()):
                self._pid_file.unlink()
                (self._sockets / f".s.PGSQL.{_SETTINGS['port']}.lock").unlink()

    def _stop(self) -> None:
        """A fast shutdown. `pg_ctl stop` looks for its end only ten times a second."""
        deadline = time.monotonic() + _STOP_SECONDS
        with contextlib.suppress(OSError, ValueError, IndexError):
            if _is_postgres(pid := self._pid()):
                os.kill(pid, signal.SIGINT)
            while self._pid_file.exists() and _is_postgres(pid) and time.monotonic() < deadline:
                time.sleep(0.002)

    def _pid(self) -> int:
        # The number is negative for a server in single-user mode.
        return abs(int(self._pid_file.read_text().split()[0]))

    def _log_from(self, offset: int) -> str:
        with contextlib.suppress(FileNotFoundError), self.log.open("rb") as log:
            log.seek(offset)
            return text.decode(log.read())
        return ""

    def _create(self) -> None:
        fresh = self._home / "data.new"
        options = ("--auth=trust", f"--username={_USER}", "--encoding=UTF8", "--locale=C")
        with (self._home / "initdb.lock").open("a") as lock:
            # If we are killed, initdb continues, and holds this lock until it has finished.
            fcntl.flock(lock, fcntl.LOCK_EX)
            shutil.rmtree(fresh, ignore_errors=True)
            result = self._run("initdb", "--pgdata", fresh, *options, holding=[lock.fileno()])
        if result.returncode:
            fix = "set state_dir to a local directory, or set catalog to a PostgreSQL URL"
            raise self._failure("create", result.stderr, fix)
        with (fresh / "postgresql.conf").open("r+") as conf:
            # First, so that whatever a person writes below it wins.
            rest = conf.read()
            conf.seek(0)
            conf.write("include 'shotrelay.conf'\n")
            conf.writelines(line for line in rest.splitlines(True) if not _is_ours(line))
            conf.truncate()
        fresh.rename(self._data)

    def _run(
        self, program: str, *args: str | Path, holding: Sequence[int] = ()
    ) -> subprocess.CompletedProcess[str]:
        return subprocess.run(
            [*_without_root(), programs.postgres(program), *args],
            cwd=self._home,
            env={"PATH": os.defpath + ":/usr/sbin:/sbin", "LC_ALL": "C"},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            start_new_session=True,
            pass_fds=holding,
        )


@contextlib.contextmanager
def starting_meanwhile(config: Config) -> Iterator[None]:
    """Starts the embedded catalog's server, if there is one, while the block does its imports."""
    with contextlib.ExitStack() as server:

        def start() -> None:
            # Opening the catalog tries again, and reports the error.
            with contextlib.suppress(Exception):
                server.enter_context(Postgres(config.state_dir))

        starter = threading.Thread(target=start, daemon=True)
        if not config.catalog:
            starter.start()
        try:
            yield
        finally:
            if starter.is_alive():
                starter.join()


def _is_postgres(pid: int) -> bool:
    return Path(f"/proc/{pid}/cmdline").read_bytes().partition(b"\0")[0].endswith(b"postgres")


def _is_ours(line: str) -> bool:
    return line.partition("=")[0].strip() in _SETTINGS


def _private_directory(path: Path) -> None:
    path.mkdir(mode=0o700, exist_ok=True)
    owner = _NOBODY if "setpriv" in _without_root() else os.geteuid()
    if path.is_symlink() or path.lstat().st_uid not in (os.geteuid(), owner):
        raise ShotrelayError(f"{path} belongs to another account: run shotrelay as that account")
    os.chown(path, owner, -1)
    path.chmod(0o700)


@functools.cache
def _without_root() -> tuple[str, ...]:
    """PostgreSQL refuses to run as root. In a user namespace it needs no account of its own."""
    if os.geteuid() != 0:
        return ()
    mapped = ("unshare", "--user", "--map-user=1000", "--map-group=1000")
    # Any other error is temporary, and must not give the directory to another account.
    with contextlib.suppress(FileNotFoundError):
        if subprocess.run([*mapped, "true"], capture_output=True).returncode == 0:
            return mapped
    return ("setpriv", f"--reuid={_NOBODY}", f"--regid={_NOBODY}", "--clear-groups")
