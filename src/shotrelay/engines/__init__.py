"""The engines, which move a volume over a link."""

from collections.abc import Collection
from contextlib import suppress
from datetime import UTC, datetime
from functools import partial

from shotrelay.cancel import Cancel, in_background, together
from shotrelay.config import Config, Link
from shotrelay.engines.command import CommandEngine
from shotrelay.engines.interface import Ends, Engine, Sent, TransferRequest
from shotrelay.engines.native import NativeEngine
from shotrelay.errors import ShotrelayError
from shotrelay.sites import Sites

__all__ = ["Engine", "Sent", "TransferRequest", "open_engine", "warm_links"]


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


def warm_links(config: Config, sites: Sites, among: Collection[str], cancel: Cancel) -> None:
    """Connects the native links between these sites in the background, to save round trips."""

    def warm(link: Link) -> None:
        at_rate = link.model_copy(update={"rate": link.rate_at(datetime.now(UTC))})
        # The first transfer gets the same error again, and reports it.
        with suppress(ShotrelayError):
            # Not in a pool, whose threads would keep the command from ending.
            sender, receiver = sites.open_node(link.sender, ""), sites.open_node(link.receiver, "")
            NativeEngine(Ends(at_rate, sender, receiver, config.receiver_dials(link))).warm(cancel)

    for link in config.links:
        ends = (link.sender, link.receiver)
        is_far = not all(config.sites[end].is_local for end in ends)
        # With several pairs of nodes, only a transfer knows its pair and its share of the rate.
        is_known = link.engine == "native" and not config.has_several_pairs(link)
        if is_far and is_known and all(end in among for end in ends):
            in_background(partial(warm, link))
