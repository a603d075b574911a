"""Finds out, before a volume is laid out, what its destinations have already.

Only a file with a base at every destination is hashed before it is sent. If the bases have the same
hash, the file is borrowed, and the volume has no room for it. Otherwise the pieces that every base
has are omitted.
"""

import functools
import threading
from collections import defaultdict
from collections.abc import Collection, Mapping

from shotrelay.agent.spool import Pack, Present
from shotrelay.agent.store import Fingerprints
from shotrelay.cancel import POLL_SECONDS, Cancel, both, together
from shotrelay.catalog.delivery import drafts, replicas
from shotrelay.catalog.delivery.hashes import Hashed
from shotrelay.catalog.delivery.volumes import File
from shotrelay.errors import CancelledError, ShotrelayError
from shotrelay.steps.context import log
from shotrelay.steps.deliver import bases
from shotrelay.steps.deliver.checksums import Expectations
from shotrelay.steps.deliver.handling import Handling
from shotrelay.steps.deliver.lay_out import Reuse, lay_out_in_slot, stored_copies, stored_entry

_PIECE = 128 * 2**10
# Reading a file twice must not cost more than its base could save.
_LARGEST_GROWTH = 16
# The fingerprints of this many bytes fill a fifth of one call to the agent.
_MOST_COMPARED = 2**40

_Fingerprints = list[tuple[int, list[str]]]


