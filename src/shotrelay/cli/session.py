"""A context for work in the foreground."""

import os
import secrets
import socket
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from shotrelay.cli import output
from shotrelay.config import Config
from shotrelay.engines.native import idle_engines_stopped
from shotrelay.sites import Sites
from shotrelay.sites.credentials import NoConnections

if TYPE_CHECKING:
    from shotrelay.steps.context import Context


@contextmanager
def foreground(config: Config, soon_needed: Iterable[str] = ()) -> Iterator["Context"]:
    """Logs in at the sites `soon_needed` while the catalog is starting, to save time."""
    sites = Sites(config, NoConnections())
    sites.open_meanwhile(soon_needed)
    from shotrelay.steps.context import open_context

    holder = f"{socket.gethostname()}/{os.getpid()}/{secrets.token_hex(2)}"
    with (
        output.progress_bars() as bars,
        open_context(config, holder, progress=bars, sites=sites) as ctx,
        idle_engines_stopped(sites),
    ):
        yield ctx
