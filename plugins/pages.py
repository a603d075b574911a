"""The pages. Each is an empty frame, which fetches its content from `parts/` and keeps it fresh."""

import enum
from collections import Counter
from dataclasses import replace
from datetime import timedelta
from typing import Annotated, Any

from fastapi import APIRouter, HTTPException, Query
from fastapi.responses import HTMLResponse, RedirectResponse
from pydantic import Field

from shotrelay import text
from shotrelay.catalog.problems import acknowledgements, problems
from shotrelay.catalog.problems.problems import Status
from shotrelay.catalog.reports import (
    coverage_grid,
    file_search,
    last_audit,
    last_sync,
    shot_delays,
)
from shotrelay.catalog.reports.last_sync import LastSync, Verdict
from shotrelay.catalog.reports.progress import SourceState
from shotrelay.catalog.totals import egress, traffic
from shotrelay.catalog.totals.subtotals import NO_SHOT
from shotrelay.codes import Code
from shotrelay.plugins import problem_rows
from shotrelay.plugins.access import Someone, Visit, visit
from shotrelay.plugins.airflow_state import AUDIT
from shotrelay.plugins.inputs import Hex, Number, ProblemChoice, Text
from shotrelay.plugins.part import Part
from shotrelay.plugins.rendering import render
from shotrelay.plugins.search import search
from shotrelay.plugins.work_pages import followed, upkeep_under_way

router = APIRouter(default_response_class=HTMLResponse)

_PROBLEMS_A_PAGE = 50
_PROBLEMS_AT_A_GLANCE = 4
_LIVE_SHOTS_A_PAGE = 10
_LIVE_SHOTS_AT_A_GLANCE = 48


class Span(enum.StrEnum):
    QUARTER = "15m"
    HOUR = "1h"
    DAY = "24h"
    WEEK = "7d"
    MONTH = "30d"

    @property
    def length(self) -> timedelta:
        unit = {"m": "minutes", "h": "hours", "d": "days"}[self[-1]]
        return timedelta(**{unit: int(self[:-1])})


@router.get("/")
def start() -> RedirectResponse:
    return RedirectResponse("overview")


@router.get("/overview")
@router.get("/coverage")
@router.get("/transfers")
@router.get("/problems")
@router.get("/search")
@router.get("/rules")
@router.get("/history")
@router.get("/order")
@router.get("/run")
def frame() -> HTMLResponse:
    return render("frame")


@router.get("/parts/overview")
def overview(who: Someone) -> HTMLResponse:
    with visit(who) as here:
        part, db = Part(here), here.db
        last_syncs = [_last_sync(here, source) for source in part.sources.values()]
        campaigns = {name: coverage_grid.campaigns(db, name) for name in part.sources}
        totals = {name: coverage_grid.total(rows) for name, rows in campaigns.items()}
        is_open = problems.matching(here.sources, status=Status.OPEN)
        # A sync's question is shown beside its source.
        nightly = problems.matching(code=Code.APPROVAL) & ~problems.of_rule()
        asked = problem_rows.rows(here, problems.read(db, is_open, nightly))
        first = problems.read(db, is_open, ~nightly, most=_PROBLEMS_AT_A_GLANCE)
        everything = coverage_grid.total(totals.values())
        verdicts = Counter(sync.verdict for sync in last_syncs)
        return part.render(
            "overview",
            syncs=last_syncs,
            worst=next((verdict for verdict in Verdict if verdicts[verdict]), None),
            campaigns=campaigns,
            totals=totals,
            cells=[everything.at(site) for site in everything.counts if site],
            counts=problems.count(db, problems.matching(here.sources)),
            contents=[one for name in part.sources for one in part.contents(name).values()],
            asked={name: [r for r in asked if r.problem.source == name] for name in part.sources},
            backfills=followed(here),
            upkeep=upkeep_under_way(here),
            problems=problem_rows.rows(here, first),
            audits=last_audit.of_sites(db, [site.name for site in part.stores]),
            **_moving(part, Span.HOUR, _LIVE_SHOTS_AT_A_GLANCE),
        )


def _last_sync(here: Visit, source: SourceState) -> LastSync:
    sync, airflow = last_sync.last(here.db, source), here.airflow
    # An audit's run delivers its repairs.
    dags = [f"{source.name}_sync", f"{source.name}_live", *[AUDIT] * sync.unfinished]
    return replace(sync, running=sync.running or airflow.is_working(*dags))


@router.get("/parts/transfers")
def transfers(
    who: Someone, span: Span = Span.HOUR, source: Text | None = None, before: Number | None = None
) -> HTMLResponse:
    """`source` and `before` turn the pages of one source's live shots."""
    with visit(who) as here:
        part = Part(here)
        moving = _moving(part, span, _LIVE_SHOTS_A_PAGE + 1)
        if source:
            older = shot_delays.newest_shots(
                here.db, here.source(source), _LIVE_SHOTS_A_PAGE + 1, before
            )
            moving["live"][source] = older
        return part.render(
            "transfers",
            span=span,
            spans=list(Span),
            turned=source,
            backfills=followed(here),
            egress={name: egress.used(here.db, name) for name in part.sources},
            page_length=_LIVE_SHOTS_A_PAGE,
            waiting={
                name: shot_delays.waiting(here.db, [name], _LIVE_SHOTS_A_PAGE)
                for name in moving["live"]
            },
            **moving,
        )


