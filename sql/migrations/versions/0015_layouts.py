"""A volume may travel before it is sealed, and may be larger than the spools."""

import sqlalchemy as sa
from alembic import op

revision = "0015"
down_revision = "0014"


def upgrade() -> None:
    op.add_column("volume", sa.Column("layout_hash", sa.Text()), schema="shotrelay")
    for table, name in (("volume", "oversized"), ("replica", "passes_on")):
        op.add_column(
            table,
            sa.Column(name, sa.Boolean(), nullable=False, server_default=sa.false()),
            schema="shotrelay",
        )
