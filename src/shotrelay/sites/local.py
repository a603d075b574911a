"""This machine as a site."""

import os
import subprocess
from collections.abc import Callable, Sequence
from typing import IO

from shotrelay import programs
from shotrelay.agent.client import Agent, Pipes
from shotrelay.codes import Code
from shotrelay.config import Site
from shotrelay.errors import ShotrelayError, fix_for_limit
from shotrelay.sites.node import SshAccess


def start_agent(site: str, argv: Sequence[str]) -> Agent:
    """Start an agent on this machine. `argv` ends with the agent's path."""
    pipe = subprocess.PIPE
    try:
        # In its own session it doesn't get Ctrl-C. It stops cleanly when its stdin closes.
        process = subprocess.Popen(
            [*argv, "serve"], stdin=pipe, stdout=pipe, stderr=pipe, start_new_session=True
        )
    except OSError as error:
        fix = fix_for_limit(error) or f"check sites.{site}.agent_path, or install shotrelay again"
        raise ShotrelayError(
            f"{site}: can't run {argv[0]}: {error.strerror}: {fix}", Code.AGENT_UNUSABLE
        ) from None
    assert process.stdin and process.stdout and process.stderr
    stdin = process.stdin

    def write(line: bytes) -> None:
        # Bypass the buffer, whose lock would make `close` wait for an agent that hangs.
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

    return Agent(site, Pipes(write, _reader(process.stdout), _reader(process.stderr), close))


def _reader(pipe: IO[bytes]) -> Callable[[int], bytes]:
    return lambda most: os.read(pipe.fileno(), most)


class LocalNode:
    def __init__(self, name: str, site: Site) -> None:
        self.name = self.title = name
        self.site = site
        self.address = site.address or "127.0.0.1"
        self.ssh: SshAccess | None = None
        self.agent = start_agent(name, [site.agent_path or str(programs.agent())])

    def s5cmd(self) -> str:
        return self.site.s5cmd_path or str(programs.s5cmd())

    def close(self) -> None:
        self.agent.close()
