"""What publish does for a restore: it puts the files back into their source."""

from collections.abc import Iterable

from shotrelay import text
from shotrelay.agent.operation import Blake3
from shotrelay.agent.restore import Restore
from shotrelay.agent.store import Ordered
from shotrelay.agent.values import faults
from shotrelay.catalog import Connection
from shotrelay.catalog.audit import permissions
from shotrelay.catalog.delivery import volumes
from shotrelay.catalog.plan import restores
from shotrelay.domain.layouts import folders_above
from shotrelay.steps.context import log
from shotrelay.steps.deliver.lease import RunningStep


def ordered(files: Iterable[volumes.Ordered]) -> list[Ordered]:
    return [
        Ordered(f.id, f.key, f.sequence, f.kind, f.size, Blake3(f.blake3), f.md5) for f in files
    ]


def folder_modes(db: Connection, source: str, folders: set[bytes]) -> list[tuple[bytes, int]]:
    """The catalog has no folders, so each is open to all who may read a file below it."""
    modes = sorted(permissions.of_folders(db, source, folders).items())
    return [(folder, mode | (mode & 0o444) >> 2) for folder, mode in modes]


def put_back(running: RunningStep) -> None:
    ctx, replica = running.ctx, running.replica
    with ctx.catalog.transaction() as db:
        order = volumes.order(db, replica.volume_id)
        above = {folder for file in order for folder in folders_above(file.key)}
        folders = folder_modes(db, replica.source, above)
    url = ctx.config.source(replica.source).url
    result = Restore(
        *(running.slot, replica.manifest_hash, replica.layout_hash, url),
        *(replica.source, replica.campaign, ordered(order), folders),
    ).call(running.node.agent, ctx.cancel, lambda at: running.report(at.done, at.total))
    with ctx.catalog.transaction() as db:
        tokens, failed = dict(result.tokens), faults(result.failed)
        restores.record_restored(db, running.lease, replica, tokens, failed)
    log.info("Restored %s of %s into %s", text.count(len(tokens), "file"), replica.volume, url)