def _moving(part: Part, span: Span, shots: int) -> dict[str, Any]:
    db = part.here.db
    links = {(link.sender, link.receiver): link for link in traffic.links(db)}
    live = (name for name, source in part.sources.items() if source.live)
    return {
        "links": links,
        "history": {ends: traffic.history(db, *ends, span.length) for ends in links},
        "live": {name: shot_delays.newest_shots(db, name, shots) for name in live},
    }


@router.get("/parts/coverage")
def coverage(
    who: Someone,
    source: Text | None = None,
    campaign: Text | None = None,
    diagnostic: Text | None = None,
    shot: Number | None = None,
    by_shot: bool = False,
    incomplete: bool = False,
    after_diagnostic: Text | None = None,
    after_shot: Number | None = None,
    after_key: Hex | None = None,
) -> HTMLResponse:
    """Each of campaign, diagnostic and shot narrows it, and the next level down is listed."""
    with visit(who) as here:
        part, db = Part(here), here.db
        campaigns = {name: coverage_grid.campaigns(db, name) for name in here.chosen(source)}
        if not source or campaign is None:
            totals = {name: coverage_grid.total(rows) for name, rows in campaigns.items()}
            return part.render(
                "coverage",
                campaigns=campaigns,
                totals=totals,
                source=source,
                no_counts=Counter(),
                contents={name: part.contents(name) for name in campaigns},
            )
        whole = next((row for row in campaigns[source] if row.name == campaign), None)
        if whole is None:
            raise HTTPException(404, f"{source} has no campaign {text.printable(campaign)}")
        if (
            shot is None
            and coverage_grid.shot(db, source, NO_SHOT, campaign).files == whole.files > 0
        ):
            shot = NO_SHOT
        summary: coverage_grid.Row[Any] | None = whole
        listed: coverage_grid.Page[Any] | file_search.Files
        if shot is not None:
            level, after = "files", None if after_key is None else bytes.fromhex(after_key)
            browser = file_search.Browser(db, source, [site.name for site in part.stores], after)
            listed = browser.of_shot(shot, campaign, diagnostic, incomplete=incomplete)
            summary = coverage_grid.shot(db, source, shot, campaign)
        elif diagnostic is not None:
            level, summary = "shots", coverage_grid.diagnostic(db, source, campaign, diagnostic)
            listed = coverage_grid.shots_of_diagnostic(
                db, source, campaign, diagnostic, after=after_shot, incomplete=incomplete
            )
        elif by_shot:
            level = "shots"
            listed = coverage_grid.shots(
                db, source, campaign, after=after_shot, incomplete=incomplete
            )
        else:
            level = "diagnostics"
            listed = coverage_grid.diagnostics(
                db, source, campaign, after=after_diagnostic, incomplete=incomplete
            )
        if summary is None:
            raise HTTPException(404, "the campaign has no such diagnostic")
        return part.render(
            "campaign",
            place={"source": source, "campaign": campaign, "diagnostic": diagnostic, "shot": shot},
            level=level,
            whole=whole,
            summary=summary,
            listed=listed,
            incomplete=incomplete,
            can_sift=level != "files" or summary.files <= file_search.MOST_FILES_SIFTED,
            turned=(after_diagnostic, after_shot, after_key) != (None, None, None),
        )


@router.get("/parts/search")
def found(
    who: Someone, q: Text = "", source: Text | None = None, after_key: Hex | None = None
) -> HTMLResponse:
    with visit(who) as here:
        part, after = Part(here), None if after_key is None else bytes.fromhex(after_key)
        sources = here.chosen(source)
        states = [part.sources[name] for name in sources]
        (hits, is_complete), listed = search(here.db, states, part.stores, q, after), []
        if q and not hits:
            # What a scan couldn't list is known only as a problem.
            mentioning = problems.matching(sources, containing=q)
            listed = problems.read(here.db, mentioning, most=_PROBLEMS_AT_A_GLANCE)
        return part.render(
            "search",
            q=q,
            hits=hits,
            turned=after is not None,
            is_complete=is_complete,
            problems=problem_rows.rows(here, listed),
        )


class _ProblemPage(ProblemChoice):
    page: Annotated[int, Field(ge=1, le=10**9)] = 1


@router.get("/parts/problems")
def attention(who: Someone, choice: Annotated[_ProblemPage, Query()]) -> HTMLResponse:
    with visit(who) as here:
        part, db, sources = Part(here), here.db, here.chosen(choice.source)
        status = choice.status or Status.OPEN
        any_status = choice.model_copy(update={"status": None}).among(sources)
        counts = problems.count(db, any_status)
        pages = max(1, -(-getattr(counts, status) // _PROBLEMS_A_PAGE))
        page = min(choice.page, pages)
        listed = problems.read(
            db,
            *(any_status, problems.matching(status=status)),
            most=_PROBLEMS_A_PAGE,
            skip=(page - 1) * _PROBLEMS_A_PAGE,
        )
        audits = last_audit.of_sites(db, [site.name for site in part.stores])
        return part.render(
            "problems",
            filters={"source": choice.source or None, "containing": choice.containing or None},
            status=status,
            counts=counts,
            page=page,
            pages=pages,
            problems=problem_rows.rows(here, listed),
            idle=acknowledgements.read(db, sources, most=_PROBLEMS_A_PAGE, idle=True),
            may_edit_all=set(sources) <= set(here.editable),
            repairs={a.site: last_audit.repairs(db, a.site, sources) for a in audits},
            auditing={a.site for a in audits if a.unfinished and last_audit.is_running(db, a.site)},
            audits=audits,
            most_findings=last_audit.MOST_FINDINGS,
            findings={
                audit.site: last_audit.findings(db, audit.finished.id, sources)
                for audit in audits
                if audit.finished
            },
        )
