"""Deletes what the catalog has recorded as removed. Any later run can finish that."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from shotrelay.agent.audit import AuditList
from shotrelay.agent.remove import RemoveCopies, RemoveSuperseded
from shotrelay.cancel import POLL_SECONDS
from shotrelay.catalog import Connection
from shotrelay.catalog.remove import removals
from shotrelay.catalog.remove.removals import Due, Version
from shotrelay.catalog.sites import pauses
from shotrelay.domain.layouts import folders_above
from shotrelay.errors import CancelledError, ShotrelayError
from shotrelay.steps.context import Context, Progress, log
from shotrelay.steps.plan.copy_rules import write_rules
from shotrelay.steps.sites.check_ownership import advance_store
from shotrelay.steps.sites.store_lock import store_locked

Listed = tuple[bytes, int, list[Version]]
"""A path in `superseded/`, its size, and what the catalog knows of its key."""


def finish_removals_everywhere(ctx: Context, source: str) -> None:
    """A site's error is only logged, and one at which a run is deleting is left to that run."""
    with ctx.catalog.transaction() as db:
        sites = set(removals.sites_with_any(db, source)) - pauses.paused(db)
    for site in sorted(sites.intersection(ctx.config.stores)):
        try:
            finish_removals(ctx, source, site, wait=False)
        except CancelledError:
            raise
        except ShotrelayError as error:
            log.warning("The next sync will delete what was removed at %s: %s", site, error)


def finish_removals(ctx: Context, source: str, site: str, *, wait: bool = True) -> None:
    while True:
        # Those who wait must not hold the connections that the lock's holder needs.
        with ctx.catalog.connection() as db:
            if removals.try_deleting_lock(db, source, site):
                _delete(ctx, db, source, site)
                return
        if not wait:
            return
        ctx.cancel.sleep(POLL_SECONDS)


def _delete(ctx: Context, db: Connection, source: str, site: str) -> None:
    batches = list(removals.due(db, source, site))
    db.commit()
    if not (every := [one for batch in batches for one in batch]):
        return
    # So that neither a rebuilt catalog nor one from a backup sends the files again.
    write_rules(ctx, site)
    advance_store(ctx, site, source)
    done = 0
    for batch in batches:
        _remove_copies(ctx, db, source, site, batch)
        done += sum(one.files for one in batch)
        ctx.progress(Progress(f"delete at {site}", done, None))
    removals.note_going(db, [one.id for one in every])
    for listed in superseded_files(ctx, db, source, site):
        files = [(path, hashes) for path, size, its in listed for hashes in _if_going(size, its)]
        remove_superseded(ctx, RemoveSuperseded(ctx.store(site), source, files), site)
    removals.finish(db, [one.id for one in every])
    db.commit()


def _remove_copies(
    ctx: Context, db: Connection, source: str, site: str, batch: Sequence[Due]
) -> None:
    going, keys = removals.going(db, site, [one.id for one in batch]), defaultdict(list)
    for file in going:
        keys[file.removal_id].append(file.key)
    last, layout = [file for file in going if file.is_last], ctx.config.source(source).keys
    shots = {(layout.folder(file.key), file.shot) for file in last if not file.pruned}
    above = {folder for file in last for folder in folders_above(file.key)}
    staying = removals.held_directories(db, source, site, above)
    db.commit()
    campaign = batch[0].campaign
    with store_locked(ctx, site, source) as held:
        RemoveCopies(
            *(ctx.store(site, source=source, campaign=campaign), source, campaign),
            volumes=[(one.volume, None if one.whole else keys[one.id]) for one in batch],
            shots=[(folder, number) for folder, number in shots if folder],
            files=[(file.key, file.kind, file.sequence) for file in last],
            staying=staying,
        ).call(ctx.sites.open(site).agent, held.cancel)


def superseded_files(
    ctx: Context, db: Connection, source: str, site: str
) -> Iterator[list[Listed]]:
    """Those whose path shows their key. Call `removals.note_going` first."""
    if ctx.config.sites[site].store_format != "files":
        return
    listing = AuditList(ctx.store(site), source, superseded=True)
    for event in listing.stream(ctx.sites.open(site).agent, ctx.cancel):
        files = [(path, key, size) for path, key, _, size in event.files if key]
        known = defaultdict(list)
        for version in removals.versions(db, source, site, {key for _, key, _ in files}):
            known[version.key].append(version)
        db.commit()
        yield [(path, size, known[key]) for path, key, size in files]


def remove_superseded(ctx: Context, work: RemoveSuperseded, site: str) -> list[int]:
    if not work.files:
        return []
    with store_locked(ctx, site, work.source) as held:
        return work.call(ctx.sites.open(site).agent, held.cancel).removed


def _if_going(size: int, versions: list[Version]) -> Iterator[list[str] | None]:
    """If the file may be one that goes, yields the hashes that would show it, or None for any."""
    staying = [one for one in versions if one.stays]
    going = {one.blake3 for one in versions if not one.stays and one.size == size}
    kept = {one.blake3 for one in staying if one.size == size and not one.is_shown}
    if versions and not staying:
        yield None
    elif going - kept:
        yield sorted(digest.hex() for digest in going - kept)
