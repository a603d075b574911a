"""What the dashboard and the metrics show of the deployment and its links."""

from datetime import datetime, timedelta
from typing import Any

import sqlalchemy as sa
from sqlalchemy.dialects.postgresql import JSONB
from sqlalchemy.orm import Mapped, mapped_column

from shotrelay.catalog.models.base import Base, Now
from shotrelay.catalog.models.core import Plan, Revision

sa.Index(
    "revision_shotless_ix",
    *(Revision.source, Revision.campaign),
    postgresql_where="current AND shot IS NULL",
)

_NAME = """split_part(encode(key, 'escape') COLLATE "C", '/', -1)"""
NAME_LENGTH = 100
NAME = f"left({_NAME}, {NAME_LENGTH})"
"""The start of a revision's file name, with other bytes than ASCII escaped."""
FOUND_BY_NAME = f"current AND (shot IS NULL OR strpos({_NAME}, shot::text) = 0)"
"""A name that has its shot's number is found by that number, which spares LHD's files an index."""
sa.Index("revision_name_ix", Revision.source, sa.text(NAME), postgresql_where=FOUND_BY_NAME)


class SourceSetting(Base):
    """The three `_setting` tables are a copy of the current configuration."""

    __tablename__ = "source_setting"

    name: Mapped[str] = mapped_column(primary_key=True)
    url: Mapped[str]
    origin: Mapped[str]
    schedule: Mapped[str]
    timezone: Mapped[str]
    live: Mapped[bool]
    deadline: Mapped[timedelta | None]
    egress_budget: Mapped[int | None]
    scheduled_at: Mapped[Now]
    """When it got its schedule. No run was due before that."""


class SiteSetting(Base):
    __tablename__ = "site_setting"

    name: Mapped[str] = mapped_column(primary_key=True)
    spool: Mapped[str]
    store: Mapped[str | None]
    store_format: Mapped[str]


class LinkSetting(Base):
    __tablename__ = "link_setting"

    sender: Mapped[str] = mapped_column(primary_key=True)
    receiver: Mapped[str] = mapped_column(primary_key=True)
    engine: Mapped[str]
    rate_bps: Mapped[int]
    timetable: Mapped[list[dict[str, Any]]] = mapped_column(JSONB)
    timezone: Mapped[str | None]


class SiteSpace(Base):
    """The result of the last check of a site."""

    __tablename__ = "site_space"

    site: Mapped[str] = mapped_column(primary_key=True)
    spool_free: Mapped[int | None]
    store_free: Mapped[int | None]
    measured_at: Mapped[datetime | None]
    fault: Mapped[str | None]


class LinkSample(Base):
    """What all transfers together sent over one link in one interval."""

    __tablename__ = "link_sample"

    sender: Mapped[str] = mapped_column(primary_key=True)
    receiver: Mapped[str] = mapped_column(primary_key=True)
    seconds: Mapped[int] = mapped_column(primary_key=True)
    started_at: Mapped[datetime] = mapped_column(primary_key=True)
    size: Mapped[int]
    set_bps: Mapped[int]
    busy_from: Mapped[float] = mapped_column(sa.Double)
    busy_to: Mapped[float] = mapped_column(sa.Double)
    """Seconds into the interval. In a merged sample, only the difference has a meaning."""
    bottleneck: Mapped[str | None]


class PlanRun(Base):
    __tablename__ = "plan_run"

    plan_id: Mapped[int] = mapped_column(
        sa.ForeignKey(Plan.id, ondelete="CASCADE"), primary_key=True
    )
    holder: Mapped[str]
    """Who made the plan. In Airflow, `<DAG id>/<run id>`."""


class RunNote(Base):
    """What a run in Airflow has to say, so that nobody needs to read its log."""

    __tablename__ = "run_note"

    holder: Mapped[str] = mapped_column(primary_key=True)
    at: Mapped[Now]
    lines: Mapped[list[str] | None]
    files: Mapped[int | None]
    """How many files a preview has shown."""
    error: Mapped[str | None]


class _OfCampaign(Base):
    __abstract__ = True

    source: Mapped[str] = mapped_column(primary_key=True, sort_order=-1)
    campaign: Mapped[str] = mapped_column(primary_key=True, sort_order=-1)
    site: Mapped[str] = mapped_column(primary_key=True, sort_order=1)


class _Sums(_OfCampaign):
    __abstract__ = True

    wanted_files: Mapped[int]
    wanted_bytes: Mapped[int]
    verified_files: Mapped[int]
    verified_bytes: Mapped[int]


class _Subtotal(_Sums):
    """In the row whose site is empty, the wanted counts are everything that the source has."""

    __abstract__ = True

    kept_files: Mapped[int]
    """Verified at the site, though no rule wants them there."""
    kept_bytes: Mapped[int]


class DiagnosticTotal(_Subtotal):
    __tablename__ = "diagnostic_total"

    diagnostic: Mapped[str] = mapped_column(primary_key=True)
    """Empty for the files that have none."""
    first_shot: Mapped[int | None]
    last_shot: Mapped[int | None]


class ShotTotal(_Subtotal):
    __tablename__ = "shot_total"

    shot: Mapped[int] = mapped_column(primary_key=True)
    """-1 for the files that have none."""


class CopyTotal(_OfCampaign):
    """The files that exactly these stores have. `site` lists them in order, with commas."""

    __tablename__ = "copy_total"

    files: Mapped[int]
    bytes: Mapped[int]
    gone_files: Mapped[int]
    """Those that the source has lost. The two sums above leave them out."""
    gone_bytes: Mapped[int]


class RuleCoverage(_Sums):
    __tablename__ = "rule_coverage"

    rule_id: Mapped[int] = mapped_column(primary_key=True)


class Backlog(_OfCampaign):
    """How many files of one scan a rule still needs at a site."""

    __tablename__ = "backlog"

    rule_id: Mapped[int] = mapped_column(primary_key=True)
    sequence: Mapped[int] = mapped_column(primary_key=True)
    files: Mapped[int]


class Notification(Base):
    """When one kind of failure was last reported, and how many messages were skipped since."""

    __tablename__ = "notice"

    topic: Mapped[str] = mapped_column(primary_key=True)
    sent_at: Mapped[datetime]
    held_back: Mapped[int]
