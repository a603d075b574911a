"""Backs up, upgrades and restores the catalog. The last two make a backup first."""

import fcntl
import functools
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import Path

from shotrelay import text
from shotrelay.cancel import Cancel
from shotrelay.catalog import Catalog, database
from shotrelay.catalog.recovery import dumps
from shotrelay.config import Config
from shotrelay.errors import ShotrelayError, UsageError
from shotrelay.steps.context import log

_ROUTINE = re.compile(r"catalog-\d{8}T\d{6}\.\d{3}Z\.dump")
_DRAFT = ".shotrelay-backup.part"


@dataclass(frozen=True)
class Backup:
    path: Path
    size: int
    removed: list[Path] = field(default_factory=list)


@dataclass(frozen=True)
class Change:
    """The catalog's version before and after, and the backup that was made first."""

    found: str | None
    version: str
    backup: Path | None


def backup(config: Config, catalog: Catalog, cancel: Cancel, to: str | None = None) -> Backup:
    """Back up `to` a file or directory. By default, use backup.directory and remove old backups."""
    with catalog.transaction() as db:
        new = database.version(db) is None
    if new:
        catalog.prepare()
    if to:
        path = Path(to).expanduser().absolute()
        is_folder = to.endswith("/") or path.is_dir()
        return _write(config, catalog, cancel, path / _name() if is_folder else path)
    made = _write(config, catalog, cancel, config.backup.folder(config.state_dir) / _name())
    return Backup(made.path, made.size, _remove_old(made, config.backup.keep))


def upgrade(config: Config, catalog: Catalog, cancel: Cancel) -> Change:
    newest, saved = database.newest_version(), None
    with catalog.migrating() as db:
        found = database.version(db)
        if found and found != newest:
            database.refuse_newer(found)
            saved = _save(config, catalog, cancel, "upgrade")
            database.lock_tables(db, cancel)
        if found != newest:
            database.migrate(db)
    return Change(found, newest, saved)


def restore(
    config: Config, catalog: Catalog, cancel: Cancel, archive: Path, *, replace: bool
) -> Change:
    """Replace the catalog with a backup, in one transaction. An older backup is upgraded."""
    if not archive.is_file():
        folder = config.backup.folder(config.state_dir)
        raise UsageError(f"there is no file {archive}: backups are in {folder}")
    saved = None
    with catalog.migrating() as db:
        if dumps.has_content(db):
            if not replace:
                raise UsageError(
                    "the catalog isn't empty: add --replace, which backs it up and then replaces it"
                )
            saved = _save(config, catalog, cancel, "restore")
        database.lock_tables(db, cancel)
        dumps.load(db, archive, config.backup.pg_dump)
        found = database.version(db)
        database.refuse_newer(found)
        database.migrate(db)
        dumps.distrust_sites(db)
        database.analyze(db)
    return Change(found, database.newest_version(), saved)


def _save(config: Config, catalog: Catalog, cancel: Cancel, before: str) -> Path:
    path = config.backup.folder(config.state_dir) / _name(f"-before-{before}")
    return _write(config, catalog, cancel, path).path


def _name(occasion: str = "") -> str:
    now = datetime.now(UTC)
    return f"catalog-{now:%Y%m%dT%H%M%S}.{now.microsecond // 1000:03}Z{occasion}.dump"


def _write(config: Config, catalog: Catalog, cancel: Cancel, path: Path) -> Backup:
    draft = path.with_name(_DRAFT)
    try:
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with _locked(path.parent) as directory:
            if os.path.lexists(path):
                raise UsageError(f"{path} exists, and is never overwritten: choose another name")
            # A killed run may have left one, and its pg_dump may still be writing to it.
            draft.unlink(missing_ok=True)
            try:
                with open(draft, "xb", opener=functools.partial(os.open, mode=0o600)) as file:
                    dumps.dump(catalog, draft, config.backup.pg_dump, cancel)
                    os.fsync(file.fileno())
                draft.rename(path)
            finally:
                draft.unlink(missing_ok=True)
            os.fsync(directory)
            size = path.stat().st_size
    except OSError as error:
        raise ShotrelayError(
            f"can't write a backup into {path.parent}: {error.strerror}: "
            "fix that, or set backup.directory"
        ) from None
    log.info("Backed the catalog up to %s (%s)", path, text.size(size))
    return Backup(path, size)


@contextmanager
def _locked(folder: Path) -> Iterator[int]:
    """Lock the directory against other backups, and yield its descriptor."""
    directory = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        fcntl.flock(directory, fcntl.LOCK_EX)
        yield directory
    finally:
        os.close(directory)


def _remove_old(newest: Backup, keep: int) -> list[Path]:
    folder = newest.path.parent
    try:
        with _locked(folder):
            others = (path for path in folder.iterdir() if path != newest.path)
            routine = sorted((p for p in others if _ROUTINE.fullmatch(p.name)), reverse=True)
            old = routine[keep - 1 :]
            # A catalog that shrank this much has probably lost data, so keep its last good backup.
            largest = max(routine, key=lambda path: path.stat().st_size, default=None)
            if largest and largest in old and largest.stat().st_size > 2 * newest.size:
                log.warning("Kept %s, which is over twice as large as the new backup", largest)
                old.remove(largest)
            for path in old:
                path.unlink()
    except OSError as error:
        raise ShotrelayError(
            f"the backup was written, but old backups in {folder} can't be removed: "
            f"{error.strerror}: check the directory's permissions"
        ) from None
    return old
