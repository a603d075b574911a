"""What audits have read, and what they found."""

import sqlalchemy as sa
from alembic import op

revision = "0004"
down_revision = "0003"

SCHEMA = "shotrelay"
TEXT = sa.Text(collation="C")
TIME = sa.DateTime(timezone=True)
COUNTS = (
    *("held_files", "held_bytes", "read_files", "read_bytes"),
    *("missing", "corrupt", "unknown", "receipts", "repaired"),
)


def upgrade() -> None:
    op.create_table(
        "audit",
        sa.Column("id", sa.BigInteger(), sa.Identity(), nullable=False),
        sa.Column("site", TEXT, nullable=False),
        sa.Column("holder", TEXT, nullable=False),
        sa.Column("full", sa.Boolean(), nullable=False),
        sa.Column("started_at", TIME, server_default=sa.func.now(), nullable=False),
        sa.Column("finished_at", TIME),
        sa.Column("awaits", TEXT),
        sa.Column("error", TEXT),
        *(sa.Column(name, sa.BigInteger(), server_default="0", nullable=False) for name in COUNTS),
        sa.ForeignKeyConstraint(["site"], ["shotrelay.site.name"], name="audit_site_fk"),
        sa.PrimaryKeyConstraint("id", name="audit_pk"),
        schema=SCHEMA,
    )
    op.create_index("audit_site_ix", "audit", ["site"], schema=SCHEMA)
    op.create_table(
        "finding",
        sa.Column("id", sa.BigInteger(), sa.Identity(), nullable=False),
        sa.Column("audit_id", sa.BigInteger(), nullable=False),
        sa.Column("source", TEXT),
        sa.Column("flaw", sa.String(16), nullable=False),
        sa.Column("name", sa.LargeBinary(), nullable=False),
        sa.Column("reason", TEXT, nullable=False),
        sa.Column("replica_id", sa.BigInteger()),
        sa.Column("revision_id", sa.BigInteger()),
        sa.Column("blake3", sa.LargeBinary()),
        sa.Column("intact", sa.Boolean(), server_default=sa.false(), nullable=False),
        sa.Column("mended", sa.Boolean(), server_default=sa.false(), nullable=False),
        sa.ForeignKeyConstraint(
            ["audit_id"], ["shotrelay.audit.id"], name="finding_audit_id_fk", ondelete="CASCADE"
        ),
        sa.PrimaryKeyConstraint("id", name="finding_pk"),
        sa.UniqueConstraint(
            *("audit_id", "revision_id", "replica_id"),
            name="finding_audit_id_revision_id_replica_id_uq",
        ),
        schema=SCHEMA,
    )
    op.create_index("finding_name_ix", "finding", ["name"], schema=SCHEMA, postgresql_using="hash")
    op.create_table(
        "reading",
        sa.Column("replica_id", sa.BigInteger(), nullable=False),
        sa.Column("read_at", TIME, nullable=False),
        sa.ForeignKeyConstraint(
            ["replica_id"],
            ["shotrelay.replica.id"],
            name="reading_replica_id_fk",
            ondelete="CASCADE",
        ),
        sa.PrimaryKeyConstraint("replica_id", name="reading_pk"),
        schema=SCHEMA,
    )
