"""Alembic runs this on the connection that `shotrelay.catalog.database.migrate` hands it."""

from alembic import context

from shotrelay.catalog.models import SCHEMA, Base

context.configure(
    connection=context.config.attributes["connection"],
    target_metadata=Base.metadata,
    version_table_schema=SCHEMA,
)
with context.begin_transaction():
    context.run_migrations()
