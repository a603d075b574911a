"""The temporary tables in which a removal is worked out."""

from typing import Any

import sqlalchemy as sa

from shotrelay.catalog.models import Member, Replica

AT_ONCE = 20_000
_temporary = sa.MetaData()


def _table(name: str, **columns: Any) -> sa.Table:
    made = (sa.Column(column, kind) for column, kind in columns.items())
    return sa.Table(name, _temporary, *made, prefixes=["TEMPORARY"])


_NUMBER, _BYTES, _FLAG, _NAME = sa.BigInteger, sa.LargeBinary, sa.Boolean, sa.Text(collation="C")
going = _table(
    "going",
    replica_id=_NUMBER,
    revision_id=_NUMBER,
    key=_BYTES,
    size=_NUMBER,
    is_file=_FLAG,
    held=_FLAG,
    needs=_FLAG,
    has_twins=_FLAG,
    living=_FLAG,
)
_WITNESS = {"revision_id": _NUMBER, "site": _NAME, "replica_id": _NUMBER, "witness_id": _NUMBER}
witnesses = _table("witness", **_WITNESS)
confirmed_witnesses = _table("confirmed", **_WITNESS)
unread = _table("unread", **_WITNESS)
sa.Index("unread_order", unread.c.replica_id, unread.c.witness_id)
refusals = _table("refused", replica_id=_NUMBER, revision_id=_NUMBER, key=_BYTES, reason=sa.Text)

GOING = going.c
IS_REFUSED = sa.exists().where(
    refusals.c.replica_id == GOING.replica_id, refusals.c.revision_id == GOING.revision_id
)
IS_GOING = sa.exists().where(
    GOING.replica_id == Replica.id, GOING.revision_id == Member.revision_id, ~IS_REFUSED
)


def create(db: sa.Connection) -> None:
    db.execute(sa.text("SET work_mem = '64MB'"))
    _temporary.create_all(db, checkfirst=False)


def fill(
    db: sa.Connection, table: sa.Table, *queries: sa.Select[*tuple[Any, ...]], more: bool = False
) -> int:
    if not more:
        db.execute(sa.text(f"TRUNCATE {table.name}"))
    inserts = (sa.insert(table).from_select(table.c.keys(), rows) for rows in queries)
    counted = (one.execution_options(preserve_rowcount=True) for one in inserts)
    if added := sum(db.execute(one).rowcount for one in counted):
        db.execute(sa.text(f"ANALYZE {table.name}"))
    return added
