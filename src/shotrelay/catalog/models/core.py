"""Sources, their revisions, and the work that brings them to sites.

`revision` and `member` grow with the archive, so they have few indexes and no foreign keys.
"""

from datetime import datetime

import sqlalchemy as sa
from sqlalchemy.orm import Mapped, mapped_column

from shotrelay.catalog.models.base import (
    Base,
    Count,
    Evidence,
    Id,
    Kind,
    Now,
    Off,
    State,
    Step,
    Work,
)
from shotrelay.codes import Code


class Source(Base):
    __tablename__ = "source"

    name: Mapped[str] = mapped_column(primary_key=True)
    layout: Mapped[str]
    sequence: Mapped[Count]
    """The sequence number of the last scan."""
    scanned_at: Mapped[datetime | None]
    renumber: Mapped[Off]
    """Some revisions may lack a shot that the layout finds in their keys."""


class Site(Base):
    __tablename__ = "site"

    name: Mapped[str] = mapped_column(primary_key=True)
    store_id: Mapped[str | None]
    spool_bytes: Mapped[Count]
    """With several nodes, the smallest spool's."""
    live_bytes: Mapped[Count]
    """The part of its spool that only live work may take."""
    ready_at: Mapped[datetime | None]
    """When its spool and store last passed their check. None after a failure."""
    paused: Mapped[Off]


class Rule(Base):
    __tablename__ = "rule"

    id: Mapped[Id]
    source: Mapped[str] = mapped_column(sa.ForeignKey(Source.name))
    sites: Mapped[list[str]]
    campaigns: Mapped[list[str] | None]
    first_shot: Mapped[int | None]
    last_shot: Mapped[int | None]
    diagnostics: Mapped[list[str] | None]
    details: Mapped[str | None]
    """The whole selection as JSON, where the columns above only enclose it."""
    priority: Mapped[int]
    configured: Mapped[bool]
    approved: Mapped[bool]
    filled: Mapped[Off]
    proposed: Mapped[Off]
    """The rule came from a store in a rebuild, so a person must approve it whatever its size."""
    made_by: Mapped[str | None]
    attended_until: Mapped[datetime | None]
    retry_at: Mapped[datetime | None]
    created_at: Mapped[Now]


class Revision(Base):
    __tablename__ = "revision"
    __table_args__ = (
        sa.Index(None, "source", "key", unique=True, postgresql_where="current"),
        sa.Index("revision_older_ix", "source", "key", postgresql_where="NOT current"),
        # The source is last, since it decides almost none of an insert's comparisons.
        sa.Index(None, "campaign", "source", postgresql_where="current"),
        sa.Index(None, "shot", "source", postgresql_where="current AND shot IS NOT NULL"),
        sa.Index(None, "source", "moved_to", postgresql_where="moved_to IS NOT NULL"),
    )

    id: Mapped[Id]
    sequence: Mapped[int]
    """When the scan found it, in microseconds, so that a new catalog also gives higher numbers."""
    size: Mapped[int]
    mtime_ns: Mapped[int]
    shot: Mapped[int | None]
    gone_at: Mapped[datetime | None]
    mode: Mapped[int] = mapped_column(sa.SmallInteger)
    """Without the bits that the folders above it or an ACL deny."""
    current: Mapped[bool] = mapped_column(server_default=sa.true())
    source: Mapped[str]
    key: Mapped[bytes]
    """Bytes, because a Linux file name need not be UTF-8."""
    kind: Mapped[Kind]
    token: Mapped[str]
    campaign: Mapped[str]
    diagnostic: Mapped[str | None]
    like_id: Mapped[int | None]
    """A revision that may have some of its bytes: its predecessor, or a twin under another key."""
    blake3: Mapped[bytes | None]
    """Its hash, if that was known before any volume had it."""
    moved_to: Mapped[bytes | None]
    """The key under which the source has these bytes now."""
    seen_at: Mapped[datetime | None]
    """When the scan began that gave it a new token, because only its ctime had changed."""


