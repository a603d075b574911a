"""CSV that a spreadsheet can open safely."""

import csv
import io
import re
from collections.abc import Iterable, Iterator, Sequence
from datetime import UTC, datetime
from itertools import chain, islice

from fastapi.responses import StreamingResponse

from shotrelay import text

_FORMULA = re.compile(r"\s*[=+\-@'\uff1d\uff0b\uff0d\uff20]")
_MONTH = "jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec"
_VALUE = re.compile(
    rf"\s*(?:true|false)\s*|(?=.*\d)(?:[\d\s.,:/%$()+\-et]|[ap]m|(?:{_MONTH})[a-z]*+)+", re.I
)
"""What a spreadsheet may take for a number, a date or a truth value."""
_ROWS_A_CHUNK = 1000


def as_text(value: str | bytes | None) -> str:
    """Put an apostrophe before text that a spreadsheet would convert, or that starts with one."""
    shown = text.decode(value) if isinstance(value, bytes) else str(value or "")
    if not shown.isprintable():
        shown = text.printable(shown)
    return f"'{shown}" if _FORMULA.match(shown) or _VALUE.fullmatch(shown) else shown


def download(
    name: str, headings: Sequence[str], rows: Iterable[Sequence[object]]
) -> StreamingResponse:
    def chunks() -> Iterator[str]:
        # Without this mark, Excel reads UTF-8 as the local code page.
        yield "\ufeff"
        left = chain([headings], rows)
        while some := list(islice(left, _ROWS_A_CHUNK)):
            chunk = io.StringIO()
            # Some locales split at semicolons, and would make a new cell of what follows one.
            csv.writer(chunk, quoting=csv.QUOTE_NONNUMERIC).writerows(some)
            yield chunk.getvalue()

    saved_as = f'attachment; filename="{name}-{datetime.now(UTC):%Y-%m-%d}.csv"'
    return StreamingResponse(chunks(), 200, {"Content-Disposition": saved_as}, "text/csv")
