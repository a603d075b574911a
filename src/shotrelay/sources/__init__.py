"""The archives that are replicated: S3 prefixes, and directories at a site."""

import threading
from typing import TYPE_CHECKING

from shotrelay.config import Config
from shotrelay.sites import Sites
from shotrelay.sites.credentials import Connections
from shotrelay.sources.directory import Directory
from shotrelay.sources.interface import SourceReader

if TYPE_CHECKING:
    from shotrelay.sources.s3 import Bucket

__all__ = ["SourceReader", "Sources"]


class Sources:
    def __init__(self, config: Config, sites: Sites, connections: Connections) -> None:
        self._config = config
        self._sites = sites
        self._connections = connections
        self._buckets: dict[str, Bucket] = {}
        self._opening = threading.Lock()

    def open(self, name: str) -> SourceReader:
        source = self._config.source(name)
        if source.in_s3:
            return self.bucket(name)
        site = self._config.sites[source.origin]
        own = [node.spool for node in site.each_node]
        own += [site.store] if site.store and not site.store_in_s3 else []
        node = self._sites.open(source.origin)
        return Directory(source.url, node, follow=source.follows, own=own)

    def bucket(self, name: str) -> "Bucket":
        # Imported late, because boto3 is slow to load and many tasks need none.
        from shotrelay.sources.s3 import Bucket

        with self._opening:
            if name not in self._buckets:
                self._buckets[name] = Bucket(name, self._config.source(name), self._connections)
            return self._buckets[name]
