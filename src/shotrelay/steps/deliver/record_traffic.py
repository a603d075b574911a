"""Records the bytes that a running transfer moves. An error here never fails or slows it."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

from shotrelay.cancel import Cancel, Chore, meanwhile
from shotrelay.catalog import Catalog
from shotrelay.catalog.totals import traffic
from shotrelay.steps.context import log
from shotrelay.text import printable

_LAST_REPORT_SECONDS = 5


class Meter:
    """Counts the bytes that this try of a transfer has moved."""

    def __init__(self, set_bps: int) -> None:
        self.set_bps = set_bps
        self.moved = 0
        self.bottleneck: str | None = None
        self._began = time.monotonic()
        self._resumed: int | None = None

    def progress(self, arrived: int, bottleneck: str | None) -> None:
        """Takes the engine's report. `arrived` includes the bytes from earlier tries."""
        if self._resumed is None and arrived:
            # If the link cannot have carried so much yet, an earlier try sent it.
            possible = self.set_bps / 8 * (time.monotonic() - self._began)
            self._resumed = arrived if arrived > possible else 0
        self.moved = max(self.moved, arrived - (self._resumed or 0))
        self.bottleneck = bottleneck

    def finish(self, sent: int, bottleneck: str | None) -> None:
        self.moved = max(self.moved, sent)
        self.bottleneck = self.bottleneck or bottleneck


@contextmanager
def metering(catalog: Catalog, ends: tuple[str, str], set_bps: int) -> Iterator[Meter]:
    meter = Meter(set_bps)
    with meanwhile(Cancel(), _reports(catalog, ends, meter), _LAST_REPORT_SECONDS):
        yield meter


def _reports(catalog: Catalog, ends: tuple[str, str], meter: Meter) -> Chore:
    since, recorded = time.monotonic(), 0
    last = warned = False
    while not last:
        try:
            yield traffic.REPORT_SECONDS
        except GeneratorExit:
            last = True
        try:
            with catalog.transaction() as db:
                until, moved = time.monotonic(), meter.moved
                size, seconds = moved - recorded, until - since
                traffic.record(db, ends, size, seconds, meter.set_bps, meter.bottleneck)
                if last:
                    traffic.thin(db)
            since, recorded = until, moved
        except Exception as error:
            if not warned:
                log.warning("Couldn't record the link's rate: %s", printable(str(error)))
            warned = True
