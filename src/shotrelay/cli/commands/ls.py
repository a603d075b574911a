"""`shotrelay ls`."""

from collections.abc import Sequence

from shotrelay import text
from shotrelay.catalog.reports import contents
from shotrelay.catalog.reports.contents import Contents
from shotrelay.catalog.sites import registry
from shotrelay.catalog.totals import coverage
from shotrelay.cli import output
from shotrelay.config import Config
from shotrelay.domain.selection import Selection
from shotrelay.embedded.catalog import open_catalog


def scan_first(config: Config, source: str, selection: Selection) -> None:
    # Imported late, because the steps are slow to load and most calls need none.
    from shotrelay.cli import session
    from shotrelay.steps.scan.scan import scan

    with session.foreground(config) as ctx:
        ctx.retrying(lambda: scan(ctx, source, Selection(selection.campaigns)), tries=3)


def ls(config: Config, source: str, selection: Selection, scanned: bool, as_json: bool) -> bool:
    with open_catalog(config) as catalog:
        with catalog.transaction() as db:
            registry.register(db, config)
        coverage.refresh(catalog, source)
        with catalog.snapshot() as db:
            found = contents.of_campaigns(db, source, selection, config.stores)
            when = registry.last_scans(db, [source])[source]
    if as_json:
        rows = [_json(one, config.stores) for one in found]
        output.show_json({"campaigns": rows, "scanned_at": when and when.isoformat()})
    elif found:
        _show(found, config.stores)
    if not found:
        output.say(f"The catalog has no file of {source} in: {selection}.")
    if not (scanned or (found and as_json)):
        output.say("It has only the campaigns that were scanned. --scan lists the source first.")
    return bool(found)


def _json(one: Contents, stores: Sequence[str]) -> dict[str, object]:
    return {
        "campaign": one.campaign or None,
        "files": one.files,
        "bytes": one.size,
        "sites": {site: one.site_files[site] for site in stores},
        "site_bytes": {site: one.site_bytes[site] for site in stores},
        "single_copy_files": one.single_copy_files,
        "uncopied_files": one.uncopied_files,
        "gone_files": one.gone_files,
    }


def _show(found: Sequence[Contents], stores: Sequence[str]) -> None:
    def row(name: str, some: Sequence[Contents]) -> list[str]:
        counts = [
            *(sum(one.site_files[site] for one in some) for site in stores),
            sum(one.single_copy_files for one in some),
            sum(one.uncopied_files for one in some),
            sum(one.gone_files for one in some),
        ]
        files, size = sum(one.files for one in some), sum(one.size for one in some)
        return [name, f"{files:,}", text.size(size), *(f"{count:,}" for count in counts)]

    rows = [row(one.campaign or "-", [one]) for one in found]
    headings = ["campaign", "files", "size", *(f"at {site}" for site in stores)]
    headings += ["one copy", "no copy", "gone from source"]
    output.show_table(
        headings, rows + [row("all", found)] * (len(rows) > 1), range(1, len(headings))
    )
