"""Templates to HTML. Whatever they print is escaped, and its control characters are spelt out."""

import json
import math
import re
from collections.abc import Sequence
from datetime import datetime
from pathlib import Path
from urllib.parse import quote, urlencode

import jinja2
from fastapi.responses import HTMLResponse
from markupsafe import Markup, escape

from shotrelay import text
from shotrelay.catalog.totals.traffic import Point
from shotrelay.codes import ACCEPTABLE, NEW_STORE, QUESTIONS


def render(template: str, /, **values: object) -> HTMLResponse:
    return HTMLResponse(_TEMPLATES.get_template(f"{template}.html").render(values))


def _shown(value: object) -> object:
    if isinstance(value, str | bytes) and not isinstance(value, Markup):
        return text.printable(value)
    return "" if value is None else value


def key(value: str | bytes) -> Markup:
    """Spelt-out characters are marked, so that a carriage return differs from a backslash and r."""
    plain = text.decode(value) if isinstance(value, bytes) else value
    if plain.isprintable():
        return escape(plain)
    marked = Markup('<span class="spelt">{}</span>')
    spelt = ((char, text.printable(char)) for char in plain)
    return Markup().join(char if char == shown else marked.format(shown) for char, shown in spelt)


def message(words: str) -> Markup:
    """Commands that no button stands for are shown as code."""
    pieces = re.split(r"`([^`]+)`", text.without_commands(text.printable(words)))
    code = Markup("<code>{}</code>")
    return Markup().join(code.format(one) if at % 2 else one for at, one in enumerate(pieces))


def percent(part: float, whole: float = 1) -> str:
    """Never 100% while something is missing, nor 0% once something is there."""
    if not whole or part == whole or not part:
        return "100%" if part else "0%"
    share = 100 * part / whole
    if share < 0.1:
        return "<0.1%"
    return (
        f"{math.floor(10 * share) / 10:g}%" if share < 1 or 99 < share < 100 else f"{int(share)}%"
    )


def span(seconds: float) -> str:
    for unit, length in (("days", 86_400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * length:
            return f"{seconds / length:,.0f} {unit}"
    return f"{seconds:.0f} s"


def ago(moment: datetime, now: datetime) -> str:
    seconds = (now - moment).total_seconds()
    return f"{span(seconds)} ago" if seconds >= 0 else f"in {span(-seconds)}"


def url(page: str, /, **query: object) -> str:
    given = {
        name: value.hex() if isinstance(value, bytes) else value
        for name, value in query.items()
        if value is not None and value is not False
    }
    return f"{page}?{urlencode(given, doseq=True)}" if given else page


def run_url(holder: str | None, dag_id: str, task: str | None = None) -> str | None:
    """None for what the command line did, which has no log in Airflow."""
    its_dag, _, run = (holder or "").partition("/")
    if its_dag != dag_id:
        return None
    return f"../dags/{dag_id}/runs/{quote(run, safe='')}" + (f"/tasks/{task}" if task else "")


def delivery_url(holder: str | None, source: str, step: str) -> str | None:
    usual = run_url(holder, f"{source}_deliver", step)
    return usual or run_url(holder, f"{source}_live_deliver", step)


def glob(name: str) -> str:
    """Matches the name in a backfill's form, which has no way to quote."""
    return re.sub(r"[*\[,]|^\s|\s$", "?", "".join(c if c.isprintable() else "?" for c in name))


def series(points: Sequence[Point]) -> str:
    columns = {
        "at": [int(point.at.timestamp()) for point in points],
        "rate": [round(point.rate_bps) for point in points],
        "set": [point.set_bps for point in points],
        "bottleneck": [point.bottleneck for point in points],
    }
    return json.dumps(columns, separators=(",", ":"))


_TEMPLATES = jinja2.Environment(
    loader=jinja2.FileSystemLoader(Path(__file__).with_name("templates")),
    autoescape=True,
    finalize=_shown,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_TEMPLATES.filters |= {
    function.__name__: function
    for function in (
        key,
        message,
        percent,
        span,
        ago,
        glob,
        series,
        text.size,
        text.rate,
        text.count,
    )
} | {"number": "{:,}".format, "json": json.dumps, "typed": text.printable}
_TEMPLATES.filters |= {"plain": text.without_commands}
_TEMPLATES.globals |= {"url": url, "run_url": run_url, "delivery_url": delivery_url}
_TEMPLATES.globals |= {"acceptable": ACCEPTABLE, "questions": QUESTIONS, "new_store": NEW_STORE}
