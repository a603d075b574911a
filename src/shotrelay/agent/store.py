"""Operations that write into a store."""

from collections.abc import Mapping, Sequence

from msgspec import field

from shotrelay.agent.operation import Blake3, Digest, Key, Operation, Record
from shotrelay.agent.values import (
    Bases,
    Done,
    Drafts,
    Entry,
    Error,
    Failed,
    Progress,
    Proof,
    Slot,
    Store,
)


class Claim(Operation[dict[str, int], None]):
    """Make the store belong to this catalog. Returns the store's sequence for each source."""

    store: Store
    catalog: str
    sequences: Mapping[str, int] = {}
    site: str | None = None
    """The site's new name."""


class Escaped(Record):
    """A key whose path below `<store>/<source>/` differs from it."""

    key: Key
    path: Key


class Ordered(Record):
    id: int
    key: Key
    sequence: int
    kind: str
    size: int
    blake3: Blake3
    md5: str | None = None


class Published(Record):
    stored: list[int]
    late: list[int]
    failed: list[Failed]
    escaped: list[Escaped]


class Publish(Operation[Published, Progress]):
    """Refuses a volume as `wrong_volume` unless it has exactly this source, campaign and files.

    A file is `failed` if its hash is wrong, or if the store refuses its name, its size or access to
    its directory. The directories above it are still made. `escaped` also has each earlier file
    that gave its name to one of the volume's directories, and is the same when the call is
    repeated.

    A store of volumes takes the whole image or nothing. One wrong file makes the call fail as
    `damaged`. Only a borrowed file can be `failed` there, and `escaped` is always empty.

    Borrowed files and omitted pieces come from the `bases`, and are hashed. A borrowed file whose
    copy is missing or wrong fails as `gone` or `checksum`. The drafts among the bases are removed.

    The `hidden` revisions wait for `Reveal`. A directory of files keeps them out of sight and out
    of `escaped`, and other stores put them in place as usual. An id that the manifest lacks is
    ignored. In a directory of files, a hidden revision is dropped if the shot's record names it and
    the visible copy is intact, and is late if the record is of a newer version.
    """

    slot: Slot
    manifest_hash: str | None
    store: Store
    source: str
    campaign: str | None
    files: Sequence[Ordered]
    hidden: Sequence[int] = ()
    layout_hash: str | None = None
    """For a volume that travelled before it was sealed. The site makes its manifest from the layout
    and `files`.
    """
    bases: Bases = field(default_factory=Bases)
    superseded: bool = False
    """All its files are `late`: the store only keeps them."""


class Fingerprinted(Record):
    fingerprints: list[tuple[int, str]]
    """By id, a short hash of each piece that the base has, in base64."""


class Fingerprints(Operation[Fingerprinted, Progress]):
    """Reads the bases, except for drafts that still have the hashes with which they arrived."""

    store: Store
    source: str
    bases: Bases
    sizes: Sequence[tuple[int, int]]
    """By id, the size of each file that is coming."""


class KeepDrafts(Operation[Done, None]):
    """Removes the drafts of all other shots."""

    drafts: Drafts
    shots: Sequence[Key]


class Retire(Operation[Done, None]):
    store: Store
    source: str
    volume: str
    folders: Sequence[Key]


class Shot(Record):
    """One version of a shot. Its folder ends in `/`, and folders never nest.

    `files` is the exact set and is not empty. Their `path` is ignored.
    """

    folder: Key
    sequence: int
    shot: int | None
    files: Sequence[Entry]


class ShotResult(Record):
    """Any of these leaves the shot as it was, and out of `escaped`. The other shots go on."""

    lacking: list[Failed]
    """In a directory of files, neither the assembly nor the visible folder has the bytes.
    Elsewhere, the volume's receipt lacks the hash, or the image or object is missing or has the
    wrong size. An empty directory is never lacking.
    """
    stale: bool
    """The folder has a record with a higher sequence."""
    failed: Error | None


class Revealed(Record):
    shots: list[ShotResult]
    escaped: list[Escaped]


class Reveal(Operation[Revealed, Progress]):
    """Makes these versions of shots visible. Repeating it finishes a call that was killed.

    A file is looked for in the assembly first. A visible one is hashed, unless the last record has
    its hash, size and mtime and it has no second link. A folder that is already right stays.

    After a repair, publish the file as hidden, and reveal the same sequence with the file's new
    `volume`. Over 500,000 files, nested folders and keys outside their folder are refused at once.
    """

    store: Store
    source: str
    shots: Sequence[Shot]
    waited: Sequence[int] = ()
    """The ids of the files that are hashed again in any case, in any kind of store."""


class Adopted(Record):
    manifest_hash: str
    adopted: list[tuple[int, Digest, Proof]]
    mismatched: list[Failed]
    missing: list[int]
    escaped: list[Escaped]


class Adopt(Operation[Adopted, Progress]):
    """Hashes files in a directory of files, changes none, and writes a receipt of any that match.

    A file must have the right kind and size, and must not change while it is read. Its proof is
    `size` if the entry has no hash and no checksum, or only guessed cuts that don't match. With
    `dry_run` nothing is written, and the store needs no identity.
    """

    store: Store
    source: str
    source_url: str
    campaign: str | None
    volume: str
    dry_run: bool
    files: Sequence[Entry]
