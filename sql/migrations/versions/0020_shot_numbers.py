"""IMAS's flat and netCDF entries have shot numbers, which the next scan fills in."""

import sqlalchemy as sa
from alembic import op

revision = "0020"
down_revision = "0019"


def upgrade() -> None:
    column = sa.Column("renumber", sa.Boolean, nullable=False, server_default=sa.false())
    op.add_column("source", column, schema="shotrelay")
    op.execute("UPDATE shotrelay.source SET renumber = true WHERE layout = 'imas'")
