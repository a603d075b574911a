"""Finds copies that more people can read than their source, and corrects their modes."""

from collections.abc import Collection, Iterator, Sequence
from functools import partial
from typing import Literal, NamedTuple

from shotrelay import text
from shotrelay.agent.audit import AuditModes, FileMode
from shotrelay.catalog import Connection
from shotrelay.catalog.audit import findings, permissions
from shotrelay.catalog.audit.permissions import Keys, Known, Sent
from shotrelay.catalog.plan import rules
from shotrelay.catalog.sites import pauses
from shotrelay.catalog.totals import coverage
from shotrelay.codes import Code, Fault
from shotrelay.domain import embargo
from shotrelay.domain.layouts import folders_above
from shotrelay.domain.selection import Selection
from shotrelay.errors import CancelledError, ShotrelayError
from shotrelay.steps.context import Context, log
from shotrelay.steps.sites.check_ownership import check_now, outdate_backups

Action = Literal["glance", "look", "close", "follow", "open"]
"""What to do with a copy that is too open: `look` reports it, and `close` corrects it.

`follow` also opens a copy again if its source was opened. `glance` is a quick `look` that may
report a folder wrongly: it does not search the whole catalog for an open file in that folder.
`open` is a `follow` for the folders alone.
"""

_FOLDERS_KEPT = 100_000


class TooOpen(NamedTuple):
    path: bytes
    """Relative to the store."""
    reason: str
    failed: str | None
    """Why it couldn't be closed."""


def follow_source(ctx: Context, source: str) -> dict[str, Fault]:
    """Applies the modes that scans found changed at every site. Returns each site's fault."""
    with ctx.catalog.connection() as db:
        if (keys := permissions.take_changes(db, source)) is None:
            return {}
        faults = _at_every_site(ctx, db, source, keys, "follow")
        paused = (name for name in pauses.paused(db) if name in _sites(ctx))
        if not (faults or any(any(permissions.volumes(db, source, site, keys)) for site in paused)):
            permissions.forget_changes(db, source)
        db.commit()
    return faults


def close_delivered(ctx: Context, source: str, plan_id: int) -> dict[str, Fault]:
    """Closes the folders into which the plan has delivered closed files. Returns each site's fault.

    Such a folder may still be open because of files that are gone.
    """
    with ctx.catalog.connection() as db:
        keys = permissions.closed_in(db, plan_id)
        return {} if keys is None else _at_every_site(ctx, db, source, keys, "close")


def close_all(ctx: Context, source: str, site: str) -> Fault | None:
    """Closes the source's copies at the site that are too open. Returns the fault, if any."""
    with ctx.catalog.connection() as db:
        return _close(ctx, db, source, site, None, "close")


def open_folders(ctx: Context, source: str, site: str) -> Fault | None:
    """Opens the folders that were closed only because all their files were."""
    with ctx.catalog.connection() as db:
        return _close(ctx, db, source, site, None, "open")


def look(
    ctx: Context, db: Connection, source: str, site: str, *, full: bool
) -> Iterator[list[TooOpen]]:
    """Reports the copies that are too open. Unless `full`, skips volumes that all may read."""
    settings = ctx.config.sources[source]
    needs_login = settings.in_s3 and not settings.anonymous
    every = full or needs_login or settings.store_mode or ctx.config.sites[site].store_mode
    limited = [one.selection for one in rules.embargoes(db, source) if one.mode is not None]
    keys = None if every else permissions.unusual(source, limited)
    return _survey(ctx, db, source, site, keys, "look")


def _sites(ctx: Context) -> list[str]:
    """The sites whose stores have file modes, which those in S3 do not."""
    return [name for name in ctx.config.stores if not ctx.config.sites[name].store_in_s3]


def _at_every_site(
    ctx: Context, db: Connection, source: str, keys: Keys, action: Action
) -> dict[str, Fault]:
    def at(site: str) -> Fault | None:
        # A try that failed may have left a transaction open.
        db.rollback()
        if action == "close" and not any(_survey(ctx, db, source, site, keys, "glance")):
            return None
        if action == "follow" and any(permissions.volumes(db, source, site, keys)):
            db.rollback()
            try:
                check_now(ctx, ctx.sites.open(site))
            except ShotrelayError as error:
                # A catalog from a backup may close, but it must not open what was closed since.
                if error.code == Code.CATALOG_BEHIND:
                    _close(ctx, db, source, site, keys, "close")
                raise
        return _close(ctx, db, source, site, keys, action)

    faults = {}
    for site in sorted(set(_sites(ctx)) - pauses.paused(db)):
        try:
            if fault := ctx.retrying(partial(at, site), tries=3):
                faults[site] = fault
        except CancelledError:
            raise
        except ShotrelayError as error:
            db.rollback()
            reason = f"copies at {site} may be more open than their source: {error}"
            faults[site] = Fault(error.code, reason)
    return faults


