"""Cuts missing files into volumes, keeping whole shots together where they fit."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from itertools import groupby
from typing import NamedTuple

MOST_ENTRIES = 100_000
EMPTY_IMAGE = 32768
MOST_DATA = 15 * 2**40
"""The most bytes that the agent accepts in one volume."""


class Missing(NamedTuple):
    revision: int
    key: bytes
    size: int
    shot: int | None
    is_file: bool
    reusable: int = 0
    """The most bytes that a site can take from what it has."""
    is_twin: bool = False
    """A scan has found that it has exactly the bytes of another revision."""


def footprint(file: Missing) -> int:
    """The most that the file adds to an image, with 1,000 bytes of token, MD5 and diagnostic."""
    directories = file.key.count(b"/") + len(file.key) // 64
    return file.size + 6144 + 12 * len(file.key) + 4608 * directories


def weight(file: Missing) -> int:
    """A long key counts as several entries, so that no manifest outgrows its 256 MiB."""
    return 1 + len(file.key) // 128


@dataclass
class Cut:
    revisions: list[int] = field(default_factory=list)
    files: int = 0
    size: int = 0
    image_size: int = EMPTY_IMAGE
    entries: int = 0
    reusable: int = 0
    twins: int = 0
    """The part of `reusable` that is certain."""

    @property
    def likely_image_size(self) -> int:
        """Half a block of padding and some metadata for each file."""
        return self.size + 2560 * len(self.revisions)

    def add(self, file: Missing, entries: int, image_size: int) -> None:
        self.revisions.append(file.revision)
        self.entries += entries
        self.files += file.is_file
        self.size += file.size
        self.reusable += file.reusable
        self.twins += file.reusable * file.is_twin
        self.image_size += image_size

    def absorb(self, other: "Cut") -> None:
        self.revisions += other.revisions
        self.entries += other.entries
        self.files += other.files
        self.size += other.size
        self.reusable += other.reusable
        self.twins += other.twins
        self.image_size += other.image_size - EMPTY_IMAGE


@dataclass(frozen=True)
class Limits:
    size: int
    image_size: int
    room: int = MOST_DATA
    """The largest image that the route can take at all."""

    def stretch(self, cut: Cut, entries: int, image_size: int) -> bool:
        return cut.entries + entries <= MOST_ENTRIES and cut.image_size + image_size <= self.room

    def allow(self, cut: Cut, entries: int, size: int, image_size: int) -> bool:
        """An empty volume takes anything, so a file above the limits travels alone."""
        return not cut.revisions or (
            cut.entries + entries <= MOST_ENTRIES
            and cut.size + size <= self.size
            and cut.image_size + image_size <= self.image_size
            and cut.image_size + image_size <= MOST_DATA
        )


def cut(
    files: Iterable[Missing], limits: Limits, tree: Callable[[bytes], bytes | None] = lambda _: None
) -> Iterator[Cut]:
    """`files` come in shot order. At most two volumes' ids are in memory.

    The files of one `tree` stay together, unless a spool has no room for them.
    """
    volume, last = Cut(), b""
    for _, members in groupby(files, key=lambda file: file.shot):
        shot = Cut()
        for file in members:
            entries, image_size = weight(file), footprint(file)
            if not limits.allow(shot, entries, file.size, image_size) and not (
                (its := tree(file.key))
                and its == tree(last)
                and limits.stretch(shot, entries, image_size)
            ):
                if volume.revisions:
                    yield volume
                yield shot
                volume, shot = Cut(), Cut()
            shot.add(file, entries, image_size)
            last = file.key
        if not limits.allow(volume, shot.entries, shot.size, shot.image_size - EMPTY_IMAGE):
            yield volume
            volume = Cut()
        volume.absorb(shot)
    if volume.revisions:
        yield volume
