"""Loads a source's listing into the catalog in batches, and compares it with what is known."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from datetime import datetime
from itertools import chain
from typing import Any

from shotrelay.agent.source import Hash
from shotrelay.catalog import Connection
from shotrelay.catalog.models import Kind, Step
from shotrelay.catalog.plan import rules
from shotrelay.catalog.problems.problems import Problem
from shotrelay.catalog.scan import (
    accidents,
    answers,
    incomplete_shots,
    likenesses,
    listing,
    listing_pages,
)
from shotrelay.catalog.scan.answers import Answer, Losses
from shotrelay.catalog.scan.incomplete_shots import Held
from shotrelay.catalog.scan.listing import LONGEST_KEY, Changes, Scope
from shotrelay.catalog.scan.listing_pages import Range
from shotrelay.codes import Code
from shotrelay.config import Source
from shotrelay.domain.selection import Selection
from shotrelay.sources.interface import Batch, Listed
from shotrelay.steps.context import Context, Progress
from shotrelay.steps.deliver.checksums import entry
from shotrelay.steps.scan.read_ahead import Groups

_FILES_AT_ONCE = 50_000
_PAGES_AT_ONCE = 200
# Above this many, new files are inserted directly. That keeps a transaction open, which delays
# PostgreSQL's vacuum, so an ordinary night stays below it.
_MANY_NEW = 100_000


@dataclass(frozen=True)
class _Part:
    """The files of one batch that are not excluded."""

    files: Sequence[Listed]
    page: listing_pages.Page | None
    """A summary of their range of keys, if the range can be compared as a whole."""

    def __len__(self) -> int:
        return len(self.files)


@dataclass
class Ingest:
    """One scan's listing on its way into the catalog."""

    ctx: Context
    db: Connection
    settings: Source
    scope: Scope
    also_wanted: Selection | None = None
    """What counts as wanted, in addition to what the rules want."""
    keys: int = 0
    directories: int = 0
    """The keys that are empty folders."""
    inserted: int = 0
    """New files that went straight into the catalog."""
    inserted_into: set[str] = field(default_factory=set)
    """The campaigns of the inserted files."""
    found: list[Problem] = field(default_factory=list)
    closed: dict[bytes, int] = field(default_factory=dict)
    """The folders that cannot be listed, each with the most open mode that its files can have."""
    losses: Losses = field(default_factory=dict)
    _targets: set[bytes] = field(default_factory=set)
    """For a watcher: the files that its shots link to."""
    _dangling: set[bytes] = field(default_factory=set)
    _in_shots: bool = False
    _new_files: int = 0

    def add(self, batches: Iterable[Batch]) -> None:
        # Whether a shot is complete is judged from all its files, so none may be left out.
        if self.settings.in_s3 and not self.settings.tracks_shots:
            with listing.in_index_order(self.db):
                self._add(batches, listing_pages.PageComparer(self.db, self.scope))
        else:
            self._add(batches, None)

    def _add(self, batches: Iterable[Batch], judge: listing_pages.PageComparer | None) -> None:
        groups = Groups(self._parts(batches, bool(judge)), _PAGES_AT_ONCE, _FILES_AT_ONCE)
        for parts in groups:
            self._write(self._sorted(parts, judge), groups)

    def _parts(self, batches: Iterable[Batch], as_pages: bool) -> Iterator[_Part]:
        """Filters the batches.

        It must not use the connection, which may be in the middle of a COPY.
        """
        source, layout, listed = self.scope.source, self.settings.keys, 0
        for batch in batches:
            for problem in _problems(source, self.settings, batch):
                self._note(problem)
            self.closed.update(batch.closed)
            for key in filter(layout.target, batch.dangling):
                if not self.settings.excludes(key):
                    self._dangling.add(layout.folder(key) or b"")
            listed += len(batch.files)
            self.ctx.progress(Progress(f"scan {source}", listed, None))
            if files := self._taken(batch.files):
                keys, _, sizes, _, _, tokens = zip(*files, strict=True)
                yield _Part(files, listing_pages.Page.of(keys, sizes, tokens) if as_pages else None)

    def _note(self, problem: Problem) -> None:
        key, place = problem.key or b"", self.settings.keys.place
        campaign = place(key).campaign or place(key + b"/").campaign
        if self.settings.excludes(key):
            return
        if self._wants(campaign):
            self.found.append(replace(problem, campaign=campaign))
        elif not campaign and problem.code in (Code.LINK_OUTSIDE, Code.UNREADABLE):
            # It may be a folder above the wanted campaigns.
            self.found.append(problem)

    def _taken(self, files: Sequence[Listed]) -> list[Listed]:
        excludes, taken = self.settings.excludes if self.settings.exclude else None, []
        for file in files:
            if len(file[0]) <= LONGEST_KEY and not (excludes and excludes(file[0])):
                taken.append(file)
            else:
                self.keys += self._wants(self.settings.keys.place(file[0]).campaign)
        return taken

    def _sorted(
        self, parts: Sequence[_Part], judge: listing_pages.PageComparer | None
    ) -> dict[Range, list[_Part]]:
        pages = [part.page for part in parts if part.page]
        verdicts = iter(judge(pages) if judge else ())
        kinds: dict[Range, list[_Part]] = {kind: [] for kind in Range}
        for part in parts:
            kind = next(verdicts) if part.page else Range.MIXED
            if kind == Range.NEW:
                self._new_files += len(part)
                kind = Range.NEW if self._new_files > _MANY_NEW else Range.MIXED
            kinds[kind].append(part)
        return kinds

    def _write(self, kinds: dict[Range, list[_Part]], groups: Groups[_Part]) -> None:
        unchanged, new, mixed = (kinds[kind] for kind in Range)
        for part in unchanged:
            self.keys += len(part)
            if self.settings.pattern and not self._in_shots:
                places = (self.settings.keys.place(file[0]) for file in part.files)
                self._in_shots = any(place.shot is not None for place in places)
        if unchanged or new:
            listing_pages.settle(
                self.db, ((p.files[0][0], p.files[-1][0]) for p in unchanged + new)
            )
        if new:
            # PostgreSQL is the slower side here, so the source is listed further meanwhile.
            rows = self._rows(groups.reading_ahead(new), self.inserted_into)
            self.inserted += listing_pages.insert(self.db, self.scope, rows)
        if mixed:
            listing.add(self.db, self._rows(mixed, set()))
        if not self.inserted:
            self.db.commit()

    def _wants(self, campaign: str) -> bool:
        return self.scope.campaigns is None or campaign in self.scope.campaigns

    def _rows(self, parts: Iterable[_Part], met: set[str]) -> Iterator[tuple[Any, ...]]:
        """Yields a row for each wanted file, and adds the files' campaigns to `met`."""
        place_of, wanted = self.settings.keys.place, self.scope.campaigns
        name_of = self.settings.shot_name if self.settings.tracks_shots else None
        for file in chain.from_iterable(part.files for part in parts):
            campaign, shot, diagnostic = place_of(file[0])
            if wanted is None or campaign in wanted:
                name = name_of(file[0], shot) if name_of else None
                self.keys += 1
                if file[1] != "file":
                    self._note_other(file)
                self._in_shots = self._in_shots or shot is not None or name is not None
                met.add(campaign)
                yield (*file, campaign, shot, diagnostic, name)

    def _note_other(self, file: Listed) -> None:
        if file[1] == Kind.DIRECTORY:
            self.directories += 1
        elif self.scope.folders is not None and (target := self.settings.keys.target(file[0])):
            self._targets.add(target)

    def widen_to_targets(self) -> list[bytes]:
        """Adds the files that the listed shots link to. Returns those that must still be listed."""
        targets = sorted(key for key in self._targets if not self.scope.covers(key))
        self.scope = replace(self.scope, keys=frozenset({*self.scope.keys, *targets}))
        return targets

    @property
    def unlisted(self) -> list[bytes]:
        """The key prefixes that could not be listed. No file below them counts as gone."""
        failed = (Code.UNREADABLE, Code.TOO_LARGE)
        return [problem.key for problem in self.found if problem.code in failed and problem.key]

    def _wanted(self) -> list[Selection]:
        selections = [rule.selection for rule in rules.in_force(self.db, self.scope.source)]
        return [*selections, self.also_wanted] if self.also_wanted else selections

    def tally(self, answer: Answer) -> accidents.Tally:
        return accidents.tally(self.db, self.scope, self._wanted(), answer.campaigns(self.losses))

    def compare(self, since: datetime | None, answer: Answer) -> tuple[int, Held]:
        """Compares the listing with the catalog, and marks what looks like loss or damage.

        Returns the scan's sequence number, and the shots that are not complete yet.
        """
        db, scope, settings, unlisted = self.db, self.scope, self.settings, self.unlisted
        listing.finish(db, scope)
        if settings.keys.has_folders:
            incomplete_shots.shape_listing(db, scope, settings, unlisted)
        has_read = likenesses.are_possible(db, scope.source)
        if has_read and not settings.in_s3:
            self._hash_the_alike()
        sequence = listing.compare(db, scope, unlisted)
        listing.narrow(db, scope.source, self.closed)
        if has_read:
            if settings.in_s3:
                likenesses.collect(db, scope, settings, bool(self.inserted))
            likenesses.pair(db, scope, settings.in_s3)
        if settings.keys.has_folders:
            incomplete_shots.shape_changes(db, scope, settings)
            likenesses.keep_shots_whole(db, scope)
        accidents.find(db, scope, settings, self._wanted())
        self.losses = answers.losses(db)
        if answer:
            accidents.accept(db, settings, answer.campaigns(self.losses), answer.held)
        if not settings.tracks_shots:
            return sequence, Held()
        return sequence, incomplete_shots.hold_back(
            db, scope, sequence, settings, since, unlisted, self._dangling, bool(answer)
        )

    def record(self, sequence: int) -> Changes:
        db, scope = self.db, self.scope
        likenesses.outdate_receipts(db, scope)
        changes = listing.record(db, scope, sequence, self.inserted, self.inserted_into)
        likenesses.record(db, scope, sequence, self.settings.in_s3)
        return changes

    def _hash_the_alike(self) -> None:
        """Hashes the files that look like known ones, to tell a chmod or a move from damage.

        This can take long, so it holds no lock.
        """
        ctx, db, scope, source, after = self.ctx, self.db, self.scope, self.scope.source, 0
        with listing.preview(db, scope, self.unlisted):
            likenesses.collect(db, scope, self.settings, inserted=False)
        if scope.folders is not None and (keys := likenesses.unwatched_twins(db, scope)):
            batches = ctx.sources.open(source).listing(keys, ctx.cancel)
            there = {one[0] for batch in batches for one in (*batch.files, *batch.unreadable)}
            likenesses.note_absent(db, set(keys) - there)
        while files := likenesses.next_to_hash(db, after):
            db.commit()
            origin = ctx.sites.open(self.settings.origin)
            entries, rate = [entry(file) for file in files], ctx.read_rate(source, origin)
            found = Hash(self.settings.url, entries, self.settings.follows, rate).call(
                origin.agent,
                ctx.cancel,
                lambda at: ctx.progress(Progress(f"hash {source}", at.done, at.total)),
            )
            likenesses.record_hashes(db, scope, dict(found.hashes))
            db.commit()
            after = files[-1].id

    def remarks(self) -> Iterator[Problem]:
        source, settings, campaigns = self.scope.source, self.settings, self.scope.campaigns
        if not self.keys and campaigns and not self.found:
            chosen = Selection(frozenset(campaigns))
            reason = f"{settings.url} has nothing in {chosen}: check the campaign numbers"
            yield Problem(source, Step.SCAN, Code.SOURCE_EMPTY, reason, blocking=False)
        if self.keys and not self._in_shots and (settings.keys.has_whole_shots or settings.pattern):
            reason = (
                f"no key below {settings.url} fits the layout {settings.layout}, so its files are "
                f"copied one by one and not as shots: check sources.{source}.url and the layout"
            )
            yield Problem(source, Step.SCAN, Code.NO_SHOTS, reason, blocking=False)


def _problems(source: str, settings: Source, batch: Batch) -> Iterator[Problem]:
    for key in () if settings.symlinks else batch.outside:
        reason = (
            "this link leads out of the source, so what it points to isn't copied: set "
            f'sources.{source}.symlinks = "follow" to copy that, or "keep" to copy only the link'
        )
        yield Problem(source, Step.SCAN, Code.LINK_OUTSIDE, reason, key=key)
    for key, reason in batch.skipped:
        yield Problem(
            source, Step.SCAN, Code.SKIPPED, f"skipped: {reason}", key=key, blocking=False
        )
    for key, reason in batch.unreadable:
        yield Problem(source, Step.SCAN, Code.UNREADABLE, reason, key=key)
    for file in batch.files:
        if len(file[0]) > LONGEST_KEY:
            reason = f"this file's key is over {LONGEST_KEY} bytes long: shorten the path"
            yield Problem(source, Step.SCAN, Code.TOO_LARGE, reason, key=file[0])
