"""Problems, and their acknowledgements."""

from datetime import datetime

import sqlalchemy as sa
from sqlalchemy.dialects.postgresql import JSONB
from sqlalchemy.orm import Mapped, mapped_column

from shotrelay.catalog.models.base import Base, Id, Now, Step
from shotrelay.catalog.models.core import Plan
from shotrelay.codes import Code


class Problem(Base):
    """A problem. It lasts until the next scan (if a scan found it) or the next plan tries again."""

    __tablename__ = "problem"

    id: Mapped[Id]
    source: Mapped[str] = mapped_column(index=True)
    plan_id: Mapped[int | None] = mapped_column(sa.ForeignKey(Plan.id))
    step: Mapped[Step]
    site: Mapped[str | None]
    key: Mapped[bytes | None]
    volume: Mapped[str | None]
    code: Mapped[Code]
    reason: Mapped[str]
    blocking: Mapped[bool]
    """False for what is only skipped, such as a socket."""
    mendable: Mapped[bool]
    """A fresh volume may cure it, as after damage in a spool."""
    campaign: Mapped[str | None]
    """Set by a scan, which clears only the problems of the campaigns that it listed."""
    found_at: Mapped[Now]
    handle: Mapped[str] = mapped_column(index=True)
    """Its short name, which is the same each time and in each volume where it is found."""
    retried_at: Mapped[datetime | None]
    """When a person asked for another try, which hasn't happened yet."""
    losses: Mapped[dict[str, str] | None] = mapped_column(JSONB)
    """For `source_loss`: the campaigns that it is about, each with a digest of its accidents."""
    holder: Mapped[str | None] = mapped_column(
        server_default=sa.text("nullif(current_setting('shotrelay.holder', true), '')")
    )
    """The run that found it. Each connection names its run."""
    about: Mapped[dict[str, list[str]] | None] = mapped_column(JSONB)
    """For a question: `lines` that explain it, and its first `keys` in hex."""


class Acknowledgement(Base):
    """It copies the problem's fields, since it lasts longer than the problem's rows."""

    __tablename__ = "acknowledgement"

    handle: Mapped[str] = mapped_column(primary_key=True)
    source: Mapped[str]
    step: Mapped[Step]
    site: Mapped[str | None]
    key: Mapped[bytes | None]
    code: Mapped[Code]
    problem: Mapped[str]
    reason: Mapped[str]
    person: Mapped[str]
    made_at: Mapped[Now]
    ends_at: Mapped[datetime]
