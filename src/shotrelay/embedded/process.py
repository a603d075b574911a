"""A server that runs as a child of this process and ends with it."""

import contextlib
import os
import shutil
import signal
import socket
import subprocess
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Self

import psutil

from shotrelay.errors import ShotrelayError

LOOPBACK = "127.0.0.1"


def free_port(preferred: int = 0) -> int:
    """The preferred port on loopback, or any other if it is taken."""
    with socket.socket() as probe:
        probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        try:
            probe.bind((LOOPBACK, preferred))
        except OSError:
            probe.bind((LOOPBACK, 0))
        return int(probe.getsockname()[1])


def listens(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex((LOOPBACK, port)) == 0


class Service:
    def __init__(
        self, name: str, argv: Sequence[str], log: Path, env: Mapping[str, str] | None = None
    ) -> None:
        self.name = name
        self.log = log
        log.parent.mkdir(parents=True, exist_ok=True)
        # So that a SIGKILL of this process doesn't leave the server running.
        setpriv = shutil.which("setpriv")
        die_with_parent = [setpriv, "--pdeathsig", "TERM", "--"] if setpriv else []
        with log.open("ab") as output:
            self.process = subprocess.Popen(
                [*die_with_parent, *argv],
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=subprocess.STDOUT,
                env=env,
                start_new_session=True,
            )
        threading.Thread(target=_end_orphans, args=(self.process.pid,), daemon=True).start()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def check(self) -> None:
        if (status := self.process.poll()) is not None:
            raise ShotrelayError(f"{self.name} stopped with status {status}: see {self.log}")

    def listens_on(self, port: int) -> bool:
        """Whether this server has the port. Another local user could have taken it first."""
        with contextlib.suppress(psutil.Error):
            return any(
                found.status == psutil.CONN_LISTEN and found.laddr == (LOOPBACK, port)
                for found in psutil.Process(self.process.pid).net_connections("tcp4")
            )
        return False

    def wait_until(self, ready: Callable[[], bool], seconds: float = 180) -> None:
        deadline = time.monotonic() + seconds
        while not ready():
            self.check()
            if time.monotonic() > deadline:
                raise ShotrelayError(f"{self.name} isn't ready after {seconds} s: see {self.log}")
            time.sleep(0.2)

    def stop(self) -> None:
        stop_all([self])


def _end_orphans(leader: int) -> None:
    """When a server dies, its workers would wait for it for ever. They share its session."""
    with contextlib.suppress(ChildProcessError):
        os.waitid(os.P_PID, leader, os.WEXITED | os.WNOWAIT)
    for pid in psutil.pids():
        with contextlib.suppress(OSError):
            if os.getsid(pid) == leader:
                os.kill(pid, signal.SIGKILL)


def stop_all(services: Sequence[Service], grace_seconds: float = 10) -> None:
    """Stop the services and all their descendants, some of which have sessions of their own."""
    family: list[psutil.Process] = []
    for service in services:
        if service.process.poll() is None:
            with contextlib.suppress(psutil.NoSuchProcess, ProcessLookupError):
                parent = psutil.Process(service.process.pid)
                family += [parent, *parent.children(recursive=True)]
                os.killpg(parent.pid, signal.SIGTERM)
    deadline = time.monotonic() + grace_seconds
    for service in services:
        with contextlib.suppress(subprocess.TimeoutExpired):
            service.process.wait(max(0, deadline - time.monotonic()))
    for process in family:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()
    for service in services:
        service.process.wait()
