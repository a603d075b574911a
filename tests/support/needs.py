"""Skips for tests that need more than `make setup` gives. CI must have it all."""

import os
import shutil
import subprocess

import pytest


def _lacking(reason):
    if os.environ.get("CI") == "true":
        pytest.fail(f"{reason}, and CI must not skip: mend .ci/run")
    pytest.skip(reason)


def need_root(why="to mount or to make network namespaces"):
    if os.geteuid() != 0:
        _lacking(f"needs root {why}")


def need_program(name, package=None):
    """The program's path."""
    path = shutil.which(name, path=os.environ["PATH"] + ":/usr/sbin:/sbin")
    if path is None:
        _lacking(f"needs {name}: install the package {package or name}")
    return path


def need_library(name, package):
    """One that is preloaded. The loader only complains if it is missing."""
    if subprocess.run(["true"], env={"LD_PRELOAD": name}, capture_output=True).stderr:
        _lacking(f"needs {name}: install the package {package}")
