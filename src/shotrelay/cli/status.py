"""`shotrelay status`."""

from collections.abc import Collection, Sequence
from dataclasses import asdict

from shotrelay import text
from shotrelay.catalog import coverage, excuses, pauses, problems, registry, rules
from shotrelay.catalog.coverage import Totals
from shotrelay.catalog.problems import Problem
from shotrelay.cli import output, session
from shotrelay.config import Config
from shotrelay.steps.context import open_catalog

_MOST_PROBLEMS_SHOWN = 50


def status(config: Config, source: str | None, as_json: bool) -> bool:
    sources = session.chosen_sources(config, source)
    with open_catalog(config) as catalog:
        with catalog.transaction() as db:
            registry.register(db, config)
        for name in sources:
            coverage.refresh(catalog, name)
        with catalog.snapshot() as db:
            totals = coverage.read(db, sources)
            found = problems.of_sources(db, sources)
            counts = problems.count(db, problems.matching(sources))
            excused = excuses.excused(db, totals)
            wanted = [name for name in sources if rules.in_force(db, name)]
            paused = sorted(pauses.paused(db))
            scans = registry.last_scans(db, sources)
    if as_json:
        output.show_json(
            {
                "coverage": [_coverage_json(row, row in excused) for row in totals],
                "problems": [problem_json(problem) for problem in found],
                "problem_counts": asdict(counts),
                "paused": paused,
                "sources": [
                    {"source": name, "scanned_at": time and time.isoformat()}
                    for name, time in scans.items()
                ],
            }
        )
    else:
        _show_coverage(totals, excused)
        for name, time in scans.items():
            when = (
                f"last scanned {time.astimezone():%Y-%m-%d %H:%M %Z}" if time else "never scanned"
            )
            output.show(f"{name}: {when}")
        if paused:
            output.show(f"Paused: {', '.join(paused)}", style="yellow")
        show_problems(found, counts.total)
    scanned = all(scans[name] for name in wanted)
    return scanned and all(row.complete or row in excused for row in totals) and not counts.open


def _coverage_json(row: Totals, excused: bool) -> dict[str, object]:
    return {
        "source": row.source,
        "campaign": row.campaign or None,
        "site": row.site,
        "wanted_files": row.wanted_files,
        "verified_files": row.verified_files,
        "wanted_bytes": row.wanted_bytes,
        "verified_bytes": row.verified_bytes,
        "acknowledged": excused,
    }


def _show_coverage(totals: Sequence[Totals], excused: Collection[Totals]) -> None:
    rows = [
        (
            *(row.source, row.campaign or "-", row.site),
            f"{row.verified_files:,} of {row.wanted_files:,}",
            f"{text.size(row.verified_bytes)} of {text.size(row.wanted_bytes)}",
            "incomplete, acknowledged"
            if row in excused
            else "complete"
            if row.complete
            else "INCOMPLETE",
        )
        for row in totals
    ]
    if rows:
        headings = ("source", "campaign", "site", "files verified", "bytes verified", "")
        output.show_table(headings, rows, numbers=range(3, 5))


def problem_json(problem: Problem) -> dict[str, object]:
    return problem.as_json()


def show_problems(found: Sequence[Problem], total: int) -> None:
    if found:
        output.show(f"{text.count(total, 'problem')}:", style="bold")
    for problem in found[:_MOST_PROBLEMS_SHOWN]:
        output.show(f"  {problem.handle}  {problem.source}: {problem}")
    if total > _MOST_PROBLEMS_SHOWN:
        output.show(f"  and {total - _MOST_PROBLEMS_SHOWN:,} more: see `shotrelay problems`")