class Reusing:
    def __init__(self, how: Handling, files: Collection[File]) -> None:
        self._how, self._running = how, how.running
        ctx, replica = how.running.ctx, how.running.replica
        self._keys = {file.key for file in files}
        self._borrowed: dict[int, tuple[bytes, list[str]]] = {}
        self._left_to_compare = _MOST_COMPARED
        named = [(file.id, file.key) for file in files]
        with ctx.catalog.transaction() as db:
            self._nodes = {} if replica.superseded else replicas.destinations(db, replica.volume_id)
            self._bases = {
                site: bases.at(db, ctx.config, replica.source, site, named) for site in self._nodes
            }
        # A finished image travels whole, and the first site reads its own files anyway.
        self._receivers = [] if how.keep == "image" else list(self._nodes.keys() - {replica.site})
        self.candidates = [f for f in files if self._may_be_twin(f) or self._may_share_pieces(f)]

    def find(self, expected: Expectations) -> Reuse:
        """The hashes that it finds for borrowed files become `expected`."""
        ctx, surveyed = self._running.ctx, threading.Event()
        rest = self._borrow(self.candidates, expected.known, expected)
        rest = [f for f in rest if f.id not in expected.known or self._may_share_pieces(f)]
        comparable = list(filter(self._may_share_pieces, rest))
        for site in self._receivers if comparable else ():
            ctx.sites.open_meanwhile([site], self._nodes[site])
        # With only drafts, the choice of a base doesn't wait for the file's hash.
        drafted = {
            file: b""
            for file in comparable
            if not any(file.id in site.copies for site in self._bases.values())
        }

        def check(cancel: Cancel) -> tuple[str | None, dict[int, Hashed]]:
            try:
                return self._survey(rest, expected, cancel) if rest else (None, {})
            finally:
                surveyed.set()

        def ask(cancel: Cancel) -> _Fingerprints:
            self._end_rounds(surveyed)
            return self._fingerprints(drafted, cancel)

        checked, fingerprints = both(ctx.cancel, check, ask)
        survey, found = checked
        rest = [file for file in self._borrow(rest, found, expected) if file not in drafted]
        changed = {
            f: found[f.id].blake3 for f in rest if f.id in found and self._may_share_pieces(f)
        }
        fingerprints += self._fingerprints(changed, ctx.cancel)
        return Reuse(self._borrowed, Present(survey, fingerprints))

    def _borrow(
        self, files: Collection[File], hashes: Mapping[int, Hashed], expected: Expectations
    ) -> list[File]:
        """Returns the files that can't be borrowed."""
        for file in files:
            if (hashed := hashes.get(file.id)) and (lenders := self._lenders(file, hashed.blake3)):
                self._borrowed[file.id], expected.known[file.id] = (hashed.blake3, lenders), hashed
        return [file for file in files if file.id not in self._borrowed]

    def _survey(
        self, files: Collection[File], expected: Expectations, cancel: Cancel
    ) -> tuple[str, dict[int, Hashed]]:
        """Hashes the files. Returns the layout under which the slot keeps their pieces' hashes."""
        running = self._running
        layout = lay_out_in_slot(running, files, Reuse()).layout_hash
        if running.replica.from_store:
            copies = stored_copies(running, files)
            entries = [stored_entry(file, copies[file.id]) for file in files if file.id in copies]
        else:
            entries = expected.entries([file.id for file in files])
        read = Pack(running.slot, layout, "hashes", entries).call(
            running.node.agent, cancel, lambda at: running.report(at.done, at.total, "comparing")
        )
        return layout, expected.hashed(dict(read.hashes), dict(read.proofs))

    def _end_rounds(self, surveyed: threading.Event) -> None:
        """The rounds send the last pieces for as long as the source is being checked."""
        ctx, source = self._running.ctx, self._running.replica.source
        while ctx.config.source(source).live:
            with ctx.catalog.transaction() as db:
                due = drafts.due(db, source, self._receivers, drafts.ABANDONED_AFTER)
                if surveyed.is_set() or self._keys.isdisjoint(file.key for file in due):
                    drafts.take(db, source, self._keys)
                    return
            surveyed.wait(POLL_SECONDS)

    def _may_be_twin(self, file: File) -> bool:
        each = (site.copies.get(file.id, ()) for site in self._bases.values())
        return bool(self._bases) and all(any(c.file.size == file.size for c in one) for one in each)

    def _may_share_pieces(self, file: File) -> bool:
        def is_useful(site: bases.SiteBases) -> bool:
            sizes = [copy.file.size for copy in site.copies.get(file.id, ())]
            least = max(_PIECE, file.size // _LARGEST_GROWTH)
            return file.id in site.drafted or file.size in sizes or max(sizes, default=0) >= least

        return bool(self._receivers) and all(is_useful(self._bases[s]) for s in self._receivers)

    def _lenders(self, file: File, blake3: bytes) -> list[str]:
        """The volumes that have the file's bytes, if every destination can borrow them."""
        volumes = set[str]()
        for site, at_site in self._bases.items():
            if not (twin := at_site.twin(file.id, blake3)):
                return []
            # An image is as closed as its own files, and doesn't follow another key's mode.
            in_images = self._running.ctx.config.sites[site].store_format == "volumes"
            if in_images and not twin.is_same_file and (twin.file.mode ^ file.mode) & 0o044:
                return []
            volumes.update(twin.lies_in)
        return sorted(volumes)

    def _fingerprints(self, files: Mapping[File, bytes], cancel: Cancel) -> _Fingerprints:
        sizes, hashes = [], {}
        for file, blake3 in files.items():
            if size := min(file.size, self._left_to_compare):
                sizes.append((file.id, size))
                hashes[file.id] = blake3
                self._left_to_compare -= size
        ctx, source = self._running.ctx, self._running.replica.source

        def ask(site: str, cancel: Cancel) -> list[tuple[int, str]]:
            def call() -> list[tuple[int, str]]:
                node = ctx.sites.open_node(site, self._nodes[site])
                store, theirs = ctx.store(site, node), self._bases[site].of(hashes)
                return (
                    Fingerprints(store, source, theirs, sizes).call(node.agent, cancel).fingerprints
                )

            try:
                return ctx.retrying(call, tries=3)
            except CancelledError:
                raise
            except ShotrelayError as error:
                # It must not hold up the other sites. Its publish finds out what it lacks.
                log.warning("Couldn't ask %s what it has already: %s", site, error)
                return []

        found = defaultdict[int, set[str]](set)
        asking = (functools.partial(ask, site) for site in self._receivers if sizes)
        for answer in together(cancel, *asking):
            for id, fingerprints in answer:
                found[id].add(fingerprints)
        return [(id, sorted(each)) for id, each in found.items()]
