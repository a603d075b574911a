"""The two ends of a link on loopback, each a real agent with its real engine."""

import contextlib
import random
import time

import psutil

from tests.agent.driver import Agent

MB = 1_000_000


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.01)


def is_gone(process):
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


class End:
    def __init__(self, binary, spool, bind=None, wrapper=(), **options):
        self.binary, self.spool, self.wrapper = binary, spool, wrapper
        self.listen = bind and {"bind": bind, "port": 0}
        self.agent = Agent(binary, wrapper)
        self.open(**options)

    def open(self, **options):
        opened = self.agent.call("engine_open", spool=self.spool, listen=self.listen, **options)
        self.fingerprint, self.port = opened["fingerprint"], opened["port"]
        self.engine = psutil.Process(opened["pid"])

    def kill_engine(self):
        with contextlib.suppress(psutil.NoSuchProcess):
            self.engine.kill()
        wait_until(lambda: is_gone(self.engine))

    def replace_agent(self):
        self.agent.kill()
        self.agent = Agent(self.binary, self.wrapper)

    def close(self):
        self.agent.kill()
        self.kill_engine()

    def image(self, volume="v"):
        return self.spool / volume / "image.erofs"

    def journalled_chunks(self, volume="v"):
        journal = self.spool / volume / "journal"
        entries = journal.read_bytes() if journal.exists() else b""
        return sum(any(entries[at : at + 40]) for at in range(0, len(entries), 40))


class Link:
    """`settings` are the link's arguments, which a test may change between calls."""

    def __init__(self, sender, receiver, **settings):
        self.sender, self.receiver = sender, receiver
        self.settings = {"name": "a>b", "rate_bps": 8e9} | settings
        self.sizes = {}

    @property
    def listener(self):
        return self.receiver if self.receiver.port else self.sender

    def put(self, size, volume="v"):
        """Gives the sender an image, and returns its bytes."""
        data = random.Random(volume).randbytes(size)
        self.sender.image(volume).parent.mkdir(exist_ok=True)
        self.sender.image(volume).write_bytes(data)
        self.sizes[volume] = size
        return data

    def send(self, volume="v", **transfer):
        return self._start("engine_send", self.sender, self.receiver, volume, transfer)

    def receive(self, volume="v", **transfer):
        return self._start("engine_receive", self.receiver, self.sender, volume, transfer)

    def start(self, volume="v", **transfer):
        return self.send(volume, **transfer), self.receive(volume, **transfer)

    def finish(self, calls):
        """Both ends' results in one."""
        return self.sender.agent.finish(calls[0]) | self.receiver.agent.finish(calls[1])

    def move(self, volume="v", **transfer):
        return self.finish(self.start(volume, **transfer))

    def set_rate(self, rate_bps):
        self.settings["rate_bps"] = rate_bps
        link = self.settings["name"]
        self.sender.agent.call("engine_rate", spool=self.sender.spool, link=link, rate_bps=rate_bps)

    def _start(self, op, end, other, volume, transfer):
        link = {
            "peer": other.fingerprint,
            "dial": end is not self.listener,
            "paths": [path(self.listener.port)],
        }
        usual = {"volume": volume, "lease": 1, "size": self.sizes.get(volume), "hash": "first"}
        arguments = {"link": link | self.settings, "transfer": usual | transfer}
        return end.agent.start(op, spool=end.spool, timeline=True, **arguments)


def path(port, remote="127.0.0.1", **more):
    return {"local": None, "remote": remote, "port": port} | more
