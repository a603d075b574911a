"""What the steps need from a site's machine."""

from dataclasses import dataclass
from typing import Any, Protocol

from shotrelay.config import Site
from shotrelay.sites.agent import Agent


@dataclass(frozen=True)
class SshAccess:
    """How an OpenSSH client reaches a node in the way that shotrelay did."""

    alias: str
    user: str
    port: int
    host_key: str
    identity_files: tuple[str, ...]
    config_file: str | None


class Node(Protocol):
    name: str
    site: Site
    agent: Agent

    address: str
    """Where other sites dial it."""

    ssh: SshAccess | None

    def s5cmd(self) -> str:
        """The program's path on the node, where it is put if need be."""

    def close(self) -> None: ...


def slot(node: Node, volume: str, lease: int) -> dict[str, Any]:
    """A volume's place in the node's spool, as the agent takes it."""
    return {"spool": node.site.spool, "volume": volume, "lease": lease}
