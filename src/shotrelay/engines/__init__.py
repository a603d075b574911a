"""The engines, which move an image over a link."""

from shotrelay.cancel import Cancel, together
from shotrelay.config import Config, Link
from shotrelay.engines.command import CommandEngine
from shotrelay.engines.interface import Ends, Engine, Sent, TransferRequest
from shotrelay.engines.native import NativeEngine
from shotrelay.sites import Sites

__all__ = ["Engine", "Sent", "TransferRequest", "open_engine"]


def open_engine(
    config: Config, sites: Sites, link: Link, cancel: Cancel, pair: tuple[str, str] = ("", "")
) -> Engine:
    """Open the link's engine.

    `pair` names the sending and receiving nodes, if there are several.
    """
    sender, receiver = together(
        cancel,
        lambda _: sites.open_node(link.sender, pair[0]),
        lambda _: sites.open_node(link.receiver, pair[1]),
    )
    ends = Ends(link, sender, receiver, config.receiver_dials(link))
    return NativeEngine(ends) if link.engine == "native" else CommandEngine(ends)
