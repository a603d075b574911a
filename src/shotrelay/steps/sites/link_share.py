"""Keeps a transfer to its share of a link that several pairs of nodes use."""

import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from shotrelay.cancel import Cancel, Chore, meanwhile
from shotrelay.catalog import Catalog
from shotrelay.catalog.sites import link_shares
from shotrelay.catalog.sites.link_shares import Grant, Transfer
from shotrelay.engines.interface import SetRate
from shotrelay.errors import ShotrelayError, TemporaryError

_ASK_SECONDS = 0.25
# The rate is set again this often, since a test volume from `doctor` resets it.
_REMIND_SECONDS = 1
_TELLING_REPORTS = 3
# A pair that something else slows down gets this much more than it carries, so that its engine
# notices when it could go faster.
_HEADROOM = 1.15


class CatalogShare:
    def __init__(self, catalog: Catalog, transfer: Transfer, rate: int) -> None:
        self._catalog = catalog
        self._transfer = transfer
        self._rate = rate
        self._held_at: deque[int] = deque(maxlen=_TELLING_REPORTS)
        self.most_bps: int | None = None

    def report(self, rate_bps: int, held_back: bool) -> None:
        if held_back:
            self._held_at.append(rate_bps)
        else:
            self._held_at.clear()
        telling = len(self._held_at) == _TELLING_REPORTS
        self.most_bps = int(_HEADROOM * max(self._held_at)) if telling else None

    @contextmanager
    def kept(self, set_rate: SetRate, cancel: Cancel) -> Iterator[Grant]:
        telling = Cancel(cancel)
        try:
            while not (first := self._ask(None)).rate_bps:
                cancel.sleep(_ASK_SECONDS)
            with meanwhile(cancel, self._follow(set_rate, telling)):
                try:
                    yield first
                finally:
                    telling.set()
        finally:
            with suppress(TemporaryError), self._catalog.transaction() as db:
                link_shares.give_back(db, self._transfer)

    def _ask(self, heard: Grant | None) -> Grant:
        with self._catalog.transaction() as db:
            return link_shares.ask(db, self._transfer, self._rate, self.most_bps, heard)

    def _follow(self, set_rate: SetRate, cancel: Cancel) -> Chore:
        heard, pause, told = None, 0.0, 0.0
        while True:
            yield pause
            pause = _ASK_SECONDS
            # While the catalog is down every pair keeps its rate, so the sum stays in the limit.
            with suppress(ShotrelayError):
                if (
                    grant := self._ask(heard)
                ) != heard or time.monotonic() - told > _REMIND_SECONDS:
                    set_rate(max(1, grant.rate_bps), grant.serial, cancel)
                    told = time.monotonic()
                    # After slowing down, confirm at once: other pairs wait for the freed rate.
                    heard, pause = grant, 0.0 if heard and grant < heard else _ASK_SECONDS
