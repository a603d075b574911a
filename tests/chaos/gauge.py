"""Follows the memory and the descriptors of a long-lived process, or of a family of them."""

import contextlib
from statistics import median

import psutil

MB = 10**6
SLACK_SHARE, SLACK_BYTES, SLACK_DESCRIPTORS = 0.05, 2 * MB, 5


class Gauge:
    def __init__(self, name, pid, *, family=None):
        """`family` is `sum` or `max`, over the process and its descendants."""
        self.name, self._process, self._family = name, psutil.Process(pid), family
        self.memory, self.descriptors, self._cpu = [], [], []

    def read(self):
        """Memory is what is resident, less mapped files and PostgreSQL's shared buffers."""
        assert self._process.is_running(), f"{self.name} didn't last"
        memory, descriptors, cpu = [], [], 0
        for process in [self._process, *(self._process.children(True) if self._family else ())]:
            with contextlib.suppress(psutil.NoSuchProcess):
                sizes, count, times = process.memory_info(), process.num_fds(), process.cpu_times()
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


def thirds(values):
    size = len(values)
    return [median(values[size * n // 3 : size * (n + 1) // 3]) for n in range(3)]
