"""What the steps need from a site's machine."""

from dataclasses import dataclass
from typing import Protocol

from shotrelay.agent.client import Agent
from shotrelay.agent.node import Prepared
from shotrelay.agent.values import Slot
from shotrelay.config import Site

_SPOOL_SHARE = 0.8


@dataclass(frozen=True)
class SshAccess:
    """How an OpenSSH client reaches a node in the way that shotrelay did."""

    alias: str
    user: str
    port: int
    host_keys: tuple[str, ...]
    """Empty if only a CA or Kerberos vouches for the host."""
    identity_files: tuple[str, ...]
    config_file: str | None


class Node(Protocol):
    name: str
    """The name of its site."""

    title: str
    """For messages: its site, and which node it is where there are several."""

    site: Site
    agent: Agent

    address: str
    """The address that other sites connect to."""

    ssh: SshAccess | None

    def s5cmd(self) -> str:
        """The path of s5cmd on the node. It is uploaded if it is missing."""

    def close(self) -> None: ...


def slot(node: Node, volume: str, lease: int) -> Slot:
    return Slot(node.site.spool, volume, lease)


def spool_size(site: Site, prepared: Prepared) -> int:
    """The space that volumes may use in a node's spool, given the result of `prepare`."""
    room = prepared.spool_free + prepared.spool_used
    return site.spool_size or max(1, int(_SPOOL_SHARE * room))
