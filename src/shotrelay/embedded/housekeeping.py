"""Removes Airflow's old runs and logs, which Airflow itself keeps for ever.

No task may reach Airflow's database, so `up` runs this in a thread, and Compose as a service.
"""

import logging
import os
import shutil
import subprocess
import sys
import threading
from collections.abc import Mapping
from datetime import UTC, datetime
from pathlib import Path

import psycopg

from shotrelay.config import load
from shotrelay.errors import ShotrelayError

_EVERY_SECONDS = 6 * 3600
_LARGEST_SERVICE_LOG = 100 * 2**20
# The others follow these by their foreign keys, or must stay: `dag` has the user's pauses.
_TABLES = "asset_event,celery_taskmeta,dag_run,dag_version,job,log"
_UNFINISHED = """SELECT DISTINCT dag_id FROM dag_run
    WHERE state IN ('queued', 'running') AND coalesce(start_date, queued_at) < %s"""
_ANY_OLD = """SELECT EXISTS (SELECT FROM dag_run WHERE start_date < %(cutoff)s)
    OR EXISTS (SELECT FROM log WHERE dttm < %(cutoff)s)"""

log = logging.getLogger("shotrelay")


def keep_house(env: Mapping[str, str], stop: threading.Event, *service_logs: Path) -> None:
    """`env` is Airflow's environment."""
    while True:
        try:
            clean(env, datetime.now(UTC) - load(env["SHOTRELAY_CONFIG"]).keep_runs)
            for path in service_logs:
                shorten(path)
        except (ShotrelayError, psycopg.Error, OSError) as error:
            if not stop.is_set():
                log.warning("Couldn't remove Airflow's old runs and logs: %s", error)
        if stop.wait(_EVERY_SECONDS):
            return


def clean(env: Mapping[str, str], cutoff: datetime) -> None:
    url = env["AIRFLOW__DATABASE__SQL_ALCHEMY_CONN"].replace("+psycopg", "", 1)
    with psycopg.connect(url) as db:
        # Airflow would delete a backfill that has been running since before the cutoff.
        busy = [dag for (dag,) in db.execute(_UNFINISHED, [cutoff])]
        (any_old,) = db.execute(_ANY_OLD, {"cutoff": cutoff}).fetchone() or (False,)
    usual = Path(env["AIRFLOW_HOME"], "logs")
    logs = Path(env.get("AIRFLOW__LOGGING__BASE_LOG_FOLDER", usual))
    for folder in (*logs.glob("dag_id=*"), logs / "dag_processor", logs / "scheduler"):
        if folder.name.removeprefix("dag_id=") not in busy:
            _remove_older(folder, cutoff.timestamp())
    if not any_old:
        return
    argv = [sys.executable, "-m", "airflow", "db", "clean", "--yes", "--skip-archive"]
    argv += ["--clean-before-timestamp", cutoff.isoformat(), "--tables", _TABLES]
    argv += ["--batch-size", "1000"]
    # With an exclusion, Airflow 3.3 fails on two small tables. They are cleaned once it has ended.
    argv += ["--exclude-dag-ids", ",".join(busy)] if busy else ["--error-on-cleanup-failure"]
    done = subprocess.run(argv, env=env, capture_output=True, text=True, errors="replace")
    if done.returncode:
        said = (done.stderr or done.stdout).strip().rpartition("\n")[2]
        raise ShotrelayError(f"`airflow db clean` failed: {said}")


def _remove_older(folder: Path, cutoff: float) -> bool:
    """Returns whether the folder itself went."""
    if not folder.is_dir():
        return False
    # Before anything in it goes. An empty folder that is new is about to get a log.
    is_old = folder.stat().st_mtime < cutoff
    for path in folder.iterdir():
        if path.is_dir() and not path.is_symlink():
            is_old |= _remove_older(path, cutoff)
        elif path.lstat().st_mtime < cutoff:
            path.unlink()
            is_old = True
    if is_old and not any(folder.iterdir()):
        folder.rmdir()
    return not folder.exists()


def shorten(path: Path) -> None:
    """Its writer keeps it open for appending, so it is copied and emptied, and not renamed."""
    if path.exists() and path.stat().st_size > _LARGEST_SERVICE_LOG:
        shutil.copy(path, f"{path}.1")
        os.truncate(path, 0)


if __name__ == "__main__":
    keep_house(os.environ, threading.Event())
