"""Arguments and results that many operations share."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Literal

from msgspec import field

from shotrelay.agent.client import Renewable
from shotrelay.agent.operation import Blake3, Key, Record
from shotrelay.codes import Code, Fault
from shotrelay.text import printable

FileKind = Literal["file", "symlink", "directory"]
Proof = Literal["blake3", "md5", "etag", "crc32", "crc32c", "crc64nvme", "sha1", "sha256", "size"]


class Done(Record):
    pass


class Progress(Record):
    done: int = field(name="bytes")
    total: int


class HeldPath(Record):
    """A temporary path, which exists until the call is stopped."""

    path: str


class Error(Record):
    kind: str
    code: Code
    message: str


class Failed(Record):
    id: int
    code: Code
    reason: str


def faults(failures: Iterable[Failed]) -> dict[int, Fault]:
    """The error of each file that an operation couldn't handle, by the file's id."""
    return {one.id: Fault(one.code, printable(one.reason)) for one in failures}


class Slot(Record):
    """A volume's place in a spool."""

    spool: str
    volume: str
    lease: int


class Landing(Record):
    """A store in a directory, which takes a volume's data into `.shotrelay/.landing-<volume>`.

    If the store is away, full or failing, the spool takes the data if it `fits_spool`. Otherwise
    the error is `damaged`.
    """

    store: str
    id: str
    fits_spool: bool


class ReadRate(Record):
    """All calls with this spool and name share the rate, through the file `<spool>/.rate-<name>`.

    `Pack`, `Hash` and the engine wait before they read. `Stage` waits before each object, so the
    average holds, but each object is read at full speed.
    """

    spool: str
    name: str
    bps: int


class Trust(Record):
    """What the worker accepts from an S3 server, besides the public CAs."""

    certificates: str = ""
    """In PEM."""
    any_certificate: bool = False


class S3(Record):
    """`{region}` in the endpoint stands for the region, which the server may correct."""

    endpoint: str
    region: str
    credentials: Renewable
    spool: str
    """Holds the store's locks."""
    shared: bool = False
    """Other nodes replace files in the store too."""
    trust: Trust = field(default_factory=Trust)


@dataclass(frozen=True)
class Access:
    """Who may read a source's copies.

    It overrides the site's group and mode, except for the store's top, identity and rules.
    """

    group: str | None = None
    mode: int | None = None
    private: bool = False
    at_most: int | None = None
    """The mode of an embargo."""


@dataclass(frozen=True)
class Store:
    """A store. Its `site`, `id`, `catalog` and `format` are checked, unless they are None.

    Writing needs `id`. `group` is a name, or a number as text.
    """

    path: str
    site: str | None = None
    id: str | None = None
    catalog: str | None = None
    format: str | None = None
    create: bool = False
    group: str | None = None
    mode: int | None = None
    source: Access = Access()
    s3: S3 | None = None


class Revision(Record):
    id: int
    key: Key
    sequence: int
    kind: str
    size: int
    mtime_ns: int
    mode: int
    token: str
    shot: int | None
    diagnostic: str | None
    md5: str | None
    blake3: Blake3 | None = None
    lies_in: Sequence[str] = ()
    """For a borrowed file, the volumes that brought its bytes to the destinations."""


class Manifested(Revision, kw_only=True):
    """A revision as a manifest has it."""

    kind: FileKind
    blake3: Blake3
    offset: int


class Checksum(Record):
    kind: str
    digest: str
    cuts: Sequence[Sequence[int]] = ()
    guessed: bool = False


class Entry(Revision):
    """A revision to be read, with what is known of its bytes and of its copy in a store."""

    checksum: Checksum | None = None
    volume: str | None = None
    path: Key | None = None
    stored_as: Key | None = None
    """The key of the store's copy, if the file has moved."""
    superseded: bool = False


class Drafts(Record):
    """Where a site keeps a source's drafts: in the store with this id, or else in a spool."""

    top: str
    id: str | None
    source: str


class DraftsOf(Record):
    """The drafts of one shot. A round is refused if it would not leave `keep_free` bytes."""

    drafts: Drafts
    shot: Key
    keep_free: int


class Bases(Record):
    """What a site has of the files that are coming, by their ids."""

    copies: Sequence[Entry] = ()
    """Each is as the store has it, except for its id."""
    linkable: Sequence[int] = ()
    """These may share their copy's inode, and change its mode and time."""
    drafted: Sequence[tuple[int, Key, Key]] = ()
    """The id, the shot's name and the key."""
    drafts: Drafts | None = None
