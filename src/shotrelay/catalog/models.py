"""The catalog's tables. sql/migrations must build exactly these.

`revision` and `member` grow with the archive, so they have few indexes and no foreign keys.
"""

import enum
from datetime import datetime
from typing import Annotated, Any, ClassVar

import sqlalchemy as sa
from sqlalchemy.dialects.postgresql import ARRAY
from sqlalchemy.orm import DeclarativeBase, Mapped, mapped_column

SCHEMA = "shotrelay"


class State(enum.StrEnum):
    PLANNED = enum.auto()
    ADMITTED = enum.auto()
    SPOOLED = enum.auto()
    VERIFIED = enum.auto()
    FAILED = enum.auto()
    CANCELLED = enum.auto()


class Kind(enum.StrEnum):
    FILE = enum.auto()
    SYMLINK = enum.auto()
    DIRECTORY = enum.auto()
    """An empty directory or a folder marker. It is replicated, but isn't counted as a file."""


class Step(enum.StrEnum):
    SCAN = enum.auto()
    PLAN = enum.auto()
    STAGE = enum.auto()
    PACK = enum.auto()
    TRANSFER = enum.auto()
    PUBLISH = enum.auto()


class Work(enum.StrEnum):
    SYNC = enum.auto()
    BACKFILL = enum.auto()
    ADOPTION = enum.auto()


class Evidence(enum.StrEnum):
    """What an adopted copy was found to share with the source's file."""

    BLAKE3 = enum.auto()
    MD5 = enum.auto()
    ETAG = enum.auto()
    SIZE = enum.auto()


def _as_text(kind: type[enum.StrEnum]) -> sa.Enum:
    return sa.Enum(kind, native_enum=False, length=16, values_callable=lambda _: list(kind))


Id = Annotated[int, mapped_column(sa.Identity(), primary_key=True)]
Count = Annotated[int, mapped_column(server_default="0")]
Off = Annotated[bool, mapped_column(server_default=sa.false())]
Now = Annotated[datetime, mapped_column(server_default=sa.func.now())]


class Base(DeclarativeBase):
    metadata = sa.MetaData(
        schema=SCHEMA,
        naming_convention={
            "pk": "%(table_name)s_pk",
            "fk": "%(table_name)s_%(column_0_name)s_fk",
            "uq": "%(table_name)s_%(column_0_N_name)s_uq",
            "ix": "%(table_name)s_%(column_0_N_name)s_ix",
        },
    )
    type_annotation_map: ClassVar[dict[Any, Any]] = {
        int: sa.BigInteger,
        str: sa.Text(collation="C"),
        list[str]: ARRAY(sa.Text),
        datetime: sa.DateTime(timezone=True),
        State: _as_text(State),
        Kind: _as_text(Kind),
        Step: _as_text(Step),
        Work: _as_text(Work),
        Evidence: _as_text(Evidence),
    }


class Source(Base):
    __tablename__ = "source"

    name: Mapped[str] = mapped_column(primary_key=True)
    layout: Mapped[str]
    sequence: Mapped[Count]
    """That of the last scan."""
    scanned_at: Mapped[datetime | None]


class Site(Base):
    __tablename__ = "site"

    name: Mapped[str] = mapped_column(primary_key=True)
    store_id: Mapped[str | None]
    spool_bytes: Mapped[Count]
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
    priority: Mapped[int]
    configured: Mapped[bool]
    approved: Mapped[bool]
    filled: Mapped[Off]
    attended_until: Mapped[datetime | None]
    retry_at: Mapped[datetime | None]
    created_at: Mapped[Now]


class Revision(Base):
    __tablename__ = "revision"
    __table_args__ = (
        sa.Index(None, "source", "key", unique=True, postgresql_where="current"),
        sa.Index(None, "source", "campaign", postgresql_where="current"),
        sa.Index(None, "source", "shot", postgresql_where="current AND shot IS NOT NULL"),
    )

    id: Mapped[Id]
    sequence: Mapped[int]
    """When the scan found it, in microseconds, so that it also rises from catalog to catalog."""
    size: Mapped[int]
    mtime_ns: Mapped[int]
    shot: Mapped[int | None]
    gone_at: Mapped[datetime | None]
    mode: Mapped[int] = mapped_column(sa.SmallInteger)
    current: Mapped[bool] = mapped_column(server_default=sa.true())
    source: Mapped[str]
    key: Mapped[bytes]
    """Bytes, because a Linux file name need not be UTF-8."""
    kind: Mapped[Kind]
    token: Mapped[str]
    campaign: Mapped[str]
    diagnostic: Mapped[str | None]


class Campaign(Base):
    """Its row is the lock on its coverage."""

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
    """A backfill's, which may since have been dropped."""
    priority: Mapped[int]
    approved: Mapped[Off]
    awaits: Mapped[str | None]
    """Why it needs approval, while it does."""
    mended: Mapped[Off]
    """It has had its one more round for what a fresh volume may cure."""
    outdated: Mapped[Off]
    """A site or a link has come or gone since its last round."""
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
    """It is packed from S3, and so needs its room twice."""
    manifest_hash: Mapped[str | None]
    """Set when it is sealed."""


class Member(Base):
    __tablename__ = "member"

    volume_id: Mapped[int] = mapped_column(primary_key=True)
    revision_id: Mapped[int] = mapped_column(primary_key=True, index=True)
    blake3: Mapped[bytes | None]
    evidence: Mapped[Evidence | None]
    """Set where it was adopted."""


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
    publishes: Mapped[bool]
    state: Mapped[State]
    reason: Mapped[str | None]
    failed_step: Mapped[Step | None]
    """The step whose last try failed through a fault of the site or the link."""
    reserved_bytes: Mapped[Count]
    in_spool: Mapped[Off]
    """The spool may hold something of it."""
    lease: Mapped[Count]
    lease_until: Mapped[datetime | None]
    holder: Mapped[str | None]
    sent_bytes: Mapped[Count]
    verified_files: Mapped[Count]
    verified_bytes: Mapped[Count]
    admitted_at: Mapped[datetime | None]
    spooled_at: Mapped[datetime | None]
    finished_at: Mapped[datetime | None]


class Exception_(Base):
    """A revision that a verified replica doesn't give its site."""

    __tablename__ = "exception"

    replica_id: Mapped[int] = mapped_column(sa.ForeignKey(Replica.id), primary_key=True)
    revision_id: Mapped[int] = mapped_column(primary_key=True)
    reason: Mapped[str]


class EscapedPath(Base):
    """Where a store keeps a key that can't be its own path."""

    __tablename__ = "escaped_path"

    source: Mapped[str] = mapped_column(primary_key=True)
    key: Mapped[bytes] = mapped_column(primary_key=True)
    site: Mapped[str] = mapped_column(primary_key=True)
    path: Mapped[bytes]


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
