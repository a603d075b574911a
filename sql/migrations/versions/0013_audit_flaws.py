"""An audit also finds what is too open, unreadable, or lost from superseded/."""

import sqlalchemy as sa
from alembic import op

revision = "0013"
down_revision = "0012"

SCHEMA = "shotrelay"


def upgrade() -> None:
    for name in ("too_open", "unreadable", "superseded"):
        count = sa.Column(name, sa.BigInteger(), server_default="0", nullable=False)
        op.add_column("audit", count, schema=SCHEMA)
    op.add_column("finding", sa.Column("code", sa.String(32)), schema=SCHEMA)
    kept: sa.Column[bool] = sa.Column(
        "kept", sa.Boolean(), server_default=sa.false(), nullable=False
    )
    op.add_column("exception", kept, schema=SCHEMA)
