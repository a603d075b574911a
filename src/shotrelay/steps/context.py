"""What a step needs from its caller: the configuration, the catalog, the sites and sources."""

import logging
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from typing import TypeVar

import tenacity

from shotrelay import stores
from shotrelay.agent.values import Access, ReadRate, Store
from shotrelay.cancel import Cancel
from shotrelay.catalog import Catalog
from shotrelay.catalog.plan import rules
from shotrelay.catalog.sites import nodes, ownership, registry
from shotrelay.config import Config
from shotrelay.domain import embargo
from shotrelay.embedded.catalog import open_catalog
from shotrelay.errors import TemporaryError, VersionError
from shotrelay.sites import Node, Sites
from shotrelay.sites.credentials import Connections, NoConnections
from shotrelay.sources import Sources

T = TypeVar("T")
log = logging.getLogger("shotrelay")


@dataclass(frozen=True)
class Progress:
    label: str
    done: int
    total: int | None
    """The total in bytes. None if `done` counts keys, as in a scan."""
    remark: str = ""


@dataclass(frozen=True)
class Context:
    config: Config
    catalog: Catalog
    sites: Sites
    sources: Sources
    connections: Connections
    holder: str
    """The name under which leases are taken."""
    progress: Callable[[Progress], None]
    cancel: Cancel
    smallest_volume: int = 128 * 2**20
    """Plans avoid smaller volumes, since starting each step would cost more than overlapping saves.
    """
    admit: Callable[[], object] = lambda: None
    """Starts the replicas that may start now. A step calls it when the next site can begin."""
    person: str = "shotrelay"
    """Who asked for the work, for the history."""

    def store(
        self,
        site: str,
        node: Node | None = None,
        *,
        source: str | None = None,
        campaign: str | None = None,
    ) -> Store:
        """Describes the site's store for the agent of `node`, or of any node of the site.

        To write a source's files or receipts, pass `source`: its settings say who may read them.
        So do the embargoes on the `campaign`.
        """
        with self.catalog.transaction() as db:
            known, catalog = registry.store_id(db, site), ownership.catalog_id(db)
            embargoes = rules.embargoes(db, source) if source and campaign is not None else ()
        node = node or self.sites.open(site)
        store = replace(stores.describe(node, known, self.connections), catalog=catalog)
        if source is not None and not node.site.store_in_s3:
            settings = self.config.source(source)
            private = settings.in_s3 and not settings.anonymous
            group, mode = embargo.readers(embargoes, campaign or "")
            access = Access(group or settings.store_group, settings.store_mode, private, mode)
            return replace(store, source=access)
        return store

    def read_rate(self, source: str, node: Node) -> ReadRate | None:
        """This node's share of the source's `read_rate`. All nodes get equal shares."""
        settings = self.config.source(source)
        if not settings.read_rate:
            return None
        part = settings.read_rate // len(self.config.sites[settings.origin].nodes)
        return ReadRate(node.site.spool, source, max(1, part))

    def retrying(self, work: Callable[[], T], tries: int = 5) -> T:
        """Runs `work`, and tries again after a temporary error: after 1 s, 2 s, 4 s and so on."""

        def mention(state: tenacity.RetryCallState) -> None:
            error = state.outcome and state.outcome.exception()
            log.warning("%s; trying again in %.0f s", error, state.upcoming_sleep)

        return tenacity.Retrying(
            retry=tenacity.retry_if_exception_type(TemporaryError)
            & tenacity.retry_if_not_exception_type(VersionError),
            stop=tenacity.stop_after_attempt(tries),
            wait=tenacity.wait_exponential(max=30),
            sleep=self.cancel.sleep,
            before_sleep=mention,
            reraise=True,
        )(work)


@contextmanager
def open_context(
    config: Config,
    holder: str,
    *,
    connections: Connections | None = None,
    progress: Callable[[Progress], None] = lambda _: None,
    cancel: Cancel | None = None,
    sites: Sites | None = None,
) -> Iterator[Context]:
    connections = connections or NoConnections()
    with (
        open_catalog(config, holder=holder) as catalog,
        closing(sites or Sites(config, connections)) as sites,
    ):

        def known_down(site: str) -> set[str]:
            with catalog.transaction() as db:
                return nodes.down(db, site)

        sites.known_down = known_down
        sources = Sources(config, sites, connections)
        yield Context(
            config, catalog, sites, sources, connections, holder, progress, cancel or Cancel()
        )
