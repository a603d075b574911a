"""Files, a page at a time: those of a shot, or those with a given key prefix."""

from dataclasses import dataclass

import sqlalchemy as sa

from shotrelay.catalog.database import any_of
from shotrelay.catalog.delivery import holdings
from shotrelay.catalog.models import Kind, Revision, Shot
from shotrelay.catalog.plan import rules
from shotrelay.catalog.reports import coverage_grid, file_locations
from shotrelay.catalog.reports.file_locations import FileLocation
from shotrelay.catalog.totals import subtotals
from shotrelay.catalog.totals.subtotals import NO_SHOT

FILES_A_PAGE = 50
MOST_FILES_SIFTED = 20_000
"""In a shot with more files than this, filtering for incomplete ones would take too long."""
_MOST_FILES_SORTED = 200_000


@dataclass(frozen=True)
class Files:
    files: list[FileLocation]
    more_after: bytes | None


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

    def named(self, name: bytes, shot: int) -> Files:
        """The files of the shot that have this name, in whatever folder."""
        ending = b"/" + name
        start = sa.func.length(Revision.key) - len(ending) + 1
        same = sa.func.substr(Revision.key, start) == sa.literal(ending, sa.LargeBinary)
        return self._page(Revision.shot == shot, same, by_key_index=False)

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


def why_waiting(db: sa.Connection, source: str, number: int) -> list[str]:
    """Why the shot's latest changes aren't in the catalog yet."""
    query = sa.select(Shot.waiting).where(Shot.source == source, Shot.number == number)
    return [reason for reason in db.scalars(query.where(Shot.waiting.is_not(None))) if reason]
