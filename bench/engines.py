"""Two native engines, driven through their agents as the core drives them."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from bench.link import Link, Network, Shape, Site
from shotrelay import programs
from shotrelay.agent.client import Agent, Message
from shotrelay.cancel import Cancel, together
from shotrelay.sites.local import start_agent

STEP_SECONDS = 0.1


@dataclass(frozen=True)
class Engine:
    agent: Agent
    spool: Path
    fingerprint: str
    port: int | None
    pid: int

    def call(
        self,
        op: str,
        cancel: Cancel,
        on_event: Callable[[Message], object] | None = None,
        **args: Any,
    ) -> Message:
        return self.agent.call(op, cancel, on_event, spool=str(self.spool), **args)


@contextmanager
def engine(site: Site, spool: Path, bind: Sequence[str] = ()) -> Iterator[Engine]:
    with ExitStack() as undo:
        agent = start_agent(site.name, site.argv(programs.agent()))
        undo.callback(agent.close)
        listen = {"bind": list(bind), "port": 0} if bind else None
        opened = agent.call("engine_open", Cancel(), spool=str(spool), listen=listen)
        undo.callback(agent.call, "engine_stop", Cancel(), spool=str(spool))
        yield Engine(agent, spool, opened["fingerprint"], opened["port"], opened["pid"])


@dataclass(frozen=True)
class Outcome:
    sent: list[Message]
    received: list[Message]

    @property
    def started_at(self) -> float:
        return float(min(result["started_at"] for result in self.received))

    @property
    def seconds(self) -> float:
        """From the first connect to the last byte, synced if it goes to disk."""
        return float(max(result["finished_at"] for result in self.received)) - self.started_at

    @property
    def bytes(self) -> int:
        return sum(result["received_bytes"] for result in self.received)

    @property
    def goodput_bps(self) -> float:
        return 8 * self.bytes / self.seconds

    def rates_bps(self, steps: int) -> list[float]:
        """The goodput over `steps` tenths of a second, starting at each tenth in turn."""
        arrived = Counter[int]()
        for result in self.received:
            for at, count in result["timeline"]:
                # Rounded up, so that nothing seems to arrive sooner than it did.
                arrived[int((at - self.started_at) / STEP_SECONDS) + 1] += count
        return [
            8 * sum(arrived[first + step] for step in range(steps)) / (steps * STEP_SECONDS)
            for first in range(max(1, max(arrived) - steps + 1))
        ]


@dataclass(frozen=True)
class Pair:
    sender: Engine
    receiver: Engine
    links: Sequence[Link]

    def move(
        self,
        rate_bps: float,
        sizes: Sequence[int],
        *,
        memory: bool = True,
        encrypt: bool = True,
        on_event: Callable[[Message], object] | None = None,
    ) -> Outcome:
        """Submit volumes v0, v1... at once. Each path may carry an equal share of the rate."""
        paths = [
            {
                "local": link.near_address,
                "remote": link.far_address,
                "port": self.receiver.port,
                "rate_bps": rate_bps / len(self.links),
            }
            for link in self.links
        ]
        link = {"name": "near>far", "rate_bps": rate_bps, "encrypt": encrypt, "paths": paths}
        out = link | {"peer": self.receiver.fingerprint, "dial": True}
        into = link | {"peer": self.sender.fingerprint, "dial": False}
        send = partial(self.sender.call, "engine_send", on_event=on_event, link=out)
        receive = partial(self.receiver.call, "engine_receive", link=into, timeline=True)
        jobs = []
        for number, size in enumerate(sizes):
            transfer = {"volume": f"v{number}", "lease": 1, "size": size}
            transfer["content"] = "generated" if memory else "plain"
            jobs += [partial(send, transfer=transfer), partial(receive, transfer=transfer)]
        results = together(Cancel(), *jobs)
        return Outcome(results[::2], results[1::2])


@contextmanager
def far_apart(near_directory: Path, far_directory: Path, *shapes: Shape) -> Iterator[Pair]:
    """Fresh engines with no connection yet, at two sites with a path of each shape between."""
    with Network() as network:
        near, far = network.site("near"), network.site("far")
        links = [network.link(near, far, shape) for shape in shapes]
        addresses = [link.far_address for link in links]
        with (
            engine(near, near_directory / "near") as sender,
            engine(far, far_directory / "far", addresses) as receiver,
        ):
            yield Pair(sender, receiver, links)
