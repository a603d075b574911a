"""This machine as a site."""

from collections.abc import Mapping, Sequence

from shotrelay import programs
from shotrelay.agent.client import Agent
from shotrelay.codes import Code
from shotrelay.config import Site
from shotrelay.errors import ShotrelayError, fix_for_limit
from shotrelay.sites import shell
from shotrelay.sites.node import SshAccess


def start_agent(site: str, argv: Sequence[str], environment: Mapping[str, str] = {}) -> Agent:
    """Start an agent on this machine. `argv` ends with the agent's path."""
    try:
        _, pipes = shell.start([*argv, "serve"])
    except OSError as error:
        fix = fix_for_limit(error) or f"check sites.{site}.agent_path, or install shotrelay again"
        raise ShotrelayError(
            f"{site}: can't run {argv[0]}: {error.strerror}: {fix}", Code.AGENT_UNUSABLE
        ) from None
    return Agent(site, pipes, environment=environment)


class LocalNode:
    def __init__(self, name: str, site: Site) -> None:
        self.name = self.title = name
        self.site = site
        self.address = site.address or "127.0.0.1"
        self.ssh: SshAccess | None = None
        self.agent = start_agent(name, [site.agent_path or str(programs.agent())], site.environment)

    def s5cmd(self) -> str:
        return self.site.s5cmd_path or str(programs.s5cmd())

    def close(self) -> None:
        self.agent.close()
