"""The keys whose readers have changed at the source."""

import sqlalchemy as sa
from alembic import op

revision = "0010"
down_revision = "0009"


def upgrade() -> None:
    now = sa.text("now()")
    op.create_table(
        "mode_change",
        sa.Column("source", sa.Text(collation="C"), nullable=False),
        sa.Column("key", sa.LargeBinary(), nullable=False),
        sa.Column("found_at", sa.DateTime(timezone=True), server_default=now, nullable=False),
        sa.PrimaryKeyConstraint("source", "key", name="mode_change_pk"),
        schema="shotrelay",
    )
