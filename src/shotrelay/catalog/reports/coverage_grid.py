"""Coverage as a grid: campaigns, a campaign's diagnostics, or its shots, against the sites."""

import enum
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import product
from typing import Any, Generic, TypeVar

import sqlalchemy as sa

from shotrelay.catalog.database import any_of
from shotrelay.catalog.models import Campaign, Revision
from shotrelay.catalog.models.monitoring import DiagnosticTotal, ShotTotal
from shotrelay.catalog.sites import ownership
from shotrelay.catalog.totals import coverage, subtotals
from shotrelay.catalog.totals.subtotals import AT_SOURCE, COUNTS, NO_SHOT
from shotrelay.domain.layouts import campaign_order

Name = TypeVar("Name", str, int)

SHOTS_A_PAGE = 50
DIAGNOSTICS_A_PAGE = 200
_MOST_FILES_COUNTED = 40_000


class Fill(enum.StrEnum):
    COMPLETE = enum.auto()
    PART = enum.auto()
    """All that is wanted is verified, but the source has more."""
    INCOMPLETE = enum.auto()
    UNWANTED = enum.auto()


@dataclass(frozen=True)
class Cell:
    files: int = 0
    """The number of files in the source."""
    size: int = 0
    wanted_files: int = 0
    wanted_bytes: int = 0
    verified_files: int = 0
    verified_bytes: int = 0
    kept_files: int = 0
    kept_bytes: int = 0
    missing_directories: int = 0

    @property
    def missing_files(self) -> int:
        return self.wanted_files - self.verified_files

    @property
    def gap_files(self) -> int:
        """The files that are neither there nor wanted there. A backfill would add them."""
        return max(0, self.files - self.wanted_files - self.kept_files)

    @property
    def fill(self) -> Fill:
        if self.missing_files or self.missing_directories:
            return Fill.INCOMPLETE
        if not self.verified_files and not self.kept_files:
            return Fill.UNWANTED
        return Fill.PART if self.gap_files else Fill.COMPLETE


@dataclass
class Row(Generic[Name]):
    name: Name
    counts: dict[str, dict[str, int]] = field(default_factory=lambda: defaultdict(dict))
    stale: bool = False
    """Its files or the rules have changed since it was counted."""

    @property
    def files(self) -> int:
        return self.counts.get(AT_SOURCE, {}).get("wanted_files", 0)

    @property
    def size(self) -> int:
        return self.counts.get(AT_SOURCE, {}).get("wanted_bytes", 0)

    @property
    def incomplete(self) -> bool:
        return any(self.at(site).fill == Fill.INCOMPLETE for site in self.counts if site)

    def at(self, site: str) -> Cell:
        return Cell(self.files, self.size, **self.counts.get(site, {}))


@dataclass(frozen=True)
class Page(Generic[Name]):
    rows: list[Row[Name]]
    more_after: Name | None


def campaigns(db: sa.Connection, source: str) -> list[Row[str]]:
    known = db.execute(sa.select(Campaign.name, Campaign.stale).where(Campaign.source == source))
    rows = {name: Row(name, stale=stale) for name, stale in known}
    table = DiagnosticTotal
    sums = (sa.cast(sa.func.sum(_count(table, name)), sa.BigInteger) for name in COUNTS)
    query = sa.select(table.campaign, table.site, *sums).where(table.source == source)
    for name, site, *counts in db.execute(query.group_by(table.campaign, table.site)):
        rows[name].counts[site] = dict(zip(COUNTS, counts, strict=True))
    # Use the totals of `shotrelay status`, which also count empty directories.
    for totals in coverage.read(db, [source]):
        rows[totals.campaign].counts[totals.site] |= {
            **{name: getattr(totals, name) for name in COUNTS if not name.startswith("kept")},
            "missing_directories": totals.wanted_directories - totals.verified_directories,
        }
    shown = (row for row in rows.values() if row.counts or row.stale)
    return sorted(shown, key=lambda row: campaign_order(row.name))


def stale_campaigns(db: sa.Connection, source: str) -> set[str]:
    return set(
        db.scalars(sa.select(Campaign.name).where(Campaign.source == source, Campaign.stale))
    )


def total(rows: Iterable[Row[Any]]) -> Row[str]:
    whole = Row("")
    for row in rows:
        whole.stale |= row.stale
        for site, counts in row.counts.items():
            for name, count in counts.items():
                whole.counts[site][name] = whole.counts[site].get(name, 0) + count
    return whole


def diagnostics(
    db: sa.Connection, source: str, campaign: str, *, after: str | None, incomplete: bool
) -> Page[str]:
    table = DiagnosticTotal
    within = [table.source == source, table.campaign == campaign]
    later = sa.true() if after is None else table.diagnostic > after
    names = _names(db, table, table.diagnostic, [*within, later], incomplete, DIAGNOSTICS_A_PAGE)
    rows = _stored(db, table, table.diagnostic, *within, table.diagnostic.in_(names))
    return _page(rows, DIAGNOSTICS_A_PAGE)


def diagnostic(db: sa.Connection, source: str, campaign: str, name: str) -> Row[str] | None:
    table = DiagnosticTotal
    this = (table.source == source, table.campaign == campaign, table.diagnostic == name)
    return next(iter(_stored(db, table, table.diagnostic, *this)), None)


