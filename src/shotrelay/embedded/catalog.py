"""Opens the configured catalog, or else the one in the embedded PostgreSQL."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from shotrelay.catalog import Catalog
from shotrelay.config import Config
from shotrelay.embedded.postgres import Postgres


@contextmanager
def open_catalog(
    config: Config, *, any_version: bool = False, holder: str = ""
) -> Iterator[Catalog]:
    with ExitStack() as stack:
        if config.catalog:
            catalog = Catalog(config.catalog.get_secret_value(), holder=holder)
        else:
            server = stack.enter_context(Postgres(config.state_dir))
            catalog = Catalog(server.url(), server.revive, f"state_dir {config.state_dir}", holder)
        stack.callback(catalog.close)
        if not any_version:
            catalog.prepare()
        yield catalog
