"""`shotrelay locate`."""

from collections.abc import Sequence

from shotrelay import text
from shotrelay.catalog.models import Evidence
from shotrelay.catalog.reports import file_locations
from shotrelay.catalog.reports.file_locations import Copy, FileLocation
from shotrelay.catalog.scan import accidents
from shotrelay.catalog.sites import registry
from shotrelay.cli import output
from shotrelay.config import Config
from shotrelay.embedded.catalog import open_catalog
from shotrelay.stores import location


def locate(
    config: Config, source: str, shots: Sequence[int], keys: Sequence[str], as_json: bool
) -> bool:
    url = config.source(source).url
    asked: dict[str, tuple[int | None, bytes | None]] = {
        **{f"shot {shot}": (shot, None) for shot in shots},
        **{f"key {key}": (None, text.encode(key.removeprefix(f"{url}/"))) for key in keys},
    }
    stores = config.stores
    with open_catalog(config) as catalog:
        with catalog.transaction() as db:
            registry.register(db, config)
        with catalog.snapshot() as db:
            found = {
                what: file_locations.find(db, source, stores, shot=shot, key=key)
                for what, (shot, key) in asked.items()
            }
            files = list({file.key: file for some in found.values() for file in some}.values())
            doubts = accidents.problems_about(db, source, [file.key for file in files])

    def path(copy: Copy) -> str:
        return location(config.sites[copy.site], source, *copy.image, copy.path)

    if as_json:
        output.show_json(
            {"files": [_json(f, {s: path(c) for s, c in f.copies.items()}) for f in files]}
        )
    for file in () if as_json else files:
        gone = ", gone from the source" if file.gone else ""
        output.show(f"{text.decode(file.key)} ({text.size(file.size)}{gone})", style="bold")
        if file.blake3:
            output.show(f"  BLAKE3 {file.blake3}")
        for site, copy in file.copies.items():
            since = f"{copy.verified_at.astimezone():%Y-%m-%d %H:%M}"
            how = f" ({'adopted, ' if copy.evidence else ''}{copy.why_trusted})"
            output.show(f"  {site}: verified {since}{how}, {path(copy)}")
        for site, why in file.absent.items():
            output.show(f"  {site}: not verified: {why}")
    unknown = [what for what, some in found.items() if not some]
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
