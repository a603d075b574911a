"""What the dashboard and the metrics read."""

from typing import Any

import sqlalchemy as sa
from alembic import op
from sqlalchemy.dialects.postgresql import JSONB

revision = "0005"
down_revision = "0004"

SCHEMA = "shotrelay"
TEXT = sa.Text(collation="C")
TIME = sa.DateTime(timezone=True)
NUMBER = sa.BigInteger()

Columns = dict[str, Any]


def _create(name: str, key: Columns, required: Columns, optional: Columns | None = None) -> None:
    op.create_table(
        name,
        *(
            sa.Column(column, kind, nullable=False, autoincrement=False)
            for column, kind in (key | required).items()
        ),
        *(sa.Column(column, kind) for column, kind in (optional or {}).items()),
        sa.PrimaryKeyConstraint(*key, name=f"{name}_pk"),
        schema=SCHEMA,
    )


def upgrade() -> None:
    _create(
        "source_setting",
        {"name": TEXT},
        dict.fromkeys(("url", "origin", "schedule", "timezone"), TEXT)
        | {"live": sa.Boolean(), "scheduled_at": TIME},
        {"deadline": sa.Interval()},
    )
    op.alter_column("source_setting", "scheduled_at", server_default=sa.func.now(), schema=SCHEMA)
    _create("site_setting", {"name": TEXT}, {"spool": TEXT, "store_format": TEXT}, {"store": TEXT})
    link = {"sender": TEXT, "receiver": TEXT}
    _create(
        "link_setting",
        link,
        {"engine": TEXT, "rate_bps": NUMBER, "timetable": JSONB()},
        {"timezone": TEXT},
    )
    _create(
        "site_space",
        {"site": TEXT},
        {},
        {"spool_free": NUMBER, "store_free": NUMBER, "measured_at": TIME, "fault": TEXT},
    )
    _create(
        "link_sample",
        link | {"seconds": NUMBER, "started_at": TIME},
        {"size": NUMBER, "set_bps": NUMBER, "busy_from": sa.Double(), "busy_to": sa.Double()},
        {"bottleneck": TEXT},
    )
    _create("plan_run", {"plan_id": NUMBER}, {"holder": TEXT})
    op.create_foreign_key(
        *("plan_run_plan_id_fk", "plan_run", "plan", ["plan_id"], ["id"]),
        ondelete="CASCADE",
        source_schema=SCHEMA,
        referent_schema=SCHEMA,
    )
    _create("notice", {"topic": TEXT}, {"sent_at": TIME, "held_back": NUMBER})

    def within_campaign(**key: Any) -> Columns:
        return {"source": TEXT, "campaign": TEXT, **key, "site": TEXT}

    def sums(*kinds: str) -> Columns:
        return {f"{kind}_{unit}": NUMBER for kind in kinds for unit in ("files", "bytes")}

    _create(
        "diagnostic_total",
        within_campaign(diagnostic=TEXT),
        sums("wanted", "verified", "kept"),
        {"first_shot": NUMBER, "last_shot": NUMBER},
    )
    _create("shot_total", within_campaign(shot=NUMBER), sums("wanted", "verified", "kept"))
    _create("rule_coverage", within_campaign(rule_id=NUMBER), sums("wanted", "verified"))
    _create("backlog", within_campaign(rule_id=NUMBER, sequence=NUMBER), {"files": NUMBER})
    op.create_index(
        *("revision_shotless_ix", "revision", ["source", "campaign"]),
        schema=SCHEMA,
        postgresql_where="current AND shot IS NULL",
    )
    # The next count fills the subtotals.
    op.execute(f"UPDATE {SCHEMA}.campaign SET stale = true")
