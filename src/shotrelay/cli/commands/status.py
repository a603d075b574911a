"""`shotrelay status`."""

from collections.abc import Collection, Sequence
from dataclasses import asdict
from datetime import timedelta

from shotrelay import text
from shotrelay.catalog import database
from shotrelay.catalog.plan import rules
from shotrelay.catalog.problems import acknowledged_gaps, problems
from shotrelay.catalog.problems.problems import Problem, Status
from shotrelay.catalog.reports import shot_delays
from shotrelay.catalog.reports.shot_delays import Delay, Waiting
from shotrelay.catalog.sites import ownership, pauses, registry, space
from shotrelay.catalog.sites.space import SiteState
from shotrelay.catalog.totals import coverage, egress
from shotrelay.catalog.totals.coverage import Totals
from shotrelay.cli import output
from shotrelay.config import Config
from shotrelay.embedded.catalog import open_catalog

_MOST_PROBLEMS_SHOWN = 50
_LAST_SHOTS = 5
_MOST_WAITING = 1000
_MISSES_SHOWN_FOR = timedelta(days=1)


def status(config: Config, source: str | None, as_json: bool) -> bool:
    sources = config.chosen_sources(source)
    with open_catalog(config) as catalog:
        with catalog.transaction() as db:
            registry.register(db, config)
        for name in sources:
            coverage.refresh(catalog, name)
        with catalog.snapshot() as db:
            totals = coverage.read(db, sources)
            found = problems.of_sources(db, sources)
            counts = problems.count(db, problems.matching(sources))
            explained = acknowledged_gaps.explained(db, totals)
            wanted = [name for name in sources if rules.in_force(db, name)]
            paused = sorted(pauses.paused(db))
            since = database.now(db) - _MISSES_SHOWN_FOR
            shots = [
                d for name in sources for d in shot_delays.recent(db, name, _LAST_SHOTS, since)
            ]
            waiting = shot_delays.waiting(db, sources, _MOST_WAITING)
            away = {name: ownership.away(db, name) for name in sources}
            scans = registry.last_scans(db, sources)
            stores = [site for site in space.sites(db) if site.store]
            used = {name: egress.used(db, name) for name in sources}
    if as_json:
        output.show_json(
            {
                "coverage": [_coverage_json(row, row in explained) for row in totals],
                "problems": [problem.as_json() for problem in found],
                "problem_counts": asdict(counts),
                "shots": [_delay_json(delay) for delay in shots],
                "waiting_shots": [_waiting_json(shot) for shot in waiting],
                "paused": paused,
                "sources": [
                    {"source": name, "scanned_at": time and time.isoformat()}
                    | {"egress_bytes": used[name]}
                    | {"egress_budget_bytes": config.sources[name].egress_budget}
                    for name, time in scans.items()
                ],
                "stores": [_store_json(site) for site in stores],
            }
        )
    else:
        _show_coverage(totals, explained)
        for name, time in scans.items():
            when = (
                f"last scanned {time.astimezone():%Y-%m-%d %H:%M %Z}" if time else "never scanned"
            )
            if not time and config.sources[name].live:
                when = "watched for new shots, but never scanned in full"
            output.show(f"{name}: {when}")
            if budget := config.sources[name].egress_budget:
                spent = f"{text.size(used[name])} of {text.size(budget)}"
                output.show(f"{name}: {spent} of this month's egress budget is used")
        _show_stores(stores)
        _show_shots([d for d in shots if d.due_at or config.sources[d.source].live], waiting)
        for name, site in sorted({(row.source, row.site) for row in totals}):
            if why := away[name].get(site):
                output.show(f"{name} doesn't count at {site}: {why}", style="red")
        if paused:
            output.show(f"Paused: {', '.join(paused)}", style="yellow")
        show_problems(found, counts.total)
    scanned = all(scans[name] or config.sources[name].live for name in wanted)
    return scanned and all(row.complete or row in explained for row in totals) and not counts.open


def _store_json(site: SiteState) -> dict[str, object]:
    sizes = {"used_bytes": site.store_bytes, "free_bytes": site.store_free}
    return {"site": site.name, **sizes, "full_at": site.full_at and site.full_at.isoformat()}


def _show_stores(stores: Sequence[SiteState]) -> None:
    for site in (site for site in stores if site.store_free is not None):
        free = text.size(site.store_free or 0)
        line = f"{site.name}: {text.size(site.store_bytes)} stored, {free} free"
        if site.full_at:
            line += f", full on {site.full_at.astimezone():%Y-%m-%d} at the last 30 days' growth"
        output.show(line)


def _coverage_json(row: Totals, explained: bool) -> dict[str, object]:
    return {
        "source": row.source,
        "campaign": row.campaign or None,
        "site": row.site,
        "wanted_files": row.wanted_files,
        "verified_files": row.verified_files,
        "wanted_bytes": row.wanted_bytes,
        "verified_bytes": row.verified_bytes,
        "acknowledged": explained,
    }


def _show_coverage(totals: Sequence[Totals], explained: Collection[Totals]) -> None:
    rows = [
        (
            *(row.source, row.campaign or "-", row.site),
            f"{row.verified_files:,} of {row.wanted_files:,}",
            f"{text.size(row.verified_bytes)} of {text.size(row.wanted_bytes)}",
            "incomplete, acknowledged"
            if row in explained
            else "complete"
            if row.complete
            else "INCOMPLETE",
        )
        for row in totals
    ]
    if rows:
        headings = ("source", "campaign", "site", "files verified", "bytes verified", "")
        output.show_table(headings, rows, numbers=range(3, 5))


def _shot_json(shot: Delay | Waiting) -> dict[str, object]:
    folder = text.decode(shot.name) if shot.name.endswith(b"/") else None
    return {"source": shot.source, "shot": shot.number, "folder": folder}


def _delay_json(delay: Delay) -> dict[str, object]:
    times = {name: getattr(delay, name) for name in ("completed_at", "due_at", "verified_at")}
    return {
        **_shot_json(delay),
        "site": delay.site,
        **{name: time and time.isoformat() for name, time in times.items()},
        "delay_s": round(delay.seconds, 3),
        "missed_deadline": delay.missed,
    }


def _waiting_json(shot: Waiting) -> dict[str, object]:
    return _shot_json(shot) | {
        "reason": shot.reason,
        "changed_at": shot.changed_at.isoformat(),
        "written_bytes": shot.written,
        "drafted_bytes": shot.ahead,
    }


def _show_shots(shots: Sequence[Delay], waiting: Sequence[Waiting]) -> None:
    for shot in waiting[:_LAST_SHOTS]:
        output.show(f"{shot.source}: {shot}")
    if len(waiting) > _LAST_SHOTS:
        output.show("More shots are waiting: --json lists them")
    for delay in shots[:_MOST_PROBLEMS_SHOWN]:
        output.show(f"{delay.source}: {delay}", style="red" if delay.missed else None)


def show_problems(found: Sequence[Problem], total: int) -> None:
    if found:
        output.show(f"{text.count(total, 'problem')}:", style="bold")
    for problem in found[:_MOST_PROBLEMS_SHOWN]:
        noted = " (noted: it blocks nothing)" if problem.status == Status.NOTED else ""
        output.show(f"  {problem.handle}  {problem.source}: {problem}{noted}")
    if total > _MOST_PROBLEMS_SHOWN:
        output.show(f"  and {total - _MOST_PROBLEMS_SHOWN:,} more: see `shotrelay problems`")
