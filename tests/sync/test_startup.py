"""A command imports only what it needs."""

import os
import re
import subprocess

import pytest

from shotrelay.embedded import demo
from tests.support.world import SHOTRELAY

FOR_TRANSFERS = {"airflow", "alembic", "boto3", "botocore", "httpx", "paramiko"}
FOR_STEPS = {"tenacity", "rich.progress", "shotrelay.steps", "shotrelay.engines", "croniter"}


def imported(*args):
    env = os.environ | {"PYTHONPROFILEIMPORTTIME": "1"}
    result = subprocess.run([SHOTRELAY, *args], env=env, capture_output=True, text=True, check=True)
    return set(re.findall(r"(?m)^import time:.*\| +(\S+)$", result.stderr))


def test_help_imports_no_large_library():
    modules = imported("--help")

    assert "typer" in modules
    assert not modules & (FOR_TRANSFERS | FOR_STEPS | {"psycopg", "pydantic", "rich", "sqlalchemy"})


@pytest.mark.slow
@pytest.mark.parametrize(
    ("command", "unneeded"),
    [
        ("status", FOR_TRANSFERS | FOR_STEPS),
        ("locate lhd --key a", FOR_TRANSFERS | FOR_STEPS),
        ("sync", FOR_TRANSFERS),
    ],
)
def test_a_command_imports_only_what_it_needs(world, command, unneeded):
    world.site("here")
    world.directory("here", ["here"], {"a": b"abc"})
    world.run("sync")

    modules = imported("--config", world.path, *command.split())

    assert "sqlalchemy" in modules
    assert not modules & unneeded


def test_the_demo_says_how_to_install_its_extra(world, monkeypatch):
    monkeypatch.setattr(demo, "find_spec", lambda name: name != "moto")
    monkeypatch.setattr(demo, "requires", lambda _: ["rich", "moto[s3]>=5.1; extra == 'demo'"])

    (line,) = world.run("demo", status=2).err.splitlines()

    assert line.endswith(" -m pip install 'moto[s3]>=5.1'")
