"""Tables for the sites that have several nodes."""

from datetime import datetime

from sqlalchemy.orm import Mapped, mapped_column

from shotrelay.catalog.models.base import Base, Count


class Node(Base):
    """One of a site's nodes. A site with only one node has no row."""

    __tablename__ = "node"

    site: Mapped[str] = mapped_column(primary_key=True)
    name: Mapped[str] = mapped_column(primary_key=True)
    """Its `ssh` or `ssh_conn_id`."""
    spool_bytes: Mapped[Count]
    """0 until the node first passes its check."""
    fault: Mapped[str | None]
    """Why it gets no work."""
    checked_at: Mapped[datetime | None]
    barred_at: Mapped[datetime | None]
    """When its work failed although it had passed its check, so that checking again is no use."""


class StoreLock(Base):
    """Who may write into a store on S3 that several nodes share."""

    __tablename__ = "turn"

    site: Mapped[str] = mapped_column(primary_key=True)
    subject: Mapped[str] = mapped_column(primary_key=True)
    holder: Mapped[str]
    until: Mapped[datetime]


class Share(Base):
    """A running transfer's part in its link's rate."""

    __tablename__ = "share"

    link: Mapped[str] = mapped_column(primary_key=True)
    volume: Mapped[str] = mapped_column(primary_key=True)
    pair: Mapped[str]
    """The two nodes. All transfers of a pair have the same values in the next three columns."""
    turn: Mapped[int]
    """The serial number of `given_bps`. The engine ignores a lower one."""
    given_bps: Mapped[int]
    held_bps: Mapped[int]
    """The most that the engine may be sending. A lower rate counts once the engine has it."""
    priority: Mapped[int]
    most_bps: Mapped[int | None]
    """What the pair can really send, if that is less than it was given."""
    until: Mapped[datetime]
