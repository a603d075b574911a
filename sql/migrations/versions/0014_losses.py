"""The question about a source's losses says which campaigns and changes it is about."""

import sqlalchemy as sa
from alembic import op
from sqlalchemy.dialects.postgresql import JSONB

revision = "0014"
down_revision = "0013"


def upgrade() -> None:
    op.add_column("problem", sa.Column("losses", JSONB()), schema="shotrelay")
