"""How a hanging agent and a dead server's workers are noticed."""

import signal
import time

import psutil
import pytest

from shotrelay.agent import client
from shotrelay.cancel import Cancel
from shotrelay.embedded.process import Service
from shotrelay.errors import TemporaryError
from shotrelay.sites.local import start_agent
from tests.support import processes
from tests.support.airflow_tasks import ended
from tests.support.world import eventually

pytestmark = pytest.mark.slow


def test_an_agent_that_hangs_is_given_up_and_one_with_nothing_to_say_is_not(
    agent_binary, tmp_path, monkeypatch
):
    monkeypatch.setattr(client, "_HEARTBEAT_SECONDS", 0.25)
    (tmp_path / "agent").symlink_to(agent_binary)
    agent = start_agent("rec", [str(tmp_path / "agent")])
    time.sleep(4)
    assert agent.alive
    (process,) = processes.under(tmp_path)

    process.signal(signal.SIGSTOP)
    try:
        with pytest.raises(TemporaryError, match="rec: the agent has been silent"):
            agent.call("inspect", Cancel(), paths=[], programs=[])
    finally:
        process.signal()


def test_the_workers_of_a_killed_server_end_too(tmp_path):
    argv = ["bash", "-c", "set -m; sleep 600 & wait"]
    with Service("a server", argv, tmp_path / "log") as service:
        (worker,) = eventually(psutil.Process(service.process.pid).children)

        service.process.kill()

        eventually(lambda: ended(worker), seconds=30)
