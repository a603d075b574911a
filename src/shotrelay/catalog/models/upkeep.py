"""What a data manager has ordered or limited: removals, restores, embargoes and egress."""

from datetime import date, datetime

import sqlalchemy as sa
from sqlalchemy.dialects.postgresql import ARRAY
from sqlalchemy.orm import Mapped, mapped_column

from shotrelay.catalog.models.base import Base, Id
from shotrelay.catalog.models.core import Plan, Replica


class Removal(Base):
    """Copies that no longer count, and that their store has yet to delete."""

    __tablename__ = "removal"

    id: Mapped[Id]
    replica_id: Mapped[int] = mapped_column(sa.ForeignKey(Replica.id))
    revision_ids: Mapped[list[int]] = mapped_column(ARRAY(sa.BigInteger))
    pruned: Mapped[bool]
    """Only these revisions go, and not their keys."""


class PlanFile(Base):
    """A revision that a restore has yet to bring back."""

    __tablename__ = "plan_file"

    plan_id: Mapped[int] = mapped_column(sa.ForeignKey(Plan.id), primary_key=True)
    revision_id: Mapped[int] = mapped_column(primary_key=True)


class Embargo(Base):
    """One of the configuration's embargoes, for as long as it is in force."""

    __tablename__ = "embargo"

    id: Mapped[Id]
    source: Mapped[str]
    campaigns: Mapped[list[str] | None]
    sites: Mapped[list[str]]
    group: Mapped[str | None]
    mode: Mapped[int | None]
    until: Mapped[datetime | None]


class Egress(Base):
    """What was downloaded from a source in one month, by UTC."""

    __tablename__ = "egress"

    source: Mapped[str] = mapped_column(primary_key=True)
    month: Mapped[date] = mapped_column(primary_key=True)
    can_wait: Mapped[bool] = mapped_column(primary_key=True)
    """It was for backfills and moves."""
    size: Mapped[int]


class Event(Base):
    """Something that a person did."""

    __tablename__ = "event"

    id: Mapped[Id]
    at: Mapped[datetime]
    person: Mapped[str]
    action: Mapped[str]
    source: Mapped[str | None]
    subject: Mapped[str]
