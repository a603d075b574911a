"""Coverage and problems as CSV, and the monthly report."""

import re
from collections.abc import Sequence
from datetime import UTC, datetime
from typing import Annotated

from fastapi import APIRouter, Query
from fastapi.responses import HTMLResponse, StreamingResponse

from shotrelay.catalog.problems import problems
from shotrelay.catalog.problems.problems import Problem
from shotrelay.catalog.reports import coverage_grid
from shotrelay.catalog.reports.coverage_grid import Fill
from shotrelay.catalog.reports.months import Month
from shotrelay.monitoring import report
from shotrelay.plugins import connection
from shotrelay.plugins.access import Someone, visit
from shotrelay.plugins.inputs import ProblemChoice, Text
from shotrelay.plugins.part import Part
from shotrelay.plugins.spreadsheets import as_text, download

router = APIRouter()


@router.get("/report")
def monthly_report(who: Someone, month: Text | None = None) -> HTMLResponse:
    chosen = Month.parse(month)
    with visit(who) as here:
        figures = report.figures(here.db, here.sources, chosen)
    policy = "default-src 'none'; style-src 'unsafe-inline'; frame-ancestors 'self'"
    return HTMLResponse(report.page(figures, chosen), headers={"Content-Security-Policy": policy})


@router.get("/coverage.csv")
def coverage_csv(who: Someone, source: Text | None = None) -> StreamingResponse:
    """A row for each cell of the grid."""
    rows = []
    with visit(who) as here:
        part = Part(here)
        for name in here.chosen(source):
            campaigns = coverage_grid.campaigns(here.db, name)
            sites = part.columns(name, coverage_grid.total(campaigns))
            rows += [_coverage_row(name, row, site) for row in campaigns for site in sites]
    counts = ("wanted_files", "verified_files", "wanted_bytes", "verified_bytes")
    more = ("state", "source_files", "source_bytes", "kept_files", "kept_bytes")
    headings = ("source", "campaign", "site", *counts, "complete", "counted", *more)
    return download("coverage", headings, rows)


def _coverage_row(source: str, row: coverage_grid.Row[str], site: str) -> Sequence[object]:
    cell = row.at(site)
    campaign = row.name if re.fullmatch(r"[1-9][0-9]{0,8}", row.name) else as_text(row.name)
    return (
        *(as_text(source), campaign, as_text(site)),
        *(cell.wanted_files, cell.verified_files, cell.wanted_bytes, cell.verified_bytes),
        *(str(cell.fill == Fill.COMPLETE).lower(), str(not row.stale).lower(), str(cell.fill)),
        *(cell.files, cell.size, cell.kept_files, cell.kept_bytes),
    )


@router.get("/problems.csv")
def problems_csv(who: Someone, choice: Annotated[ProblemChoice, Query()]) -> StreamingResponse:
    with visit(who) as here:
        which = choice.among(here.chosen(choice.source))
    found = problems.every(connection.catalog(), which)
    headings = (
        *("handle", "status", "source", "site", "step", "key", "key_hex", "volume", "reason"),
        *("found_at", "acknowledged_by", "acknowledged_until", "acknowledged_because"),
    )
    return download("problems", headings, map(_problem_row, found))


def _problem_row(problem: Problem) -> Sequence[object]:
    words = (
        *(problem.handle, problem.status, problem.source, problem.site, problem.step),
        *(problem.key, problem.key and problem.key.hex(), problem.volume, problem.reason),
    )
    said = problem.acknowledged
    note = (as_text(said.person), _time(said.ends_at), as_text(said.reason)) if said else [""] * 3
    return (*map(as_text, words), _time(problem.found_at), *note)


def _time(moment: datetime | None) -> str:
    return moment.astimezone(UTC).isoformat(timespec="seconds") if moment else ""
