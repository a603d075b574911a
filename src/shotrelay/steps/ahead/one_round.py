"""One round: what some files of one shot have gained goes to every site, through any relays."""

import functools
import threading
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime

from shotrelay.agent.source import Object
from shotrelay.agent.spool import LaidOut, LayOut, Present
from shotrelay.agent.values import DraftsOf, Entry
from shotrelay.cancel import POLL_SECONDS, Cancel, together
from shotrelay.catalog.delivery import drafts
from shotrelay.catalog.delivery.drafts import Due, Sent
from shotrelay.catalog.plan.plans import LIVE_PRIORITY
from shotrelay.engines import TransferRequest
from shotrelay.errors import CancelledError, ShotrelayError
from shotrelay.sites.node import slot
from shotrelay.steps.ahead.way import Way
from shotrelay.steps.context import Context
from shotrelay.steps.deliver.transfer import carry

_PRIORITY = LIVE_PRIORITY - 1


@dataclass
class Round:
    ctx: Context
    source: str
    name: str
    """Of its slot in each spool."""
    way: Way
    nodes: Mapping[str, str]
    files: Sequence[tuple[Due, int]]
    """Each with the size up to which it is sent."""
    sent: dict[tuple[str, str], int] = field(default_factory=dict)
    failed: dict[str, ShotrelayError] = field(default_factory=dict)
    """By the site that could not take it."""
    # Each round takes over the slots of the one before.
    _lease: int = field(default_factory=lambda: time.time_ns() // 1000)

    def run(self) -> bool:
        """Returns whether any file has got further."""
        laid = self._lay_out()
        if not laid.count:
            return False
        # For each site, whether it can pass the round on. It is set when that is known.
        passes = {site: threading.Event() for site in self.way.tree}
        passes[next(iter(self.way.tree))].set()
        hops = ((up, site) for site, up in self.way.tree.items() if up)
        together(self.ctx.cancel, *(functools.partial(self._hop, *h, laid, passes) for h in hops))
        left_out, ends = set(laid.left_out), dict(laid.data_ends)
        # A file that was made at its full size is still being filled, from where its hole begins.
        reached = [
            Sent(file.key, file.shot, ends.get(id, size), file.token)
            if size == file.size
            else Sent(file.key, file.shot, size, None)
            for id, (file, size) in enumerate(self.files)
            if id not in left_out
        ]
        arrived = {site for _, site in self.sent} & self.way.places.keys()
        with self.ctx.catalog.transaction() as db:
            for site in sorted(arrived):
                in_spool = self.way.places[site].id is None
                drafts.record_sent(db, self.source, site, reached, in_spool=in_spool)
        return bool(arrived)

    def _lay_out(self) -> LaidOut:
        ctx, settings = self.ctx, self.ctx.config.source(self.source)
        origin = ctx.sites.open_node(settings.origin, self.nodes[settings.origin])
        place, rate = slot(origin, self.name, self._lease), ctx.read_rate(self.source, origin)
        # With no token, a file may go on growing while it is read.
        entries = [
            Entry(id, file.key, 0, "file", size, 0, 0o600, "", None, None, None)
            for id, (file, size) in enumerate(self.files)
        ]
        work = LayOut(place, self.source, settings.url, None, entries)
        if settings.in_s3:
            bucket = ctx.sources.bucket(self.source)
            objects = [Object(e.id, bucket.whole_key(e.key), e.size, afresh=True) for e in entries]
            bucket.staging(origin, place, objects, rate).call(origin.agent, ctx.cancel)
        else:
            work.root, work.follow, work.read_rate = settings.url, settings.follows, rate
            work.present = Present(sent=[(id, f.sent) for id, (f, _) in enumerate(self.files)])
        return work.call(origin.agent, ctx.cancel)

    def _hop(
        self,
        sender: str,
        site: str,
        laid: LaidOut,
        passes: Mapping[str, threading.Event],
        cancel: Cancel,
    ) -> None:
        ctx, link = self.ctx, self.ctx.config.link(sender, site)
        assert link
        try:
            while not passes[sender].wait(POLL_SECONDS):
                cancel.check()
            if error := self.failed.get(sender):
                raise error
            target = None
            if place := self.way.places.get(site):
                with ctx.catalog.transaction() as db:
                    target = DraftsOf(place, self.files[0][0].shot, drafts.promised(db, site))
            request = TransferRequest(self.name, 0, None, self._lease, _PRIORITY)
            request = replace(
                request, layout_hash=laid.layout_hash, drafts=target, on_arrival=passes[site].set
            )
            rate, pair = link.rate_at(datetime.now(UTC)), (self.nodes[sender], self.nodes[site])
            sent = carry(replace(ctx, cancel=cancel), link, rate, pair, request)
            self.sent[sender, site] = sent.size
        except CancelledError:
            raise
        except ShotrelayError as error:
            self.failed[site] = error
        finally:
            passes[site].set()
