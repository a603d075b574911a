"""Sites as network namespaces, joined by emulated long links. Needs root and `ip`.

with Network() as network:
    tokyo, rec = network.site("tokyo"), network.site("rec")
    link = network.link(tokyo, rec, Shape(rtt_ms=400))
    subprocess.run(tokyo.argv("ping", "-c1", link.far_address))

The namespaces have no route to anywhere else, and nothing outside them is changed.
"""

import fcntl
import os
import shutil
import struct
import subprocess
import tempfile
import uuid
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Self

# From linux/if_tun.h.
_TUNSETIFF, _TUNSETOFFLOAD = 0x400454CA, 0x400454D0
_TUN_WITH_PREAMBLE = 0x0001 | 0x1000 | 0x4000
_CHECKSUM_AND_TSO = 0x01 | 0x02 | 0x04

# What a long-term kernel has when nobody tunes it. Routes also name cubic, its default.
_STOCK_SETTINGS = (
    "net.ipv4.tcp_rmem=4096 131072 6291456",
    "net.ipv4.tcp_wmem=4096 16384 4194304",
    "net.ipv4.tcp_no_metrics_save=1",
)


@dataclass(frozen=True)
class Shape:
    rtt_ms: float
    rate_bps: float = 10e9
    loss: float = 0.0
    mtu: int = 9000
    queue_ms: float = 20
    congestion_control: str = "cubic"


@dataclass(frozen=True)
class Site:
    name: str
    namespace: str

    def argv(self, *argv: str | Path) -> list[str]:
        """The command that runs `argv` at this site."""
        return ["ip", "netns", "exec", self.namespace, *map(str, argv)]

    def ip(self, *argv: str) -> None:
        subprocess.run(["ip", "-n", self.namespace, *argv], check=True)

    @property
    def hosts_file(self) -> Path:
        """`ip netns exec` shows it as /etc/hosts."""
        return Path("/etc/netns", self.namespace, "hosts")


@dataclass(frozen=True)
class Link:
    near: Site
    far: Site
    near_address: str
    far_address: str
    device: str

    def cut(self) -> None:
        """From now on the far site hears nothing, and nobody is told."""
        self.far.ip("link", "set", self.device, "down")


class Network:
    """Whoever starts a process at a site stops it before the network closes."""

    def __init__(self) -> None:
        self._undo = ExitStack()
        self._tag = f"shotrelay-{uuid.uuid4().hex[:6]}"
        self._links = 0
        self._wire: Path | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._undo.close()

    def site(self, name: str) -> Site:
        site = Site(name, f"{self._tag}-{name}")
        subprocess.run(["ip", "netns", "add", site.namespace], check=True)
        self._undo.callback(subprocess.run, ["ip", "netns", "delete", site.namespace], check=False)
        site.ip("link", "set", "lo", "up")
        subprocess.run(site.argv("sysctl", "-qw", *_STOCK_SETTINGS), check=True)
        site.hosts_file.parent.mkdir(parents=True)
        self._undo.callback(shutil.rmtree, site.hosts_file.parent)
        site.hosts_file.write_text(f"127.0.0.1 localhost {os.uname().nodename}\n")
        return site

    def link(self, near: Site, far: Site, shape: Shape) -> Link:
        self._links += 1
        # 198.18.0.0/15 is set aside for benchmarks.
        subnet, device = f"198.18.{self._links}", f"link{self._links}"
        link = Link(near, far, f"{subnet}.1", f"{subnet}.2", device)
        with ExitStack() as opened:
            fds = []
            for site, address in (near, link.near_address), (far, link.far_address):
                fds.append(os.open("/dev/net/tun", os.O_RDWR | os.O_NONBLOCK))
                opened.callback(os.close, fds[-1])
                _give_device(fds[-1], site, device)
                site.ip("address", "add", f"{address}/32", "dev", device)
                site.ip("link", "set", device, "mtu", str(shape.mtu), "txqueuelen", "20000", "up")
                congestion = ("congctl", shape.congestion_control)
                site.ip("route", "add", f"{subnet}.0/24", "dev", device, *congestion)
                # GridFTP looks both addresses up.
                with site.hosts_file.open("a") as hosts:
                    hosts.write(f"{link.near_address} {near.name}\n{link.far_address} {far.name}\n")
            self._start_wire(fds, shape)
        return link

    def _start_wire(self, fds: list[int], shape: Shape) -> None:
        numbers = *fds, shape.rtt_ms / 2e3, shape.rate_bps, shape.queue_ms / 1e3, shape.loss
        # A wire that waited for the processor would add delay of its own.
        argv = ["nice", "-n", "-10", str(self._built_wire()), *map(str, numbers)]
        pipe = subprocess.PIPE
        wire = self._undo.enter_context(
            subprocess.Popen(argv, stdin=pipe, stdout=pipe, pass_fds=fds)
        )
        if not (wire.stdout and wire.stdout.readline()):
            raise RuntimeError("the link emulator didn't start")

    def _built_wire(self) -> Path:
        if self._wire is None:
            self._wire = Path(self._undo.enter_context(tempfile.TemporaryDirectory()), "wire")
            source = Path(__file__).with_name("wire.rs")
            subprocess.run(["rustc", "--edition=2021", "-O", "-o", self._wire, source], check=True)
        return self._wire


def _give_device(fd: int, site: Site, name: str) -> None:
    request = struct.pack("16sH22x", b"shotrelay%d", _TUN_WITH_PREAMBLE)
    made = fcntl.ioctl(fd, _TUNSETIFF, request)[:16].rstrip(b"\0").decode()
    fcntl.ioctl(fd, _TUNSETOFFLOAD, _CHECKSUM_AND_TSO)
    subprocess.run(["ip", "link", "set", made, "netns", site.namespace, "name", name], check=True)
