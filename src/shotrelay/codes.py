"""The kinds of problem, for programs to go by. docs/reference/problems.md lists them."""

import enum
from typing import NamedTuple


class Code(enum.StrEnum):
    # shotrelay itself
    FAILED = enum.auto()
    CANCELLED = enum.auto()
    FENCED = enum.auto()
    BAD_REQUEST = enum.auto()
    NOT_UNDERSTOOD = enum.auto()
    BUG = enum.auto()
    CONFIGURATION = enum.auto()
    CATALOG = enum.auto()
    TOO_LARGE = enum.auto()
    LATER_FORMAT = enum.auto()

    # A node
    SSH_UNREACHABLE = enum.auto()
    SSH_REFUSED = enum.auto()
    HOST_KEY = enum.auto()
    AGENT_LOST = enum.auto()
    AGENT_UNUSABLE = enum.auto()
    PROGRAM_MISSING = enum.auto()
    NODE_DOWN = enum.auto()
    DENIED = enum.auto()
    READ_ONLY = enum.auto()
    DISK_FULL = enum.auto()
    IO_ERROR = enum.auto()
    UNMOUNTED = enum.auto()

    # S3
    S3_DENIED = enum.auto()
    S3_REFUSED = enum.auto()
    S3_UNAVAILABLE = enum.auto()
    ARCHIVED = enum.auto()

    # A source
    SOURCE_MISSING = enum.auto()
    SOURCE_EMPTY = enum.auto()
    SOURCE_LOSS = enum.auto()
    SOURCE_DAMAGED = enum.auto()
    HELD = enum.auto()
    LINK_OUTSIDE = enum.auto()
    CHANGED = enum.auto()
    GONE = enum.auto()
    UNREADABLE = enum.auto()
    CHECKSUM = enum.auto()
    SKIPPED = enum.auto()
    NO_SHOTS = enum.auto()
    WATCHER_FAILED = enum.auto()

    # A plan
    APPROVAL = enum.auto()
    PAUSED = enum.auto()
    NO_ROUTE = enum.auto()
    NO_GOOD_COPY = enum.auto()
    RULE_DROPPED = enum.auto()
    EMBARGO = enum.auto()
    WITHHELD = enum.auto()
    EGRESS_BUDGET = enum.auto()
    SPOOL_LEFT = enum.auto()

    # A spool or a link
    SPOOL_DAMAGED = enum.auto()
    CANNOT_LISTEN = enum.auto()
    ENGINE_FAILED = enum.auto()
    ENGINE_OCCUPIED = enum.auto()
    LINK_DOWN = enum.auto()
    STOPPED = enum.auto()

    # A store
    STORE_MISSING = enum.auto()
    STORE_REPLACED = enum.auto()
    WRONG_STORE = enum.auto()
    WRONG_GROUP = enum.auto()
    OTHER_CATALOG = enum.auto()
    CATALOG_BEHIND = enum.auto()
    WRONG_VOLUME = enum.auto()
    LATE = enum.auto()
    OBSTRUCTED = enum.auto()
    UNPROVEN = enum.auto()

    # An audit's findings
    MISSING = enum.auto()
    CORRUPT = enum.auto()
    RECEIPT = enum.auto()
    UNKNOWN = enum.auto()
    TOO_OPEN = enum.auto()
    SUPERSEDED = enum.auto()
    MORE_DAMAGE = enum.auto()
    STORE_LOSS = enum.auto()


QUESTIONS = frozenset({Code.APPROVAL, Code.SOURCE_LOSS, Code.STORE_LOSS})
"""Problems that ask a question. They must be answered, and can't be acknowledged."""
ACCEPTABLE = frozenset({Code.HELD, Code.SOURCE_LOSS})
"""Accidents at a source, which a sync holds back until a person accepts them."""
NEW_STORE = frozenset({Code.STORE_MISSING, Code.STORE_REPLACED})
"""A store is not as it was. A person may say that what is there now is the store."""


class Fault(NamedTuple):
    code: Code
    reason: str
    """The message, which is only for people to read."""
