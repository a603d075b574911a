"""A test here mostly waits, so those of one file that take a `rig` run side by side in threads.

Those marked `long` run only with --chaos, which `make chaos` gives.
"""

import shutil
import uuid
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

pytest.register_assert_rewrite("tests.chaos.rig")

from tests.chaos.rig import built  # noqa: E402


def pytest_addoption(parser):
    group = parser.getgroup("chaos")
    group.addoption("--chaos", action="store_true", help="also run the long faults")
    group.addoption("--seed", type=int, default=1, help="for contents, victims and moments")
    group.addoption("--kills", type=int, default=200, help="how many random kills must hit")
    group.addoption("--storm", type=float, help="or else their seconds; 600 in Airflow")
    group.addoption("--soak", type=float, default=30, help="the soak's minutes")
    group.addoption("--abreast", type=int, default=6, help="how many faults run side by side")


def pytest_collection_modifyitems(config, items):
    if not config.getoption("chaos"):
        config.hook.pytest_deselected(items=[t for t in items if t.get_closest_marker("long")])
        items[:] = [test for test in items if not test.get_closest_marker("long")]


@pytest.fixture(scope="session")
def servers(tmp_path_factory, agent_binary, postgres, s3_server, sshd):
    home = tmp_path_factory.mktemp("chaos")
    # A copy, so that a build during the run changes nothing.
    agent = shutil.copy(agent_binary, home / "shotrelay-agent")
    return SimpleNamespace(home=home, agent=agent, postgres=postgres, s3=s3_server, sshd=sshd)


@pytest.fixture(scope="session")
def new_rig(servers, pytestconfig):
    def new(name):
        seed = f"{pytestconfig.getoption('seed')} {name}"
        return built(servers.home / uuid.uuid4().hex[:6], servers, seed)

    return new


@pytest.fixture(scope="module")
def rig(request, new_rig):
    """Starts all of the file's tests. Each is then called with a real rig of its own."""

    def perform(test):
        with new_rig(test.name) as rig:
            print(f"{test.name} is in {rig.root}")
            test.function(rig, **(test.callspec.params if hasattr(test, "callspec") else {}))

    tests = (test for test in request.session.items if "rig" in test.fixturenames)
    with ThreadPoolExecutor(request.config.getoption("abreast")) as pool:
        yield {test: pool.submit(perform, test) for test in tests if test.module is request.module}
        pool.shutdown(cancel_futures=True)


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    if "rig" not in pyfuncitem.fixturenames:
        return None
    pyfuncitem.funcargs["rig"][pyfuncitem].result()
    return True
