"""What an engine takes from its machine."""

import re
import subprocess
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import psutil

from bench.link import Site

_SAMPLE_SECONDS = 5


def cpu_seconds(pid: int) -> float:
    times = psutil.Process(pid).cpu_times()
    return times.user + times.system


def peak_resident_bytes(pid: int) -> int:
    status = Path(f"/proc/{pid}/status").read_text()
    return int(status.partition("VmHWM:")[2].split()[0]) * 1024


def socket_bytes(site: Site) -> int:
    """What all the site's TCP sockets hold, in their receive and send queues."""
    listing = subprocess.check_output(site.argv("ss", "-tmnH"), text=True)
    queues = re.findall(r"skmem:\(r(\d+),.*?,w(\d+),", listing)
    return sum(int(received) + int(unacknowledged) for received, unacknowledged in queues)


@contextmanager
def socket_peaks(sites: Sequence[Site]) -> Iterator[dict[Site, int]]:
    """The most that `socket_bytes` was seen to be, filled in while the block runs."""
    peaks, stop = dict.fromkeys(sites, 0), threading.Event()

    def sample() -> None:
        while not stop.wait(_SAMPLE_SECONDS):
            for site in sites:
                peaks[site] = max(peaks[site], socket_bytes(site))

    thread = threading.Thread(target=sample)
    thread.start()
    try:
        yield peaks
    finally:
        stop.set()
        thread.join()
