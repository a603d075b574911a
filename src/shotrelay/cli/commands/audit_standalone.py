"""`shotrelay audit --store` and `--b3sum`, which use the store's receipts and need no catalog."""

import io
import json
import sys
import tempfile
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from shotrelay import config, text
from shotrelay.admin import get
from shotrelay.agent.audit import AuditAlone, Report
from shotrelay.cancel import Cancel
from shotrelay.catalog.audit.findings import Found
from shotrelay.catalog.models.audit import Flaw
from shotrelay.cli import findings, output


def check(
    config_path: Path, site: str | None, path: str | None, b3sum: bool, as_json: bool
) -> bool:
    opened = get.at_site(config.load(config_path), site) if site else get.at_path(path or "")
    counts = Counter[str]()
    if b3sum and isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")  # The names' own bytes, whatever the locale.
    with opened as store, tempfile.TemporaryFile("w+") as kept:

        def note(event: Report) -> None:
            if event.line is not None:
                sys.stdout.write(f"{event.line}\n")
            elif event.unlisted:
                name, why = event.unlisted
                output.say(f"left out {text.decode(name)}: {why}")
            elif one := event.finding:
                counts[one.flaw] += 1
                print(json.dumps([one.source, one.flaw, one.name.hex(), one.reason]), file=kept)

        def found() -> Iterator[Found]:
            kept.seek(0)
            for source, flaw, name, reason in map(json.loads, kept):
                yield Found(source, Flaw(flaw), bytes.fromhex(name), reason)

        top = store.described.path
        totals = AuditAlone(store.described, b3sum).call(store.node.agent, Cancel(), note)
        if as_json:
            read = {"read_files": totals.files, "read_bytes": totals.size}
            findings.show_json(top, found, {"store": top} | read)
        elif b3sum:
            for one in found():
                output.say(f"{text.decode(one.name)}: {one.reason}", style="red")
        else:
            findings.show(top, found)
            flaws = ", ".join(f"{count:,} {flaw}" for flaw, count in counts.items())
            files = text.amount(totals.files, totals.size)
            output.show(f"{top}: read {files}: {flaws or 'nothing is wrong'}")

    unknown = counts.pop(Flaw.UNKNOWN, 0)
    # No repair brings an older revision back, so it doesn't fail the check.
    counts.pop(Flaw.SUPERSEDED, 0)
    if counts.keys() == {Flaw.UNREADABLE}:
        output.say(f"not all of {top} could be read: see the reasons above", "red")
    elif counts:
        output.say(f"{top} is damaged: run `shotrelay audit SITE --full --repair`", "red")
    elif unknown and not totals.files:
        output.say(f"{top} has no receipts: `shotrelay audit SITE --repair` writes them", "red")
        return False
    return not counts
