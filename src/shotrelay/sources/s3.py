"""An S3 prefix, listed with boto3 from here and downloaded by s5cmd at the origin."""

import functools
import threading
from collections.abc import Generator, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import botocore.exceptions as boto_errors
import tenacity

from shotrelay.agent import source as agent
from shotrelay.agent.values import ReadRate, Slot
from shotrelay.cancel import Cancel
from shotrelay.codes import Code, Fault
from shotrelay.config import Source
from shotrelay.config.model import S3_SCHEME
from shotrelay.errors import TemporaryError
from shotrelay.sites import Node
from shotrelay.sites.credentials import Connections
from shotrelay.sources import checksums, parallel_listing
from shotrelay.sources.checksums import Checksum
from shotrelay.sources.interface import CHANGED, GONE, BadResponseError, Batch, Listed, ObjectError
from shotrelay.sources.s3_client import Client, code, is_temporary, status
from shotrelay.sources.s3_pages import Object, nanoseconds, token
from shotrelay.text import printable

_MODE = 0o644
_DIRECTORY_MODE = 0o755
_HEADS_AT_ONCE = 16
_PAGE_TRIES = 6
_FEW_FOLDERS = 4
_SAMPLES = 8
_CUT_SHORT = "S3's answer was cut short or damaged"
_BROKEN_BODY = (
    boto_errors.IncompleteReadError,
    boto_errors.ResponseStreamingError,
    boto_errors.FlexibleChecksumError,
)


@dataclass(frozen=True)
class Head:
    token: str
    mtime_ns: int

    def has(self, listed: str) -> bool:
        """Whether it matches a listed token. Some servers leave the ETag out of a listing."""
        return listed in (self.token, token("", self.mtime_ns))


