"""Copies can be removed, moved, restored and embargoed, and people's actions are recorded."""

from importlib.resources import files
from typing import Any

import sqlalchemy as sa
from alembic import op
from sqlalchemy.dialects.postgresql import ARRAY

revision = "0018"
down_revision = "0017"

_SCHEMA = "shotrelay"
_TEXT = sa.Text(collation="C")
_TIME = sa.DateTime(timezone=True)
_NUMBER = sa.BigInteger()
_EGRESS = """
    INSERT INTO shotrelay.egress
    SELECT volume.source, date_trunc('month', admitted_at AT TIME ZONE 'UTC')::date,
        plan.work = 'backfill', sum(volume.size)
    FROM shotrelay.replica
    JOIN shotrelay.volume ON volume.id = replica.volume_id
    JOIN shotrelay.plan ON plan.id = volume.plan_id
    WHERE upstream IS NULL AND admitted_at IS NOT NULL AND downloaded AND NOT from_store
    GROUP BY 1, 2, 3
"""


def _required(name: str, kind: Any, *more: Any, default: Any = None) -> sa.Column[Any]:
    return sa.Column(name, kind, *more, nullable=False, server_default=default)


def _reference(table: str, to: str) -> sa.Column[Any]:
    key = sa.ForeignKey(f"{_SCHEMA}.{to}.id", name=f"{table}_{to}_id_fk")
    return _required(f"{to}_id", _NUMBER, key)


def _table(name: str, key: list[sa.Column[Any]], *columns: sa.Column[Any]) -> None:
    key = key or [_required("id", _NUMBER, sa.Identity())]
    primary = sa.PrimaryKeyConstraint(*(column.name for column in key), name=f"{name}_pk")
    op.create_table(name, *key, *columns, primary, schema=_SCHEMA)


def upgrade() -> None:
    columns: list[tuple[str, sa.Column[Any]]] = [
        ("rule", sa.Column("details", _TEXT)),
        ("dropped_rule", sa.Column("details", _TEXT)),
        ("plan", sa.Column("request", _TEXT)),
        ("volume", _required("superseded", sa.Boolean(), default=sa.false())),
        ("replica", _required("removed_files", _NUMBER, default="0")),
        ("replica", _required("removed_bytes", _NUMBER, default="0")),
        ("exception", _required("evicted", sa.Boolean(), default=sa.false())),
        ("exception", _required("at", _TIME, default=sa.func.now())),
        ("source_setting", sa.Column("egress_budget", _NUMBER)),
    ]
    for table, column in columns:
        op.add_column(table, column, schema=_SCHEMA)
    _table(
        "copy_total",
        [_required(name, _TEXT) for name in ("source", "campaign", "site")],
        *(_required(name, _NUMBER) for name in ("files", "bytes", "gone_files", "gone_bytes")),
    )
    _table(
        "removal",
        [],
        _reference("removal", "replica"),
        _required("revision_ids", ARRAY(sa.BigInteger)),
        _required("pruned", sa.Boolean()),
    )
    _table("plan_file", [_reference("plan_file", "plan"), _required("revision_id", _NUMBER)])
    _table(
        "embargo",
        [],
        _required("source", _TEXT),
        sa.Column("campaigns", ARRAY(sa.Text())),
        _required("sites", ARRAY(sa.Text())),
        *(sa.Column("group", _TEXT), sa.Column("mode", _NUMBER), sa.Column("until", _TIME)),
    )
    month = [_required("source", _TEXT), _required("month", sa.Date())]
    _table("egress", [*month, _required("can_wait", sa.Boolean())], _required("size", _NUMBER))
    _table(
        "event",
        [],
        *(_required("at", _TIME), _required("person", _TEXT), _required("action", _TEXT)),
        *(sa.Column("source", _TEXT), _required("subject", _TEXT)),
    )
    op.execute(_EGRESS)
    # So that they get their rows in copy_total.
    op.execute("UPDATE shotrelay.campaign SET stale = true")
    views = (files("shotrelay.sql") / "views" / "0018.sql").read_text()
    op.get_bind().exec_driver_sql(views, execution_options={"no_parameters": True})
