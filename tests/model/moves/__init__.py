"""What people and disks do. A move is one function, which `@move` adds to every run.

It takes the model, draws only from `model.chance`, and tells the oracle what it did. It returns
True if it had an effect, False if it ran for nothing, and None if it can't be made now.
"""

from tests.model.moves import (
    catalog,
    commands,
    permissions,
    recovery,
    reuse,
    source,
    store,
    transit,
    upkeep,
)
from tests.model.moves.registry import MOVES

__all__ = [
    "MOVES",
    "catalog",
    "commands",
    "permissions",
    "recovery",
    "reuse",
    "source",
    "store",
    "transit",
    "upkeep",
]
