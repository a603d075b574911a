"""Follows the memory and the descriptors of a long-lived process, or of a family of them."""

import contextlib
import glob
import os
import re
from statistics import median

import psutil

MB = 10**6
SLACK_SHARE, SLACK_BYTES, SLACK_DESCRIPTORS = 0.05, 2 * MB, 5
SLACK_PROCESSES = 3


class Gauge:
    def __init__(self, name, pid, *, family=None):
        """`family` is `sum` or `max`, over the process and its descendants."""
        self.name, self._process, self._family = name, psutil.Process(pid), family
        self.memory, self.descriptors, self._cpu = [], [], []

    def read(self):
        assert self._process.is_running(), f"{self.name} didn't last"
        self.sample()

    def sample(self):
        """Memory is what is resident, less mapped files and PostgreSQL's shared buffers."""
        memory, descriptors, cpu = [], [], 0
        for process in [self._process, *(self._process.children(True) if self._family else ())]:
            with contextlib.suppress(psutil.NoSuchProcess):
                sizes, count, times = process.memory_info(), _open(process), process.cpu_times()
                memory.append(sizes.rss - sizes.shared)
                descriptors.append(count)
                cpu += sum(times[:4])
        self.memory.append((self._family or sum)(memory))
        self.descriptors.append((self._family or sum)(descriptors))
        self._cpu.append(cpu)

    @property
    def cpu_seconds(self):
        return self._cpu[-1] - self._cpu[0]

    @property
    def leaks(self):
        """What grew from the middle third to the last. The first is for warming up."""
        (_, memory, later), (_, descriptors, more) = thirds(self.memory), thirds(self.descriptors)
        grown = {
            "memory": later > memory * (1 + SLACK_SHARE) + SLACK_BYTES,
            "descriptors": more > descriptors * (1 + SLACK_SHARE) + SLACK_DESCRIPTORS,
        }
        return [f"{self.name}: {what}" for what in grown if grown[what]]

    def __str__(self):
        memory = ", ".join(f"{value / MB:.1f}" for value in thirds(self.memory))
        descriptors = ", ".join(f"{value:.0f}" for value in thirds(self.descriptors))
        return f"| {self.name} | {memory} | {descriptors} | {self.cpu_seconds:.0f} s |"


class Crowd:
    """A server whose processes come and go, so that their sum jumps with no leak.

    Each one that lives for half the time is judged by itself. The others could only leak by
    growing larger than all before them, or by piling up.
    """

    def __init__(self, name, pid):
        self.name, self._server = name, psutil.Process(pid)
        self._largest = Gauge(f"{name}, its largest process", pid, family=max)
        self._members, self._counts = {}, []

    def read(self):
        self._largest.read()
        members = [self._server, *self._server.children(True)]
        self._counts.append(len(members))
        for process in members:
            with contextlib.suppress(psutil.NoSuchProcess):
                if process not in self._members:
                    title = " ".join(process.cmdline()).strip()[-40:]
                    self._members[process] = Gauge(f"{self.name}, {title}", process.pid)
                self._members[process].sample()

    @property
    def _gauges(self):
        lasting = (g for g in self._members.values() if 2 * len(g.memory) >= len(self._counts))
        return [self._largest, *lasting]

    @property
    def leaks(self):
        _, count, later = thirds(self._counts)
        piled = [f"{self.name}: processes"] * (later > count + SLACK_PROCESSES)
        return piled + [leak for gauge in self._gauges for leak in gauge.leaks]

    def __str__(self):
        return "\n".join(
            [*map(str, self._gauges), f"{self.name}: {thirds(self._counts)} processes"]
        )


def _open(process):
    """Its descriptors, less those of PostgreSQL's tables, which are a cache with its own limit."""
    count, paths = process.num_fds(), []
    for link in glob.glob(f"/proc/{process.pid}/fd/*"):
        with contextlib.suppress(OSError):
            paths.append(os.readlink(link))
    return count - sum(bool(re.search("/postgres/data/(base|global)/", path)) for path in paths)


def thirds(values):
    size = len(values)
    return [median(values[size * n // 3 : size * (n + 1) // 3]) for n in range(3)]
