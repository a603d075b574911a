"""Restores the rows of shots that are gone from the source, which a rebuilt catalog lacks."""

from collections.abc import Collection
from datetime import timedelta

import sqlalchemy as sa
from sqlalchemy.dialects.postgresql import insert

from shotrelay.catalog.database import any_of
from shotrelay.catalog.delivery import holdings, shots
from shotrelay.catalog.models import Member, Revision, Shot
from shotrelay.catalog.prefixes import below
from shotrelay.catalog.sites import ownership


def recall(db: sa.Connection, source: str, folders: Collection[bytes]) -> None:
    """Adds a shot row for each folder that has none, so that its repaired files can be revealed."""
    known = db.scalars(sa.select(Shot.name).where(Shot.source == source, shots.named(folders)))
    for folder in sorted(set(folders) - set(known)):
        _recall(db, source, folder)


def _recall(db: sa.Connection, source: str, folder: bytes) -> None:
    """Adds one shot, made of the files that any store has or had. The others count as dropped."""
    its = (Revision.source == source, below(Revision.key, sa.literal(folder)))
    copies = holdings.copies(Member.revision_id, hidden_too=True, unproven_too=True)
    copied = copies.where(Member.revision_id == Revision.id, holdings.VERIFIED)
    stored = copied.correlate(Revision).exists() | Revision.id.in_(holdings.damaged())
    query = sa.select(Revision, stored.label("stored")).where(*its, Revision.current)
    files = db.execute(query).all()
    kept = [file for file in files if file.stored]
    dropped = [file for file in files if not file.stored]
    if not kept or not all(file.gone_at for file in files):
        return
    # Revealing the shot without such a file would remove its earlier revision from the folder.
    unsent = Revision.key.in_([file.key for file in dropped])
    if db.scalar(sa.select(sa.exists().where(*its, ~Revision.current, unsent, stored))):
        return
    found_at = min(file.gone_at for file in kept) - timedelta(microseconds=1)
    db.execute(
        sa.update(Revision)
        .where(Revision.id == any_of(file.id for file in dropped), Revision.gone_at > found_at)
        .values(gone_at=found_at)
    )
    times = dict.fromkeys(("changed_at", "found_at", "completed_at"), found_at)
    new = insert(Shot).values(source=source, name=folder, sequence=ownership.advance(db, source))
    new = new.values(campaign=kept[0].campaign, number=kept[0].shot, **times)
    db.execute(new.on_conflict_do_nothing())
