"""`shotrelay locate`."""

from collections.abc import Sequence
from datetime import datetime

from shotrelay import text
from shotrelay.catalog.models import Evidence
from shotrelay.catalog.reports import file_history, file_locations
from shotrelay.catalog.reports.file_history import Version
from shotrelay.catalog.reports.file_locations import Copy, FileLocation
from shotrelay.catalog.scan import accidents
from shotrelay.catalog.sites import registry
from shotrelay.cli import output
from shotrelay.cli.asked import Asked
from shotrelay.config import Config
from shotrelay.embedded.catalog import open_catalog
from shotrelay.stores import location


def locate(config: Config, source: str, asked: Asked, history: bool, as_json: bool) -> bool:
    stores = config.stores
    with open_catalog(config) as catalog:
        with catalog.transaction() as db:
            registry.register(db, config)
        with catalog.snapshot() as db:
            files = file_locations.find(db, source, stores, asked.selection)
            keys = {file.key for file in files}
            doubts = accidents.problems_about(db, source, list(keys))
            versions = file_history.of_keys(db, source, keys, stores) if history else {}

    def path(copy: Copy) -> str:
        return location(config.sites[copy.site], source, *copy.image, copy.path)

    if as_json:
        rows = [_json(f, {s: path(c) for s, c in f.copies.items()}) for f in files]
        for row, file in zip(rows, files if history else (), strict=False):
            row["history"] = list(map(_version_json, versions[file.key]))
        output.show_json({"files": rows})
    for file in () if as_json else files:
        gone = ", gone from the source" if file.gone else ""
        output.show(f"{text.decode(file.key)} ({text.size(file.size)}{gone})", style="bold")
        if file.blake3:
            output.show(f"  BLAKE3 {file.blake3}")
        for site, copy in file.copies.items():
            since = _local(copy.verified_at)
            how = f" ({'adopted, ' if copy.evidence else ''}{copy.why_trusted})"
            output.show(f"  {site}: verified {since}{how}, {path(copy)}")
        for site, why in file.absent.items():
            output.show(f"  {site}: not verified: {why}")
        _show_history(versions.get(file.key, ()))
    unknown = asked.unmatched(
        {file.campaign for file in files}, {file.shot for file in files}, keys
    )
    for what in unknown:
        output.say(
            f"The catalog has no {what} in {source}. It has only what the last scan listed, "
            "and a scan lists only the campaigns that some site wants."
        )
    for problem in doubts:
        output.say(str(problem), style="red")
    if doubts or unknown:
        return False
    return all(f.copies and f.copies.keys() >= set(f.wanted_at) for f in files)


def _show_history(versions: Sequence[Version]) -> None:
    for number, one in enumerate(versions, 1):
        times = f"modified {_local(one.modified_at)}, found {_local(one.found_at)}"
        digest = f", BLAKE3 {one.blake3[:16]}" if one.blake3 else ""
        output.show(f"  revision {number}: {text.size(one.size)}, {times}{digest}")
        for site, copy in one.copies.items():
            read = f", last read {_local(copy.read_at)}" if copy.read_at else ""
            output.show(f"    {site}: {copy.state}{read}")


def _local(moment: datetime) -> str:
    return f"{moment.astimezone():%Y-%m-%d %H:%M}"


def _version_json(one: Version) -> dict[str, object]:
    copies = {
        site: {
            "state": state,
            "arrived_at": arrived.isoformat(),
            "read_at": read and read.isoformat(),
        }
        for site, (state, arrived, read) in one.copies.items()
    }
    times = {"modified_at": one.modified_at.isoformat(), "found_at": one.found_at.isoformat()}
    return {
        "size": one.size,
        "blake3": one.blake3,
        "current": one.current,
        **times,
        "copies": copies,
    }


def _json(file: FileLocation, paths: dict[str, str]) -> dict[str, object]:
    by_size = dict.fromkeys(sorted(file.unproven), Evidence.SIZE)
    return {
        "key": text.decode(file.key),
        "size": file.size,
        "blake3": file.blake3,
        "sites": sorted(file.copies),
        "paths": paths,
        "evidence": {site: copy.evidence for site, copy in file.copies.items() if copy.evidence}
        | by_size,
        "proof": {site: copy.proof for site, copy in file.copies.items()} | by_size,
        "absent": file.absent,
        "campaign": file.campaign or None,
        "shot": file.shot,
        "gone": file.gone,
    }
