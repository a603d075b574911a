"""What the Replication page needs to answer questions, show runs and find files by name."""

import sqlalchemy as sa
from alembic import op
from sqlalchemy.dialects.postgresql import JSONB

revision = "0019"
down_revision = "0018"

_SCHEMA = "shotrelay"
_TEXT = sa.Text(collation="C")
_NAME = """split_part(encode(key, 'escape') COLLATE "C", '/', -1)"""


def upgrade() -> None:
    op.add_column("problem", sa.Column("holder", _TEXT), schema=_SCHEMA)
    holder = sa.text("nullif(current_setting('shotrelay.holder', true), '')")
    op.alter_column("problem", "holder", server_default=holder, schema=_SCHEMA)
    op.add_column("problem", sa.Column("about", JSONB), schema=_SCHEMA)
    op.add_column("plan", sa.Column("asked_size", sa.BigInteger), schema=_SCHEMA)
    op.add_column("rule", sa.Column("made_by", _TEXT), schema=_SCHEMA)
    arrived = sa.Column("arrived_bytes", sa.BigInteger, nullable=False, server_default="0")
    op.add_column("replica", arrived, schema=_SCHEMA)
    op.create_table(
        "run_note",
        sa.Column("holder", _TEXT, nullable=False),
        sa.Column("at", sa.DateTime(timezone=True), nullable=False, server_default=sa.func.now()),
        sa.Column("lines", sa.ARRAY(sa.Text)),
        sa.Column("files", sa.BigInteger),
        sa.Column("error", _TEXT),
        sa.PrimaryKeyConstraint("holder", name="run_note_pk"),
        schema=_SCHEMA,
    )
    op.execute(
        f"""CREATE INDEX revision_name_ix ON {_SCHEMA}.revision
        (source, left({_NAME}, 100))
        WHERE current AND (shot IS NULL OR strpos({_NAME}, shot::text) = 0)"""
    )
    op.create_index(
        "finding_repaired_ix",
        "finding",
        ["audit_id", "id"],
        postgresql_where="mended",
        schema=_SCHEMA,
    )
