"""Takes a listing into the catalog, batch by batch, up to where it is compared."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from datetime import datetime
from itertools import chain
from typing import Any

import sqlalchemy as sa

from shotrelay.catalog import listing, ranges, sightings
from shotrelay.catalog.listing import LONGEST_KEY, Scope
from shotrelay.catalog.models import Step
from shotrelay.catalog.problems import Problem
from shotrelay.catalog.ranges import Range
from shotrelay.catalog.sightings import Held
from shotrelay.config import Source
from shotrelay.selection import Selection
from shotrelay.sources.archive import Batch, Listed
from shotrelay.steps.context import Context, Progress

_FILES_AT_ONCE = 20_000
_PAGES_AT_ONCE = 200
# What goes straight in keeps a transaction open, which holds up vacuum. A night's files needn't.
_MANY_NEW = 100_000


@dataclass
class Intake:
    ctx: Context
    db: sa.Connection
    settings: Source
    scope: Scope
    keys: int = 0
    inserted: int = 0
    """New files that went straight into the catalog."""
    inserted_into: set[str] = field(default_factory=set)
    """Their campaigns."""
    found: list[Problem] = field(default_factory=list)
    _in_shots: bool = False
    _waiting: dict[Range, list[Sequence[Listed]]] = field(default_factory=dict)
    _waiting_files: int = 0
    _new_files: int = 0

    def add(self, batches: Iterable[Batch]) -> None:
        # Whether a shot is complete is judged from all its files, so none may be left out.
        if self.settings.in_s3 and not self.settings.tracks_shots:
            with listing.in_index_order(self.db):
                self._add(batches, ranges.Judge(self.db, self.scope))
        else:
            self._add(batches, None)

    def _add(self, batches: Iterable[Batch], judge: ranges.Judge | None) -> None:
        source, layout = self.scope.source, self.settings.keys
        for batch in batches:
            if files := self._taken(batch.files):
                kind = self._judged(files, judge) if judge else Range.MIXED
                self._waiting.setdefault(kind, []).append(files)
                self._waiting_files += len(files)
            pages = sum(map(len, self._waiting.values()))
            if self._waiting_files >= _FILES_AT_ONCE or pages >= _PAGES_AT_ONCE:
                self._write()
            for problem in _problems(source, batch):
                campaign = layout.place(problem.key or b"").campaign
                if self._wants(campaign) and not self.settings.excludes(problem.key or b""):
                    self.found.append(replace(problem, campaign=campaign))
            self.ctx.progress(Progress(f"scan {source}", self.keys + self._waiting_files, None))
        self._write()

    def _taken(self, files: Sequence[Listed]) -> list[Listed]:
        excludes, taken = self.settings.excludes if self.settings.exclude else None, []
        for file in files:
            if len(file[0]) <= LONGEST_KEY and not (excludes and excludes(file[0])):
                taken.append(file)
            else:
                self.keys += self._wants(self.settings.keys.place(file[0]).campaign)
        return taken

    def _judged(self, files: Sequence[Listed], judge: ranges.Judge) -> Range:
        keys, _, sizes, _, _, tokens = zip(*files, strict=True)
        unwritten = self._waiting.get(Range.NEW, ())
        if any(keys[0] <= other[-1][0] and other[0][0] <= keys[-1] for other in unwritten):
            # Some servers start a page with the last key of the one before.
            self._write()
        if (kind := judge(keys, sizes, tokens)) != Range.NEW:
            return kind
        self._new_files += len(files)
        return Range.NEW if self._new_files > _MANY_NEW else Range.MIXED

    def _write(self) -> None:
        unchanged, new, mixed = (self._waiting.pop(kind, []) for kind in Range)
        self._waiting_files = 0
        for files in unchanged:
            self.keys += len(files)
            if self.settings.pattern and not self._in_shots:
                self._in_shots = any(self.settings.keys.place(f[0]).shot is not None for f in files)
        if unchanged or new:
            ranges.settle(self.db, ((files[0][0], files[-1][0]) for files in unchanged + new))
        if new:
            before = self.keys
            ranges.insert(self.db, self.scope, self._rows(new, self.inserted_into))
            self.inserted += self.keys - before
        if mixed:
            listing.add(self.db, self._rows(mixed, set()))
        if not self.inserted:
            self.db.commit()

    def _wants(self, campaign: str) -> bool:
        return self.scope.campaigns is None or campaign in self.scope.campaigns

    def _rows(self, batches: list[Sequence[Listed]], met: set[str]) -> Iterator[tuple[Any, ...]]:
        """`met` gets their campaigns."""
        place_of, wanted = self.settings.keys.place, self.scope.campaigns
        name_of = self.settings.shot_name if self.settings.tracks_shots else None
        for file in chain.from_iterable(batches):
            campaign, shot, diagnostic = place_of(file[0])
            if wanted is None or campaign in wanted:
                name = name_of(file[0], shot) if name_of else None
                self.keys += 1
                self._in_shots = self._in_shots or shot is not None or name is not None
                met.add(campaign)
                yield (*file, campaign, shot, diagnostic, name)

    def compare(self, since: datetime | None) -> tuple[int, Held]:
        """Returns the scan's sequence number, and what must wait."""
        db, scope = self.db, self.scope
        unlisted = [problem.key for problem in self.found if problem.blocking and problem.key]
        sequence = listing.compare(db, scope, unlisted)
        if not self.settings.tracks_shots:
            return sequence, Held()
        return sequence, sightings.hold_back(db, scope, sequence, self.settings, since, unlisted)

    def remarks(self) -> Iterator[Problem]:
        source, settings, campaigns = self.scope.source, self.settings, self.scope.campaigns
        if not self.keys and campaigns:
            chosen = Selection(frozenset(campaigns))
            reason = f"{settings.url} has nothing in {chosen}: check the numbers"
            yield Problem(source, Step.SCAN, reason, blocking=False)
        if self.keys and not self._in_shots and (settings.keys.has_folders or settings.pattern):
            reason = (
                f"no key below {settings.url} fits the layout {settings.layout}, so its files are "
                f"copied one by one and not as shots: check sources.{source}.url and the layout"
            )
            yield Problem(source, Step.SCAN, reason, blocking=False)


def _problems(source: str, batch: Batch) -> Iterator[Problem]:
    for key, reason in batch.skipped:
        yield Problem(source, Step.SCAN, f"skipped: {reason}", key=key, blocking=False)
    for key, reason in batch.unreadable:
        yield Problem(source, Step.SCAN, reason, key=key)
    for file in batch.files:
        if len(file[0]) > LONGEST_KEY:
            reason = f"its key is over {LONGEST_KEY} bytes long: shorten the path"
            yield Problem(source, Step.SCAN, reason, key=file[0])
