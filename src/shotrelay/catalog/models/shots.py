"""Shots that are delivered whole, or only once they are complete."""

from datetime import datetime

import sqlalchemy as sa
from sqlalchemy.orm import Mapped, mapped_column

from shotrelay.catalog.models.base import (
    Base,
    Id,
    Off,
)
from shotrelay.catalog.models.core import Site, Source


class Shot(Base):
    """There are rows only where the layout has shot folders, or the source waits for shots."""

    __tablename__ = "shot"
    __table_args__ = (
        sa.UniqueConstraint("source", "name"),
        sa.Index(None, "source", "completed_at"),
        sa.Index("shot_live_ix", "source", postgresql_where="live"),
        sa.Index("shot_waiting_ix", "source", postgresql_where="waiting IS NOT NULL"),
    )

    id: Mapped[Id]
    source: Mapped[str] = mapped_column(sa.ForeignKey(Source.name))
    name: Mapped[bytes]
    """Its folder, which ends in `/`. Where the layout has none, its number in digits."""
    campaign: Mapped[str]
    number: Mapped[int | None]
    waiting: Mapped[str | None]
    """Why what the last scan saw of it isn't in the catalog yet."""
    oversized: Mapped[Off]
    """It waits because it has more files than can appear at once."""
    digest: Mapped[int | None]
    """Of what waits."""
    changed_at: Mapped[datetime]
    sequence: Mapped[int | None]
    """That of the scan which last found it complete and changed."""
    found_at: Mapped[datetime | None]
    """When that scan was. What has gone from the source since is still part of it."""
    completed_at: Mapped[datetime | None]
    due_at: Mapped[datetime | None]
    """Its deadline, unless it was long complete when it was found."""
    live: Mapped[Off]
    """It is for a live plan to deliver, until one has."""
    plan_id: Mapped[int | None] = mapped_column(index=True)
    """The last live plan that took it up."""


class ShotCopy(Base):
    """The newest version of a shot that a site has whole."""

    __tablename__ = "shot_copy"

    shot_id: Mapped[int] = mapped_column(sa.ForeignKey(Shot.id), primary_key=True)
    site: Mapped[str] = mapped_column(sa.ForeignKey(Site.name), primary_key=True)
    sequence: Mapped[int]
    """It is up to date if this is its shot's."""
    completed_at: Mapped[datetime]
    verified_at: Mapped[datetime]
    """The delay runs from `completed_at` to this."""
