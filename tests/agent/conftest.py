import os
import random
import shutil

import pytest

from tests.agent.driver import Agent, Site, write
from tests.support.needs import need_program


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
def varied(site):
    """A site whose source has every kind of file, size and name."""
    data = random.Random(1).randbytes(9 << 20)
    sizes = (0, 1, 4095, 4096, 4097, 300_000, 4 << 20, (4 << 20) + 1, 9 << 20)
    write(site.root, {f"sizes/{size}": data[:size] for size in sizes})
    names = (" a b ", "-rf", "!", "q'\"*?#", "new\nline", "cr\r", "核融合", "\udcff", "n" * 255)
    write(site.root, {f"names/{name}/{name}": os.fsencode(name) for name in names})
    write(site.root, {".shotrelay/identity.json": b"data", "old": b"", "private": b"p"})
    os.utime(site.root / "old", ns=(0, -1_500_000_001))
    (site.root / "private").chmod(0o500)
    (site.root / "empty/nested").mkdir(parents=True, mode=0o750)
    (site.root / "to-directory").symlink_to("sizes")
    (site.root / "dangling").symlink_to("../../\udcfe" + "x" * 3000)
    return site
