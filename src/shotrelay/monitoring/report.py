"""The monthly report: its figures, and one HTML page that shows them."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from datetime import timedelta
from importlib.resources import files
from typing import Any

import jinja2

from shotrelay import text
from shotrelay.catalog import Connection, database, history
from shotrelay.catalog.problems import problems
from shotrelay.catalog.reports import contents, last_audit, months
from shotrelay.catalog.reports.months import Month
from shotrelay.catalog.sites import space
from shotrelay.catalog.totals import coverage, egress
from shotrelay.domain.selection import Selection

_MONTHS_PLOTTED = 12
Figures = dict[str, Any]


def figures(db: Connection, sources: Sequence[str], month: Month) -> Figures:
    """`campaigns`, `stores` and `open_problems` are as of now. The rest is of the month."""
    year = [month.shifted(back) for back in range(1 - _MONTHS_PLOTTED, 1)]
    every = [one for one in months.arrivals(db, year[0].start, month.end) if one.source in sources]
    arrived = defaultdict[tuple[str, str], Counter[str]](Counter)
    by_day, by_month = Counter[tuple[str, str]](), Counter[tuple[str, str]]()
    for one in every:
        by_month[f"{one.day:%Y-%m}", one.site] += one.size - one.reused
        if one.day >= month.first:
            by_day[str(one.day), one.site] += one.size
            arrived[one.source, one.site].update(
                files=one.files, bytes=one.size, reused_bytes=one.reused
            )
    downloaded = months.egress(db)
    return {
        "month": str(month),
        "made_at": database.now(db).isoformat(timespec="seconds"),
        "arrived": [{"source": s, "site": at, **sums} for (s, at), sums in sorted(arrived.items())],
        "days": [{"day": day, "site": at, "bytes": size} for (day, at), size in by_day.items()],
        "changes": [one._asdict() for one in months.changes(db, month) if one.source in sources],
        "campaigns": _campaigns(db, sources),
        "stores": _stores(db, month, by_month),
        "growth": [{"month": m, "site": at, "bytes": size} for (m, at), size in by_month.items()],
        "egress": [
            {"source": source, "month": str(one), "bytes": downloaded[source, one]}
            | {"budget_bytes": egress.budget(db, source)}
            for one in year
            for source in sources
            if (source, one) in downloaded
        ],
        "open_problems": problems.count(db, problems.matching(sources)).open,
        "events": [one.as_json() for one in history.read(db, month.start, month.end, sources)],
    }


def _campaigns(db: Connection, sources: Sequence[str]) -> list[Figures]:
    stores = [site.name for site in space.sites(db) if site.store]
    wanted = {(row.source, row.campaign, row.site): row for row in coverage.read(db, sources)}
    found = []
    for source in sources:
        for one in contents.of_campaigns(db, source, Selection(), stores):
            sites = {}
            for site in stores:
                row = wanted.get((source, one.campaign, site))
                sites[site] = {
                    "files": one.site_files[site],
                    "wanted_files": row.wanted_files if row else 0,
                    "verified_files": row.verified_files if row else 0,
                    "complete": row.complete if row else None,
                }
            about = {"source": source, "campaign": one.campaign or None, "sites": sites}
            sizes = {"files": one.files, "bytes": one.size}
            found.append(about | sizes | {"single_copy_files": one.single_copy_files})
    return found


def _stores(db: Connection, month: Month, growth: Counter[tuple[str, str]]) -> list[Figures]:
    sites = [site for site in space.sites(db) if site.store]
    audited = {one.site: one for one in months.audits(db, month)}
    read = {one.site: one.read_since for one in last_audit.of_sites(db, [s.name for s in sites])}
    return [
        audited.get(site.name, months.Audited(site.name, 0, 0, 0, 0, 0))._asdict()
        | {
            "used_bytes": site.store_bytes,
            "free_bytes": site.store_free,
            "growth_bytes": growth[str(month), site.name],
            "full_at": site.full_at and site.full_at.isoformat(timespec="seconds"),
            "oldest_read_at": (since := read.get(site.name))
            and since.isoformat(timespec="seconds"),
        }
        for site in sites
    ]


def _plot(rows: Sequence[Figures], step: str, series: str, steps: Sequence[str]) -> Figures:
    """Stacked bars: for each step, each series' bytes and where its bar starts."""
    sizes = {(row[step], row[series]): row["bytes"] for row in rows}
    names, bars, top = sorted({row[series] for row in rows}), [], 0
    for place, label in enumerate(steps):
        base = 0
        for colour, name in enumerate(names):
            if size := sizes.get((label, name)):
                bars.append((place, colour, base, size, f"{label}, {name}: {text.size(size)}"))
                base += size
        top = max(top, base)
    return {"names": names, "bars": bars, "top": top, "steps": steps}


def page(report: Mapping[str, Any], month: Month) -> str:
    """It loads nothing from elsewhere, and has no script."""
    days = [str(month.first + timedelta(days=n)) for n in range((month.end - month.start).days)]
    year = [str(month.shifted(back)) for back in range(1 - _MONTHS_PLOTTED, 1)]
    templates = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True
    )
    templates.filters |= {"size": text.size, "number": "{:,}".format, "plain": text.printable}
    template = templates.from_string((files("shotrelay.monitoring") / "report.html").read_text())
    return template.render(
        **report,
        daily=_plot(report["days"], "day", "site", days),
        growing=_plot(report["growth"], "month", "site", year),
        downloads=_plot(report["egress"], "month", "source", year),
    )
