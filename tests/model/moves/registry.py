from collections.abc import Callable
from typing import NamedTuple


class Move(NamedTuple):
    make: Callable
    weight: Callable
    after: Callable | None
    """The move that makes this one possible."""


MOVES: dict[str, Move] = {}


def move(weight, after=None):
    """How often it is drawn: a number, or a function of the model. A sync has 16."""

    def add(make):
        MOVES[make.__name__] = Move(make, weight if callable(weight) else lambda _: weight, after)
        return make

    return add


def in_directories(weight):
    """For a move that a bucket doesn't allow."""
    return lambda model: weight if model.shape.source == "directory" else 0