class ModeChange(Base):
    """A key whose mode has changed at the source, until its copies have the new mode."""

    __tablename__ = "mode_change"

    source: Mapped[str] = mapped_column(primary_key=True)
    key: Mapped[bytes] = mapped_column(primary_key=True)
    found_at: Mapped[Now]


class Campaign(Base):
    """A campaign. Locking its row locks its coverage."""

    __tablename__ = "campaign"

    source: Mapped[str] = mapped_column(sa.ForeignKey(Source.name), primary_key=True)
    name: Mapped[str] = mapped_column(primary_key=True)
    stale: Mapped[bool]
    """Its files or the rules changed since its coverage was counted."""


class Coverage(Base):
    __tablename__ = "coverage"

    source: Mapped[str] = mapped_column(primary_key=True)
    campaign: Mapped[str] = mapped_column(primary_key=True)
    site: Mapped[str] = mapped_column(primary_key=True)
    wanted_files: Mapped[int]
    wanted_bytes: Mapped[int]
    wanted_directories: Mapped[int]
    verified_files: Mapped[int]
    verified_bytes: Mapped[int]
    verified_directories: Mapped[int]


class Plan(Base):
    __tablename__ = "plan"

    id: Mapped[Id]
    source: Mapped[str] = mapped_column(sa.ForeignKey(Source.name))
    work: Mapped[Work]
    rule_id: Mapped[int | None]
    """For a backfill, its rule. The rule may have been dropped since."""
    request: Mapped[str | None]
    """For a move or a restore, what was asked for, as JSON."""
    priority: Mapped[int]
    approved: Mapped[Off]
    awaits: Mapped[str | None]
    """Why it needs approval, while it does."""
    asked_size: Mapped[int | None]
    """The bytes that it asked approval for, until a plan for the same work has planned them."""
    planned_again: Mapped[Off] = mapped_column("mended")
    """It has used its one extra round, for problems that a new volume may fix."""
    outdated: Mapped[Off]
    """A site or a link has gone up or down since the plan's last round."""
    finished: Mapped[Off]
    created_at: Mapped[Now]
    planned_at: Mapped[Now]


class Volume(Base):
    __tablename__ = "volume"
    __table_args__ = (sa.Index(None, "source", "campaign"),)

    id: Mapped[Id]
    name: Mapped[str] = mapped_column(unique=True)
    plan_id: Mapped[int] = mapped_column(sa.ForeignKey(Plan.id), index=True)
    source: Mapped[str]
    campaign: Mapped[str]
    sites: Mapped[list[str]]
    """Its route, from where it is packed."""
    files: Mapped[int]
    size: Mapped[int]
    image_size: Mapped[int]
    """An upper bound until it is sealed."""
    from_store: Mapped[Off]
    """It is packed from the store of its first site, and not from the source."""
    downloaded: Mapped[Off]
    """It is downloaded from S3, so it reserves twice its size in the first spool."""
    oversized: Mapped[Off]
    """It is one file that a spool has no room for, so it goes only from store to store."""
    superseded: Mapped[Off]
    """It takes its revisions even if they were replaced. A store only keeps them."""
    layout_hash: Mapped[str | None]
    """Set if it travels before it is sealed. Otherwise it travels as a finished image."""
    manifest_hash: Mapped[str | None]
    """Set when it is sealed."""
    reused_bytes: Mapped[Count]
    """What its destinations have already, so that it doesn't travel. A guess until the layout."""


