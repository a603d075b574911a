"""Shots that are delivered whole, and damage that is repaired."""

import sqlalchemy as sa
from alembic import op

revision = "0002"
down_revision = "0001"

SCHEMA = "shotrelay"
TEXT = sa.Text(collation="C")
TIME = sa.DateTime(timezone=True)


def upgrade() -> None:
    op.add_column("site", sa.Column("ready_at", TIME), schema=SCHEMA)
    op.add_column(
        "site",
        sa.Column("live_bytes", sa.BigInteger(), server_default="0", nullable=False),
        schema=SCHEMA,
    )
    op.create_index(
        "revision_older_ix",
        "revision",
        ["source", "key"],
        schema=SCHEMA,
        postgresql_where="NOT current",
    )
    for name in ("hidden", "damaged"):
        op.add_column(
            "exception",
            sa.Column(name, sa.Boolean(), server_default=sa.false(), nullable=False),
            schema=SCHEMA,
        )
    op.create_index("exception_revision_id_ix", "exception", ["revision_id"], schema=SCHEMA)
    op.create_table(
        "shot",
        sa.Column("id", sa.BigInteger(), sa.Identity(), nullable=False),
        sa.Column("source", TEXT, nullable=False),
        sa.Column("name", sa.LargeBinary(), nullable=False),
        sa.Column("campaign", TEXT, nullable=False),
        sa.Column("number", sa.BigInteger()),
        sa.Column("waiting", TEXT),
        sa.Column("digest", sa.BigInteger()),
        sa.Column("changed_at", TIME, nullable=False),
        sa.Column("found_at", TIME),
        sa.Column("sequence", sa.BigInteger()),
        sa.Column("completed_at", TIME),
        sa.Column("due_at", TIME),
        sa.Column("live", sa.Boolean(), server_default=sa.false(), nullable=False),
        sa.Column("plan_id", sa.BigInteger()),
        sa.ForeignKeyConstraint(["source"], ["shotrelay.source.name"], name="shot_source_fk"),
        sa.PrimaryKeyConstraint("id", name="shot_pk"),
        sa.UniqueConstraint("source", "name", name="shot_source_name_uq"),
        schema=SCHEMA,
    )
    op.create_index(
        "shot_source_completed_at_ix", "shot", ["source", "completed_at"], schema=SCHEMA
    )
    op.create_index(
        "shot_waiting_ix", "shot", ["source"], schema=SCHEMA, postgresql_where="waiting IS NOT NULL"
    )
    op.create_index("shot_live_ix", "shot", ["source"], schema=SCHEMA, postgresql_where="live")
    op.create_index("shot_plan_id_ix", "shot", ["plan_id"], schema=SCHEMA)
    op.create_table(
        "shot_copy",
        sa.Column("shot_id", sa.BigInteger(), nullable=False),
        sa.Column("site", TEXT, nullable=False),
        sa.Column("sequence", sa.BigInteger(), nullable=False),
        sa.Column("completed_at", TIME, nullable=False),
        sa.Column("verified_at", TIME, nullable=False),
        sa.ForeignKeyConstraint(["shot_id"], ["shotrelay.shot.id"], name="shot_copy_shot_id_fk"),
        sa.ForeignKeyConstraint(["site"], ["shotrelay.site.name"], name="shot_copy_site_fk"),
        sa.PrimaryKeyConstraint("shot_id", "site", name="shot_copy_pk"),
        schema=SCHEMA,
    )
