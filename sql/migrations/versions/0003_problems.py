"""Handles and acknowledgements for problems, and what the stores' copies of the rules need."""

import sqlalchemy as sa
from alembic import context, op
from sqlalchemy.dialects import postgresql

revision = "0003"
down_revision = "0002"

SCHEMA = "shotrelay"
TEXT = sa.Text(collation="C")
TIME = sa.DateTime(timezone=True)


def upgrade() -> None:
    op.add_column("problem", sa.Column("handle", TEXT), schema=SCHEMA)
    op.add_column("problem", sa.Column("retried_at", TIME), schema=SCHEMA)
    _fill_handles(op.get_bind())
    op.alter_column("problem", "handle", nullable=False, schema=SCHEMA)
    op.create_index("problem_handle_ix", "problem", ["handle"], schema=SCHEMA)
    op.create_table(
        "acknowledgement",
        sa.Column("handle", TEXT, nullable=False),
        sa.Column("source", TEXT, nullable=False),
        sa.Column("step", sa.String(16), nullable=False),
        sa.Column("site", TEXT),
        sa.Column("key", sa.LargeBinary()),
        sa.Column("problem", TEXT, nullable=False),
        sa.Column("reason", TEXT, nullable=False),
        sa.Column("person", TEXT, nullable=False),
        sa.Column("made_at", TIME, server_default=sa.text("now()"), nullable=False),
        sa.Column("ends_at", TIME, nullable=False),
        sa.PrimaryKeyConstraint("handle", name="acknowledgement_pk"),
        schema=SCHEMA,
    )
    op.create_table(
        "dropped_rule",
        sa.Column("id", sa.BigInteger(), sa.Identity(), nullable=False),
        sa.Column("source", TEXT, nullable=False),
        sa.Column("sites", postgresql.ARRAY(sa.Text()), nullable=False),
        sa.Column("campaigns", postgresql.ARRAY(sa.Text())),
        sa.Column("first_shot", sa.BigInteger()),
        sa.Column("last_shot", sa.BigInteger()),
        sa.Column("diagnostics", postgresql.ARRAY(sa.Text())),
        sa.Column("priority", sa.BigInteger(), nullable=False),
        sa.Column("dropped_at", TIME, nullable=False),
        sa.PrimaryKeyConstraint("id", name="dropped_rule_pk"),
        schema=SCHEMA,
    )
    op.create_table(
        "rules_copy",
        sa.Column("site", TEXT, nullable=False),
        sa.Column("digest", TEXT, nullable=False),
        sa.Column("written", sa.Boolean(), nullable=False),
        sa.Column("tried_at", TIME, nullable=False),
        sa.ForeignKeyConstraint(["site"], ["shotrelay.site.name"], name="rules_copy_site_fk"),
        sa.PrimaryKeyConstraint("site", name="rules_copy_pk"),
        schema=SCHEMA,
    )


def _fill_handles(db: sa.Connection) -> None:
    read = sa.text(
        "SELECT id, source, step, site, key, reason FROM shotrelay.problem"
        " WHERE id > :last ORDER BY id LIMIT 20000"
    )
    write = sa.text(
        "UPDATE shotrelay.problem SET handle = new.handle"
        " FROM unnest(CAST(:ids AS bigint[]), CAST(:handles AS text[])) AS new (id, handle)"
        " WHERE problem.id = new.id"
    )
    # Today's function, so that an upgraded row has the handle that the next scan gives it.
    handle_of = context.config.attributes["handle_of"]
    last = 0
    while rows := db.execute(read, {"last": last}).all():
        ids, handles = [row[0] for row in rows], [handle_of(*row[1:]) for row in rows]
        db.execute(write, {"ids": ids, "handles": handles})
        last = ids[-1]
