"""The nodes where the agent runs: this machine, and others over SSH."""

import functools
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress

from shotrelay.codes import Code
from shotrelay.config import Config, Site
from shotrelay.errors import ShotrelayError
from shotrelay.sites import first_reachable
from shotrelay.sites.credentials import Connections
from shotrelay.sites.local import LocalNode
from shotrelay.sites.node import Node

__all__ = ["Node", "Sites"]

_CHOICE_SECONDS = 5


class Sites:
    """Opens each node once, and again after its connection broke."""

    def __init__(self, config: Config, connections: Connections) -> None:
        self._config = config
        self._connections = connections
        self._nodes: dict[tuple[str, str], Node] = {}
        self._locks: dict[tuple[str, str], threading.Lock] = defaultdict(threading.Lock)
        self._chosen: dict[str, tuple[Node, float]] = {}
        self.known_down: Callable[[str], Collection[str]] = lambda _: ()
        """Returns the nodes of a site that the catalog knows to be down."""

    def open(self, name: str) -> Node:
        """Open any node that can do work for the whole site."""
        site = self._site(name)
        node, until = self._chosen.get(name, (None, 0))
        if not (node and node.agent.alive and time.monotonic() < until):
            down, warm = self.known_down(name), [node, *self.opened()]
            order = [n.site.node_name for n in warm if n and n.name == name] + list(site.nodes)
            names = [one for one in dict.fromkeys(order) if one not in down] or list(site.nodes)
            openers = [functools.partial(self.open_node, name, one) for one in names]
            node = first_reachable.choose(openers, self._config.directories_at(name))
            self._chosen[name] = node, time.monotonic() + _CHOICE_SECONDS
        return node

    def open_node(self, name: str, node_name: str) -> Node:
        """Open the named node, or the first one. A site's only node matches any name."""
        site = self._site(name)
        settings = site.nodes.get(node_name, site.nodes.get("")) if node_name else site.each_node[0]
        if settings is None:
            raise ShotrelayError(
                f"{name}: the node {node_name} is no longer configured: add it again, "
                f"or run a sync to plan without it",
                Code.CONFIGURATION,
            )
        with self._locks[key := (name, settings.node_name)]:
            node = self._nodes.get(key)
            if node is None or not node.agent.alive:
                if node:
                    self._nodes.pop(key).close()
                node = self._nodes[key] = self._connect(name, settings)
            return node

    def _site(self, name: str) -> Site:
        if name not in self._config.sites:
            raise ShotrelayError(
                f"the site {name} is no longer configured: add [sites.{name}] again, "
                f"or run a sync to plan without it",
                Code.CONFIGURATION,
            )
        return self._config.sites[name]

    def _connect(self, name: str, site: Site) -> Node:
        if site.is_local:
            return LocalNode(name, site)
        # Imported late, because paramiko is slow to load and many tasks need none.
        from shotrelay.sites.remote import RemoteNode

        login = self._connections.ssh(site.ssh_conn_id) if site.ssh_conn_id else None
        return RemoteNode(name, site, login)

    def open_meanwhile(self, names: Iterable[str], node_name: str | None = None) -> None:
        """Start logging in in the background, since that takes seconds at a distant site."""

        def connect(name: str, node: str) -> None:
            # The code that needs the site gets the same error again, and reports it.
            with suppress(ShotrelayError):
                self.open_node(name, node)

        for name in (name for name in names if name in self._config.sites):
            for node in self._config.sites[name].nodes if node_name is None else [node_name]:
                threading.Thread(target=connect, args=(name, node), daemon=True).start()

    def opened(self) -> list[Node]:
        return [node for node in list(self._nodes.values()) if node.agent.alive]

    def close(self) -> None:
        while self._nodes:
            self._nodes.popitem()[1].close()
