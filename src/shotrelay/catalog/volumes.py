"""A volume's files, until it is sealed."""

from collections.abc import Collection, Mapping
from typing import NamedTuple

import sqlalchemy as sa

from shotrelay.catalog.models import Kind, Member, Revision, Volume


class File(NamedTuple):
    id: int
    key: bytes
    sequence: int
    kind: Kind
    size: int
    mtime_ns: int
    mode: int
    token: str
    shot: int | None
    diagnostic: str | None


def files(db: sa.Connection, volume_id: int) -> list[File]:
    """Those still worth packing: a later scan may have found some revised or gone."""
    query = (
        sa.select(*(getattr(Revision, name) for name in File._fields))
        .join(Member, Member.revision_id == Revision.id)
        .where(Member.volume_id == volume_id, Revision.current, Revision.gone_at.is_(None))
        .order_by(Revision.shot, Revision.key)
    )
    return [File(*row) for row in db.execute(query)]


def leave_out(db: sa.Connection, volume_id: int, revisions: Collection[int]) -> None:
    ids = sa.any_(sa.literal(list(revisions), sa.ARRAY(sa.BigInteger)))
    db.execute(sa.delete(Member).where(Member.volume_id == volume_id, Member.revision_id == ids))


def seal(
    db: sa.Connection,
    volume_id: int,
    packed: Collection[File],
    hashes: Mapping[int, bytes | None],
    manifest_hash: str,
    image_size: int,
) -> None:
    """From now on its members are exactly the packed files."""
    rows = sa.func.unnest(
        sa.literal([file.id for file in packed], sa.ARRAY(sa.BigInteger)),
        sa.literal([hashes[file.id] for file in packed], sa.ARRAY(sa.LargeBinary)),
    ).table_valued("id", "blake3")
    rows = rows.render_derived()
    db.execute(sa.delete(Member).where(Member.volume_id == volume_id))
    members = sa.select(sa.literal(volume_id), rows.c.id, rows.c.blake3)
    db.execute(sa.insert(Member).from_select(["volume_id", "revision_id", "blake3"], members))
    db.execute(
        sa.update(Volume)
        .where(Volume.id == volume_id)
        .values(
            files=sum(file.kind != Kind.DIRECTORY for file in packed),
            size=sum(file.size for file in packed),
            manifest_hash=manifest_hash,
            image_size=image_size,
        )
    )
