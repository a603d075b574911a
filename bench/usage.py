"""What a process takes from its machine."""

import re
import subprocess
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from bench.deployment import inside
from bench.link import Link, Site

_SAMPLE_SECONDS = 5


def cpu_seconds(pid: int) -> float:
    times = psutil.Process(pid).cpu_times()
    return times.user + times.system


def busy_seconds() -> float:
    """Of all the machine's cores, since it started."""
    times = psutil.cpu_times()
    return times.user + times.nice + times.system + times.irq + times.softirq


def peak_resident_bytes(pid: int) -> int:
    status = Path(f"/proc/{pid}/status").read_text()
    return int(status.partition("VmHWM:")[2].split()[0]) * 1024


def received_bytes(link: Link) -> int:
    """What the far site's interface has received, headers included."""
    with inside(link.far), open("/proc/thread-self/net/dev") as counters:
        return next(int(row.split()[1]) for row in counters if f"{link.device}:" in row)


def socket_bytes(site: Site) -> int:
    """What all the site's TCP sockets hold, in their receive and send queues."""
    listing = subprocess.check_output(site.argv("ss", "-tmnH"), text=True)
    queues = re.findall(r"skmem:\(r(\d+),.*?,w(\d+),", listing)
    return sum(int(received) + int(unacknowledged) for received, unacknowledged in queues)


@contextmanager
def socket_peaks(sites: Sequence[Site]) -> Iterator[dict[Site, int]]:
    """The most that `socket_bytes` was seen to be, filled in while the block runs."""
    peaks = dict.fromkeys(sites, 0)

    def sample() -> None:
        for site in sites:
            peaks[site] = max(peaks[site], socket_bytes(site))

    with _sampling(sample, _SAMPLE_SECONDS):
        yield peaks


@contextmanager
def largest_child(parent: psutil.Process) -> Iterator[list[int]]:
    """The highest peak of resident bytes among its children, shared memory included."""
    peak = [0]

    def sample() -> None:
        for child in parent.children():
            with suppress(OSError, IndexError):
                peak[0] = max(peak[0], peak_resident_bytes(child.pid))

    with _sampling(sample, 0.5):
        yield peak


@contextmanager
def engine_peaks(spools: Path) -> Iterator[dict[str, int]]:
    """The peak of resident bytes of the engine of each spool in that directory, by its name."""
    peaks: dict[str, int] = {}

    def sample() -> None:
        for process in psutil.process_iter():
            with suppress(psutil.Error, OSError, IndexError):
                _, *args = process.cmdline() or [""]
                if args[0] == "engine" and (spool := Path(args[1])).parent == spools:
                    peaks[spool.name] = peak_resident_bytes(process.pid)

    with _sampling(sample, 2):
        yield peaks


@contextmanager
def first_landing(store: Path) -> Iterator[list[float]]:
    """The monotonic time at which a store first has bytes of a file, filled in meanwhile."""
    found: list[float] = []

    def sample() -> None:
        with suppress(OSError):
            if not found and any(store.glob(".shotrelay/.landing-*/0/*")):
                found.append(time.monotonic())

    with _sampling(sample, 0.05):
        yield found


@contextmanager
def _sampling(sample: Callable[[], None], seconds: float) -> Iterator[None]:
    stop = threading.Event()

    def repeat() -> None:
        while not stop.wait(seconds):
            sample()

    thread = threading.Thread(target=repeat)
    thread.start()
    try:
        yield
    finally:
        stop.set()
        thread.join()
