"""Files, a page at a time: those of a shot, or those with a given key, name or part of one."""

import re
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import combinations

import sqlalchemy as sa

from shotrelay.catalog.database import any_of, time_limit
from shotrelay.catalog.delivery import holdings
from shotrelay.catalog.models import Kind, Revision, Shot
from shotrelay.catalog.models.monitoring import FOUND_BY_NAME, NAME, NAME_LENGTH
from shotrelay.catalog.plan import rules
from shotrelay.catalog.reports import coverage_grid, file_locations
from shotrelay.catalog.reports.file_locations import FileLocation
from shotrelay.catalog.totals import subtotals
from shotrelay.catalog.totals.subtotals import NO_SHOT
from shotrelay.errors import TemporaryError

FILES_A_PAGE = 50
MOST_FILES_SIFTED = 20_000
"""In a shot with more files than this, filtering for incomplete ones would take too long."""
MOST_MATCHES = 5000
_MOST_FILES_SORTED = 200_000
_SCAN_SECONDS = 0.2


@dataclass(frozen=True)
class Files:
    files: list[FileLocation]
    more_after: bytes | None
    is_cut: bool = False
    """So many match that the pages have only some of them."""


@dataclass(frozen=True)
class Browser:
    db: sa.Connection
    source: str
    sites: list[str]
    after: bytes | None = None
    """The last key of the page before."""

    def of_shot(
        self,
        shot: int,
        campaign: str | None = None,
        diagnostic: str | None = None,
        *,
        incomplete: bool = False,
    ) -> Files:
        """A shot's files. `NO_SHOT` gives the campaign's files that belong to no shot."""
        files = coverage_grid.shot(self.db, self.source, shot, campaign).files
        which = [Revision.kind != Kind.DIRECTORY]
        if shot == NO_SHOT:
            which += [Revision.shot.is_(None), Revision.campaign == campaign]
        else:
            which.append(Revision.shot == shot)
            if campaign is not None:
                which.append(Revision.campaign.concat("") == campaign)
        if diagnostic is not None:
            which.append(
                sa.func.coalesce(Revision.diagnostic, subtotals.NO_DIAGNOSTIC) == diagnostic
            )
        if incomplete and files <= MOST_FILES_SIFTED:
            standing = rules.in_force(self.db, self.source)
            lacks = (rules.wanted(standing, s) & ~holdings.verified_at(s) for s in self.sites)
            which.append(sa.or_(sa.false(), *lacks))
        return self._page(*which, by_key_index=files > _MOST_FILES_SORTED)

    def named(self, part: bytes) -> Files:
        """The files whose name begins with it, or whose key has it and a number of their shot."""
        name, indexed = sa.literal_column(NAME, sa.Text), sa.text(FOUND_BY_NAME)
        last = sa.literal(part.rpartition(b"/")[2], sa.LargeBinary)
        start = sa.func.left(sa.func.encode(last, "escape"), NAME_LENGTH)
        ids = sa.select(Revision.id).where(Revision.source == self.source, _has(part))
        ways = [ids.where(Revision.current, Revision.shot == any_of(_numbers_in(part)))]
        if not part.endswith(b"/"):
            ways.append(ids.where(indexed, name >= start, name < start.op("||")(sa.func.chr(128))))
        return self._among(*ways)

    def containing(self, part: bytes) -> Files | None:
        """No index can help here, so it gives up after a moment, and then returns None."""
        ids = sa.select(Revision.id).where(Revision.source == self.source, Revision.current)
        with suppress(TemporaryError), self.db.begin_nested() as trial:
            with time_limit(self.db, _SCAN_SECONDS):
                found = self._among(ids.where(_has(part)))
            # This also ends the time limit.
            trial.rollback()
            return found
        return None

    def _among(self, *ways: sa.Select[int]) -> Files:
        ids = {id for way in ways for id in self.db.scalars(way.limit(MOST_MATCHES))}
        page = self._page(Revision.id == any_of(ids), by_key_index=False)
        return replace(page, is_cut=len(ids) >= MOST_MATCHES)

    def beginning_with(self, prefix: bytes) -> Files:
        stem = prefix.rstrip(b"\xff")
        beyond = Revision.key < stem[:-1] + bytes([stem[-1] + 1]) if stem else sa.true()
        return self._page(Revision.key >= prefix, beyond, by_key_index=True)

    def _page(self, *which: sa.ColumnElement[bool], by_key_index: bool) -> Files:
        keys = sa.select(Revision.id, Revision.key).where(
            Revision.source == self.source, Revision.current, *which
        )
        # Otherwise the planner may walk through all keys in order to fill one page.
        rows = keys.subquery() if by_key_index else keys.cte().prefix_with("MATERIALIZED")
        later = sa.true() if self.after is None else rows.c.key > self.after
        query = sa.select(rows.c.id).where(later).order_by(rows.c.key).limit(FILES_A_PAGE + 1)
        ids = self.db.scalars(query).all()
        if not ids:
            return Files([], None)
        shown = Revision.id == any_of(ids[:FILES_A_PAGE])
        files = file_locations.among(self.db, self.source, self.sites, shown)
        return Files(files, files[-1].key if len(ids) > FILES_A_PAGE else None)


def _has(part: bytes) -> sa.ColumnElement[bool]:
    return sa.func.pg_catalog.position(Revision.key, sa.literal(part, sa.LargeBinary)) > 0


def _numbers_in(part: bytes) -> set[int]:
    """In `FIR1007012`, nothing shows where the shot's number begins."""
    return {
        int(digits[start:end])
        for digits in re.findall(rb"\d{1,18}", part)[:8]
        for start, end in combinations(range(len(digits) + 1), 2)
    }


def why_waiting(db: sa.Connection, source: str, number: int) -> list[str]:
    """Why the shot's latest changes aren't in the catalog yet."""
    query = sa.select(Shot.waiting).where(Shot.source == source, Shot.number == number)
    return [reason for reason in db.scalars(query.where(Shot.waiting.is_not(None))) if reason]
