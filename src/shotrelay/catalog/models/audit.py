"""What audits have read, and what they found."""

import enum
from datetime import datetime

import sqlalchemy as sa
from sqlalchemy.orm import Mapped, mapped_column

from shotrelay.catalog.models.base import Base, Count, Id, Now, Off, as_text
from shotrelay.catalog.models.core import Replica, Site
from shotrelay.codes import Code


class Flaw(enum.StrEnum):
    MISSING = enum.auto()
    CORRUPT = enum.auto()
    UNKNOWN = enum.auto()
    RECEIPT = enum.auto()
    """A volume's receipt or a shot's record is missing or damaged."""
    UNREADABLE = enum.auto()
    """The store refuses to read it. Its bytes may still be right."""
    SUPERSEDED = enum.auto()
    """A revision that was verified and then replaced is missing or corrupt."""
    TOO_OPEN = enum.auto()


DAMAGE = (Flaw.MISSING, Flaw.CORRUPT)
"""The flaws that stop a copy from counting as verified."""


class Audit(Base):
    """One audit of one site's store. A retry continues it."""

    __tablename__ = "audit"

    id: Mapped[Id]
    site: Mapped[str] = mapped_column(sa.ForeignKey(Site.name), index=True)
    holder: Mapped[str]
    full: Mapped[bool]
    started_at: Mapped[Now]
    finished_at: Mapped[datetime | None]
    """Set when its findings were recorded."""
    awaits: Mapped[str | None]
    """Why it waits for approval, while it does."""
    error: Mapped[str | None]
    """Why its last try failed."""
    held_files: Mapped[Count]
    held_bytes: Mapped[Count]
    read_files: Mapped[Count]
    read_bytes: Mapped[Count]
    missing: Mapped[Count]
    corrupt: Mapped[Count]
    unknown: Mapped[Count]
    receipts: Mapped[Count]
    too_open: Mapped[Count]
    unreadable: Mapped[Count]
    superseded: Mapped[Count]
    repaired: Mapped[Count]
    """How many of the missing and corrupt files have been repaired since."""


class Finding(Base):
    """One thing that an audit found. The next audit keeps it only if it is repaired damage."""

    __tablename__ = "finding"
    __table_args__ = (
        sa.UniqueConstraint("audit_id", "revision_id", "replica_id"),
        # A path may be too long for a B-tree.
        sa.Index(None, "name", postgresql_using="hash"),
        sa.Index("finding_repaired_ix", "audit_id", "id", postgresql_where="mended"),
    )

    id: Mapped[Id]
    audit_id: Mapped[int] = mapped_column(sa.ForeignKey(Audit.id, ondelete="CASCADE"))
    source: Mapped[str | None]
    """None for a path outside every source's folder."""
    flaw: Mapped[Flaw] = mapped_column(as_text(Flaw))
    name: Mapped[bytes]
    """A key. For an unknown file, a receipt or a path that is too open: its path in the store."""
    reason: Mapped[str]
    code: Mapped[Code | None]
    """Why it is unreadable, or that only the source's checksum shows it to be corrupt."""
    replica_id: Mapped[int | None]
    revision_id: Mapped[int | None]
    blake3: Mapped[bytes | None]
    """The hash of the bytes that were found instead."""
    intact: Mapped[Off]
    """Its own bytes are right, but the image around them isn't."""
    absent: Mapped[Off]
    """It is about a receipt that is not there at all."""
    repaired: Mapped[Off] = mapped_column("mended")


class Reading(Base):
    """When an audit last read a replica. With no row, it was last read when it was published."""

    __tablename__ = "reading"

    replica_id: Mapped[int] = mapped_column(
        sa.ForeignKey(Replica.id, ondelete="CASCADE"), primary_key=True
    )
    read_at: Mapped[datetime]