def _close(
    ctx: Context, db: Connection, source: str, site: str, keys: Keys | None, action: Action
) -> Fault | None:
    fault, count = None, 0
    for found in _survey(ctx, db, source, site, keys, action):
        closed = [one.path for one in found if not one.failed]
        findings.note_closed(db, site, closed)
        db.commit()
        count += len(closed)
        if not fault and (one := next((one for one in found if one.failed), None)):
            path = text.printable(one.path)
            fault = Fault(Code.TOO_OPEN, f"{path} at {site} is too open, or may be: {one.failed}")
    if count:
        log.info("%s: closed %s of %s", site, text.count(count, "path"), source)
        # A catalog from an earlier backup would open them again.
        outdate_backups(ctx, site, [source])
    return fault


def _survey(
    ctx: Context, db: Connection, source: str, site: str, keys: Keys | None, action: Action
) -> Iterator[list[TooOpen]]:
    if site not in _sites(ctx):
        return
    layout, folders = ctx.config.sources[source].keys, dict[bytes, int]()
    in_place = ctx.config.sites[site].store_format == "files"
    for volumes, others in _by_readers(db, source, permissions.volumes(db, source, site, keys)):
        # Only changed files follow the source, so a person's chmod of another copy stays.
        chosen = keys if action == "follow" else None
        files = permissions.files(db, site, [volume.id for volume in volumes], chosen)
        shots = {folder: f.shot for f in files if (folder := layout.folder(f.key))}
        above = {b""} | (
            {one for f in files for one in folders_above(f.key)} if in_place else set()
        )
        if others is not None:
            # A folder that also has other campaigns is not the embargo's to close.
            above -= permissions.with_any_of(db, source, above - folders.keys(), others)
        if len(folders) > _FOLDERS_KEPT:
            folders.clear()
        if action == "glance":
            new = _at_least(files, above)
        else:
            new = permissions.of_folders(db, source, above - folders.keys())
            folders |= new
        if action == "open":
            files, shots = [], {}
        if action == "glance":
            # A current revision got its mode from publish, and `follow` applies later changes.
            modes = [_mode(file) for file in files if not file.current]
        else:
            modes = list(map(_mode, files + permissions.files_of_shots(db, source, shots)))
        db.commit()
        node = ctx.sites.open(site)
        found = AuditModes(
            ctx.store(site, node, source=source, campaign=volumes[0].campaign),
            source,
            "look" if action == "glance" else "follow" if action == "open" else action,
            volumes=list(_with_modes(volumes, files)),
            shots=list(shots.items()),
            files=modes,
            folders=sorted(new.items()),
        ).call(node.agent, ctx.cancel)
        yield [
            TooOpen(one.path, one.reason, one.failed.message if one.failed else None)
            for one in found.too_open
        ]


def _by_readers(
    db: Connection, source: str, batches: Iterator[list[Sent]]
) -> Iterator[tuple[list[Sent], list[str] | None]]:
    """Splits off the volumes whose readers an embargo limits, with the campaigns that differ."""
    readers = partial(embargo.readers, rules.embargoes(db, source))
    for batch in batches:
        for limit in dict.fromkeys(readers(volume.campaign) for volume in batch):
            others = None
            if limit[1] is not None:
                every = coverage.campaigns(db, source, Selection())
                others = [name for name in every if readers(name) != limit]
            yield [volume for volume in batch if readers(volume.campaign) == limit], others


def _at_least(files: Sequence[Known], folders: Collection[bytes]) -> dict[bytes, int]:
    """The mode that each folder needs for these files alone."""
    found = dict.fromkeys(folders, 0o600)
    for file in files:
        for folder in found.keys() & {b"", *folders_above(file.key)}:
            found[folder] |= file.mode & 0o044
    return found


def _with_modes(volumes: Sequence[Sent], files: Sequence[Known]) -> Iterator[tuple[str, str, int]]:
    """Each volume's name and campaign, with the mode of its most closed file."""
    closed: dict[int | None, int] = {}
    for file in files:
        closed[file.volume_id] = closed.get(file.volume_id, 0o777) & file.mode
    return ((v.name, v.campaign, closed[v.id]) for v in volumes if v.id in closed)


def _mode(file: Known) -> FileMode:
    return FileMode(file.key, file.sequence, file.size, file.mtime_ns, file.mode, file.shown)
