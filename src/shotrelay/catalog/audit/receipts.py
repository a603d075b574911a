"""The content of a replica's receipt, for writing a lost one again."""

from typing import NamedTuple

import sqlalchemy as sa

from shotrelay.catalog.audit import inventory
from shotrelay.catalog.delivery import holdings
from shotrelay.catalog.delivery.volumes import FILE_COLUMNS, File
from shotrelay.catalog.models import Evidence, Exception_, Member, Replica, Revision


class Line(NamedTuple):
    file: File
    blake3: bytes
    evidence: Evidence | None
    proof: Evidence | None
    hidden: bool
    failed: bool


def lines(db: sa.Connection, site: str, replica_id: int) -> list[Line]:
    hidden = sa.func.coalesce(Exception_.hidden, False)
    # A damaged copy that was replaced must not look newer than its replacement.
    failed = sa.case(
        (inventory.GOOD | hidden, False),
        (Exception_.damaged, holdings.verified_at(site)),
        else_=True,
    )
    its = (Member.blake3, Member.evidence, Member.proof, hidden, failed)
    query = inventory.members(site, *FILE_COLUMNS, *its)
    rows = db.execute(query.where(Replica.id == replica_id).order_by(Revision.id))
    return [Line(File(*row[:-5]), *row[-5:]) for row in rows]
