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
    """Pack files from `root`, from `store` or, with neither, from the staged downloads."""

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
    path: str
    size: int = field(name="bytes")
    whole: bool


class Expect(Operation[Arrived, None]):
    slot: Slot


class Accept(Operation[Done, None]):
    slot: Slot
    image_size: int
    manifest_hash: str | None


class Release(Operation[Done, None]):
    spool: str
    volumes: Sequence[str]
    staged_only: bool = False


class Speeds(Record):
    write_bps: int
    read_bps: int


class DiskProbe(Operation[Speeds, Progress]):
    slot: Slot
    size: int
    keep: bool = False
