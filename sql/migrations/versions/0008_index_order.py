"""The source goes last in two indexes, which makes each new revision cheaper to insert."""

from alembic import op

revision = "0008"
down_revision = "0007"

SCHEMA = "shotrelay"


def upgrade() -> None:
    for column, rows in (("campaign", "current"), ("shot", "current AND shot IS NOT NULL")):
        op.drop_index(f"revision_source_{column}_ix", schema=SCHEMA)
        op.create_index(
            f"revision_{column}_source_ix",
            "revision",
            [column, "source"],
            schema=SCHEMA,
            postgresql_where=rows,
        )