class Bucket:
    def __init__(self, name: str, source: Source, connections: Connections) -> None:
        self._key = f"sources.{name}"
        self._source = source
        self.name, _, prefix = source.url.removeprefix(S3_SCHEME).partition("/")
        self._prefix = f"{prefix}/" if prefix else ""
        at_once = max(_HEADS_AT_ONCE, parallel_listing.AT_ONCE)
        self._client = Client(name, source, connections, at_once)

    def folders(self, cancel: Cancel) -> list[bytes]:
        return [name for name, _ in self.children(b"", cancel)]

    def children(self, folder: bytes, cancel: Cancel) -> list[tuple[bytes, int | None]]:
        """The folders directly below `folder`, which is empty or ends in /. They have no times."""
        prefix = self.whole_key(folder)
        return [
            (child["Prefix"][len(prefix) : -1].encode(), None)
            for page in self._pages(prefix, cancel, Delimiter="/")
            for child in page.get("CommonPrefixes", ())
        ]

    def listing(self, folders: Sequence[bytes] | None, cancel: Cancel) -> Generator[Batch]:
        below = [""] if folders is None else [f"{folder.decode()}/" for folder in folders]
        walk = functools.partial(self._walk, threading.Event())
        return parallel_listing.fan_out(walk, (self._prefix + folder for folder in below), cancel)

    def _walk(
        self,
        answered: threading.Event,
        prefix: str,
        hand_over: parallel_listing.HandOver,
        cancel: Cancel,
    ) -> Iterator[Batch]:
        """List a folder.

        A large one is split by S3's delimiter, so the order of keys doesn't matter.
        """
        pages = self._pages(prefix, cancel, answered)
        if _has_large_folders(first := next(pages), prefix):
            pages = self._pages(prefix, cancel, answered, Delimiter="/")
        elif "\ufffd" in prefix and not first["Objects"]:
            # A server that serves a file system can have such names, and boto3 can't ask for them.
            key = prefix.removeprefix(self._prefix).encode()
            yield Batch([], unreadable=[(key, "its name isn't UTF-8: rename it at the source")])
        else:
            yield self._batch(first["Objects"])
        for page in pages:
            yield self._batch(page["Objects"])
            for folder in (child["Prefix"] for child in page.get("CommonPrefixes", ())):
                if folder == prefix or not folder.startswith(prefix):
                    raise self._no_listing()
                if not hand_over(folder):
                    yield from self._walk(answered, folder, hand_over, cancel)

    def files_in(self, folders: Sequence[bytes], cancel: Cancel) -> Iterator[Batch]:
        def own(prefix: str, _: parallel_listing.HandOver, cancel: Cancel) -> Iterator[Batch]:
            for page in self._pages(prefix, cancel, Delimiter="/"):
                yield self._batch([one for one in page["Objects"] if one.key != prefix])

        return parallel_listing.fan_out(own, map(self.whole_key, folders), cancel)

    def ping(self, cancel: Cancel) -> None:
        """Raises unless the server is up."""
        next(self._pages(self._prefix, cancel, MaxKeys=1))

    def whole_key(self, key: bytes) -> str:
        return self._prefix + key.decode()

    def heads(self, keys: Sequence[bytes], cancel: Cancel) -> list[Head | None]:
        """Each object as it is now, or None where it is gone."""

        def head(key: bytes) -> Head | None:
            cancel.check()
            try:
                found = self._client.call("head_object", Bucket=self.name, Key=self.whole_key(key))
            except boto_errors.ClientError as error:
                if status(error) == 404:
                    return None
                raise
            return _head(found)

        with self._client.explained(), ThreadPoolExecutor(_HEADS_AT_ONCE) as pool:
            return list(pool.map(head, keys))

    def checksums(
        self, objects: Sequence[tuple[bytes, str, int]], cancel: Cancel, *, thorough: bool = False
    ) -> list[Checksum | Fault | None]:
        """The checksum for each key, token and size, or why the object isn't as it was listed."""

        def find(listed: tuple[bytes, str, int]) -> Checksum | Fault | None:
            key, its_token, size = listed
            ask = functools.partial(self._head_as_listed, key, its_token, cancel)
            by_etag = self._source.check_etag
            try:
                return checksums.find(
                    ask, its_token, size, by_etag=by_etag, thorough=thorough, encrypted=encrypted
                )
            except ObjectError as error:
                return error.fault

        def is_encrypted(listed: tuple[bytes, str, int]) -> bool:
            with suppress(ObjectError):
                return checksums.is_opaque(self._head_as_listed(*listed[:2], cancel))
            return False

        # A listing doesn't say which ETags only look like MD5s, so a few objects stand for all.
        # Nobody can read those without credentials.
        alike = [one for one in objects if self._source.md5_in(one[1])]
        samples = [] if self._source.anonymous or thorough else alike[:: len(alike) // _SAMPLES + 1]
        with self._client.explained(), ThreadPoolExecutor(_HEADS_AT_ONCE) as pool:
            encrypted = any(pool.map(is_encrypted, samples))
            return list(pool.map(find, objects))

    def _head_as_listed(self, key: bytes, listed: str, cancel: Cancel, **options: Any) -> Any:
        cancel.check()
        try:
            found = self._client.call(
                "head_object", Bucket=self.name, Key=self.whole_key(key), **options
            )
        except boto_errors.ClientError as error:
            if status(error) == 404:
                raise ObjectError(GONE.reason, GONE.code) from None
            if "PartNumber" in options and status(error) in (400, 405, 416, 501):
                raise checksums.NoPartsError from None
            if status(error) == 403:
                reason = "S3 answers 403: check that the source's credentials may read it"
                raise ObjectError(reason, Code.S3_DENIED) from None
            raise
        # Some servers give a part's own ETag.
        if "PartNumber" not in options and not _head(found).has(listed):
            raise ObjectError(CHANGED.reason, CHANGED.code)
        return found

    def read(self, key: bytes, token: str, size: int, piece: int) -> Generator[bytes, None, None]:
        """Yield an object's bytes in pieces. They come from one response, so from one version."""
        with self._client.explained(), _as_object_errors():
            found = self._client.call("get_object", Bucket=self.name, Key=self.whole_key(key))
            with closing(found["Body"]) as body:
                if not _head(found).has(token) or found.get("ContentLength", size) != size:
                    raise ObjectError(CHANGED.reason, CHANGED.code)
                left = size
                while data := body.read(piece):
                    if (left := left - len(data)) < 0:
                        raise ObjectError(CHANGED.reason, CHANGED.code)
                    yield data
                if left:
                    raise BadResponseError(_CUT_SHORT)

    def staging(
        self, node: Node, slot: Slot, objects: Sequence[agent.Object], rate: ReadRate | None
    ) -> agent.Stage:
        """The call that downloads the objects. It has only this bucket's credentials."""
        flags, env, certificates, credentials = self._client.access()
        return agent.Stage(
            slot, node.s5cmd(), flags, env, self.name, objects, rate, certificates, credentials
        )

    def _pages(
        self, prefix: str, cancel: Cancel, answered: threading.Event | None = None, **options: Any
    ) -> Iterator[Any]:
        """Yield a listing's pages. Once the server has `answered`, temporary errors are retried."""
        answered = answered or threading.Event()
        retrying = tenacity.Retrying(
            retry=tenacity.retry_if_exception(
                lambda error: isinstance(error, TemporaryError) and answered.is_set()
            ),
            stop=tenacity.stop_after_attempt(_PAGE_TRIES),
            wait=tenacity.wait_exponential(),
            sleep=cancel.sleep,
            reraise=True,
        )
        while True:
            cancel.check()
            page = retrying(self._page, prefix, options)
            answered.set()
            yield page
            if not page["IsTruncated"]:
                return
            options["ContinuationToken"] = page["NextContinuationToken"]

    def _page(self, prefix: str, options: dict[str, Any]) -> Any:
        with self._client.explained():
            page = self._client.call("list_objects_v2", Bucket=self.name, Prefix=prefix, **options)
        following = page.get("NextContinuationToken")
        leads_on = following and following != options.get("ContinuationToken")
        if not {"Objects", "IsTruncated"} <= page.keys() or (page["IsTruncated"] and not leads_on):
            # Taking this for the end would mark the rest of the archive as gone.
            raise self._no_listing()
        return page

    def _no_listing(self) -> TemporaryError:
        return TemporaryError(
            f"{self._source.url}: the server's answer is not a complete S3 listing: "
            f"check {self._key}.endpoint_url",
            Code.S3_UNAVAILABLE,
        )

    def _batch(self, objects: Sequence[Object]) -> Batch:
        files: list[Listed] = []
        for whole_key, size, mtime_ns, its_token in objects:
            key = whole_key[len(self._prefix) :].encode()
            if size or not whole_key.endswith("/"):
                files.append((key, "file", size, mtime_ns, _MODE, its_token))
            elif key:
                # The marker of the source's own folder is nothing to copy.
                files.append((key, "directory", 0, mtime_ns, _DIRECTORY_MODE, its_token))
        return Batch(files)


def _has_large_folders(first: Any, prefix: str) -> bool:
    """Whether the first page shows a few large subfolders, which are worth listing separately."""
    if not (first["IsTruncated"] and first["Objects"]):
        return False
    names = [found.key[len(prefix) :].partition("/") for found in first["Objects"]]
    folders = {name for name, slash, _ in names if slash}
    in_folders = sum(bool(slash) for _, slash, _ in names)
    return len(folders) <= _FEW_FOLDERS and in_folders > len(names) / 2


def _head(found: Any) -> Head:
    mtime_ns = nanoseconds(found.get("LastModified"))
    return Head(token(found.get("ETag", ""), mtime_ns), mtime_ns)


@contextmanager
def _as_object_errors() -> Iterator[None]:
    try:
        yield
    except _BROKEN_BODY:
        raise BadResponseError(_CUT_SHORT) from None
    except boto_errors.ClientError as error:
        answer = f"S3 answers {status(error)} {printable(code(error))}"
        if status(error) >= 500:
            raise BadResponseError(answer) from None
        if code(error) == "NoSuchKey":
            raise ObjectError(GONE.reason, GONE.code) from None
        if code(error) == "InvalidObjectState":
            raise ObjectError(
                f"{answer}; it is archived, so restore it at the source", Code.ARCHIVED
            ) from None
        if is_temporary(error):
            raise
        raise ObjectError(
            f"{answer}: check that the source's credentials may read it", Code.S3_DENIED
        ) from None
