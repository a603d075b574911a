"""The native engine, memory to memory.

It encrypts, and starts cold for each figure. Goodput is all payload, over the time from the first
connect to the last byte. TCP has Linux's default buffer limits: `tcp_rmem` 6 MB, `tcp_wmem` 4 MB.
"""

from collections.abc import Iterator

from bench import plots, usage
from bench.engines import STEP_SECONDS, Outcome, far_apart
from bench.link import Shape
from bench.registry import Run, case
from bench.results import Figure

GB = 10**9
_PROGRAMS = ("ip", "ss", "rustc")


def _volume(rate_bps: float, seconds: float, run: Run) -> list[int]:
    return [int(rate_bps / 8 * seconds * run.scale)]


def _share(name: str, outcome: Outcome, of_bps: float, at_least: float) -> Figure:
    last = outcome.sent[-1]
    note = f"{outcome.goodput_bps / GB:.2f} Gbps, {last['connections']} connections"
    note += f", bottleneck: {last['bottleneck']}" if last["bottleneck"] else ""
    return Figure(name, 100 * outcome.goodput_bps / of_bps, "%", at_least, note=note)


def _half_seconds(outcome: Outcome) -> plots.Points:
    return [((step + 2.5) * STEP_SECONDS, bps) for step, bps in enumerate(outcome.rates_bps(5))]


def _startup_seconds(outcome: Outcome, rate_bps: float) -> float:
    """When the first half second that carries 90% of the rate begins."""
    reached = (step for step, bps in enumerate(outcome.rates_bps(5)) if bps >= 0.9 * rate_bps)
    return next(reached, float("inf")) * STEP_SECONDS


@case("rate", programs=_PROGRAMS)
def rate(run: Run) -> Iterator[Figure]:
    """8 Gbps for 60 s at three distances, and the memory that it takes.

    Socket memory is the largest of samples 5 s apart. At 400 ms, three round trips of handshakes
    and half a trip to the first byte take 2.3% of the minute. The emulator also costs more there,
    since Linux sends only two segments at a time on a connection that carries a few MB a second.
    """
    lines = {}
    for rtt in 16, 200, 400:
        with far_apart(run.memory, run.memory, Shape(rtt)) as pair:
            sites = pair.links[0].near, pair.links[0].far
            with usage.socket_peaks(sites) as sockets:
                outcome = pair.move(8e9, _volume(8e9, 60, run))
            resident = [usage.peak_resident_bytes(end.pid) for end in (pair.sender, pair.receiver)]
        yield _share(f"8 Gbps at {rtt} ms, start-up included", outcome, 8e9, 95)
        lines[f"RTT {rtt} ms"] = _half_seconds(outcome)
    for end, site, peak in zip(("sender", "receiver"), sites, resident, strict=True):
        yield Figure(f"{end}'s memory at 400 ms", peak / 1e6, "MB", at_most=512)
        yield Figure(f"{end}'s socket memory at 400 ms", sockets[site] / 1e6, "MB")
    plots.rate_over_time(run.plots / "rate.png", "Set to 8 Gbps, emulated link", lines, 8e9)


@case("back-to-back", programs=_PROGRAMS)
def back_to_back(run: Run) -> Iterator[Figure]:
    """20 volumes of 2 GB at 4 Gbps and 400 ms."""
    size = int(2 * GB * run.scale)
    with far_apart(run.memory, run.memory, Shape(400)) as pair:
        outcome = pair.move(4e9, [size] * 20)
    ends = sorted(result["finished_at"] - outcome.started_at for result in outcome.received)
    yield _share("with the cold start", outcome, 4e9, 95)
    yield Figure(
        "after the first volume", 100 * 19 * 8 * size / (ends[-1] - ends[0]) / 4e9, "%", 99
    )
    steady = outcome.rates_bps(10)[int(ends[0] / STEP_SECONDS) :]
    yield Figure("the fastest second after it", 100 * max(steady) / 4e9, "%", at_most=105)
    title = "20 volumes back to back, RTT 400 ms, emulated link"
    lines = {"goodput, over half a second": _half_seconds(outcome)}
    plots.rate_over_time(run.plots / "back-to-back.png", title, lines, 4e9, ends)


@case("cold-start", programs=_PROGRAMS)
def cold_start(run: Run) -> Iterator[Figure]:
    """From the first connect to 90% of 4 Gbps at 400 ms."""
    for mtu, target in (9000, 2.5), (1500, None):
        with far_apart(run.memory, run.memory, Shape(400, mtu=mtu)) as pair:
            outcome = pair.move(4e9, [4 * GB])
        yield Figure(f"MTU {mtu}", _startup_seconds(outcome, 4e9), "s", at_most=target)


@case("loss", programs=_PROGRAMS)
def loss(run: Run) -> Iterator[Figure]:
    """4 Gbps for 60 s at 200 ms, with 0.01% of the segments lost."""
    with far_apart(run.memory, run.memory, Shape(200, loss=1e-4)) as pair:
        yield _share("of the set rate", pair.move(4e9, _volume(4e9, 60, run)), 4e9, 95)


@case("over-set", programs=_PROGRAMS)
def over_set(run: Run) -> Iterator[Figure]:
    """Set to 8 Gbps for 30 s on a path of 2 Gbps and 200 ms."""
    with far_apart(run.memory, run.memory, Shape(200, rate_bps=2e9)) as pair:
        outcome = pair.move(8e9, _volume(2e9, 30, run))
    yield _share("of the path", outcome, 2e9, 85)
    yield Figure("retransmitted", 100 * outcome.sent[0]["retransmitted"], "%", at_most=5)


@case("paths", programs=_PROGRAMS)
def paths(run: Run) -> Iterator[Figure]:
    """Three paths of 1 Gbps, at 122, 125 and 288 ms, for 30 s."""
    shapes = [Shape(rtt, rate_bps=1e9) for rtt in (122, 125, 288)]
    with far_apart(run.memory, run.memory, *shapes) as pair:
        yield _share("of their sum", pair.move(3e9, _volume(3e9, 30, run)), 3e9, 90)
