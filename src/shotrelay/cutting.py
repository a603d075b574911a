"""Cuts missing files into volumes, keeping whole shots together where they fit."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import groupby
from typing import NamedTuple

MOST_ENTRIES = 100_000
EMPTY_IMAGE = 32768


class Missing(NamedTuple):
    revision: int
    key: bytes
    size: int
    shot: int | None
    is_file: bool


def footprint(file: Missing) -> int:
    """The most that the file adds to an image, as docs/volume-format.md gives it."""
    directories = file.key.count(b"/") + len(file.key) // 64
    return file.size + 6144 + 12 * len(file.key) + 4608 * directories


@dataclass
class Cut:
    revisions: list[int] = field(default_factory=list)
    files: int = 0
    size: int = 0
    image_size: int = EMPTY_IMAGE

    @property
    def likely_image_size(self) -> int:
        """Half a block of padding and some metadata for each file."""
        return self.size + 2560 * len(self.revisions)

    def add(self, file: Missing) -> None:
        self.revisions.append(file.revision)
        self.files += file.is_file
        self.size += file.size
        self.image_size += footprint(file)

    def absorb(self, other: "Cut") -> None:
        self.revisions += other.revisions
        self.files += other.files
        self.size += other.size
        self.image_size += other.image_size - EMPTY_IMAGE


@dataclass(frozen=True)
class Limits:
    size: int
    image_size: int

    def allow(self, cut: Cut, entries: int, size: int, image_size: int) -> bool:
        """An empty volume takes anything, so a file above the limits travels alone."""
        return not cut.revisions or (
            len(cut.revisions) + entries <= MOST_ENTRIES
            and cut.size + size <= self.size
            and cut.image_size + image_size <= self.image_size
        )


def cut(files: Iterable[Missing], limits: Limits) -> Iterator[Cut]:
    """`files` come in shot order. At most two volumes' ids are in memory."""
    volume = Cut()
    for _, members in groupby(files, key=lambda file: file.shot):
        shot = Cut()
        for file in members:
            if not limits.allow(shot, 1, file.size, footprint(file)):
                if volume.revisions:
                    yield volume
                yield shot
                volume, shot = Cut(), Cut()
            shot.add(file)
        if not limits.allow(volume, len(shot.revisions), shot.size, shot.image_size - EMPTY_IMAGE):
            yield volume
            volume = Cut()
        volume.absorb(shot)
    if volume.revisions:
        yield volume
