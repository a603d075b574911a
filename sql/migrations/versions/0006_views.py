"""Views for people who write SQL."""

from importlib.resources import files

from alembic import op

revision = "0006"
down_revision = "0005"


def upgrade() -> None:
    script = (files("shotrelay.sql") / "views" / "0006.sql").read_text()
    op.get_bind().exec_driver_sql(script, execution_options={"no_parameters": True})
