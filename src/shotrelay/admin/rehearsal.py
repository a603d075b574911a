"""Takes one real file along a source's route as a sync would, and leaves nothing behind.

Each store gets it in a temporary store on its own file system, so that no catalog is needed.
"""

import secrets
from collections.abc import Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, field, replace

from shotrelay import stores, text
from shotrelay.agent.node import Prepare, Trial
from shotrelay.agent.operation import Blake3
from shotrelay.agent.source import Object
from shotrelay.agent.spool import LayOut, Pack, Packed
from shotrelay.agent.store import Ordered, Publish
from shotrelay.agent.values import Access, Entry, Failed, Landing, Store
from shotrelay.cancel import Cancel
from shotrelay.config import Config
from shotrelay.domain.routes import Route
from shotrelay.engines import TransferRequest, open_engine
from shotrelay.errors import ShotrelayError
from shotrelay.sites import Node, Sites
from shotrelay.sites.credentials import NoConnections
from shotrelay.sites.node import slot
from shotrelay.sources import Sources
from shotrelay.sources.interface import Listed

_ID = 1
_STALL_SECONDS = 8


class BadSampleError(ShotrelayError):
    """This file failed, and another one may not."""


@dataclass
class Rehearsal:
    config: Config
    sites: Sites
    sources: Sources
    source: str
    file: Listed
    route: Route
    nodes: dict[str, Node]
    """The node to use at each site."""
    cleanup: ExitStack
    _cancel: Cancel = field(default_factory=Cancel)
    _volume: str = field(default_factory=lambda: f"doctor-{secrets.token_hex(6)}")
    _laid_out: str | None = None
    """The layout's hash, unless the file travels as a finished image."""
    _packed: Packed = field(init=False)

    def bring(self, site: str, *, publish: bool) -> str:
        """Brings the file to the site. The site before it on the route must have it."""
        node, upstream, (key, kind, size, *_) = self.nodes[site], self.route[site], self.file
        real = node.site.store if publish and not node.site.store_in_s3 else None
        holding = Trial(node.site.spool, self._volume, real).stream(node.agent, self._cancel)
        held = next(self.cleanup.enter_context(closing(holding)))
        store = self._trial_store(node, f"{held.path}/store") if real else None
        hops = [(up, to) for to, up in self.route.items() if up and (up == site or not upstream)]
        direct = node.site.direct and self.config.are_native(hops)
        landing = Landing(store.path, str(store.id), False) if store and direct else None
        if upstream:
            self._send(self.nodes[upstream], node, landing)
        else:
            self._pack(node, landing, direct)
        what = f"{text.printable(key)} ({text.size(size)})"
        if not store:
            return f"{what} reached the spool"
        ordered = [Ordered(_ID, key, 1, kind, size, Blake3(self._packed.hashes[0][1]))]
        place, sealed = slot(node, self._volume, 1), self._packed.manifest_hash
        work = Publish(place, sealed, store, self.source, None, ordered, (), self._laid_out)
        self._check(node, work.call(node.agent, self._cancel).failed)
        return f"{what} was verified on the store's file system, and removed again"

    def _trial_store(self, node: Node, path: str) -> Store:
        store = replace(stores.describe(node, None, NoConnections()), path=path)
        source = self.config.source(self.source)
        made = Prepare(node.site.spool, replace(store, create=True)).call(node.agent, self._cancel)
        return replace(
            store, id=made.store_id, source=Access(source.store_group, source.store_mode)
        )

    def _pack(self, node: Node, landing: Landing | None, direct: bool) -> None:
        source, place = self.config.source(self.source), slot(node, self._volume, 1)
        key, kind, size, mtime_ns, mode, token = self.file
        entries = [Entry(_ID, key, 1, kind, size, mtime_ns, mode, token, None, None, None)]
        work = LayOut(place, self.source, source.url, None, entries)
        if source.in_s3:
            bucket = self.sources.bucket(self.source)
            stage = bucket.staging(node, place, [Object(_ID, bucket.whole_key(key), size)], None)
            staged = stage.call(node.agent, self._cancel)
            self._check(node, [*staged.failed, *staged.botched])
        else:
            work.root, work.follow = source.url, source.follows
        layout = work.call(node.agent, self._cancel).layout_hash
        pack = Pack(place, layout, "draft" if direct else "image", entries, landing)
        self._packed, self._laid_out = (
            pack.call(node.agent, self._cancel),
            layout if direct else None,
        )
        self._check(node, self._packed.left_out)

    def _send(self, sender: Node, receiver: Node, landing: Landing | None) -> None:
        link = self.config.link(sender.name, receiver.name)
        assert link
        request = TransferRequest(
            self._volume,
            self._packed.image_size,
            None if self._laid_out else self._packed.manifest_hash,
            stall_seconds=_STALL_SECONDS,
            layout_hash=self._laid_out,
            landing=landing,
        )
        pair = (sender.site.node_name, receiver.site.node_name)
        engine = open_engine(self.config, self.sites, link, self._cancel, pair)
        engine.transfer(request, lambda *_: None, self._cancel)

    def _check(self, node: Node, failures: Sequence[Failed]) -> None:
        for failure in failures:
            said = f"{node.title}: {text.printable(self.file[0])}: {text.printable(failure.reason)}"
            raise BadSampleError(said, failure.code)
