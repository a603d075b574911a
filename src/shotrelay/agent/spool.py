"""Operations on a volume in a spool."""

from collections.abc import Sequence
from typing import Literal

from msgspec import field

from shotrelay.agent.operation import Digest, Operation, Record
from shotrelay.agent.values import (
    Done,
    Entry,
    Failed,
    Landing,
    Progress,
    Proof,
    ReadRate,
    Slot,
    Store,
)

Keep = Literal["nothing", "hashes", "draft", "image"]


class LaidOut(Record):
    layout_hash: str
    count: int
    """Of the revisions in the layout."""
    reused: int
    """The bytes that are borrowed, or that the destinations take from their bases."""
    left_out: list[int]
    data_ends: list[tuple[int, int]]
    """By id, where the data ends of each file that ends with a hole."""


class Present(Record):
    """What the destinations have already, by the files' ids."""

    survey: str | None = None
    """The layout under which `Pack` has just kept the `hashes` of some files, in the same slot."""
    fingerprints: Sequence[tuple[int, Sequence[str]]] = ()
    """For those files, what `Fingerprints` gave at each destination."""
    sent: Sequence[tuple[int, int]] = ()
    """The bytes that earlier rounds have sent ahead."""


class LayOut(Operation[LaidOut, Progress]):
    """Begins a volume from `root`, from `store` or, with neither, from the staged downloads.

    It fixes the names, sizes and offsets. Keys and ids must not repeat, and all metadata comes from
    the entries. A file that is known to be bad gets no room, and `Pack` reports it.

    Holes and what is `present` are omitted from the transfer. A borrowed file gets no room.

    Below `root`, a file must have its token whenever it is read, unless it has grown and its entry
    has a hash or no token. Only there does `read_rate` apply.

    If all of `staged/` is missing, or is from before a restart, the error is `damaged` and the old
    image stays, unless the call is `before_staging`.

    In a `store`, hidden revisions are read too. What S3 holds is fetched into the spool now.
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
    before_staging: bool = False
    present: Present = field(default_factory=Present)


class Packed(Record):
    manifest_hash: str
    image_size: int
    hashes: list[tuple[int, Digest]]
    proofs: list[tuple[int, Proof]]
    borrowed: list[tuple[int, list[str]]]
    left_out: list[Failed]


class Pack(Operation[Packed, Progress]):
    """Seals a layout. Its files that are not among `files` are dropped.

    A file is left out as `changed`, `gone`, `checksum`, `source_damaged` or `unreadable`. A staged
    file that is missing or has the wrong size is `unreadable`. In a store, a missing copy is
    `gone`, and one with another size or hash is `checksum`.

    The site keeps a finished `image` in its spool, a `draft` for `Publish` and the engine, the
    pieces' `hashes` for the next `LayOut`, or `nothing`. In the last case, what has been hashed is
    not read again, unless it is staged. With a draft, the first event says that the engine can
    begin.
    """

    slot: Slot
    layout_hash: str
    keep: Keep
    files: Sequence[Entry]
    landing: Landing | None = None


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
    store: str | None = None
    """A store in a directory, whose landing areas for these volumes go too."""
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
