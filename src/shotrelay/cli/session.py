"""A context for work in the foreground."""

import getpass
import os
import secrets
import socket
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import TYPE_CHECKING

from shotrelay.cancel import Cancel
from shotrelay.cli import output
from shotrelay.config import Config
from shotrelay.engines import warm_links
from shotrelay.engines.native import idle_engines_stopped
from shotrelay.sites import Sites
from shotrelay.sites.credentials import NoConnections

if TYPE_CHECKING:
    from shotrelay.steps.context import Context


@contextmanager
def foreground(config: Config, soon_needed: Collection[str] = ()) -> Iterator["Context"]:
    """Connects to the sites `soon_needed`, and between them, while the catalog is starting."""
    sites = Sites(config, NoConnections())
    sites.open_meanwhile(soon_needed)
    warm_links(config, sites, soon_needed, warming := Cancel())
    from shotrelay.steps.context import open_context

    holder = f"{socket.gethostname()}/{os.getpid()}/{secrets.token_hex(2)}"
    with (
        output.progress_bars() as bars,
        open_context(config, holder, progress=bars, sites=sites) as ctx,
        idle_engines_stopped(sites),
    ):
        try:
            yield replace(ctx, person=person())
        finally:
            warming.set()


def person() -> str:
    try:
        account = os.environ.get("SUDO_USER") or getpass.getuser()
    except (KeyError, OSError):
        account = f"uid {os.getuid()}"
    return f"{account}@{socket.gethostname()}"
