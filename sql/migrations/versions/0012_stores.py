"""The catalog gets an id for its stores to record, and remembers what it has let go to each."""

from importlib.resources import files

import sqlalchemy as sa
from alembic import op

revision = "0012"
down_revision = "0011"

SCHEMA = "shotrelay"
TEXT = sa.Text(collation="C")


def upgrade() -> None:
    op.create_table(
        "identity",
        sa.Column("id", TEXT, nullable=False),
        sa.PrimaryKeyConstraint("id", name="identity_pk"),
        schema=SCHEMA,
    )
    op.execute("INSERT INTO shotrelay.identity VALUES (replace(gen_random_uuid()::text, '-', ''))")
    op.create_table(
        "stored_source",
        sa.Column("site", TEXT, nullable=False),
        sa.Column("source", TEXT, nullable=False),
        sa.Column("sequence", sa.BigInteger(), server_default="0", nullable=False),
        sa.Column("away", TEXT),
        sa.ForeignKeyConstraint(["site"], ["shotrelay.site.name"], name="stored_source_site_fk"),
        sa.PrimaryKeyConstraint("site", "source", name="stored_source_pk"),
        schema=SCHEMA,
    )
    op.execute(
        "INSERT INTO shotrelay.stored_source (site, source, sequence)"
        " SELECT site.name, source.name, source.sequence FROM shotrelay.site, shotrelay.source"
        " WHERE site.store_id IS NOT NULL"
    )
    op.execute("ALTER TABLE shotrelay.rule ADD proposed boolean NOT NULL DEFAULT false")
    script = (files("shotrelay.sql") / "views" / "0012.sql").read_text()
    op.get_bind().exec_driver_sql(script, execution_options={"no_parameters": True})
