"""A next release of shotrelay, with a migration that today's code can't work across."""

import compileall
import os
import shutil
import subprocess
from pathlib import Path

import shotrelay
from shotrelay.catalog import database
from tests.support.world import SHOTRELAY

OLD, NEW = "lease_until", "leased_until"
VERSION = f"{int(database.newest_version()) + 1:04}"
RENAME = "ALTER TABLE shotrelay.replica RENAME {} TO {}"
_MIGRATION = f"""
from alembic import op

revision, down_revision = "{VERSION}", "{database.newest_version()}"


def upgrade():
    op.execute("{RENAME.format(OLD, NEW)}")
"""


def copy(folder):
    """Today's, for PYTHONPATH."""
    ignore = shutil.ignore_patterns("__pycache__")
    shutil.copytree(Path(shotrelay.__file__).parent, folder / "shotrelay", ignore=ignore)
    return folder


def advance(folder):
    """Makes a copy the next release, in which every step uses a column by another name."""
    package = folder / "shotrelay"
    for path in package.rglob("*.py"):
        if not path.is_relative_to(package / "sql"):
            path.write_text(path.read_text().replace(OLD, NEW))
    (package / f"sql/migrations/versions/{VERSION}_next.py").write_text(_MIGRATION)
    # A worker can't write here, and would compile it for each task.
    compileall.compile_dir(package, quiet=1)
    return folder


def run(release, world, *args, status=0):
    argv = [SHOTRELAY, "--config", world.save(), *args]
    env = os.environ | {"PYTHONPATH": str(release)}
    done = subprocess.run(argv, env=env, capture_output=True, text=True)
    assert done.returncode == status, done.stdout + done.stderr
    return done
