"""Volumes that a restored catalog calls verified, but whose receipts the store has lost.

The store has changed since the backup, and only the receipts tell a rebuild what to look for.
"""

from collections.abc import Collection, Iterable

import sqlalchemy as sa
from sqlalchemy.dialects.postgresql import insert

from shotrelay.catalog.database import any_key
from shotrelay.catalog.delivery import displaced_folders, holdings
from shotrelay.catalog.models import (
    EscapedPath,
    Exception_,
    Kind,
    Member,
    Replica,
    Revision,
    Volume,
)
from shotrelay.catalog.totals import coverage

_REASON = (
    "its receipt is lost, and the store has changed since the catalog's backup: "
    "audit the site with --repair, or the next sync sends the file again"
)


def distrust(
    db: sa.Connection, source: str, site: str, with_receipts: Collection[str], has_folders: bool
) -> None:
    """Their files count as damaged, until an audit finds them good or a sync sends them again."""
    found = Volume.name == sa.any_(sa.literal(list(with_receipts), sa.ARRAY(sa.Text)))
    copies = holdings.copies(Revision.key, unproven_too=True)
    copies = copies.join(Revision, Revision.id == Member.revision_id).where(
        Volume.source == source, Replica.site == site, holdings.VERIFIED, Revision.current, ~found
    )
    keys = copies.execution_options(yield_per=20_000)
    if has_folders and (moved := _displaced(db, source, site, db.scalars(keys))):
        displaced_folders.record(db, source, site, moved)
    campaigns = db.scalars(copies.with_only_columns(Volume.campaign).distinct()).all()
    rows = copies.with_only_columns(Replica.id, Revision.id, sa.literal(_REASON), sa.true())
    columns = ["replica_id", "revision_id", "reason", "damaged"]
    db.execute(insert(Exception_).from_select(columns, rows))
    coverage.outdate_campaigns(db, source, campaigns)


def _displaced(db: sa.Connection, source: str, site: str, keys: Iterable[bytes]) -> list[bytes]:
    """The folders above the keys whose names a later file or link has taken in the store."""
    parents = {key.rpartition(b"/")[0] + b"/" for key in keys}
    names = {path[:end] for path in parents for end, byte in enumerate(path) if byte == ord("/")}
    named = Revision.key == any_key(names)
    escaped = sa.exists().where(
        EscapedPath.source == source, EscapedPath.site == site, EscapedPath.key == Revision.key
    )
    query = sa.select(Revision.key).where(
        *(Revision.source == source, Revision.current, Revision.kind != Kind.DIRECTORY),
        *(named, holdings.verified_at(site), ~escaped),
    )
    return [key + b"/" for key in db.scalars(query)]
