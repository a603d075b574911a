"""Hands out the witnesses that must be read again, and records those that were right."""

from collections.abc import Collection, Iterator
from typing import NamedTuple

import sqlalchemy as sa
from sqlalchemy.dialects.postgresql import distinct_on

from shotrelay.catalog.database import number_array
from shotrelay.catalog.delivery import holdings
from shotrelay.catalog.delivery.volumes import FILE_COLUMNS, File, Stored
from shotrelay.catalog.models import (
    EscapedPath,
    Exception_,
    Member,
    Replica,
    Revision,
    Volume,
)
from shotrelay.catalog.remove import tables
from shotrelay.catalog.remove.tables import GOING, IS_REFUSED


class Witness(NamedTuple):
    file: File
    stored: Stored
    campaign: str


class Batch(NamedTuple):
    witnesses: list[Witness]
    """No revision is there twice."""
    replicas: list[int]


def begin_reading(db: sa.Connection, site: str, least: int) -> int:
    """Queues the site's witnesses that are still needed. Returns their bytes."""
    witness, done = tables.witnesses.c, tables.confirmed_witnesses.c
    each = sa.select(done.revision_id).group_by(done.revision_id)
    enough = each.having(sa.func.count(done.site.distinct()) >= least).subquery().c
    rows = sa.select(tables.witnesses).where(witness.site == site)
    rows = rows.where(witness.revision_id.in_(sa.select(GOING.revision_id).where(~IS_REFUSED)))
    rows = rows.where(~sa.exists().where(enough.revision_id == witness.revision_id))
    one_each = rows.ext(distinct_on(witness.revision_id)).order_by(
        witness.revision_id, witness.witness_id.desc(), witness.replica_id.desc()
    )
    tables.fill(db, tables.unread, one_each)
    size = sa.select(sa.func.sum(Revision.size)).where(
        Revision.id.in_(sa.select(tables.unread.c.witness_id))
    )
    total = int(db.scalar(size) or 0)
    db.commit()
    return total


def to_read(db: sa.Connection) -> Iterator[Batch]:
    pair, last = (tables.unread.c.replica_id, tables.unread.c.witness_id), (0, 0)
    while True:
        page = sa.select(*pair).where(sa.tuple_(*pair) > last).distinct().order_by(*pair)
        replica, revision = page.limit(tables.AT_ONCE).subquery().c
        is_old = ~Revision.current | Exception_.kept.is_(True)
        query = (
            sa.select(replica, Member.blake3, Volume.name, EscapedPath.path, is_old)
            .add_columns(Volume.campaign, *FILE_COLUMNS)
            .join(Replica, Replica.id == replica)
            .join(Volume, Volume.id == Replica.volume_id)
            .join(Revision, Revision.id == revision)
            .join(Member, (Member.volume_id == Volume.id) & (Member.revision_id == revision))
            .outerjoin(Exception_, holdings.EXCEPTION)
            .outerjoin(EscapedPath, holdings.ESCAPED)
        )
        rows = db.execute(query.select_from(replica.table)).all()
        db.commit()
        if not rows:
            return
        last = max((row[0], row[6]) for row in rows)
        rows = list({row[6]: row for row in rows}.values())
        found = [Witness(File(*row[6:]), Stored(*row[1:5]), row[5]) for row in rows]
        yield Batch(found, [row[0] for row in rows])


def confirm(db: sa.Connection, read: Batch, bad: Collection[int]) -> None:
    ids = (0 if one.file.id in bad else one.file.id for one in read.witnesses)
    arrays = sa.func.unnest(number_array(read.replicas), number_array(ids))
    good = arrays.table_valued("replica_id", "witness_id").render_derived().c
    its = (
        tables.unread.c.replica_id == good.replica_id,
        tables.unread.c.witness_id == good.witness_id,
    )
    rows = sa.select(tables.unread).where(*its)
    db.execute(
        sa.insert(tables.confirmed_witnesses).from_select(tables.confirmed_witnesses.c.keys(), rows)
    )
    db.commit()
