"""Reads a stream in groups, and fills the next group while the catalog is busy with this one."""

from collections.abc import Iterable, Iterator, Sized
from typing import Generic, TypeVar

T = TypeVar("T", bound=Sized)


class Groups(Generic[T]):
    """A group ends once it has `most` items, or their lengths add up to `length`."""

    def __init__(self, items: Iterable[T], most: int, length: int) -> None:
        self._items, self._most, self._length = iter(items), most, length
        self._next: list[T] = []

    def __iter__(self) -> Iterator[list[T]]:
        while True:
            while self._read():
                pass
            group, self._next = self._next, []
            if not group:
                return
            yield group

    def reading_ahead(self, items: Iterable[T]) -> Iterator[T]:
        """Yields these items, and after each one reads another item for the next group."""
        for item in items:
            yield item
            self._read()

    def _read(self) -> bool:
        """Adds an item to the next group, unless that is full or the stream has ended."""
        if len(self._next) >= self._most or sum(map(len, self._next)) >= self._length:
            return False
        if (item := next(self._items, None)) is None:
            return False
        self._next.append(item)
        return True
