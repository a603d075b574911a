import contextlib
import os
import shutil
import socket

import psutil
import pytest

from tests.agent.driver import Agent, Refused
from tests.engine.ends import MB, Link, is_gone, wait_until
from tests.support.needs import need_program


def test_agents_that_open_at_once_share_one_detached_engine(agent_binary, tmp_path, undo):
    spool = tmp_path / ("long" * 50) / "spool"
    agents = [Agent(agent_binary) for _ in range(6)]
    for agent in agents:
        undo.callback(agent.kill)
    listen = {"bind": ["127.0.0.1"], "port": 0}
    calls = [agent.start("engine_open", spool=spool, listen=listen) for agent in agents]
    opened = [agent.finish(call) for agent, call in zip(agents, calls, strict=True)]
    engine = psutil.Process(opened[0]["pid"])
    undo.callback(engine.kill)
    assert opened == opened[:1] * 6
    assert engine.ppid() not in [agent.process.pid for agent in agents]
    assert os.getsid(engine.pid) == engine.pid


@pytest.mark.slow
def test_another_build_replaces_an_engine_once_that_has_no_work(
    new_end, agent_binary, tmp_path, undo
):
    other = tmp_path / "other-build"
    other.write_bytes(agent_binary.read_bytes() + b"\0")
    other.chmod(0o700)
    link = Link(new_end("a", idle_s=3600), new_end("b", ["127.0.0.1"]))
    ours, theirs = link.sender, Agent(other)
    undo.callback(theirs.kill)

    def opens():
        with contextlib.suppress(Refused):
            return theirs.call("engine_open", spool=ours.spool, listen=None, idle_s=1)

    call = link.send(size=MB, content="generated")
    with pytest.raises(Refused, match="passing: the engine of another version still has work"):
        theirs.call("engine_open", spool=ours.spool, listen=None)
    link.finish((call, link.receive(size=MB, content="generated")))
    wait_until(opens)
    wait_until(lambda: is_gone(ours.engine))


@pytest.mark.slow
def test_an_idle_engine_leaves_without_litter(new_end):
    end = new_end("a", ["127.0.0.1"], idle_s=1)
    wait_until(lambda: is_gone(end.engine))
    assert os.listdir(end.spool) == []
    with pytest.raises(Refused, match=r"passing: the engine .* is not running"):
        end.agent.finish(Link(end, end).send(size=1, content="generated"))


def test_an_engine_leaves_with_its_spool(new_end):
    end = new_end("a", idle_s=3600)
    assert not is_gone(end.engine)
    shutil.rmtree(end.spool)
    wait_until(lambda: is_gone(end.engine))


def test_stop_spares_an_engine_with_work(link):
    agent, spool = link.sender.agent, link.sender.spool
    call = link.send(size=MB, content="generated")
    while not agent.events[call]:
        agent.call("inspect", paths=[], programs=[])
    assert agent.call("engine_stop", spool=spool) == {"stopped": False}
    link.finish((call, link.receive(size=MB, content="generated")))
    assert agent.call("engine_stop", spool=spool) == {"stopped": True}
    wait_until(lambda: is_gone(link.sender.engine))


def test_the_next_engine_gets_the_same_port_and_a_new_key(link):
    end = link.receiver
    link.move(size=MB, content="generated")
    port, fingerprint = end.port, end.fingerprint
    end.listen["port"] = port
    end.agent.call("engine_stop", spool=end.spool)
    end.open()
    assert (end.port, end.fingerprint != fingerprint) == (port, True)
    assert link.move(size=MB, content="generated")["received_bytes"] == MB


def test_a_port_in_use_and_a_foreign_address_name_their_keys(new_end):
    end = new_end("a")
    with socket.create_server(("127.0.0.1", 0)) as taken:
        end.listen = {"bind": ["127.0.0.1"], "port": taken.getsockname()[1]}
        with pytest.raises(Refused, match=r"is in use .*`port`"):
            end.open()
    end.listen = {"bind": ["192.0.2.1"], "port": 0}
    with pytest.raises(Refused, match=r"permanent: cannot listen at 192\.0\.2\.1.*`bind`"):
        end.open()


@pytest.mark.slow
def test_the_engine_raises_its_limit_on_open_files(new_end):
    end = new_end("a", wrapper=[need_program("prlimit", "util-linux"), "--nofile=64:900"])
    assert end.engine.rlimit(psutil.RLIMIT_NOFILE) == (900, 900)


@pytest.mark.parametrize(
    ("key", "value"), [("rate_bps", 0), ("paths", []), ("peer", "x"), ("stall_s", -1)]
)
def test_an_impossible_link_is_refused_by_its_key(link, key, value):
    link.settings[key] = value
    with pytest.raises(Refused, match=f"permanent: .*`{key}`"):
        link.sender.agent.finish(link.send(size=1, content="generated"))


def test_a_rate_with_an_earlier_turn_is_ignored(link):
    sender = link.sender
    sender.agent.call("engine_rate", spool=sender.spool, link="a>b", rate_bps=8e9, turn=2)
    # At this rate it would stall.
    link.settings |= {"rate_bps": 1, "turn": 1, "stall_s": 10}

    assert link.move(size=MB, content="generated")["received_bytes"] == MB
