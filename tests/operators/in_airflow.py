"""Runs Python in a process of its own, since importing Airflow reads its settings."""

import json
import os
import subprocess
import sys
from pathlib import Path


def in_airflow(home, *argv, **settings):
    env = os.environ | {f"AIRFLOW__{key}": value for key, value in settings.items()}
    env["AIRFLOW_HOME"] = str(home)
    done = subprocess.run([sys.executable, *argv], env=env, capture_output=True, text=True, cwd="/")
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def found_by(script, home, **settings):
    script += "\nimport json, sys; json.dump(found, open(sys.argv[1], 'w'))"
    in_airflow(home, "-c", script, home / "found", **settings)
    return json.loads(Path(home, "found").read_text())
