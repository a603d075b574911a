import contextlib
import subprocess

import psutil
import pytest

from tests.agent.driver import Refused, eventually


def test_the_greeting_names_the_protocol_and_the_version(agent, agent_binary):
    version = subprocess.check_output([agent_binary, "--version"], text=True).split()[1]
    assert agent.greeting == {"protocol": 6, "version": version}


@pytest.mark.parametrize(
    ("op", "args", "words"),
    [
        ("levitate", {}, "no operation"),
        ("list", {"root": "/", "deep": True}, "unknown field `deep`"),
        ("list", {"root": "relative"}, "must be absolute"),
        ("release", {"spool": "/", "volumes": ["../x"], "staged_only": False}, "letters, digits"),
    ],
)
def test_a_bad_call_is_refused_and_the_agent_carries_on(agent, op, args, words):
    with pytest.raises(Refused, match=f"^permanent: .*{words}"):
        agent.call(op, **args)
    assert agent.call("inspect", paths=[], programs=[]) == {"paths": [], "programs": {}}


def limit_memory(agent, more):
    process = psutil.Process(agent.process.pid)
    process.rlimit(psutil.RLIMIT_AS, (process.memory_info().vms + more, psutil.RLIM_INFINITY))


def test_a_call_that_gets_no_thread_fails_alone_and_says_what_to_do(agent):
    agent.send({})
    eventually(lambda: psutil.Process(agent.process.pid).num_threads() == 2)
    limit_memory(agent, 1 << 20)
    with pytest.raises(Refused, match=r"^passing: cannot start a thread: .*ulimit -v"):
        agent.call("inspect")
    limit_memory(agent, 1 << 30)
    assert agent.call("inspect") == {"paths": [], "programs": {}}


def test_an_agent_without_memory_says_so_and_does_not_abort(capfd, new_agent):
    agent = new_agent()
    agent.call("inspect")
    limit_memory(agent, 0)
    with contextlib.suppress(BrokenPipeError):
        agent.process.communicate(b" " * (200 << 20))
    assert agent.process.wait() == 1
    assert "out of memory; free some memory" in capfd.readouterr().err


def test_a_cancelled_call_ends_while_others_are_served(site):
    waiting = site.agent.start("run", argv=["sleep", "600"], spool=site.spool)
    assert site.agent.call("inspect", paths=[], programs=[])["paths"] == []
    site.agent.send({"cancel": waiting})
    with pytest.raises(Refused, match=r"^cancelled"):
        site.agent.finish(waiting)


def test_closing_stdin_cancels_the_calls_and_ends_the_agent(site):
    site.agent.start("run", argv=["sleep", "600"], spool=site.spool)
    output, _ = site.agent.process.communicate()
    assert b'"cancelled"' in output
    assert site.agent.process.returncode == 0


@pytest.mark.parametrize(
    ("piece", "count", "words"),
    [(b"hello\n", 1, b"not a line"), (b" " * 2**20, 513, b"limit of 512 MiB")],
    ids=["garbage", "too long"],
)
def test_a_bad_line_ends_the_agent_with_the_reason(agent_binary, piece, count, words):
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen([agent_binary, "serve"], bufsize=0, **pipes) as process:
        with contextlib.suppress(BrokenPipeError):
            for _ in range(count):
                process.stdin.write(piece)
        assert words in process.stderr.read()
    assert process.returncode == 1


def test_an_agent_keeps_no_buffers_between_calls(site):
    def memory():
        sizes = psutil.Process(site.agent.process.pid).memory_info()
        return sizes.rss - sizes.shared

    before = memory()
    for number in range(5):
        site.deliver({f"{number}/{name}": bytes(100_000) for name in "abcd"}, f"v{number}")

    assert memory() - before < 4 << 20
