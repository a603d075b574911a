"""What both ways to log in give: a shell on the node."""

import os
import re
import subprocess
from collections.abc import Callable, Sequence
from typing import IO, Protocol

from shotrelay.agent.client import Pipes
from shotrelay.errors import ShotrelayError
from shotrelay.sites.node import SshAccess

TIMEOUT = 30
KEEPALIVE_SECONDS = 10


class Shell(Protocol):
    hostname: str
    access: SshAccess

    def run(self, command: str) -> Pipes:
        """Has the account's login shell run the command."""

    def fault(self, said: str) -> ShotrelayError | None:
        """After the last command has failed: the error if SSH was the cause. `said` is stderr."""

    def close(self) -> None: ...


def command(argv: Sequence[str]) -> str:
    """A line that sh, csh and fish read alike. They disagree on quotes, but not on backslashes."""
    return " ".join(re.sub(r"[^\w@+:,./\x80-\U0010ffff-]", r"\\\g<0>", word) for word in argv)


def start(argv: Sequence[str]) -> tuple[subprocess.Popen[bytes], Pipes]:
    """Starts a program on this machine. It must end when its stdin closes."""
    pipe = subprocess.PIPE
    # In its own session it doesn't get Ctrl-C, and can't ask a terminal for a password.
    process = subprocess.Popen(argv, stdin=pipe, stdout=pipe, stderr=pipe, start_new_session=True)
    assert process.stdin and process.stdout and process.stderr
    stdin = process.stdin

    def write(line: bytes) -> None:
        # Bypass the buffer, whose lock would make `close` wait for a program that hangs.
        rest = memoryview(line)
        while rest:
            rest = rest[os.write(stdin.fileno(), rest) :]

    def close() -> None:
        stdin.close()
        try:
            process.wait(10)
        except subprocess.TimeoutExpired:
            process.kill()
            process.wait()

    return process, Pipes(write, _reader(process.stdout), _reader(process.stderr), close)


def _reader(pipe: IO[bytes]) -> Callable[[int], bytes]:
    return lambda most: os.read(pipe.fileno(), most)
