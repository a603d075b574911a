"""Folders in a store that must move, because the source now has a file or link of that name."""

from collections.abc import Sequence

import sqlalchemy as sa
from sqlalchemy.dialects.postgresql import insert
from sqlalchemy.orm import aliased

from shotrelay.catalog.delivery import holdings
from shotrelay.catalog.models import Exception_, Kind, Member, Replica, Revision, Shot, ShotCopy
from shotrelay.catalog.prefixes import below, below_any
from shotrelay.catalog.totals import coverage

_REASON = "a file or link has taken its folder's name, so it is kept in superseded/"


def folders(db: sa.Connection, volume_id: int, site: str) -> list[bytes]:
    """The folders that the volume displaces at the site, each ending in `/`.

    A folder is left out while one of its files is still on its way to the site.
    """
    new, its = aliased(Revision), aliased(Member)
    folder = new.key.op("||", return_type=sa.LargeBinary)(b"/")
    inside = sa.select(Revision.id).where(Revision.source == new.source, Revision.current)
    inside = inside.where(below(Revision.key, folder)).correlate(new)
    coming = holdings.copies(Member.revision_id).where(
        Member.revision_id == Revision.id, Replica.site == site, holdings.ON_ITS_WAY
    )
    needed = inside.where(Revision.gone_at.is_(None) | coming.correlate(Revision).exists())
    query = sa.select(folder).join_from(its, new, new.id == its.revision_id)
    query = query.where(its.volume_id == volume_id, new.kind != Kind.DIRECTORY, new.current)
    # As scalar subqueries, each takes a single look-up in the index.
    first = inside.limit(1).scalar_subquery()
    unneeded = needed.limit(1).scalar_subquery().is_(None)
    return list(db.scalars(query.where(sa.case((first.is_(None), False), else_=unneeded))))


def record(db: sa.Connection, source: str, site: str, displaced: Sequence[bytes]) -> None:
    """Records that the folders' files are no longer verified. Call it before the folders move."""
    theirs = sa.select(Revision.id).where(
        Revision.source == source, below_any(Revision.key, displaced)
    )
    # Current and older revisions have separate indexes.
    every = sa.union(theirs.where(Revision.current), theirs.where(~Revision.current))
    campaigns = sa.select(Revision.campaign).where(Revision.id.in_(every)).distinct()
    coverage.outdate_campaigns(db, source, db.scalars(campaigns).all())
    here = sa.select(Replica.id).where(Replica.site == site)
    lost = (Exception_.revision_id.in_(every), Exception_.replica_id.in_(here), Exception_.damaged)
    db.execute(sa.update(Exception_).where(*lost).values(damaged=False))
    columns = (Replica.id, Member.revision_id, sa.literal(_REASON), sa.true())
    good = holdings.copies(*columns, unproven_too=True).where(Member.revision_id.in_(every))
    good = good.where(Replica.site == site, holdings.VERIFIED)
    new = insert(Exception_).from_select(["replica_id", "revision_id", "reason", "kept"], good)
    db.execute(new.on_conflict_do_nothing())
    shots = sa.select(Shot.id).where(Shot.source == source, below_any(Shot.name, displaced))
    db.execute(sa.delete(ShotCopy).where(ShotCopy.site == site, ShotCopy.shot_id.in_(shots)))
