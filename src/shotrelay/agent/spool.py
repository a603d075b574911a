"""Operations on a volume's image in a spool."""

from collections.abc import Sequence

from msgspec import field

from shotrelay.agent.operation import Digest, Operation, Record
from shotrelay.agent.values import Done, Entry, Failed, Progress, Proof, ReadRate, Slot, Store


class Packed(Record):
    manifest_hash: str
    image_size: int
    hashes: list[tuple[int, Digest]]
    proofs: list[tuple[int, Proof]]
    left_out: list[Failed]


class Pack(Operation[Packed, Progress]):
    """Pack a new image from `root`, from `store` or, with neither, from the staged downloads.

    Keys and ids must not repeat, and all metadata comes from the entries. A file is left out as
    `changed`, `gone`, `checksum`, `source_damaged` or `unreadable`.

    Below `root`, a file must have its token before and after it is read. Only there does
    `read_rate` apply.

    A staged file that is missing or has the wrong size is `unreadable`. If all of `staged/` is
    missing, or is from before a restart, the error is `damaged` and the old image stays.

    In a `store`, a missing copy is `gone`, and one with another size or hash is `checksum`. Hidden
    revisions are read too. What S3 holds is first fetched, which takes twice the spool space.
    """

    slot: Slot
    source: str
    source_url: str
    campaign: str | None
    files: Sequence[Entry]
    root: str | None = None
    follow: bool = False
    store: Store | None = None
    read_rate: ReadRate | None = None


class Arrived(Record):
    """The path of `image.part`, and how much of it is there already."""

    path: str
    size: int = field(name="bytes")
    whole: bool


class Expect(Operation[Arrived, None]):
    slot: Slot


class Accept(Operation[Done, None]):
    """Checks the size and the manifest's hash of `image.part`, syncs it and renames it.

    A wrong one is removed, and the error is temporary.
    """

    slot: Slot
    image_size: int
    manifest_hash: str | None


class Release(Operation[Done, None]):
    """Removes each volume's directory with its lease. A running holder ends as `fenced`."""

    spool: str
    volumes: Sequence[str]
    staged_only: bool = False
    """Removes only `staged/`, and disturbs no holder."""


class Speeds(Record):
    write_bps: int
    read_bps: int


class DiskProbe(Operation[Speeds, Progress]):
    slot: Slot
    size: int
    keep: bool = False
    """Leaves an incompressible `image.erofs`."""
