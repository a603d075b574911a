"""The nodes where the agent runs: this machine, and others over SSH."""

import threading
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress

from shotrelay.config import Config
from shotrelay.errors import ShotrelayError
from shotrelay.logins import Connections
from shotrelay.sites.local import LocalNode
from shotrelay.sites.node import Node

__all__ = ["Node", "Sites"]


class Sites:
    """Opens each site once, and again after its connection broke."""

    def __init__(self, config: Config, connections: Connections) -> None:
        self._config = config
        self._connections = connections
        self._nodes: dict[str, Node] = {}
        self._locks: dict[str, threading.Lock] = defaultdict(threading.Lock)

    def open(self, name: str) -> Node:
        with self._locks[name]:
            node = self._nodes.get(name)
            if node is None or not node.agent.alive:
                if node:
                    self._nodes.pop(name).close()
                node = self._nodes[name] = self._connect(name)
            return node

    def _connect(self, name: str) -> Node:
        site = self._config.sites.get(name)
        if site is None:
            raise ShotrelayError(f"the site {name} is no longer configured")
        if site.is_local:
            return LocalNode(name, site)
        # Imported late, because paramiko is slow to load and many tasks need none.
        from shotrelay.sites.remote import RemoteNode

        login = self._connections.ssh(site.ssh_conn_id) if site.ssh_conn_id else None
        return RemoteNode(name, site, login)

    def open_meanwhile(self, names: Iterable[str]) -> None:
        """A login at a distant site takes seconds, which other work can hide."""

        def connect(name: str) -> None:
            # Whoever needs the site meets the fault again, and reports it.
            with suppress(ShotrelayError):
                self.open(name)

        for name in names:
            threading.Thread(target=connect, args=(name,), daemon=True).start()

    def opened(self) -> list[Node]:
        return [node for node in list(self._nodes.values()) if node.agent.alive]

    def close(self) -> None:
        while self._nodes:
            self._nodes.popitem()[1].close()
