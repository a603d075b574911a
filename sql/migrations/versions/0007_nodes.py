"""Sites with several nodes."""

import sqlalchemy as sa
from alembic import op

revision = "0007"
down_revision = "0006"

SCHEMA = "shotrelay"
TEXT = sa.Text(collation="C")
TIME = sa.DateTime(timezone=True)
NUMBER = sa.BigInteger()


def upgrade() -> None:
    op.add_column(
        "replica", sa.Column("node", TEXT, server_default="", nullable=False), schema=SCHEMA
    )
    op.create_table(
        "node",
        sa.Column("site", TEXT, nullable=False),
        sa.Column("name", TEXT, nullable=False),
        sa.Column("spool_bytes", NUMBER, server_default="0", nullable=False),
        sa.Column("fault", TEXT),
        sa.Column("checked_at", TIME),
        sa.Column("barred_at", TIME),
        sa.PrimaryKeyConstraint("site", "name", name="node_pk"),
        schema=SCHEMA,
    )
    op.create_table(
        "turn",
        *(sa.Column(name, TEXT, nullable=False) for name in ("site", "subject", "holder")),
        sa.Column("until", TIME, nullable=False),
        sa.PrimaryKeyConstraint("site", "subject", name="turn_pk"),
        schema=SCHEMA,
    )
    numbers = ("priority", "turn", "given_bps", "held_bps")
    op.create_table(
        "share",
        *(sa.Column(name, TEXT, nullable=False) for name in ("link", "volume", "pair")),
        *(sa.Column(name, NUMBER, nullable=False) for name in numbers),
        sa.Column("most_bps", NUMBER),
        sa.Column("until", TIME, nullable=False),
        sa.PrimaryKeyConstraint("link", "volume", name="share_pk"),
        schema=SCHEMA,
    )
