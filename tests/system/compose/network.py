"""A network of its own for each service, on one bridge. Nothing leads out of it."""

import ctypes
import secrets
import subprocess
from contextlib import ExitStack, contextmanager

_CLONE_NEWNET = 0x40000000


class Network(ExitStack):
    def __init__(self):
        super().__init__()
        self.addresses = {}
        self._prefix = f"compose-{secrets.token_hex(4)}"

    def __enter__(self):
        self._make("hub", "link add br0 type bridge", "link set br0 up")
        self._ip("hub", "address add 10.88.0.1/24 dev br0")
        return super().__enter__()

    def join(self, name):
        if name not in self.addresses:
            address = self.addresses[name] = f"10.88.0.{len(self.addresses) + 2}"
            self._make(name, f"link add eth0 type veth peer name {name} netns {self._prefix}-hub")
            self._ip(name, f"address add {address}/24 dev eth0", "link set eth0 up")
            self._ip("hub", f"link set {name} master br0 up")

    def path(self, name):
        return f"/run/netns/{self._prefix}-{name}"

    @contextmanager
    def entered(self):
        """The sockets that this thread makes meanwhile reach the services."""
        setns = ctypes.CDLL(None).setns
        with open("/proc/thread-self/ns/net") as own, open(self.path("hub")) as hub:
            assert setns(hub.fileno(), _CLONE_NEWNET) == 0
            try:
                yield
            finally:
                assert setns(own.fileno(), _CLONE_NEWNET) == 0

    def _make(self, name, *commands):
        subprocess.run(["ip", "netns", "add", f"{self._prefix}-{name}"], check=True)
        self.callback(subprocess.run, ["ip", "netns", "delete", f"{self._prefix}-{name}"])
        self._ip(name, "link set lo up", *commands)

    def _ip(self, name, *commands):
        argv = ["ip", "-netns", f"{self._prefix}-{name}", "-batch", "-"]
        subprocess.run(argv, input="\n".join(commands), text=True, check=True)
