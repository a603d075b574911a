"""Sends test volumes over a link, and measures how they arrive."""

import functools
import math
import secrets
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from itertools import cycle, islice

from shotrelay.agent.node import Prepare
from shotrelay.agent.spool import DiskProbe, Release
from shotrelay.cancel import Cancel, together
from shotrelay.config import Config, Link
from shotrelay.engines import Engine, Sent, TransferRequest, open_engine
from shotrelay.engines.interface import LinkStatus
from shotrelay.errors import ShotrelayError, UsageError
from shotrelay.sites import Node, Sites
from shotrelay.sites.node import slot
from shotrelay.steps.context import Progress, log
from shotrelay.text import size as shown_size

_STARTED_SHARE = 0.9
_STARTUP_WINDOW_SECONDS = 0.5
_TEST_VOLUME = 2**18
_STALL_SECONDS = 8

Pair = tuple[str, str]
"""The names of a sending and a receiving node."""


@dataclass(frozen=True)
class SpoolSpeed:
    site: str
    write_bps: float
    read_bps: float


@dataclass(frozen=True)
class Measurement:
    rtt_ms: float | None
    target_bps: int
    goodput_bps: float
    startup_s: float | None
    per_second_bps: list[int]
    connections: int | None
    bottleneck: str | None
    spools: list[SpoolSpeed]


def probe(
    config: Config,
    sites: Sites,
    link: Link,
    size: int,
    count: int,
    cancel: Cancel,
    *,
    disk: bool = False,
    stall_seconds: int = 30,
    pair: Pair | None = None,
    report: Callable[[Progress], None] = lambda _: None,
) -> Measurement:
    """Measures the link with `count` test volumes, without using the catalog.

    The native engine sends from memory unless `disk` is set. Without a `pair`, the volumes and the
    rate are divided between the nodes that answer.
    """
    disk = disk or link.engine != "native"
    pairs = [pair] if pair else _living_pairs(config, sites, link, cancel)[:count]
    part = link.model_copy(update={"rate": max(1, link.rate // len(pairs))})
    names = [f"probe-{secrets.token_hex(4)}-{number}" for number in range(count)]
    arrived = dict.fromkeys(names, 0)

    def send(engine: Engine, name: str, cancel: Cancel) -> Sent:
        def progress(done: int, status: LinkStatus) -> None:
            arrived[name] = done
            label = f"probe {link.name}"
            report(Progress(label, sum(arrived.values()), size * count, str(status)))

        request = TransferRequest(name, size, None, in_memory=not disk, stall_seconds=stall_seconds)
        return engine.transfer(request, progress, cancel)

    with ExitStack() as stack:
        sending, spools = [], []
        for index, (sender, receiver) in enumerate(pairs):
            engine = open_engine(config, sites, part, cancel, (sender, receiver))
            ends = [sites.open_node(link.sender, sender), sites.open_node(link.receiver, receiver)]
            own = names[index :: len(pairs)]
            spools += stack.enter_context(_test_volumes(cancel, ends, own if disk else [], size))
            sending += [functools.partial(send, engine, name) for name in own]
        sent = together(cancel, *sending)
    return measure(sent, size * count, link.rate, spools)


def try_link(config: Config, sites: Sites, link: Link, pair: Pair, cancel: Cancel) -> Measurement:
    """Sends one small test volume between two nodes, with a short timeout."""
    return probe(
        config, sites, link, _TEST_VOLUME, 1, cancel, stall_seconds=_STALL_SECONDS, pair=pair
    )


def _living_pairs(config: Config, sites: Sites, link: Link, cancel: Cancel) -> list[Pair]:
    def fault(site: str, name: str, _: Cancel) -> ShotrelayError | None:
        try:
            sites.open_node(site, name)
        except ShotrelayError as error:
            return error
        return None

    def living(site: str, cancel: Cancel) -> list[str]:
        names = list(config.sites[site].nodes)
        found = together(cancel, *(functools.partial(fault, site, name) for name in names))
        faults = {name: error for name, error in zip(names, found, strict=True) if error}
        if len(faults) == len(names):
            raise faults[names[0]]
        for error in faults.values():
            log.warning("%s", error)
        return [name for name in names if name not in faults]

    ends = together(cancel, *(functools.partial(living, s) for s in (link.sender, link.receiver)))
    # A command engine runs one transfer at a time on a link.
    width = max(map(len, ends)) if link.engine == "native" else 1
    return list(islice(zip(cycle(ends[0]), cycle(ends[1])), width))


@contextmanager
def _test_volumes(
    cancel: Cancel, ends: Sequence[Node], names: list[str], size: int
) -> Iterator[list[SpoolSpeed]]:
    for node in ends:
        free = Prepare(node.site.spool).call(node.agent, cancel).spool_free
        if size * len(names) > free:
            raise UsageError(
                f"the spool at {node.title} has {shown_size(free)} free: lower --size or --count"
            )

    def write(node: Node, name: str, keep: bool) -> SpoolSpeed:
        speed = DiskProbe(slot(node, name, 1), size, keep).call(node.agent, cancel)
        return SpoolSpeed(node.title, speed.write_bps, speed.read_bps)

    try:
        sending = [write(ends[0], name, keep=True) for name in names]
        yield [sending[0], write(ends[1], names[0], keep=False)] if names else []
    finally:
        for node in ends if names else ():
            with suppress(ShotrelayError):
                Release(node.site.spool, names).call(node.agent, Cancel())


def measure(sent: Sequence[Sent], size: int, rate: int, spools: list[SpoolSpeed]) -> Measurement:
    start = min(one.started_at for one in sent)
    seconds = max(max(one.finished_at for one in sent) - start, 1e-6)
    arrivals = sorted((time - start, bits * 8) for one in sent for time, bits in one.timeline)
    per_second = [0] * math.ceil(seconds)
    for time, bits in arrivals:
        per_second[min(max(0, int(time)), len(per_second) - 1)] += bits
    goodput = 8 * size / seconds
    last = max(sent, key=lambda one: one.finished_at)
    named = [one.bottleneck for one in sent if one.bottleneck]
    missed = goodput < _STARTED_SHARE * rate
    return Measurement(
        rtt_ms=last.rtt_ms,
        target_bps=rate,
        goodput_bps=goodput,
        startup_s=_startup(arrivals, rate),
        per_second_bps=per_second,
        connections=max((one.connections for one in sent if one.connections), default=None),
        bottleneck=max(named, key=named.count) if named else _slow_spool(spools, rate, missed),
        spools=spools,
    )


def _startup(arrivals: Sequence[tuple[float, int]], rate: int) -> float | None:
    """The start of the first half second that carries 90% of the rate."""
    end, bits = 0, 0
    for time, first in arrivals:
        while end < len(arrivals) and arrivals[end][0] < time + _STARTUP_WINDOW_SECONDS - 0.01:
            bits += arrivals[end][1]
            end += 1
        if bits >= _STARTED_SHARE * rate * _STARTUP_WINDOW_SECONDS:
            return max(0.0, time)
        bits -= first
    return None


def _slow_spool(spools: Sequence[SpoolSpeed], rate: int, missed: bool) -> str | None:
    """Names a spool's disk as the bottleneck if it is slower than the link. For command engines."""
    if not (missed and spools):
        return None
    reads, writes = sum(s.read_bps for s in spools[::2]), sum(s.write_bps for s in spools[1::2])
    speed, name = min((reads, "sender disk"), (writes, "receiver disk"))
    return name if speed < rate else None
