"""Keys below a folder, as SQL that an index can serve."""

from collections.abc import Iterable, Sequence
from typing import Any

import sqlalchemy as sa

from shotrelay.catalog.database import byte_array

Key = sa.SQLColumnExpression[bytes]


def below(key: Key, folder: Key) -> sa.ColumnElement[bool]:
    """Whether the key is below the folder, which ends in `/`. `0` is the byte after `/`."""
    end = sa.func.set_byte(folder, sa.func.length(folder) - 1, ord("0"))
    return sa.and_(key >= folder, key < end)


def is_folder(name: Key) -> sa.ColumnElement[bool]:
    return sa.func.substr(name, sa.func.length(name)) == b"/"


def below_any(key: Key, folders: Iterable[bytes]) -> sa.ColumnElement[bool]:
    return sa.or_(sa.false(), *(sa.and_(key >= f, key < f[:-1] + b"0") for f in folders))


def starts_with_any(
    key: sa.SQLColumnExpression[Any], prefixes: Sequence[bytes]
) -> sa.ColumnElement[bool]:
    prefix = sa.func.unnest(byte_array(prefixes)).column_valued()
    return sa.exists().where(sa.func.substr(key, 1, sa.func.length(prefix)) == prefix)
