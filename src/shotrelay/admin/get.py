"""get: copies a shot out of a store to this machine. It needs no catalog."""

import base64
import os
import shutil
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from shotrelay import stores, text
from shotrelay.agent.client import Agent, Message, Name, faults, from_wire
from shotrelay.cancel import Cancel
from shotrelay.codes import Code
from shotrelay.config import Config, Site
from shotrelay.config.model import S3_SCHEME
from shotrelay.errors import ShotrelayError, UsageError
from shotrelay.sites import Node, Sites
from shotrelay.sites.credentials import NoConnections
from shotrelay.sites.local import LocalNode

_HERE = "this machine"
# Files get their names after each round, so a get that is stopped loses no more than one.
_ROUND_BYTES = 4 * 2**30
# How often a shot is tried that keeps being replaced while it is read.
_TRIES = 3
_NOT_WHOLE = (
    "nothing of this folder was written, since it isn't whole: if the store is taking a new"
    " version of it, try again"
)


@dataclass(frozen=True)
class OpenStore:
    node: Node
    described: Message
    here: Agent
    """This machine's, which checks what arrives."""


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
    """A directory on this machine or an s3:// url, whichever site and format it has."""
    if path.lower().startswith(S3_SCHEME):
        path = S3_SCHEME + path[len(S3_SCHEME) :].rstrip("/")
    else:
        path = str(_absolute(Path(path), "--store"))
    with (
        tempfile.TemporaryDirectory(prefix="shotrelay-get-") as spool,
        closing(LocalNode(_HERE, Site(spool=spool, store=path))) as node,
    ):
        described = stores.describe(node, None, NoConnections())
        yield OpenStore(node, described | {"site": None, "format": None}, node.agent)


def get(
    store: OpenStore,
    source: str,
    shot: int,
    into: Path,
    progress: Callable[[int, int], None],
    cancel: Cancel,
) -> Got:
    """`progress` takes the bytes so far, and all that are to come."""
    into = _absolute(into, "--into")

    def find() -> Message:
        return store.node.agent.call(
            "find", cancel, store=store.described, source=source, shot=shot
        )

    found = find()
    for _ in range(_TRIES):
        got = Got()
        if held := {entry["file"]["id"]: entry for entry in found["files"]}:
            with closing(store.here.stream("scratch", cancel, into=str(into))) as holding:
                getting = _Getting(store, source, held, into, next(holding)["path"], cancel, got)
                getting.bring(found["folders"], progress)
        tried = found
        if not (got.problems and tried["folders"]) or (found := find()) == tried:
            break
    got.copies.sort(key=lambda copy: copy.key)
    return got


@dataclass(frozen=True)
class _Getting:
    store: OpenStore
    source: str
    held: dict[int, Message]
    into: Path
    scratch: str
    cancel: Cancel
    got: Got

    def bring(self, folders: list[Name], progress: Callable[[int, int], None]) -> None:
        """The files of each of `folders` get their names together, and the others one by one."""
        loose = dict(self.held)
        groups: list[tuple[Name | None, list[int]]] = []
        for folder in folders:
            prefix = from_wire(folder)
            ids = [id for id in loose if self._key(id).startswith(prefix)]
            groups.append((folder, [loose.pop(id)["file"]["id"] for id in ids]))
        groups.append((None, list(loose)))
        plan = [
            (folder, ids, _rounds(self.held[id] for id in self.keep(ids, folder)))
            for folder, ids in groups
        ]
        done, total = 0, sum(_size(entries) for _, _, rounds in plan for entries in rounds)

        if total > (free := shutil.disk_usage(self.scratch).free):
            raise ShotrelayError(
                f"{text.size(total)} don't fit into {self.into}, which has {text.size(free)} "
                "free: free space, or change --into",
                Code.DISK_FULL,
            )

        def advance(count: int) -> None:
            progress(done + count, total)

        for whole, ids, rounds in plan:
            before = len(self.got.problems)
            for entries in rounds:
                came = self.fetch(entries, advance)
                done += _size(entries)
                if whole is None:
                    self._finish(came, None)
            if whole is not None and rounds:
                if len(self.got.problems) == before:
                    self._finish(ids, whole)
                if len(self.got.problems) > before:
                    self.got.problems.setdefault(from_wire(whole), _NOT_WHOLE)

    def _finish(self, ids: Iterable[int], folder: Name | None) -> None:
        for id in self.keep(ids, folder):
            self.fail(id, "nothing of it arrived: try again")

    def fetch(self, entries: list[Message], progress: Callable[[int], None]) -> set[int]:
        """Brings the files into the scratch directory, and returns the ids of those that came."""
        local, received, size = self.store.node.site.is_local, 0, _size(entries)
        sizes = {entry["file"]["id"]: entry["file"]["size"] for entry in entries}

        def hear(event: Message) -> None:
            nonlocal received
            received = event["bytes"] if local else received + self._write(event, sizes)
            progress(min(received, size))

        result = self.store.node.agent.call(
            "read",
            self.cancel,
            hear,
            store=self.store.described,
            source=self.source,
            files=entries,
            into=self.scratch if local else None,
        )
        left_out = {id: fault for id, fault in faults(result["left_out"]).items() if id in sizes}
        for id, (_, reason) in left_out.items():
            self.fail(id, f"{reason}; get it from another site")
        return sizes.keys() - left_out.keys()

    def keep(self, ids: Iterable[int], folder: Name | None) -> list[int]:
        """Checks the files and gives them their names. Returns those that are yet to be fetched."""
        result = self.store.here.call(
            "keep",
            self.cancel,
            scratch=self.scratch,
            into=str(self.into),
            files=list(self.held.values()),
            ids=list(ids),
            folder=folder,
        )
        if folder is not None and result["refused"]:
            self.got.problems[from_wire(folder)] = result["refused"]
        for id, path in result["kept"]:
            if (file := self.held[id]["file"])["kind"] != "directory":
                place = self.into / text.decode(from_wire(path))
                copy = Copy(from_wire(file["key"]), place, file["size"], file["blake3"])
                self.got.copies.append(copy)
        for failure in result["failed"]:
            self.fail(failure["id"], failure["reason"])
        return list(result["absent"])

    def fail(self, id: int, reason: str) -> None:
        self.got.problems[self._key(id)] = reason

    def _key(self, id: int) -> bytes:
        return from_wire(self.held[id]["file"]["key"])

    def _write(self, chunk: Message, sizes: dict[int, int]) -> int:
        try:
            id, start, data = chunk["id"], chunk["start"], base64.b64decode(chunk["data"])
            asked_for = type(id) is type(start) is int and 0 <= start <= sizes[id] - len(data)
        except (KeyError, TypeError, ValueError):
            asked_for = False
        if not asked_for:
            raise ShotrelayError(
                f"{self.store.node.title} sent data that is no part of the files that were asked "
                "for: check the agent there, or get the shot from another site",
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
                f"can't write into {self.into}: {error.strerror}: free space, or change --into"
            ) from None


def _rounds(entries: Iterable[Message]) -> list[list[Message]]:
    rounds: dict[int, list[Message]] = defaultdict(list)
    size = 0
    for entry in entries:
        rounds[size // _ROUND_BYTES].append(entry)
        size += entry["file"]["size"]
    return list(rounds.values())


def _size(entries: list[Message]) -> int:
    return sum(entry["file"]["size"] for entry in entries)


def _absolute(path: Path, flag: str) -> Path:
    path = Path(os.path.expanduser(path)).absolute()
    try:
        str(path).encode()
    except UnicodeEncodeError:
        raise UsageError(f"{flag}: {path} isn't UTF-8: choose another directory") from None
    return path
