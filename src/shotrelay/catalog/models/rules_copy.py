"""Tables that keep the stores' copies of the rules up to date."""

from datetime import datetime

import sqlalchemy as sa
from sqlalchemy.orm import Mapped, mapped_column

from shotrelay.catalog.models.base import Base, Id
from shotrelay.catalog.models.core import Site


class DroppedRule(Base):
    """A dropped rule. It overrides the same rule in a store that missed the drop."""

    __tablename__ = "dropped_rule"

    id: Mapped[Id]
    source: Mapped[str]
    sites: Mapped[list[str]]
    campaigns: Mapped[list[str] | None]
    first_shot: Mapped[int | None]
    last_shot: Mapped[int | None]
    diagnostics: Mapped[list[str] | None]
    details: Mapped[str | None]
    priority: Mapped[int]
    dropped_at: Mapped[datetime]


class RulesCopy(Base):
    """The last try at writing a store's copy."""

    __tablename__ = "rules_copy"

    site: Mapped[str] = mapped_column(sa.ForeignKey(Site.name), primary_key=True)
    digest: Mapped[str]
    """The digest of the content that the catalog tried to write."""
    written: Mapped[bool]
    tried_at: Mapped[datetime]
