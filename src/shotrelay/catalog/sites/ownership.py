"""What the catalog knows of each store: whether it is available, and its highest sequence."""

from collections.abc import Collection, Mapping

import sqlalchemy as sa
from sqlalchemy.dialects.postgresql import insert

from shotrelay.catalog.models import Coverage, Source
from shotrelay.catalog.models.stores import Identity, StoredSource
from shotrelay.text import printable


def catalog_id(db: sa.Connection) -> str:
    return db.execute(sa.select(Identity.id)).scalar_one()


def sequences(db: sa.Connection, site: str) -> dict[str, int]:
    query = sa.select(StoredSource.source, StoredSource.sequence)
    return dict(db.execute(query.where(StoredSource.site == site)).all())


def raise_sequences(db: sa.Connection, site: str, reached: Mapping[str, int]) -> None:
    for source, sequence in sorted(reached.items()):
        new = insert(StoredSource).values(site=site, source=source, sequence=sequence)
        higher = sa.func.greatest(StoredSource.sequence, sequence)
        db.execute(new.on_conflict_do_update("stored_source_pk", set_={"sequence": higher}))


def catch_up(db: sa.Connection, site: str, reached: Mapping[str, int]) -> None:
    """After a rebuild, raise the sequences, so that later scans are newer than the store."""
    for source, sequence in sorted(reached.items()):
        higher = sa.func.greatest(Source.sequence, sequence)
        db.execute(sa.update(Source).where(Source.name == source).values(sequence=higher))
    raise_sequences(db, site, reached)


def sources_counted_at(db: sa.Connection, site: str) -> set[str]:
    query = sa.select(Coverage.source).where(Coverage.site == site, Coverage.verified_files > 0)
    return set(db.scalars(query.distinct()))


def record_away(
    db: sa.Connection, site: str, sources: Collection[str], reasons: Mapping[str, str]
) -> None:
    """Record why some of the `sources` are unavailable at the site. The others are available."""
    for source in sorted(sources):
        reason = printable(reasons[source]) if source in reasons else None
        new = insert(StoredSource).values(site=site, source=source, away=reason)
        changed = StoredSource.away.is_distinct_from(reason)
        db.execute(
            new.on_conflict_do_update("stored_source_pk", set_={"away": reason}, where=changed)
        )


def mark_all_away(db: sa.Connection, reason: str) -> None:
    db.execute(sa.update(StoredSource).values(away=reason))


def advance(db: sa.Connection, source: str) -> int:
    """Take a new sequence number, for a change other than a scan that the stores must record."""
    later = sa.update(Source).where(Source.name == source).values(sequence=Source.sequence + 1)
    return db.execute(later.returning(Source.sequence)).scalar_one()


def away(db: sa.Connection, source: str) -> dict[str, str]:
    """The sites whose copies of the source don't count for now, and why."""
    query = sa.select(StoredSource.site, StoredSource.away).where(StoredSource.source == source)
    return {site: reason for site, reason in db.execute(query) if reason}


def is_away(source: sa.SQLColumnExpression[str], site: sa.SQLColumnExpression[str]) -> sa.Exists:
    here = (StoredSource.source == source, StoredSource.site == site)
    return sa.exists().where(*here, StoredSource.away.is_not(None))
