"""Lets a test act just before or after a command's calls to its agents."""

import threading

from shotrelay.agent.client import Agent


def around(monkeypatch, op, site, *, before=lambda: None, after=lambda: None):
    """Acts at the first such call only."""
    stream, first = Agent.stream, threading.Lock()

    def watched(agent, name, *args, **arguments):
        acts = (name, agent._site) == (op, site) and first.acquire(blocking=False)
        if acts:
            before()
        result = yield from stream(agent, name, *args, **arguments)
        if acts:
            after()
        return result

    monkeypatch.setattr(Agent, "stream", watched)
