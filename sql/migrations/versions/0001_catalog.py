"""The catalog's tables."""

import sqlalchemy as sa
from alembic import op
from sqlalchemy.dialects import postgresql

revision = "0001"
down_revision = None

SCHEMA = "shotrelay"
TEXT = sa.Text(collation="C")
TIME = sa.DateTime(timezone=True)


def upgrade() -> None:
    op.create_table(
        "coverage",
        sa.Column("source", TEXT, nullable=False),
        sa.Column("campaign", TEXT, nullable=False),
        sa.Column("site", TEXT, nullable=False),
        sa.Column("wanted_files", sa.BigInteger(), nullable=False),
        sa.Column("wanted_bytes", sa.BigInteger(), nullable=False),
        sa.Column("wanted_directories", sa.BigInteger(), nullable=False),
        sa.Column("verified_files", sa.BigInteger(), nullable=False),
        sa.Column("verified_bytes", sa.BigInteger(), nullable=False),
        sa.Column("verified_directories", sa.BigInteger(), nullable=False),
        sa.PrimaryKeyConstraint("source", "campaign", "site", name="coverage_pk"),
        schema=SCHEMA,
    )
    op.create_table(
        "escaped_path",
        sa.Column("source", TEXT, nullable=False),
        sa.Column("key", sa.LargeBinary(), nullable=False),
        sa.Column("site", TEXT, nullable=False),
        sa.Column("path", sa.LargeBinary(), nullable=False),
        sa.PrimaryKeyConstraint("source", "key", "site", name="escaped_path_pk"),
        schema=SCHEMA,
    )
    op.create_table(
        "member",
        sa.Column("volume_id", sa.BigInteger(), nullable=False),
        sa.Column("revision_id", sa.BigInteger(), nullable=False),
        sa.Column("blake3", sa.LargeBinary(), nullable=True),
        sa.Column("evidence", sa.String(16), nullable=True),
        sa.PrimaryKeyConstraint("volume_id", "revision_id", name="member_pk"),
        schema=SCHEMA,
    )
    op.create_index("member_revision_id_ix", "member", ["revision_id"], schema=SCHEMA)
    op.create_table(
        "revision",
        sa.Column("id", sa.BigInteger(), sa.Identity(), nullable=False),
        sa.Column("sequence", sa.BigInteger(), nullable=False),
        sa.Column("size", sa.BigInteger(), nullable=False),
        sa.Column("mtime_ns", sa.BigInteger(), nullable=False),
        sa.Column("shot", sa.BigInteger(), nullable=True),
        sa.Column("gone_at", TIME, nullable=True),
        sa.Column("mode", sa.SmallInteger(), nullable=False),
        sa.Column("current", sa.Boolean(), server_default=sa.text("true"), nullable=False),
        sa.Column("source", TEXT, nullable=False),
        sa.Column("key", sa.LargeBinary(), nullable=False),
        sa.Column("kind", sa.String(16), nullable=False),
        sa.Column("token", TEXT, nullable=False),
        sa.Column("campaign", TEXT, nullable=False),
        sa.Column("diagnostic", TEXT, nullable=True),
        sa.PrimaryKeyConstraint("id", name="revision_pk"),
        schema=SCHEMA,
    )
    op.create_index(
        "revision_source_campaign_ix",
        "revision",
        ["source", "campaign"],
        schema=SCHEMA,
        postgresql_where="current",
    )
    op.create_index(
        "revision_source_key_ix",
        "revision",
        ["source", "key"],
        unique=True,
        schema=SCHEMA,
        postgresql_where="current",
    )
    op.create_index(
        "revision_source_shot_ix",
        "revision",
        ["source", "shot"],
        schema=SCHEMA,
        postgresql_where="current AND shot IS NOT NULL",
    )
    op.create_table(
        "site",
        sa.Column("name", TEXT, nullable=False),
        sa.Column("store_id", TEXT, nullable=True),
        sa.Column("spool_bytes", sa.BigInteger(), server_default="0", nullable=False),
        sa.Column("paused", sa.Boolean(), server_default=sa.text("false"), nullable=False),
        sa.PrimaryKeyConstraint("name", name="site_pk"),
        schema=SCHEMA,
    )
    op.create_table(
        "source",
        sa.Column("name", TEXT, nullable=False),
        sa.Column("layout", TEXT, nullable=False),
        sa.Column("sequence", sa.BigInteger(), server_default="0", nullable=False),
        sa.Column("scanned_at", TIME, nullable=True),
        sa.PrimaryKeyConstraint("name", name="source_pk"),
        schema=SCHEMA,
    )
    op.create_table(
        "timing",
        sa.Column("id", sa.BigInteger(), sa.Identity(), nullable=False),
        sa.Column("step", sa.String(16), nullable=False),
        sa.Column("place", TEXT, nullable=False),
        sa.Column("size", sa.BigInteger(), nullable=False),
        sa.Column("set_bps", sa.BigInteger(), nullable=True),
        sa.Column("started_at", TIME, nullable=False),
        sa.Column("ended_at", TIME, nullable=False),
        sa.PrimaryKeyConstraint("id", name="timing_pk"),
        schema=SCHEMA,
    )
    op.create_table(
        "campaign",
        sa.Column("source", TEXT, nullable=False),
        sa.Column("name", TEXT, nullable=False),
        sa.Column("stale", sa.Boolean(), nullable=False),
        sa.ForeignKeyConstraint(["source"], ["shotrelay.source.name"], name="campaign_source_fk"),
        sa.PrimaryKeyConstraint("source", "name", name="campaign_pk"),
        schema=SCHEMA,
    )
    op.create_table(
        "plan",
        sa.Column("id", sa.BigInteger(), sa.Identity(), nullable=False),
        sa.Column("source", TEXT, nullable=False),
        sa.Column("work", sa.String(16), nullable=False),
        sa.Column("rule_id", sa.BigInteger(), nullable=True),
        sa.Column("priority", sa.BigInteger(), nullable=False),
        sa.Column("approved", sa.Boolean(), server_default=sa.text("false"), nullable=False),
        sa.Column("awaits", TEXT, nullable=True),
        sa.Column("mended", sa.Boolean(), server_default=sa.text("false"), nullable=False),
        sa.Column("outdated", sa.Boolean(), server_default=sa.text("false"), nullable=False),
        sa.Column("finished", sa.Boolean(), server_default=sa.text("false"), nullable=False),
        sa.Column("created_at", TIME, server_default=sa.text("now()"), nullable=False),
        sa.Column("planned_at", TIME, server_default=sa.text("now()"), nullable=False),
        sa.ForeignKeyConstraint(["source"], ["shotrelay.source.name"], name="plan_source_fk"),
        sa.PrimaryKeyConstraint("id", name="plan_pk"),
        schema=SCHEMA,
    )
    op.create_table(
        "rule",
        sa.Column("id", sa.BigInteger(), sa.Identity(), nullable=False),
        sa.Column("source", TEXT, nullable=False),
        sa.Column("sites", postgresql.ARRAY(sa.Text()), nullable=False),
        sa.Column("campaigns", postgresql.ARRAY(sa.Text()), nullable=True),
        sa.Column("first_shot", sa.BigInteger(), nullable=True),
        sa.Column("last_shot", sa.BigInteger(), nullable=True),
        sa.Column("diagnostics", postgresql.ARRAY(sa.Text()), nullable=True),
        sa.Column("priority", sa.BigInteger(), nullable=False),
        sa.Column("configured", sa.Boolean(), nullable=False),
        sa.Column("approved", sa.Boolean(), nullable=False),
        sa.Column("filled", sa.Boolean(), server_default=sa.text("false"), nullable=False),
        sa.Column("attended_until", TIME, nullable=True),
        sa.Column("retry_at", TIME, nullable=True),
        sa.Column("created_at", TIME, server_default=sa.text("now()"), nullable=False),
        sa.ForeignKeyConstraint(["source"], ["shotrelay.source.name"], name="rule_source_fk"),
        sa.PrimaryKeyConstraint("id", name="rule_pk"),
        schema=SCHEMA,
    )
    op.create_table(
        "problem",
        sa.Column("id", sa.BigInteger(), sa.Identity(), nullable=False),
        sa.Column("source", TEXT, nullable=False),
        sa.Column("plan_id", sa.BigInteger(), nullable=True),
        sa.Column("step", sa.String(16), nullable=False),
        sa.Column("site", TEXT, nullable=True),
        sa.Column("key", sa.LargeBinary(), nullable=True),
        sa.Column("volume", TEXT, nullable=True),
        sa.Column("reason", TEXT, nullable=False),
        sa.Column("blocking", sa.Boolean(), nullable=False),
        sa.Column("mendable", sa.Boolean(), nullable=False),
        sa.Column("campaign", TEXT, nullable=True),
        sa.Column("found_at", TIME, server_default=sa.text("now()"), nullable=False),
        sa.ForeignKeyConstraint(["plan_id"], ["shotrelay.plan.id"], name="problem_plan_id_fk"),
        sa.PrimaryKeyConstraint("id", name="problem_pk"),
        schema=SCHEMA,
    )
    op.create_index("problem_source_ix", "problem", ["source"], schema=SCHEMA)
    op.create_table(
        "volume",
        sa.Column("id", sa.BigInteger(), sa.Identity(), nullable=False),
        sa.Column("name", TEXT, nullable=False),
        sa.Column("plan_id", sa.BigInteger(), nullable=False),
        sa.Column("source", TEXT, nullable=False),
        sa.Column("campaign", TEXT, nullable=False),
        sa.Column("sites", postgresql.ARRAY(sa.Text()), nullable=False),
        sa.Column("files", sa.BigInteger(), nullable=False),
        sa.Column("size", sa.BigInteger(), nullable=False),
        sa.Column("image_size", sa.BigInteger(), nullable=False),
        sa.Column("from_store", sa.Boolean(), server_default=sa.text("false"), nullable=False),
        sa.Column("downloaded", sa.Boolean(), server_default=sa.text("false"), nullable=False),
        sa.Column("manifest_hash", TEXT, nullable=True),
        sa.ForeignKeyConstraint(["plan_id"], ["shotrelay.plan.id"], name="volume_plan_id_fk"),
        sa.PrimaryKeyConstraint("id", name="volume_pk"),
        sa.UniqueConstraint("name", name="volume_name_uq"),
        schema=SCHEMA,
    )
    op.create_index("volume_plan_id_ix", "volume", ["plan_id"], schema=SCHEMA)
    op.create_index("volume_source_campaign_ix", "volume", ["source", "campaign"], schema=SCHEMA)
    op.create_table(
        "replica",
        sa.Column("id", sa.BigInteger(), sa.Identity(), nullable=False),
        sa.Column("volume_id", sa.BigInteger(), nullable=False),
        sa.Column("site", TEXT, nullable=False),
        sa.Column("upstream", TEXT, nullable=True),
        sa.Column("publishes", sa.Boolean(), nullable=False),
        sa.Column("state", sa.String(16), nullable=False),
        sa.Column("reason", TEXT, nullable=True),
        sa.Column("failed_step", sa.String(16), nullable=True),
        sa.Column("reserved_bytes", sa.BigInteger(), server_default="0", nullable=False),
        sa.Column("in_spool", sa.Boolean(), server_default=sa.text("false"), nullable=False),
        sa.Column("lease", sa.BigInteger(), server_default="0", nullable=False),
        sa.Column("lease_until", TIME, nullable=True),
        sa.Column("holder", TEXT, nullable=True),
        sa.Column("sent_bytes", sa.BigInteger(), server_default="0", nullable=False),
        sa.Column("verified_files", sa.BigInteger(), server_default="0", nullable=False),
        sa.Column("verified_bytes", sa.BigInteger(), server_default="0", nullable=False),
        sa.Column("admitted_at", TIME, nullable=True),
        sa.Column("spooled_at", TIME, nullable=True),
        sa.Column("finished_at", TIME, nullable=True),
        sa.ForeignKeyConstraint(["site"], ["shotrelay.site.name"], name="replica_site_fk"),
        sa.ForeignKeyConstraint(["upstream"], ["shotrelay.site.name"], name="replica_upstream_fk"),
        sa.ForeignKeyConstraint(
            ["volume_id"], ["shotrelay.volume.id"], name="replica_volume_id_fk", ondelete="CASCADE"
        ),
        sa.PrimaryKeyConstraint("id", name="replica_pk"),
        sa.UniqueConstraint("volume_id", "site", name="replica_volume_id_site_uq"),
        schema=SCHEMA,
    )
    op.create_index("replica_finished_at_ix", "replica", ["finished_at"], schema=SCHEMA)
    op.create_index(
        "replica_reserved_ix",
        "replica",
        ["site"],
        schema=SCHEMA,
        postgresql_where="reserved_bytes > 0 OR in_spool",
    )
    op.create_table(
        "exception",
        sa.Column("replica_id", sa.BigInteger(), nullable=False),
        sa.Column("revision_id", sa.BigInteger(), nullable=False),
        sa.Column("reason", TEXT, nullable=False),
        sa.ForeignKeyConstraint(
            ["replica_id"], ["shotrelay.replica.id"], name="exception_replica_id_fk"
        ),
        sa.PrimaryKeyConstraint("replica_id", "revision_id", name="exception_pk"),
        schema=SCHEMA,
    )
