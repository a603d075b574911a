"""Operations that put files back into a directory source."""

from collections.abc import Sequence

from shotrelay.agent.operation import Key, Operation, Record
from shotrelay.agent.store import Ordered
from shotrelay.agent.values import Failed, Progress, Slot


class Looked(Record):
    holes: list[int | None]
    """For each key, the bytes of its holes. None if nothing has its name."""


class Look(Operation[Looked, None]):
    """A `root` that is missing has nothing. With `create` it is made, and gets that mode."""

    root: str
    keys: Sequence[Key]
    create: int | None = None


class Restored(Record):
    tokens: list[tuple[int, str]]
    failed: list[Failed]


class Restore(Operation[Restored, Progress]):
    """Checks a volume as `Publish` does, and gives its files their keys below `root`.

    It replaces nothing. A file whose name is taken is in neither list of the result.
    """

    slot: Slot
    manifest_hash: str | None
    layout_hash: str | None
    root: str
    source: str
    campaign: str | None
    files: Sequence[Ordered]
    folders: Sequence[tuple[Key, int]]
    """All those above the files, in order, each with the mode that it gets if it is missing."""
