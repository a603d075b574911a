"""Coverage and problems as CSV."""

import re
from collections.abc import Sequence
from datetime import UTC, datetime
from typing import Annotated

from fastapi import APIRouter, Query
from fastapi.responses import StreamingResponse

from shotrelay.catalog.problems import problems
from shotrelay.catalog.problems.problems import Problem
from shotrelay.catalog.reports import coverage_grid
from shotrelay.catalog.totals import coverage
from shotrelay.plugins import connection
from shotrelay.plugins.access import Someone, visit
from shotrelay.plugins.inputs import ProblemChoice, Text
from shotrelay.plugins.spreadsheets import as_text, download

router = APIRouter()


@router.get("/coverage.csv")
def coverage_csv(who: Someone, source: Text | None = None) -> StreamingResponse:
    with visit(who) as here:
        sources = here.chosen(source)
        totals = coverage.read(here.db, sources)
        stale = {name: coverage_grid.stale_campaigns(here.db, name) for name in sources}
    counts = ("wanted_files", "verified_files", "wanted_bytes", "verified_bytes")
    rows = (
        (
            as_text(row.source),
            row.campaign
            if re.fullmatch(r"[1-9][0-9]{0,8}", row.campaign)
            else as_text(row.campaign),
            as_text(row.site),
            *(getattr(row, name) for name in counts),
            str(row.complete).lower(),
            str(row.campaign not in stale[row.source]).lower(),
        )
        for row in totals
    )
    return download(
        "coverage", ("source", "campaign", "site", *counts, "complete", "counted"), rows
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
