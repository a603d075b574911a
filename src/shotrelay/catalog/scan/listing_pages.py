"""Compares each page of a bucket's listing, as one range of keys, with the catalog.

Most ranges are unchanged or entirely new. Those are settled at once, and skip the comparison.
"""

import enum
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Self

import sqlalchemy as sa

from shotrelay.catalog.database import copy_rows
from shotrelay.catalog.models import Revision
from shotrelay.catalog.scan.listing import COLUMNS, SETTLED, Scope

# These separators can't occur in the values: S3's keys are UTF-8, and tokens are printable.
_BETWEEN_KEYS, _BETWEEN_WORDS = b"\xff", "\n"
_ASKED = ("first", "last", "length")


class Range(enum.Enum):
    UNCHANGED = enum.auto()
    NEW = enum.auto()
    MIXED = enum.auto()


@dataclass(frozen=True)
class Page:
    first: bytes
    last: bytes
    length: int
    contents: tuple[bytes, str, str]

    @classmethod
    def of(cls, keys: Sequence[bytes], sizes: Iterable[int], tokens: Iterable[str]) -> Self | None:
        """Returns None if the keys are not sorted, since they are then not a range."""
        if list(keys) != sorted(set(keys)):
            return None
        words = (_BETWEEN_WORDS.join(map(str, sizes)), _BETWEEN_WORDS.join(tokens))
        return cls(keys[0], keys[-1], len(keys), (_BETWEEN_KEYS.join(keys), *words))

    def overlaps(self, other: "Page") -> bool:
        return self.first <= other.last and other.first <= self.last


class PageComparer:
    """Compares pages with the catalog. Use it within `listing.in_index_order`."""

    def __init__(self, db: sa.Connection, scope: Scope) -> None:
        self._db = db
        arrays = sa.func.unnest(
            *(sa.bindparam(end, type_=sa.ARRAY(sa.LargeBinary)) for end in ("first", "last")),
            sa.bindparam("length", type_=sa.ARRAY(sa.Integer)),
        )
        pages = arrays.table_valued(*_ASKED, with_ordinality="number").render_derived()
        page = pages.c
        rows = (
            sa.select(Revision.key, Revision.size, Revision.token, Revision.gone_at)
            .add_columns(sa.and_(*scope.known()).label("in_scope"))
            .where(Revision.source == scope.source, Revision.current)
            .where(Revision.key.between(page.first, page.last))
            .order_by(Revision.key)
            .limit(page.length * 2)
            .correlate_except(Revision)
            .subquery()
        ).c
        there = rows.gone_at.is_(None)
        known = sa.select(
            sa.func.bool_and(rows.in_scope),
            sa.func.string_agg(rows.key, _BETWEEN_KEYS).filter(there),
            sa.func.string_agg(sa.cast(rows.size, sa.Text), _BETWEEN_WORDS).filter(there),
            sa.func.string_agg(rows.token, _BETWEEN_WORDS).filter(there),
        ).lateral()
        self._query = sa.select(known).join_from(pages, known, sa.true()).order_by(page.number)

    def __call__(self, pages: Sequence[Page]) -> list[Range]:
        """Classify each page. Every key is compared, so a page that skips keys is `MIXED`."""
        ends = {name: [getattr(page, name) for page in pages] for name in _ASKED}
        verdicts, new = [], list[Page]()
        for page, (in_scope, *known) in zip(
            pages, self._db.execute(self._query, ends), strict=True
        ):
            # Some servers start a page with the last key of the one before.
            if in_scope is None and not any(map(page.overlaps, new)):
                new.append(page)
                verdicts.append(Range.NEW)
            elif in_scope and tuple(known) == page.contents:
                verdicts.append(Range.UNCHANGED)
            else:
                verdicts.append(Range.MIXED)
        return verdicts


def settle(db: sa.Connection, ends: Iterable[tuple[bytes, bytes]]) -> None:
    """Record ranges as settled. Each is given by its first and its last key."""
    rows = ((first, last + b"\0") for first, last in ends)
    copy_rows(db, SETTLED, {"start": "bytea", "end": "bytea"}, rows)


def insert(db: sa.Connection, scope: Scope, rows: Iterable[tuple[Any, ...]]) -> int:
    """Insert new revisions from rows like those of `listing.add`, and return how many.

    They must not be committed before the scan ends.
    """
    ours = (scope.source, scope.next_sequence)
    types = {"source": "text", "sequence": "int8"} | COLUMNS
    return copy_rows(db, Revision.__table__, types, (ours + row[:-1] for row in rows))
