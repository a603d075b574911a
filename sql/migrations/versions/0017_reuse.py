"""A file may reuse what the sites have, and a live shot sends drafts ahead."""

from typing import Any

import sqlalchemy as sa
from alembic import op
from sqlalchemy.dialects.postgresql import ARRAY

revision = "0017"
down_revision = "0016"

_SCHEMA = "shotrelay"
_TEXT = sa.Text(collation="C")
_TIME = sa.DateTime(timezone=True)


def _required(name: str, kind: Any, default: Any = None) -> sa.Column[Any]:
    return sa.Column(name, kind, nullable=False, server_default=default)


def upgrade() -> None:
    columns: list[tuple[str, sa.Column[Any]]] = [
        ("revision", sa.Column("like_id", sa.BigInteger())),
        ("revision", sa.Column("blake3", sa.LargeBinary())),
        ("revision", sa.Column("moved_to", sa.LargeBinary())),
        ("revision", sa.Column("seen_at", _TIME)),
        ("volume", _required("reused_bytes", sa.BigInteger(), "0")),
        ("member", sa.Column("lies_in", ARRAY(sa.Text()))),
    ]
    for table, column in columns:
        op.add_column(table, column, schema=_SCHEMA)
    for name, table, keys, which in (
        ("revision_source_moved_to_ix", "revision", ["source", "moved_to"], "moved_to"),
        ("member_borrowed_ix", "member", ["volume_id"], "lies_in"),
    ):
        op.create_index(name, table, keys, schema=_SCHEMA, postgresql_where=f"{which} IS NOT NULL")
    op.create_table(
        "draft",
        _required("source", _TEXT),
        _required("key", sa.LargeBinary()),
        _required("shot", sa.LargeBinary()),
        _required("size", sa.BigInteger()),
        _required("token", _TEXT),
        _required("changed_at", _TIME, sa.func.now()),
        _required("taken", sa.Boolean(), sa.false()),
        sa.PrimaryKeyConstraint("source", "key", name="draft_pk"),
        schema=_SCHEMA,
    )
    op.create_table(
        "draft_copy",
        _required("source", _TEXT),
        _required("key", sa.LargeBinary()),
        _required("site", _TEXT),
        _required("shot", sa.LargeBinary()),
        _required("size", sa.BigInteger()),
        sa.Column("token", _TEXT),
        _required("in_spool", sa.Boolean()),
        sa.PrimaryKeyConstraint("source", "key", "site", name="draft_copy_pk"),
        schema=_SCHEMA,
    )
    op.create_table(
        "restless",
        _required("source", _TEXT),
        _required("key", sa.LargeBinary()),
        _required("since", _TIME, sa.func.now()),
        sa.PrimaryKeyConstraint("source", "key", name="restless_pk"),
        schema=_SCHEMA,
    )
