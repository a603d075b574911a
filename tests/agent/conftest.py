import os
import shutil
import subprocess

import pytest

from tests.agent.driver import Agent, Site
from tests.agent.kinds import KINDS, new_site, vary
from tests.support.needs import need_program, need_root


@pytest.fixture
def new_agent(agent_binary):
    started = []

    def start(wrapper=()):
        started.append(Agent(agent_binary, wrapper))
        return started[-1]

    yield start
    for agent in started:
        if agent.process.returncode is None:
            agent.kill()


@pytest.fixture
def agent(new_agent):
    return new_agent()


@pytest.fixture
def plain_agent(new_agent):
    """An agent that file permissions apply to, also when the tests run as root."""
    if os.geteuid() != 0:
        return new_agent()
    setpriv = need_program("setpriv", "util-linux")
    return new_agent([setpriv, "--bounding-set=-all", "--inh-caps=-all"])


@pytest.fixture
def site(agent, tmp_path):
    yield Site(agent, tmp_path)
    shutil.rmtree(tmp_path, ignore_errors=True)


@pytest.fixture
def small_disk(tmp_path):
    need_root("to mount a small disk")
    (tmp_path / "disk").mkdir()
    options = "size=3m,nr_inodes=256"
    subprocess.run(["mount", "-t", "tmpfs", "-o", options, "none", tmp_path / "disk"], check=True)
    yield tmp_path / "disk"
    subprocess.run(["umount", "--lazy", tmp_path / "disk"], check=True)


@pytest.fixture
def varied(site):
    return vary(site)


@pytest.fixture
def site_of(agent, tmp_path, request):
    """Makes a site with a store of one of the KINDS."""

    def make(kind, **store):
        s3 = request.getfixturevalue("s3") if kind.startswith("s3") else None
        return new_site(agent, tmp_path, kind, s3, **store)

    yield make
    shutil.rmtree(tmp_path, ignore_errors=True)


@pytest.fixture(params=KINDS)
def any_site(site_of, request):
    return site_of(request.param)
