"""Building the wheel in a test."""

import os
import shutil
import sysconfig
from pathlib import Path

from tests import CHECKOUT


def quick_build_environment(scratch):
    # The checkout's compiled dependencies save minutes.
    env = os.environ | {"CARGO_TARGET_DIR": str(CHECKOUT / "agent/target")}
    # So does leaving the agent's own code unoptimised.
    wrapper = scratch / "rustc-wrapper"
    wrapper.write_text('#!/bin/sh\nexec "$@" -C opt-level=0\n')
    wrapper.chmod(0o755)
    env["RUSTC_WORKSPACE_WRAPPER"] = str(wrapper)
    env.pop("SHOTRELAY_AGENT", None)
    env.pop("PYTHONDONTWRITEBYTECODE", None)
    return env


def reuse_bytecode(venv, prefix=None):
    """Gives a new environment what this one has compiled, which each service would compile again.

    Python ignores the bytecode of a file that differs. `prefix` is for PYTHONPYCACHEPREFIX.
    """
    ours = Path(sysconfig.get_path("purelib"))
    (theirs,) = venv.glob("lib/*/site-packages")
    for cache in ours.rglob("__pycache__"):
        if (folder := theirs / cache.parent.relative_to(ours)).is_dir():
            into = prefix / folder.relative_to("/") if prefix else folder / cache.name
            shutil.copytree(cache, into, dirs_exist_ok=True)
    # The services run as another user, and add what is missing.
    for folder, _, _ in os.walk(prefix) if prefix else ():
        os.chmod(folder, 0o777)
