"""A site's store, as its agent takes it."""

from typing import Any

from shotrelay.errors import ShotrelayError
from shotrelay.logins import Connections
from shotrelay.sites import Node


def describe(node: Node, store_id: str | None, connections: Connections) -> dict[str, Any]:
    """`store_id` is what the catalog knows of its identity."""
    if node.site.store is None:
        raise ShotrelayError(f"{node.name} has no store: set sites.{node.name}.store")
    return {"path": node.site.store, "site": node.name, "id": store_id}
