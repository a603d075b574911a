"""What ties the catalog to its stores."""

import sqlalchemy as sa
from sqlalchemy.orm import Mapped, mapped_column

from shotrelay.catalog.models.base import Base, Count
from shotrelay.catalog.models.core import Site


class Identity(Base):
    """One row, with the id that the catalog's stores record."""

    __tablename__ = "identity"

    id: Mapped[str] = mapped_column(primary_key=True)


class StoredSource(Base):
    """One source in one site's store."""

    __tablename__ = "stored_source"

    site: Mapped[str] = mapped_column(sa.ForeignKey(Site.name), primary_key=True)
    source: Mapped[str] = mapped_column(primary_key=True)
    sequence: Mapped[Count]
    """The highest sequence that this catalog has sent there. A store with a higher one is ahead."""
    away: Mapped[str | None]
    """Why its copies there don't count for now, according to the last check of the store."""
