"""`shotrelay history`, `report` and `catalog sql`."""

import functools
import json
import sys
from datetime import date
from decimal import Decimal
from pathlib import Path

from shotrelay import text
from shotrelay.catalog import history as events
from shotrelay.catalog.reports import queries
from shotrelay.catalog.reports.months import Month
from shotrelay.catalog.sites import registry
from shotrelay.catalog.totals import coverage
from shotrelay.cli import output
from shotrelay.config import Config
from shotrelay.config.units import parse_moment, parsed
from shotrelay.embedded.catalog import open_catalog
from shotrelay.errors import ShotrelayError
from shotrelay.monitoring import report as monthly


def history(config: Config, since: str | None, as_json: bool) -> None:
    start = parsed("since", functools.partial(parse_moment, end=False), since)
    with open_catalog(config) as catalog, catalog.transaction() as db:
        found = events.read(db, start)
    if as_json:
        output.show_json({"events": [event.as_json() for event in found]})
    elif found:
        rows = ((f"{e.at.astimezone():%Y-%m-%d %H:%M}", e.by, e.action, e.subject) for e in found)
        output.show_table(("when", "who", "action", "what"), rows, range(0))
    else:
        output.show("Nothing is recorded for that time." if since else "Nothing is recorded yet.")


def report(config: Config, typed: str | None, to: Path | None, as_json: bool) -> None:
    month, sources = Month.parse(typed), list(config.sources)
    with open_catalog(config) as catalog:
        with catalog.transaction() as db:
            registry.register(db, config)
        for source in sources:
            coverage.refresh(catalog, source)
        with catalog.snapshot() as db:
            figures = monthly.figures(db, sources, month)
    if as_json:
        output.show_json(figures)
    elif not to and sys.stdout.isatty():
        to = Path(f"shotrelay-report-{month}.html")
    # As entities, it reads the same whatever encoding a shell gives the file.
    page = monthly.page(figures, month).encode("ascii", "xmlcharrefreplace").decode()
    if to:
        try:
            to.write_text(page)
        except OSError as error:
            raise ShotrelayError(f"can't write {to}: {error.strerror}: change --to") from None
        output.say(f"Wrote {to}.")
    elif not as_json:
        print(page)


def sql(config: Config, query: str | None, as_json: bool) -> None:
    if query == "-":
        query = sys.stdin.read()
    with (
        open_catalog(config) as catalog,
        catalog.connection() as db,
        queries.rows_of(db, query or queries.VIEWS) as (names, rows),
    ):
        if as_json:
            print('{"rows": [', end="")
            for number, row in enumerate(rows):
                print("," * bool(number), json.dumps(row, default=_plain), sep="\n", end="")
            print("\n]}")
        elif sys.stdout.isatty():
            output.show_table(names, ([*map(_cell, row.values())] for row in rows), range(0))
        else:
            print(*map(text.printable, names), sep="\t")
            for row in rows:
                print(*(text.printable(_cell(value)) for value in row.values()), sep="\t")


def _plain(value: object) -> object:
    match value:
        case Decimal() if value.is_finite():
            return int(value) if value == int(value) else float(value)
        case bytes():
            return text.decode(value)
        case date():
            return value.isoformat()
        case _:
            return str(value)


def _cell(value: object) -> str:
    return "" if value is None else str(_plain(value))
