"""Lets a test act just before or after a command's calls to its agents."""

import threading

from shotrelay.agent.client import Agent


def _nothing():
    pass


def around(monkeypatch, op, site, *, before=_nothing, after=_nothing, always=_nothing):
    """Acts at the first such call only. Unlike `after`, `always` also follows a call that fails."""
    stream, first = Agent.stream, threading.Lock()

    def watched(agent, name, *args, **arguments):
        if (name, agent._site) != (op, site) or not first.acquire(blocking=False):
            return (yield from stream(agent, name, *args, **arguments))
        before()
        try:
            result = yield from stream(agent, name, *args, **arguments)
        finally:
            always()
        after()
        return result

    monkeypatch.setattr(Agent, "stream", watched)
