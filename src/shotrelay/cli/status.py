"""`shotrelay status`."""

from collections.abc import Sequence

from shotrelay import text
from shotrelay.catalog import coverage, pauses, problems, registry, rules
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
            wanted = [name for name in sources if rules.in_force(db, name)]
            paused = sorted(pauses.paused(db))
            scans = registry.last_scans(db, sources)
    if as_json:
        output.show_json(
            {
                "coverage": [_coverage_json(row) for row in totals],
                "problems": [problem_json(problem) for problem in found],
                "paused": paused,
                "sources": [
                    {"source": name, "scanned_at": time and time.isoformat()}
                    for name, time in scans.items()
                ],
            }
        )
    else:
        _show_coverage(totals)
        for name, time in scans.items():
            when = (
                f"last scanned {time.astimezone():%Y-%m-%d %H:%M %Z}" if time else "never scanned"
            )
            output.show(f"{name}: {when}")
        if paused:
            output.show(f"Paused: {', '.join(paused)}", style="yellow")
        show_problems(found)
    scanned = all(scans[name] for name in wanted)
    return scanned and all(row.complete for row in totals) and not any(p.blocking for p in found)


def _coverage_json(row: Totals) -> dict[str, object]:
    return {
        "source": row.source,
        "campaign": row.campaign or None,
        "site": row.site,
        "wanted_files": row.wanted_files,
        "verified_files": row.verified_files,
        "wanted_bytes": row.wanted_bytes,
        "verified_bytes": row.verified_bytes,
    }


def _show_coverage(totals: Sequence[Totals]) -> None:
    rows = [
        (
            *(row.source, row.campaign or "-", row.site),
            f"{row.verified_files:,} of {row.wanted_files:,}",
            f"{text.size(row.verified_bytes)} of {text.size(row.wanted_bytes)}",
            "complete" if row.complete else "INCOMPLETE",
        )
        for row in totals
    ]
    if rows:
        headings = ("source", "campaign", "site", "files verified", "bytes verified", "")
        output.show_table(headings, rows, numbers=range(3, 5))


def problem_json(problem: Problem) -> dict[str, object]:
    return {
        "source": problem.source,
        "key": None if problem.key is None else text.decode(problem.key),
        "site": problem.site,
        "reason": problem.reason,
        "step": problem.step,
        "volume": problem.volume,
        "blocking": problem.blocking,
    }


def show_problems(found: Sequence[Problem]) -> None:
    if found:
        output.show(f"{text.count(len(found), 'problem')}:", style="bold")
    for problem in found[:_MOST_PROBLEMS_SHOWN]:
        output.show(f"  {problem.source}: {problem}")
    if len(found) > _MOST_PROBLEMS_SHOWN:
        output.show(f"  and {len(found) - _MOST_PROBLEMS_SHOWN:,} more, which --json lists")
