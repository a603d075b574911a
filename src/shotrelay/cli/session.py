"""A context for work in the foreground."""

import os
import secrets
import socket
from collections.abc import Iterator
from contextlib import contextmanager

from shotrelay.cli import output
from shotrelay.config import Config
from shotrelay.engines.native import idle_engines_stopped
from shotrelay.steps.context import Context, open_context


@contextmanager
def foreground(config: Config) -> Iterator[Context]:
    holder = f"{socket.gethostname()}/{os.getpid()}/{secrets.token_hex(2)}"
    with (
        output.progress_bars() as bars,
        open_context(config, holder, progress=bars) as ctx,
        idle_engines_stopped(ctx.sites),
    ):
        yield ctx


def chosen_sources(config: Config, source: str | None) -> list[str]:
    if source is None:
        return list(config.sources)
    config.source(source)
    return [source]
