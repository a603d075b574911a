"""get: copies a selection out of a store to this machine. It needs no catalog."""

import functools
import os
import shutil
import tempfile
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, field, replace
from datetime import datetime
from pathlib import Path

from shotrelay import stores, text
from shotrelay.agent.client import Agent
from shotrelay.agent.get import Find, Found, Held, Keep, Read, Reading, Scratch, Wanted
from shotrelay.agent.values import Store, faults
from shotrelay.cancel import Cancel
from shotrelay.codes import Code
from shotrelay.config import Config, Site
from shotrelay.config.model import S3_SCHEME
from shotrelay.domain.layouts import Layout, folders_above
from shotrelay.domain.selection import Selection, merged, regex
from shotrelay.errors import ShotrelayError, UsageError
from shotrelay.sites import Node, Sites
from shotrelay.sites.credentials import NoConnections
from shotrelay.sites.local import LocalNode

_HERE = "this machine"
# Files are put in place after each round, so a get that is stopped loses at most one round.
_ROUND_BYTES = 4 * 2**30
# How many times to try a shot that is replaced while it is read.
_TRIES = 3
_FILES_AT_ONCE = 100_000
_OUTDATED = "this store lacks the revision of that time: it was pruned, or never came"
_INCOMPLETE = (
    "this folder was not written, because some of its files failed: "
    "if the store is receiving a new version of it, try again"
)


@dataclass(frozen=True)
class OpenStore:
    node: Node
    described: Store
    here: Agent
    """The agent on this machine, which checks the files that arrive."""


@dataclass(frozen=True)
class Copy:
    key: bytes
    path: Path
    size: int
    blake3: str


@dataclass
class Got:
    copies: list[Copy] = field(default_factory=list)
    problems: dict[bytes, str] = field(default_factory=dict)
    by_size: set[bytes] = field(default_factory=set)
    """The keys that the store adopted by their size alone, so that their hash proves nothing."""
    campaigns: set[str] = field(default_factory=set)
    """Those in which the store had anything of the order."""


@contextmanager
def at_site(config: Config, name: str) -> Iterator[OpenStore]:
    site = config.site_with_store(name)
    with closing(Sites(config, NoConnections())) as sites:
        node = sites.open(name)
        described = stores.describe(node, None, NoConnections())
        if site.is_local:
            yield OpenStore(node, described, node.agent)
            return
        with closing(LocalNode(_HERE, Site(spool=site.spool))) as here:
            yield OpenStore(node, described, here.agent)


@contextmanager
def at_path(path: str) -> Iterator[OpenStore]:
    """Open the store in a local directory or at an s3:// url, whatever its site and format."""
    if path.lower().startswith(S3_SCHEME):
        path = S3_SCHEME + path[len(S3_SCHEME) :].rstrip("/")
    else:
        path = str(_absolute(Path(path), "--store"))
    with (
        tempfile.TemporaryDirectory(prefix="shotrelay-get-") as spool,
        closing(LocalNode(_HERE, Site(spool=spool, store=path))) as node,
    ):
        described = stores.describe(node, None, NoConnections())
        yield OpenStore(node, replace(described, site=None, format=None), node.agent)


@dataclass(frozen=True)
class Order:
    source: str
    selection: Selection
    into: Path
    as_of: datetime | None
    progress: Callable[[int | None, int, int], None]
    """It receives a shot, the bytes of it that are done, and its total."""
    outdated: Callable[[Found], Collection[bytes]] = lambda _: ()
    """The keys of which the source had a later revision at `as_of`. Only a catalog knows."""
    layout: Layout | None = None
    """It finds the shots of the files that were packed without one."""

    def find(self, store: OpenStore, shots: Collection[int | None] | None) -> Find:
        """For these of its shots, or all. None, for the files without a shot, must come alone."""
        selection, globs = self.selection, self.selection.key_globs
        wanted = Wanted(selection.sorted_campaigns, selection.shots, shotless=None in (shots or ()))
        if numbers := [(shot, shot) for shot in shots or () if shot is not None]:
            wanted.shots = merged(numbers)
        if selection.diagnostics:
            wanted.diagnostics = regex(selection.diagnostics)
        if selection.keys:
            wanted.keys = (selection.exact_keys, regex(globs) if globs else None)
        if self.layout:
            wanted.numbering = [
                f"^(?:{form.pattern.decode()})$" for form in self.layout.named_shots
            ]
            wanted.mixed = self.layout.has_folders
        moment = round(self.as_of.timestamp() * 1e6) if self.as_of else None
        return Find(store.described, self.source, wanted, moment)


