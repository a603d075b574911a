"""A site's store: as its agent takes it, and where things are in it."""

from urllib.parse import quote

from shotrelay import text
from shotrelay.agent.values import S3, Store
from shotrelay.codes import Code
from shotrelay.config import Site
from shotrelay.errors import ShotrelayError
from shotrelay.sites import Node
from shotrelay.sites.credentials import Connections

_LONGEST_CAMPAIGN = 200


def describe(node: Node, store_id: str | None, connections: Connections) -> Store:
    """`store_id` is what the catalog knows of its identity. The result may hold secrets."""
    site = node.site
    if site.store is None:
        raise ShotrelayError(
            f"{node.name} has no store: set sites.{node.name}.store", Code.CONFIGURATION
        )
    return Store(
        site.store,
        node.name,
        store_id,
        format=site.store_format,
        group=site.store_group,
        mode=site.store_mode,
        s3=_s3(node, connections) if site.store_in_s3 else None,
    )


def _s3(node: Node, connections: Connections) -> S3:
    # Imported late, because boto3 is slow to load and most stores need none.
    from shotrelay.sources.s3_login import for_store

    return for_store(node.name, node.site, connections)


def location(site: Site, source: str, campaign: str | None, volume: str, path: bytes) -> str:
    """The file or object that holds a revision: in a store of volumes, that is the image.

    `volume` brought it to the site, and `path` is its key, or the escaped path that publish gave.
    """
    if site.store_format == "files":
        return f"{site.store}/{source}/{text.decode(path)}"
    folder = quote(text.encode(campaign or ""), safe="")
    if folder.startswith((".", "_")):
        folder = f"%{ord(folder[0]):02X}{folder[1:]}"
    return f"{site.store}/{source}/{folder[:_LONGEST_CAMPAIGN] or '_'}/{volume}.erofs"
