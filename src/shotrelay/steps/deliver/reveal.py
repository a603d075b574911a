"""The end of publish: a shot whose last file has arrived appears in the store, all at once."""

import time
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

from shotrelay import text
from shotrelay.agent.store import Escaped, Reveal, Shot
from shotrelay.cancel import POLL_SECONDS
from shotrelay.catalog import Connection
from shotrelay.catalog.delivery import gone_shots, replicas, shots, volumes
from shotrelay.catalog.delivery.shots import Version
from shotrelay.catalog.delivery.volumes import File
from shotrelay.catalog.models import Step
from shotrelay.catalog.plan import rules
from shotrelay.catalog.problems import problems
from shotrelay.catalog.problems.problems import Problem
from shotrelay.catalog.reports import shot_delays
from shotrelay.codes import Code, Fault
from shotrelay.domain import embargo
from shotrelay.domain.layouts import Layout
from shotrelay.steps.context import Context, log
from shotrelay.steps.deliver.lay_out import stored_entry
from shotrelay.steps.sites.check_ownership import outdate_backups, record_sequence
from shotrelay.steps.sites.store_lock import store_locked

# The agent reads a volume's whole receipt for each batch.
_SHOTS_AT_ONCE = 5000
_FILES_AT_ONCE = 50_000
_MOST_LOGGED = 10
_LONGEST_WAIT_SECONDS = 120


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
    # A publish and the end of its plan would otherwise both do all the work. That does no harm, so
    # a process that hangs is not waited for.
    deadline = time.monotonic() + _LONGEST_WAIT_SECONDS
    while True:
        # Those who wait must not hold the connections that the lock's holder needs.
        with ctx.catalog.connection() as lock:
            if shots.try_reveal_lock(lock, plan_id, site) or time.monotonic() > deadline:
                _reveal_due(ctx, source, site, which, plan_id, again)
                return
        ctx.cancel.sleep(POLL_SECONDS)


def _reveal_due(
    ctx: Context, source: str, site: str, which: shots.Scope, plan_id: int, again: Collection[bytes]
) -> None:
    layout = ctx.config.source(source).keys
    with ctx.catalog.transaction() as db:
        assembling = set(filter(None, map(layout.folder, shots.hidden_keys(db, source, site))))
        gone_shots.recall(db, source, {*assembling, *again})
        due = shots.due(db, source, site, layout.has_folders, which, {*assembling, *again})
        if not layout.has_folders:
            shots.record_copies(db, site, shots.versions(db, due))
            return
        counts = shots.file_counts(db, due)
    for ids in _batches(counts):
        with ctx.catalog.snapshot() as db:
            batch = list(_complete_shots(db, source, site, layout, ids))
            embargoes = rules.embargoes(db, source)
        # Each call has one set of readers.
        alike = defaultdict(list)
        for shot in batch:
            alike[embargo.readers(embargoes, shot.version.campaign)].append(shot)
        for some in alike.values():
            _show(ctx, source, site, some, plan_id)


def _batches(file_counts: Mapping[int, int]) -> Iterator[list[int]]:
    batch: list[int] = []
    files = 0
    for shot, count in file_counts.items():
        if batch and (len(batch) == _SHOTS_AT_ONCE or files + count > _FILES_AT_ONCE):
            yield batch
            batch, files = [], 0
        batch.append(shot)
        files += count
    if batch:
        yield batch


def _complete_shots(
    db: Connection, source: str, site: str, layout: Layout, ids: Collection[int]
) -> Iterator[_CompleteShot]:
    """The shots with their stored files, except those that a scan has changed meanwhile."""
    by_shot = shots.files(db, ids)
    every = [file.id for files in by_shot.values() for file in files]
    stored = volumes.stored(db, site, every, hidden_too=True)
    for version in shots.versions(db, ids):
        files = by_shot[version.id]
        arrived = files and all(file.id in stored for file in files)
        if arrived and not shots.awaits_targets(db, source, site, layout, files):
            entries = [stored_entry(file, stored[file.id]) for file in files]
            request = Shot(version.name, version.sequence, version.number, entries)
            yield _CompleteShot(version, files, request)


def _show(
    ctx: Context, source: str, site: str, batch: Sequence[_CompleteShot], plan_id: int
) -> None:
    requests = [shot.request for shot in batch]
    node = ctx.sites.open(site)
    record_sequence(ctx, node, source, max(shot.version.sequence for shot in batch))
    store = ctx.store(site, node, source=source, campaign=batch[0].version.campaign)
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
