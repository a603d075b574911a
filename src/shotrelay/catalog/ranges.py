"""A page of a bucket's listing is a range of keys, and most are either unchanged or wholly new.

Such a range is settled on the spot, and stays out of the diff.
"""

import enum
from collections.abc import Iterable, Sequence
from typing import Any

import sqlalchemy as sa

from shotrelay.catalog.database import copy_rows
from shotrelay.catalog.listing import COLUMNS, SETTLED, Scope
from shotrelay.catalog.models import Revision

# Neither occurs in what it joins: S3's keys are UTF-8, and tokens are printable.
_BETWEEN_KEYS, _BETWEEN_WORDS = b"\xff", "\n"


class Range(enum.Enum):
    UNCHANGED = enum.auto()
    NEW = enum.auto()
    MIXED = enum.auto()


class Judge:
    """Use it within `listing.in_index_order`."""

    def __init__(self, db: sa.Connection, scope: Scope) -> None:
        self._db = db
        rows = (
            sa.select(Revision.key, Revision.size, Revision.token, Revision.gone_at)
            .add_columns(sa.and_(*scope.known()).label("in_scope"))
            .where(Revision.source == scope.source, Revision.current)
            .where(Revision.key.between(sa.bindparam("first"), sa.bindparam("last")))
            .order_by(Revision.key)
            .limit(sa.bindparam("most"))
            .subquery()
        ).c
        there = rows.gone_at.is_(None)
        self._query = sa.select(
            sa.func.bool_and(rows.in_scope),
            sa.func.string_agg(rows.key, _BETWEEN_KEYS).filter(there),
            sa.func.string_agg(sa.cast(rows.size, sa.Text), _BETWEEN_WORDS).filter(there),
            sa.func.string_agg(rows.token, _BETWEEN_WORDS).filter(there),
        )

    def __call__(self, keys: Sequence[bytes], sizes: Iterable[int], tokens: Iterable[str]) -> Range:
        """It compares every byte, so a page that skips keys or is out of order is only `MIXED`."""
        if list(keys) != sorted(set(keys)):
            return Range.MIXED
        ends = {"first": keys[0], "last": keys[-1], "most": 2 * len(keys)}
        in_scope, *known = self._db.execute(self._query, ends).one()
        if in_scope is None:
            return Range.NEW
        words = (_BETWEEN_WORDS.join(map(str, sizes)), _BETWEEN_WORDS.join(tokens))
        same = in_scope and known == [_BETWEEN_KEYS.join(keys), *words]
        return Range.UNCHANGED if same else Range.MIXED


def settle(db: sa.Connection, ends: Iterable[tuple[bytes, bytes]]) -> None:
    """Each range is given by its first and its last key."""
    rows = ((first, last + b"\0") for first, last in ends)
    copy_rows(db, SETTLED, {"start": "bytea", "end": "bytea"}, rows)


def insert(db: sa.Connection, scope: Scope, rows: Iterable[tuple[Any, ...]]) -> None:
    """Rows as `listing.add` takes them. Only the end of the scan may commit these."""
    ours = (scope.source, scope.next_sequence)
    types = {"source": "text", "sequence": "int8"} | COLUMNS
    copy_rows(db, Revision.__table__, types, (ours + row[:-1] for row in rows))