def shots(
    db: sa.Connection, source: str, campaign: str, *, after: int | None, incomplete: bool
) -> Page[int]:
    return _page(_next_shots(db, source, campaign, after, incomplete), SHOTS_A_PAGE)


def shot(db: sa.Connection, source: str, number: int, campaign: str | None = None) -> Row[int]:
    """One shot's row. Without a campaign, it sums every campaign's shot of this number."""
    table = ShotTotal
    every = db.scalars(sa.select(Campaign.name).where(Campaign.source == source)).all()
    names = every if campaign is None else [campaign]
    this = (table.source == source, table.campaign.in_(names), table.shot == number)
    rows = _stored(db, table, table.campaign, *this)
    stale = not stale_campaigns(db, source).isdisjoint(row.name for row in rows)
    return Row(number, total(rows).counts, stale)


def shots_of_diagnostic(
    db: sa.Connection,
    source: str,
    campaign: str,
    name: str,
    *,
    after: int | None,
    incomplete: bool,
) -> Page[int]:
    """One diagnostic's shots. They are counted now, so a rare diagnostic's page may be short."""
    table = DiagnosticTotal
    this = (table.source == source, table.campaign == campaign, table.diagnostic == name)
    ends = sa.select(table.first_shot, table.last_shot).where(*this, table.site == AT_SOURCE)
    first, last = db.execute(ends).one_or_none() or (None, None)
    # Not `=` on the bare columns, or the planner may prefer the index of the whole campaign.
    chosen = (
        Revision.campaign.concat("") == campaign,
        sa.func.coalesce(Revision.diagnostic, subtotals.NO_DIAGNOSTIC) == name,
    )

    def counted(which: sa.ColumnElement[bool], *more: sa.ColumnElement[bool]) -> list[Row[int]]:
        rows: list[Row[int]] = _rows(subtotals.by_shot(db, source, which, *more))
        for row, site in product(rows, ownership.away(db, source)):
            row.counts[site] = {k: n for k, n in row.counts[site].items() if k.startswith("wanted")}
        return [row for row in rows if row.incomplete or not incomplete]

    found: list[Row[int]] = []
    if after is None and 0 < shot(db, source, NO_SHOT, campaign).files <= _MOST_FILES_COUNTED:
        found = counted(Revision.shot.is_(None), Revision.campaign == campaign, chosen[1])
    if first is None or last is None:
        return Page(found, None)
    after, files = max(first - 1, NO_SHOT if after is None else after), 0
    while len(found) <= SHOTS_A_PAGE:
        if files >= _MOST_FILES_COUNTED:
            return Page(found, after)
        batch = []
        for candidate in _next_shots(db, source, campaign, after, incomplete):
            if candidate.name <= last and files < _MOST_FILES_COUNTED:
                batch.append(candidate.name)
                files += candidate.files
        if not batch:
            break
        found += counted(Revision.shot == any_of(batch), *chosen)
        after = batch[-1]
    return _page(found, SHOTS_A_PAGE)


_Table = type[DiagnosticTotal] | type[ShotTotal]


def _count(table: _Table, name: str) -> sa.ColumnElement[int]:
    """One of the table's counts. A store that is unavailable counts as empty."""
    away = sa.false() if name.startswith("wanted") else ownership.is_away(table.source, table.site)
    return sa.case((away, 0), else_=getattr(table, name))


def _next_shots(
    db: sa.Connection, source: str, campaign: str, after: int | None, incomplete: bool
) -> list[Row[int]]:
    table = ShotTotal
    within = [table.source == source, table.campaign == campaign]
    later = sa.true() if after is None else table.shot > after
    numbers = _names(db, table, table.shot, [*within, later], incomplete, SHOTS_A_PAGE)
    return _stored(db, table, table.shot, *within, table.shot == any_of(numbers))


def _names(
    db: sa.Connection,
    table: _Table,
    column: sa.SQLColumnExpression[Name],
    which: Sequence[sa.ColumnElement[bool]],
    incomplete: bool,
    page: int,
) -> Sequence[Name]:
    """The names for one page, and one more if there is a next page."""
    lacking = sa.and_(table.site != AT_SOURCE, table.wanted_files > _count(table, "verified_files"))
    query = sa.select(column).where(*which, lacking if incomplete else table.site == AT_SOURCE)
    return db.scalars(query.distinct().order_by(column).limit(page + 1)).all()


def _stored(
    db: sa.Connection,
    table: _Table,
    column: sa.SQLColumnExpression[Name],
    *which: sa.ColumnElement[bool],
) -> list[Row[Name]]:
    query = sa.select(column, table.site, *(_count(table, name) for name in COUNTS))
    found = db.execute(query.where(*which))
    return _rows({(name, site): dict(zip(COUNTS, n, strict=True)) for name, site, *n in found})


def _rows(counts: Mapping[tuple[Name, str], Mapping[str, int]]) -> list[Row[Name]]:
    rows: dict[Name, Row[Name]] = {}
    for name, site in sorted(counts):
        rows.setdefault(name, Row(name)).counts[site] = dict(counts[name, site])
    return list(rows.values())


def _page(rows: list[Row[Name]], length: int) -> Page[Name]:
    return Page(rows[:length], rows[length - 1].name if len(rows) > length else None)
