"""What a person may need to look at."""

import sqlalchemy as sa
from sqlalchemy.orm import Mapped, mapped_column

from shotrelay.catalog.models.base import Base, Id, Now, Step
from shotrelay.catalog.models.core import Plan


class Problem(Base):
    """It stands until the next scan (if a scan found it) or the next plan tries again."""

    __tablename__ = "problem"

    id: Mapped[Id]
    source: Mapped[str] = mapped_column(index=True)
    plan_id: Mapped[int | None] = mapped_column(sa.ForeignKey(Plan.id))
    step: Mapped[Step]
    site: Mapped[str | None]
    key: Mapped[bytes | None]
    volume: Mapped[str | None]
    reason: Mapped[str]
    blocking: Mapped[bool]
    """False for what is only skipped, such as a socket."""
    mendable: Mapped[bool]
    """A fresh volume may cure it, as after damage in a spool."""
    campaign: Mapped[str | None]
    """Set by a scan, which answers only for the campaigns that it listed."""
    found_at: Mapped[Now]
