"""Prints an audit's findings one at a time, since there may be millions."""

import json
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping

from shotrelay import text
from shotrelay.catalog.audit.findings import Found
from shotrelay.catalog.models.audit import DAMAGE, Flaw
from shotrelay.cli import output

Findings = Callable[[], Iterable[Found]]
"""Each call returns all findings again."""

_MOST_SHOWN = 100


def show(store: str, findings: Findings) -> None:
    shown = dict.fromkeys(Flaw, 0)
    for found in findings():
        shown[found.flaw] += 1
        if shown[found.flaw] <= _MOST_SHOWN:
            name = _name(store, found)
            name = f"{found.source}/{name}" if found.is_key else name
            fate = " (repaired)" if found.repaired else ""
            output.show(f"{found.flaw} {name}: {found.reason}{fate}")
    if more := sum(max(0, count - _MOST_SHOWN) for count in shown.values()):
        output.show(f"and {more:,} more, which --json lists")


def show_json(store: str, findings: Findings, more: Mapping[str, object]) -> None:
    def names(wanted: Callable[[Found], bool]) -> Iterator[object]:
        return (_name(store, found) for found in findings() if wanted(found))

    lists = {
        "missing": names(lambda found: found.flaw == Flaw.MISSING),
        "corrupt": names(lambda found: found.flaw == Flaw.CORRUPT),
        "repaired": names(lambda found: found.flaw in DAMAGE and found.repaired),
        "unknown": names(lambda found: found.flaw == Flaw.UNKNOWN),
        "receipts": names(lambda found: found.flaw == Flaw.RECEIPT),
        "too_open": names(lambda found: found.flaw == Flaw.TOO_OPEN),
        "unreadable": names(lambda found: found.flaw == Flaw.UNREADABLE),
        "superseded": names(lambda found: found.flaw == Flaw.SUPERSEDED),
        "findings": _details(store, findings),
    }
    write = sys.stdout.write
    write(json.dumps(more, indent=2).removesuffix("\n}"))
    for field, items in lists.items():
        write(f',\n  "{field}": [')
        comma = ""
        for item in items:
            write(f"{comma}\n    {json.dumps(item)}")
            comma = ","
        write("\n  ]" if comma else "]")
    write("\n}\n")


def _details(store: str, findings: Findings) -> Iterator[object]:
    for found in findings():
        about = {"flaw": found.flaw, "source": found.source, "name": _name(store, found)}
        yield about | {"reason": found.reason, "repaired": found.repaired}


def _name(store: str, found: Found) -> str:
    name = text.decode(found.name)
    return name if found.is_key else f"{store}/{name}"
