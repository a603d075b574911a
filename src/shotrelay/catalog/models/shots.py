"""Shots that are delivered as a unit, or only once they are complete."""

from datetime import datetime

import sqlalchemy as sa
from sqlalchemy.orm import Mapped, mapped_column

from shotrelay.catalog.models.base import Base, Id, Now, Off
from shotrelay.catalog.models.core import Site, Source


class Shot(Base):
    """A shot. It has a row only if the layout has shot folders, or the source waits for shots."""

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
    """Why the shot's latest changes aren't in the catalog yet."""
    oversized: Mapped[Off]
    """It waits because it has more files than can appear at once."""
    digest: Mapped[int | None]
    """A digest of the changes that wait."""
    changed_at: Mapped[datetime]
    sequence: Mapped[int | None]
    """The sequence of the last scan that found it changed and complete."""
    found_at: Mapped[datetime | None]
    """When that scan ran. Files that left the source after it still belong to the shot."""
    completed_at: Mapped[datetime | None]
    due_at: Mapped[datetime | None]
    """Its deadline. None if it had long been complete when it was found."""
    live: Mapped[Off]
    """It waits for a live plan to deliver it."""
    plan_id: Mapped[int | None] = mapped_column(index=True)
    """The last live plan that included it."""


class ShotCopy(Base):
    """The newest version of a shot that is complete at a site."""

    __tablename__ = "shot_copy"

    shot_id: Mapped[int] = mapped_column(sa.ForeignKey(Shot.id), primary_key=True)
    site: Mapped[str] = mapped_column(sa.ForeignKey(Site.name), primary_key=True)
    sequence: Mapped[int]
    """The copy is up to date if this equals the shot's sequence."""
    completed_at: Mapped[datetime]
    verified_at: Mapped[datetime]
    """The delay runs from `completed_at` to this."""


class Draft(Base):
    """A file of a live shot that isn't complete, as the last scan saw it."""

    __tablename__ = "draft"

    source: Mapped[str] = mapped_column(primary_key=True)
    key: Mapped[bytes] = mapped_column(primary_key=True)
    shot: Mapped[bytes]
    """The shot's name."""
    size: Mapped[int]
    token: Mapped[str]
    changed_at: Mapped[Now]
    taken: Mapped[Off]
    """The shot's delivery has begun, so no further round sends it."""


class DraftCopy(Base):
    """How much of a draft a site has. The row lasts until the site has removed it."""

    __tablename__ = "draft_copy"

    source: Mapped[str] = mapped_column(primary_key=True)
    key: Mapped[bytes] = mapped_column(primary_key=True)
    site: Mapped[str] = mapped_column(primary_key=True)
    shot: Mapped[bytes]
    size: Mapped[int]
    token: Mapped[str | None]
    """Set if the site has all that the file had under this token."""
    in_spool: Mapped[bool]


class Restless(Base):
    """A file outside any shot that no full scan has found settled since then."""

    __tablename__ = "restless"

    source: Mapped[str] = mapped_column(primary_key=True)
    key: Mapped[bytes] = mapped_column(primary_key=True)
    since: Mapped[Now]
