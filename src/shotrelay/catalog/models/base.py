"""The types that the tables share."""

import enum
from datetime import datetime
from typing import Annotated, Any, ClassVar

import sqlalchemy as sa
from sqlalchemy.dialects.postgresql import ARRAY
from sqlalchemy.orm import DeclarativeBase, mapped_column

from shotrelay.codes import Code

SCHEMA = "shotrelay"


class State(enum.StrEnum):
    PLANNED = enum.auto()
    ADMITTED = enum.auto()
    SPOOLED = enum.auto()
    VERIFIED = enum.auto()
    FAILED = enum.auto()
    CANCELLED = enum.auto()
    EVICTED = enum.auto()
    """It was verified, and a person has removed all its files."""
    RESTORED = enum.auto()
    """Its files went back into the source."""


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
    AUDIT = enum.auto()


class Work(enum.StrEnum):
    """Why a plan was made. The properties say how the kinds of work differ."""

    SYNC = enum.auto()
    BACKFILL = enum.auto()
    ADOPTION = enum.auto()
    LIVE = enum.auto()
    REPAIR = enum.auto()
    MOVE = enum.auto()
    RESTORE = enum.auto()

    @property
    def is_urgent(self) -> bool:
        """It goes first, has its own DAGs and spool space, and skips all that can wait."""
        return self == Work.LIVE

    @property
    def is_by_shot(self) -> bool:
        """Each plan delivers only the shots that it claimed from the live watcher."""
        return self == Work.LIVE

    @property
    def is_partial(self) -> bool:
        """It is about certain files, and not about all that the rules want."""
        return self in (Work.LIVE, Work.REPAIR, Work.MOVE, Work.RESTORE)

    @property
    def can_wait(self) -> bool:
        """It leaves the end of an egress budget to other work."""
        return self in (Work.BACKFILL, Work.MOVE)

    @property
    def repairs(self) -> bool:
        """It also replaces damaged copies, even those that no rule wants."""
        return self in (Work.SYNC, Work.REPAIR)


class Evidence(enum.StrEnum):
    """How a copy was matched with the source's file."""

    BLAKE3 = enum.auto()
    MD5 = enum.auto()
    ETAG = enum.auto()
    """The ETag of a multipart upload."""
    CRC32 = enum.auto()
    CRC32C = enum.auto()
    CRC64NVME = enum.auto()
    SHA1 = enum.auto()
    SHA256 = enum.auto()
    SIZE = enum.auto()


def as_text(kind: type[enum.StrEnum], length: int = 16) -> sa.Enum:
    return sa.Enum(kind, native_enum=False, length=length, values_callable=lambda _: list(kind))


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
        State: as_text(State),
        Kind: as_text(Kind),
        Step: as_text(Step),
        Work: as_text(Work),
        Code: as_text(Code, 32),
        Evidence: as_text(Evidence),
    }