def get(
    store: OpenStore, order: Order, cancel: Cancel, shots: Collection[int | None] | None = None
) -> Iterator[tuple[int | None, Got]]:
    """Copies one shot after the other. `shots` narrows the order."""
    order = replace(order, into=_absolute(order.into, "--into"))
    numbered = [shot for shot in shots or () if shot is not None]
    parts = [None] if shots is None else [numbered] * bool(numbered) + [[None]] * (None in shots)
    for part in parts:
        for found in _in_portions(store, order, part, cancel):
            campaigns = set(map(text.decode, found.campaigns))
            for shot, its in _by_shot(found).items():
                got = _get_shot(store, order, shot, its, cancel)
                yield shot, replace(got, campaigns=campaigns)


def _in_portions(
    store: OpenStore, order: Order, shots: Collection[int | None] | None, cancel: Cancel
) -> Iterator[Found]:
    find = order.find(store, shots)
    find.most = _FILES_AT_ONCE
    yield (found := find.call(store.node.agent, cancel))
    portions, count = defaultdict[int | None, list[int | None]](list), 0
    for shot, files in found.shots:
        count += files
        portions[None if shot is None else count // _FILES_AT_ONCE].append(shot)
    for some in portions.values():
        yield order.find(store, some).call(store.node.agent, cancel)


def _by_shot(found: Found) -> dict[int | None, Found]:
    shots = defaultdict[int | None, Found](lambda: Found([], [], [], [], []))
    folders, by_size = set(found.folders), set(found.by_size)
    for held in found.files:
        its, key = shots[held.file.shot], held.file.key
        its.files.append(held)
        its.by_size += by_size.intersection([key])
        its.folders += folders.intersection(folders_above(key)).difference(its.folders[-1:])
    return dict(sorted(shots.items(), key=lambda pair: (pair[0] is None, pair[0])))


def _get_shot(
    store: OpenStore, order: Order, shot: int | None, found: Found, cancel: Cancel
) -> Got:
    def contents(one: Found) -> list[tuple[bytes, bytes]]:
        return [(held.file.key, held.file.blake3) for held in one.files]

    for _ in range(_TRIES):
        got = Got(
            problems=dict.fromkeys(order.outdated(found), _OUTDATED), by_size=set(found.by_size)
        )
        if got.problems and found.folders:
            break
        if held := {one.file.id: one for one in found.files if one.file.key not in got.problems}:
            with closing(Scratch(str(order.into)).stream(store.here, cancel)) as holding:
                download = _Download(store, order, held, next(holding).path, cancel, got)
                download.fetch_all(found.folders, functools.partial(order.progress, shot))
        if not (got.problems and found.folders):
            break
        tried, found = found, order.find(store, [shot]).call(store.node.agent, cancel)
        if contents(found) == contents(tried):
            break
    got.copies.sort(key=lambda copy: copy.key)
    return got


@dataclass(frozen=True)
class _Download:
    store: OpenStore
    order: Order
    held: dict[int, Held]
    scratch: str
    cancel: Cancel
    got: Got

    def fetch_all(self, folders: list[bytes], progress: Callable[[int, int], None]) -> None:
        """Fetch all files. Those in one of `folders` appear together, and the others one by one."""
        loose = dict(self.held)
        groups: list[tuple[bytes | None, list[int]]] = []
        for prefix in folders:
            ids = [id for id in loose if self._key(id).startswith(prefix)]
            groups.append((prefix, [loose.pop(id).file.id for id in ids]))
        groups.append((None, list(loose)))
        plan = [
            (folder, ids, _rounds(self.held[id] for id in self.keep(ids, folder)))
            for folder, ids in groups
        ]
        done, total = 0, sum(_size(entries) for _, _, rounds in plan for entries in rounds)

        if total > (free := shutil.disk_usage(self.scratch).free):
            raise ShotrelayError(
                f"{text.size(total)} don't fit into {self.order.into}, which has {text.size(free)} "
                "free: free space, or change --into",
                Code.DISK_FULL,
            )

        def advance(count: int) -> None:
            progress(done + count, total)

        for folder, ids, rounds in plan:
            before = len(self.got.problems)
            for entries in rounds:
                came = self.fetch(entries, advance)
                done += _size(entries)
                if folder is None:
                    self._finish(came, None)
            if folder is not None and rounds:
                if len(self.got.problems) == before:
                    self._finish(ids, folder)
                if len(self.got.problems) > before:
                    self.got.problems.setdefault(folder, _INCOMPLETE)

    def _finish(self, ids: Iterable[int], folder: bytes | None) -> None:
        for id in self.keep(ids, folder):
            self.fail(id, "the file didn't arrive: try again")

    def fetch(self, entries: list[Held], progress: Callable[[int], None]) -> set[int]:
        """Brings the files into the scratch directory, and returns the ids of those that came."""
        local, received, size = self.store.node.site.is_local, 0, _size(entries)
        sizes = {entry.file.id: entry.file.size for entry in entries}

        def hear(event: Reading) -> None:
            nonlocal received
            received = event.done if local else received + self._write(event, sizes)
            progress(min(received, size))

        read = Read(
            self.store.described, self.order.source, entries, self.scratch if local else None
        )
        read.superseded = self.order.as_of is not None
        result = read.call(self.store.node.agent, self.cancel, hear)
        left_out = {id: fault for id, fault in faults(result.left_out).items() if id in sizes}
        for id, (_, reason) in left_out.items():
            self.fail(id, f"{reason}; get it from another site")
        return sizes.keys() - left_out.keys()

    def keep(self, ids: Iterable[int], folder: bytes | None) -> list[int]:
        """Checks the files and gives them their names. Returns those that are yet to be fetched."""
        keep = Keep(self.scratch, str(self.order.into), list(self.held.values()), list(ids), folder)
        result = keep.call(self.store.here, self.cancel)
        if folder is not None and result.refused:
            self.got.problems[folder] = result.refused
        for id, path in result.kept:
            if (file := self.held[id].file).kind != "directory":
                place = self.order.into / text.decode(path)
                copy = Copy(file.key, place, file.size, file.blake3.hex())
                self.got.copies.append(copy)
        for failure in result.failed:
            self.fail(failure.id, failure.reason)
        return result.absent

    def fail(self, id: int, reason: str) -> None:
        self.got.problems[self._key(id)] = reason

    def _key(self, id: int) -> bytes:
        return self.held[id].file.key

    def _write(self, chunk: Reading, sizes: dict[int, int]) -> int:
        id, start, data = chunk.id, chunk.start, chunk.data
        if id is None or id not in sizes or not 0 <= start <= sizes[id] - len(data):
            raise ShotrelayError(
                f"{self.store.node.title} sent data that doesn't belong to the requested files: "
                f"check the agent there, or get the shot from another site",
                Code.AGENT_UNUSABLE,
            )

        def keeping(path: str, flags: int) -> int:
            return os.open(path, flags | os.O_CREAT, 0o600)

        try:
            with open(f"{self.scratch}/{id:d}", "r+b", opener=keeping) as file:
                file.seek(start)
                return file.write(data)
        except OSError as error:
            raise ShotrelayError(
                f"can't write into {self.order.into}: {error.strerror}: "
                "free space, or change --into"
            ) from None


def _rounds(entries: Iterable[Held]) -> list[list[Held]]:
    rounds: dict[int, list[Held]] = defaultdict(list)
    size = 0
    for entry in entries:
        rounds[size // _ROUND_BYTES].append(entry)
        size += entry.file.size
    return list(rounds.values())


def _size(entries: list[Held]) -> int:
    return sum(entry.file.size for entry in entries)


def _absolute(path: Path, flag: str) -> Path:
    path = Path(os.path.expanduser(path)).absolute()
    try:
        str(path).encode()
    except UnicodeEncodeError:
        raise UsageError(f"{flag}: {path} isn't UTF-8: choose another directory") from None
    return path
