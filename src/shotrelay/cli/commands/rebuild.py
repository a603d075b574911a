"""`shotrelay catalog rebuild`."""

from collections.abc import Sequence

from shotrelay import text
from shotrelay.admin import rebuild as step
from shotrelay.admin.rebuild import Rebuilt, Store
from shotrelay.catalog.problems.problems import MOST_REPORTED
from shotrelay.catalog.recovery import rebuilds
from shotrelay.catalog.recovery.rebuilds import Loss
from shotrelay.cli import output, session
from shotrelay.config import Config

_MOST_SHOWN = 50


def rebuild(config: Config, sites: Sequence[str], full: bool, as_json: bool) -> bool:
    with session.foreground(config) as ctx:
        done = step.rebuild(ctx, sites, full=full)
        with ctx.catalog.snapshot() as db:
            count, lost = rebuilds.losses(db, [store.site for store in done.stores], MOST_REPORTED)
    if as_json:
        output.show_json(_json(done, count, lost))
    else:
        _show(done, count, lost)
    for source in done.unconfigured:
        fix = "to keep it, add it under that name, and rebuild again before the next sync"
        output.say(f"The stores have the source {source}, which isn't configured: {fix}", "yellow")
    for store in done.stores:
        if store.fault:
            output.say(
                f"{store.fault}; then rebuild again, or a sync will send all files again", "red"
            )
    return not (count or any(store.fault or store.unusable for store in done.stores))


def _json(done: Rebuilt, count: int, lost: Sequence[Loss]) -> dict[str, object]:
    return {
        "sites": [_store_json(store) for store in done.stores],
        "rules": [entry.model_dump(mode="json") for entry in done.rules],
        "unconfigured": done.unconfigured,
        "lost_files": count,
        "lost": [loss._asdict() | {"key": text.decode(loss.key)} for loss in lost],
    }


def _store_json(store: Store) -> dict[str, object]:
    return {
        "site": store.site,
        "volumes": store.volumes,
        "files": store.files,
        "bytes": store.size,
        "error": store.fault,
        "unusable": [{"path": path, "reason": why} for path, why in store.unusable.items()],
    }


def _show(done: Rebuilt, count: int, lost: Sequence[Loss]) -> None:
    for entry in done.rules:
        source, sites, selection = entry.identity
        output.show(f"Rule ({entry.state}): {selection} of {source}, at {', '.join(sites)}")
    for store in done.stores:
        files, volumes = text.count(store.files, "file"), text.count(store.volumes, "volume")
        if store.volumes or not store.fault:
            output.show(f"{store.site}: added {files} ({text.size(store.size)}) in {volumes}")
        for path, why in store.unusable.items():
            output.show(f"{store.site}: skipped {path}: {why}", "red")
    if count:
        output.show(f"Missing or damaged, and left for the next sync: {text.count(count, 'file')}")
    for loss in lost[:_MOST_SHOWN]:
        output.show(
            f"  {loss.source} at {loss.site}: {text.decode(loss.key)}: {loss.reason}", "red"
        )
    for site in sorted({loss.site for loss in lost}):
        output.show(f"`shotrelay audit {site} --repair` sends only those that are really damaged.")
    output.show("Next, run `shotrelay sync`: its scan finds what else the sources have.")
