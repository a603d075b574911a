"""The API server's way to the catalog: one pool for the process, opened on first use."""

import atexit
import os
import threading
from contextlib import ExitStack

from shotrelay.cancel import in_background
from shotrelay.catalog import Catalog
from shotrelay.catalog.totals import coverage
from shotrelay.config import load
from shotrelay.embedded.catalog import open_catalog
from shotrelay.errors import ShotrelayError, UsageError
from shotrelay.provider.configuration import find

_opening = threading.Lock()
_opened: Catalog | None = None


def catalog() -> Catalog:
    """A failure isn't remembered, so the next request tries again."""
    global _opened
    if _opened is None:
        # Outside the lock, or requests would queue up behind a server that doesn't answer.
        with ExitStack() as stack:
            new = _open(stack)
            with _opening:
                if _opened is None:
                    _opened = new
                    atexit.register(stack.pop_all().close)
    return _opened


def recount(source: str) -> None:
    """After a change of rules. It can take minutes, so no request waits for it."""
    in_background(lambda: coverage.refresh(catalog(), source))


def _open(stack: ExitStack) -> Catalog:
    # With the URL alone, an API server needs no copy of the configuration.
    if url := os.environ.get("SHOTRELAY_CATALOG"):
        named = Catalog(url)
        stack.callback(named.close)
        named.prepare()
        return named
    try:
        config = load(find())
    except UsageError as error:
        # This is the server's error, not the visitor's.
        raise ShotrelayError(
            f"Airflow's API server needs SHOTRELAY_CATALOG or SHOTRELAY_CONFIG: {error}"
        ) from None
    return stack.enter_context(open_catalog(config))
