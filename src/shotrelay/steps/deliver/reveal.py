"""The end of publish: a shot whose last file has arrived appears in the store, all at once."""

from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

from shotrelay import text
from shotrelay.agent.store import Escaped, Reveal, Shot
from shotrelay.catalog import Connection
from shotrelay.catalog.delivery import gone_shots, replicas, shots, volumes
from shotrelay.catalog.delivery.shots import Version
from shotrelay.catalog.delivery.volumes import File
from shotrelay.catalog.models import Step
from shotrelay.catalog.problems import problems
from shotrelay.catalog.problems.problems import Problem
from shotrelay.catalog.reports import shot_delays
from shotrelay.codes import Code, Fault
from shotrelay.domain.shot_completion import MOST_FILES
from shotrelay.steps.context import Context, log
from shotrelay.steps.deliver.pack import stored_entry
from shotrelay.steps.sites.check_ownership import outdate_backups, record_sequence
from shotrelay.steps.sites.store_lock import store_locked

_SHOTS_AT_ONCE = 2000
_FILES_AT_ONCE = 50_000
_MOST_LOGGED = 10


class _CompleteShot(NamedTuple):
    version: Version
    files: list[File]
    request: Shot


def reveal(
    ctx: Context,
    source: str,
    site: str,
    which: shots.Scope,
    plan_id: int,
    again: Collection[bytes] = (),
) -> None:
    """Makes each shot that `which` selects visible in the site's store, if it is complete there.

    The folders in `again` are revealed even if they are visible, which rewrites their shot records.
    """
    layout = ctx.config.source(source).keys
    with ctx.catalog.transaction() as db:
        assembling = set(filter(None, map(layout.folder, shots.hidden_keys(db, source, site))))
        gone_shots.recall(db, source, {*assembling, *again})
        due = shots.due(db, source, site, layout.has_folders, which, {*assembling, *again})
        if not layout.has_folders:
            shots.record_copies(db, site, shots.versions(db, due))
            return
    for start in range(0, len(due), _SHOTS_AT_ONCE):
        for batch in _batches(ctx, source, site, due[start : start + _SHOTS_AT_ONCE]):
            _show(ctx, source, site, batch, plan_id)


def _batches(
    ctx: Context, source: str, site: str, ids: Collection[int]
) -> Iterator[list[_CompleteShot]]:
    layout, left = ctx.config.source(source).keys, sorted(ids, reverse=True)
    while left:
        batch: list[_CompleteShot] = []
        with ctx.catalog.snapshot() as db:
            versions, size = {version.id: version for version in shots.versions(db, left)}, 0
            while left and size < _FILES_AT_ONCE:
                shot = _complete_shot(db, site, versions[left[-1]])
                if shot and batch and size + len(shot.files) > MOST_FILES:
                    break
                left.pop()
                if shot and not shots.awaits_targets(db, source, site, layout, shot.files):
                    batch.append(shot)
                    size += len(shot.files)
        if batch:
            yield batch


def _complete_shot(db: Connection, site: str, version: Version) -> _CompleteShot | None:
    """The shot with all its stored files. None if a scan has changed the shot meanwhile."""
    files = shots.files(db, version.id)
    stored = volumes.stored(db, site, [file.id for file in files], hidden_too=True)
    if not files or len(stored) < len(files):
        return None
    entries = [stored_entry(file, stored[file.id]) for file in files]
    request = Shot(version.name, version.sequence, version.number, entries)
    return _CompleteShot(version, files, request)


def _show(
    ctx: Context, source: str, site: str, batch: Sequence[_CompleteShot], plan_id: int
) -> None:
    requests = [shot.request for shot in batch]
    node = ctx.sites.open(site)
    record_sequence(ctx, node, source, max(shot.version.sequence for shot in batch))
    store = ctx.store(site, node, source=source)
    with ctx.catalog.transaction() as db:
        waited = shots.waited(db, site, (f.id for shot in batch for f in shot.files), plan_id)
    with store_locked(ctx, site, source) as held:
        result = Reveal(store, source, requests, waited).call(node.agent, held.cancel)
    shown: dict[Version, list[File]] = {}
    found = []
    with ctx.catalog.transaction() as db:
        for (version, files, _), answer in zip(batch, result.shots, strict=True):
            lacking = {file.id: text.printable(file.reason) for file in answer.lacking}
            if lacking:
                shots.record_lacking(db, source, version.campaign, site, lacking)
                count = text.count(len(lacking), "file")
                fault = Fault(
                    Code.MISSING,
                    f"{count} of this shot must be sent again: {min(lacking.values())}",
                )
            elif answer.stale:
                if shots.versions(db, [version.id]) != [version]:
                    continue
                fault = Fault(Code.LATE, "the store has a newer version of this shot: sync again")
            elif error := answer.failed:
                fault = Fault(error.code, error.message)
            else:
                shown[version] = files
                continue
            about = (site, version.name, None, plan_id)
            found.append(
                Problem(
                    source, Step.PUBLISH, fault.code, fault.reason, *about, retryable=bool(lacking)
                )
            )
        shots.record_revealed(db, source, site, shown)
        placed = replicas.keys_of(file.id for files in shown.values() for file in files)
        replicas.record_escaped(db, source, site, escaped_paths(result.escaped), placed)
        shots.clear_problems(db, source, site, [shot.version.name for shot in batch])
        problems.record(db, found)
    if any(answer.lacking for answer in result.shots):
        outdate_backups(ctx, site, [source])
    for version in list(shown)[:_MOST_LOGGED]:
        log.info("%s is complete at %s", shot_delays.label(version.name, version.number), site)


def escaped_paths(escaped: Sequence[Escaped]) -> dict[bytes, bytes]:
    return {file.key: file.path for file in escaped}