class Member(Base):
    __tablename__ = "member"
    __table_args__ = (
        sa.Index("member_unproven_ix", "volume_id", postgresql_where="evidence = 'size'"),
        sa.Index("member_borrowed_ix", "volume_id", postgresql_where="lies_in IS NOT NULL"),
    )

    volume_id: Mapped[int] = mapped_column(primary_key=True)
    revision_id: Mapped[int] = mapped_column(primary_key=True, index=True)
    blake3: Mapped[bytes | None]
    evidence: Mapped[Evidence | None]
    """Set where it was adopted. A copy that only has the right size isn't verified."""
    proof: Mapped[Evidence | None]
    """The source's own checksum that the bytes matched when they were first hashed."""
    lies_in: Mapped[list[str] | None]
    """For a borrowed file, the volumes that brought its bytes to the destinations."""


class Replica(Base):
    __tablename__ = "replica"
    __table_args__ = (
        sa.UniqueConstraint("volume_id", "site"),
        sa.Index("replica_finished_at_ix", "finished_at"),
        sa.Index("replica_reserved_ix", "site", postgresql_where="reserved_bytes > 0 OR in_spool"),
    )

    id: Mapped[Id]
    volume_id: Mapped[int] = mapped_column(sa.ForeignKey(Volume.id, ondelete="CASCADE"))
    site: Mapped[str] = mapped_column(sa.ForeignKey(Site.name))
    upstream: Mapped[str | None] = mapped_column(sa.ForeignKey(Site.name))
    """None where the volume is packed."""
    node: Mapped[str] = mapped_column(server_default="")
    """The node whose spool has its reservation. Empty before that, and at a site with one node."""
    publishes: Mapped[bool]
    state: Mapped[State]
    code: Mapped[Code | None]
    reason: Mapped[str | None]
    failed_step: Mapped[Step | None]
    """The step whose last try failed because of the site or the link."""
    reserved_bytes: Mapped[Count]
    in_spool: Mapped[Off]
    """The spool may still hold some of its data."""
    passes_on: Mapped[Off]
    """The next sites can take its chunks while they are still coming."""
    receipt_behind: Mapped[Off]
    """The evidence for some of its files has changed since its receipt was written."""
    lease: Mapped[Count]
    lease_until: Mapped[datetime | None]
    holder: Mapped[str | None]
    sent_bytes: Mapped[Count]
    arrived_bytes: Mapped[Count]
    """How far its transfer has got."""
    verified_files: Mapped[Count]
    verified_bytes: Mapped[Count]
    removed_files: Mapped[Count]
    """Those that have left `verified_files` since, while others stay."""
    removed_bytes: Mapped[Count]
    admitted_at: Mapped[datetime | None]
    spooled_at: Mapped[datetime | None]
    finished_at: Mapped[datetime | None]


class Exception_(Base):
    """A revision that is in a verified replica, but isn't verified at that site."""

    __tablename__ = "exception"

    replica_id: Mapped[int] = mapped_column(sa.ForeignKey(Replica.id), primary_key=True)
    revision_id: Mapped[int] = mapped_column(primary_key=True, index=True)
    reason: Mapped[str]
    hidden: Mapped[Off]
    """It has arrived, and stays hidden until the rest of its shot is there."""
    damaged: Mapped[Off]
    """It was verified there once, so it is repaired whatever the rules and the source say."""
    kept: Mapped[Off]
    """It was good when it was moved to `superseded/`, and is audited there."""
    evicted: Mapped[Off]
    """A person has removed it."""
    at: Mapped[Now]


class EscapedPath(Base):
    """Where a store keeps a key that can't be its own path."""

    __tablename__ = "escaped_path"

    source: Mapped[str] = mapped_column(primary_key=True)
    key: Mapped[bytes] = mapped_column(primary_key=True)
    site: Mapped[str] = mapped_column(primary_key=True)
    path: Mapped[bytes]


class Timing(Base):
    """The last hundred runs of each step at each site or link, for forecasts."""

    __tablename__ = "timing"

    id: Mapped[Id]
    step: Mapped[Step]
    place: Mapped[str]
    size: Mapped[int]
    set_bps: Mapped[int | None]
    started_at: Mapped[datetime]
    ended_at: Mapped[datetime]
