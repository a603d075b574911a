"""The real command line in a process of its own, which a test can hold at any call to an agent.

It is forked from a server that has the imports loaded, so a restart costs little.
"""

import contextlib
import itertools
import json
import multiprocessing
import os
import socket
import sys
import threading
import time
import uuid
from dataclasses import dataclass

from shotrelay.agent.client import Agent
from shotrelay.cli import main

PATIENCE = 200
_forks = multiprocessing.get_context("forkserver")
_forks.set_forkserver_preload([__name__, "tests.chaos.preloaded"])


@dataclass
class Call:
    op: str
    site: str
    volume: str | None
    phase: str = "before"
    """Then `sent`, any number of `progress`, and `after` or `failed`."""
    share: float = 0

    @property
    def is_open(self):
        return self.phase in ("sent", "progress")


class Command:
    """With `held`, no call goes ahead but while the test is in `until`, or after `let_go`."""

    def __init__(self, config, args, *, held=False):
        self.calls = {}
        self._free = not held
        self._wanted = self._caught = None
        self._change = threading.Condition()
        self._output = (
            config.parent / "logs" / f"{time.time():.3f}-{args[0]}-{uuid.uuid4().hex[:4]}"
        )
        self._output.parent.mkdir(exist_ok=True)
        address = f"\0shotrelay-chaos-{uuid.uuid4().hex}"
        self._listener = socket.socket(socket.AF_UNIX)
        self._listener.bind(address)
        self._listener.listen(128)
        threading.Thread(target=self._accept, daemon=True).start()
        self.process = _forks.Process(target=_main, args=(config, args, address, self._output))
        self.process.start()

    @property
    def running(self):
        return self.process.is_alive()

    @property
    def said(self):
        return self._read("out")[-600:] + self._read("err")

    @property
    def json(self):
        return json.loads(self._read("out"))

    def until(self, phase, op, site=None, share=0):
        """Run up to such a call, and hold there. None is ever missed."""

        def wanted(call):
            found = (call.phase, call.op) == (phase, op)
            return found and site in (None, call.site) and call.share >= share

        call = self.until_any(wanted)
        assert call, f"it never came to {phase} {op}:\n{self.said}"
        return call

    def until_any(self, wanted):
        """None if the command ends first."""
        deadline = time.monotonic() + PATIENCE
        with self._change:
            self._free, self._wanted, self._caught = False, wanted, None
            self._change.notify_all()
            while not self._change.wait_for(lambda: self._caught, 0.2) and self.running:
                assert time.monotonic() < deadline, f"it hangs:\n{self.said}"
            return self._caught

    def let_go(self):
        with self._change:
            self._free, self._wanted = True, None
            self._change.notify_all()

    def finish(self, status=0):
        self.let_go()
        self.process.join(PATIENCE)
        assert not self.running, f"it hangs:\n{self.said}"
        self.close()
        assert "Traceback" not in self.said, self.said
        assert status in (None, self.process.exitcode), f"{self.process.exitcode}\n{self.said}"
        return self

    def close(self):
        self.process.kill()
        self.process.join()
        self.let_go()
        with contextlib.suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def _read(self, stream):
        path = f"{self._output}.{stream}"
        with contextlib.suppress(FileNotFoundError), open(path, errors="replace") as file:
            return file.read()
        return ""

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                caller, _ = self._listener.accept()
                threading.Thread(target=self._hear, args=(caller,), daemon=True).start()

    def _hear(self, caller):
        with contextlib.suppress(OSError), caller, caller.makefile("rb") as lines:
            for line in lines:
                number, about, phase, share = json.loads(line)
                with self._change:
                    call = self.calls.setdefault(number, Call(*about))
                    call.phase, call.share = phase, share
                    self._change.notify_all()
                    if phase != "failed":
                        self._gate(call)
                caller.sendall(b".")

    def _gate(self, call):
        self._change.wait_for(lambda: self._free or self._wanted)
        if self._wanted and self._wanted(call):
            self._wanted, self._caught = None, call
            self._change.notify_all()
            self._change.wait_for(lambda: self._free or self._wanted)


def _main(config, args, address, output):
    os.chdir(config.parent)
    for number, stream in enumerate(("out", "err"), 1):
        os.dup2(os.open(f"{output}.{stream}", os.O_WRONLY | os.O_CREAT), number)
    os.environ |= dict.fromkeys(("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"), "local")
    _announce_calls(address)
    sys.argv = ["shotrelay", "--config", str(config), *args]
    main.main()


def _announce_calls(address):
    stream, send = Agent.stream, Agent._send
    numbers, current = itertools.count(), threading.local()

    def announced_send(agent, *message):
        send(agent, *message)
        if announce := vars(current).pop("announce", None):
            announce("sent")

    def announced_stream(agent, op, cancel, /, **args):
        volume = (args.get("slot") or args.get("transfer") or {}).get("volume")
        call = [next(numbers), [op, agent._site, volume]]
        with socket.socket(socket.AF_UNIX) as test:
            test.connect(address)

            def announce(phase, share=0):
                test.sendall(json.dumps([*call, phase, share]).encode() + b"\n")
                test.recv(1)

            announce("before")
            current.announce = announce
            try:
                with contextlib.closing(stream(agent, op, cancel, **args)) as events:
                    while True:
                        event = next(events)
                        announce("progress", event.get("bytes", 0) / (event.get("total") or 1))
                        yield event
            except StopIteration as end:
                announce("after", 1)
                return end.value
            except BaseException:
                vars(current).clear()
                announce("failed")
                raise

    Agent.stream, Agent._send = announced_stream, announced_send
