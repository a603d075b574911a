"""An S3 prefix, listed with boto3 from here, and what a site needs to reach S3."""

import functools
import threading
from collections.abc import Generator, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from dataclasses import dataclass
from typing import Any

import boto3
import botocore.config
import botocore.exceptions as boto_errors
import botocore.parsers
import tenacity

from shotrelay.agent.client import Credentials
from shotrelay.cancel import Cancel
from shotrelay.codes import Code, Fault
from shotrelay.config import Site, Source
from shotrelay.config.model import S3_SCHEME
from shotrelay.errors import ShotrelayError, TemporaryError, UsageError
from shotrelay.sites.credentials import AwsLogin
from shotrelay.sources import checksums, parallel_listing
from shotrelay.sources.checksums import Checksum
from shotrelay.sources.interface import CHANGED, GONE, BadResponseError, Batch, Listed, ObjectError
from shotrelay.sources.s3_pages import Object, nanoseconds, take_objects, token
from shotrelay.text import printable

_MODE = 0o644
_DIRECTORY_MODE = 0o755
_AWS = "https://s3.{region}.amazonaws.com"
_HEADS_AT_ONCE = 16
_PAGE_TRIES = 6
_FEW_FOLDERS = 4
_TEMPORARY_CODES = {"SlowDown", "RequestTimeout", "Throttling", "ExpiredToken"}
_CUT_SHORT = "S3's answer was cut short or damaged"
_BROKEN_BODY = (
    boto_errors.IncompleteReadError,
    boto_errors.ResponseStreamingError,
    boto_errors.FlexibleChecksumError,
)
_BROKEN_CONNECTION = (
    boto_errors.ConnectionError,
    boto_errors.HTTPClientError,
    boto_errors.IncompleteReadError,
    botocore.parsers.ResponseParserError,
)


@dataclass(frozen=True)
class Head:
    token: str
    mtime_ns: int

    def has(self, listed: str) -> bool:
        """Whether it matches a listed token. Some servers leave the ETag out of a listing."""
        return listed in (self.token, token("", self.mtime_ns))


class Bucket:
    def __init__(self, name: str, source: Source, login: AwsLogin | None) -> None:
        self._key = f"sources.{name}"
        self._source = source
        self.name, _, prefix = source.url.removeprefix(S3_SCHEME).partition("/")
        self._prefix = f"{prefix}/" if prefix else ""
        with self._explained(), self._refusing_settings():
            self._session = login.session if login else boto3.Session()
            self._client = self._session.client(
                "s3",
                region_name=source.region,
                endpoint_url=source.endpoint_url or (login.endpoint_url if login else None),
                config=botocore.config.Config(
                    signature_version=botocore.UNSIGNED if source.anonymous else None,
                    retries={"mode": "standard", "max_attempts": 3},
                    connect_timeout=15,
                    max_pool_connections=max(_HEADS_AT_ONCE, parallel_listing.AT_ONCE),
                ),
            )
        # The * puts it before botocore's search for an error, which would parse the whole page too.
        self._client.meta.events.register("before-parse.*.ListObjectsV2", take_objects)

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

    def listing(self, folders: Sequence[bytes] | None, cancel: Cancel) -> Iterator[Batch]:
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

    def check(self, cancel: Cancel) -> str:
        first = next(self._pages(self._prefix, cancel, MaxKeys=20))
        files = [found for found in first["Objects"] if found.size]
        if not files:
            return f"{self._source.url} can be listed, but its first keys include no file to read"
        with self._explained():
            self._client.head_object(Bucket=self.name, Key=files[0].key)
        return f"{self._source.url} can be listed and read"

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
                found = self._client.head_object(Bucket=self.name, Key=self.whole_key(key))
            except boto_errors.ClientError as error:
                if _status(error) == 404:
                    return None
                raise
            return _head(found)

        with self._explained(), ThreadPoolExecutor(_HEADS_AT_ONCE) as pool:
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
                return checksums.find(ask, its_token, size, by_etag=by_etag, thorough=thorough)
            except ObjectError as error:
                return error.fault

        with self._explained(), ThreadPoolExecutor(_HEADS_AT_ONCE) as pool:
            return list(pool.map(find, objects))

    def _head_as_listed(self, key: bytes, listed: str, cancel: Cancel, **options: Any) -> Any:
        cancel.check()
        try:
            found = self._client.head_object(Bucket=self.name, Key=self.whole_key(key), **options)
        except boto_errors.ClientError as error:
            if _status(error) == 404:
                raise ObjectError(GONE.reason, GONE.code) from None
            if "PartNumber" in options and _status(error) in (400, 405, 416, 501):
                raise checksums.NoPartsError from None
            if _status(error) == 403:
                reason = "S3 answers 403: check that the source's credentials may read it"
                raise ObjectError(reason, Code.S3_DENIED) from None
            raise
        # Some servers give a part's own ETag.
        if "PartNumber" not in options and not _head(found).has(listed):
            raise ObjectError(CHANGED.reason, CHANGED.code)
        return found

    def read(self, key: bytes, token: str, size: int, piece: int) -> Generator[bytes, None, None]:
        """Yield an object's bytes in pieces. They come from one response, so from one version."""
        with self._explained(), _as_object_errors():
            found = self._client.get_object(Bucket=self.name, Key=self.whole_key(key))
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

    def s5cmd_access(self) -> tuple[list[str], dict[str, str]]:
        """The flags and environment with which s5cmd sees what the scan saw."""
        meta, region = self._client.meta, self._source.region
        flags, env = [], {"AWS_EC2_METADATA_DISABLED": "true"}
        if self._source.endpoint_url or not meta.endpoint_url.endswith(".amazonaws.com"):
            flags, region = ["--endpoint-url", meta.endpoint_url], _region(meta)
        if region:
            env["AWS_REGION"] = region
        if self._source.anonymous:
            return [*flags, "--no-sign-request"], env
        with self._explained():
            keys = _credentials(self._session)
        return flags, env | {
            "AWS_ACCESS_KEY_ID": keys.key or "",
            "AWS_SECRET_ACCESS_KEY": keys.secret or "",
            "AWS_SESSION_TOKEN": keys.token or "",
        }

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
        with self._explained():
            page = self._client.list_objects_v2(Bucket=self.name, Prefix=prefix, **options)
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

    @contextmanager
    def _refusing_settings(self) -> Iterator[None]:
        try:
            yield
        except boto_errors.InvalidRegionError:
            raise UsageError(f'{self._key}.region: write it like "ap-northeast-1"') from None
        except ValueError:
            raise UsageError(
                f"{self._key}.endpoint_url: a host name may contain only letters, digits, - and ."
            ) from None

    @contextmanager
    def _explained(self) -> Iterator[None]:
        url, key = self._source.url, self._key
        try:
            yield
        except boto_errors.ClientError as error:
            status, code = _status(error), _code(error)
            answer = f"{url}: S3 answers {status} {printable(code)}"
            if _is_temporary(error):
                raise TemporaryError(f"{answer}: try again later", Code.S3_UNAVAILABLE) from None
            if status == 404:
                fix = f"check the bucket's name in {key}.url"
            elif status not in (401, 403):
                fix = f"check {key}.region and endpoint_url"
            elif self._source.anonymous:
                fix = f"the bucket isn't public; remove {key}.anonymous and give credentials"
            else:
                fix = "check the credentials, and that they may list and get objects"
            refusal = Code.S3_DENIED if status in (401, 403) else Code.S3_REFUSED
            raise ShotrelayError(f"{answer}: {fix}", refusal) from None
        except boto_errors.NoCredentialsError:
            raise ShotrelayError(
                f"{url}: there are no AWS credentials: set the AWS_* variables, ~/.aws/credentials "
                f"or {key}.aws_conn_id, or set {key}.anonymous = true for a public bucket",
                Code.S3_DENIED,
            ) from None
        except _BROKEN_CONNECTION as error:
            raise TemporaryError(
                f"{url}: {printable(str(error))[:300]}: check the network and {key}.endpoint_url",
                Code.S3_UNAVAILABLE,
            ) from None
        except boto_errors.BotoCoreError as error:
            raise ShotrelayError(
                f"{url}: {printable(str(error))}: check the AWS settings and {key}", Code.S3_REFUSED
            ) from None


def store_access(site: Site, login: AwsLogin | None) -> tuple[str, str, Credentials]:
    """The endpoint and region of the site's store, and its credentials, as the agent takes them."""
    endpoint = site.store_endpoint_url or (login.endpoint_url if login else None)
    try:
        session = login.session if login else boto3.Session()
        # It sends nothing. It only resolves the endpoint and the region, as any AWS tool would.
        found = session.client("s3", region_name=site.store_region, endpoint_url=endpoint).meta
        url, region = found.endpoint_url, _region(found)
        if url in ("https://s3.amazonaws.com", _AWS.format(region=region)):
            # The agent fills it in, once AWS has told it where the bucket is.
            url = _AWS
        return url, region, _credentials(session)
    except boto_errors.NoCredentialsError:
        raise ShotrelayError(
            f"{site.store}: there are no AWS credentials: set the AWS_* variables, "
            f"~/.aws/credentials or the site's store_conn_id",
            Code.S3_DENIED,
        ) from None
    except _BROKEN_CONNECTION as error:
        raise TemporaryError(
            f"{site.store}: {printable(str(error))[:300]}: "
            f"check the network and the site's store_endpoint_url",
            Code.S3_UNAVAILABLE,
        ) from None
    except (boto_errors.BotoCoreError, boto_errors.ClientError, ValueError) as error:
        raise ShotrelayError(
            f"{site.store}: {printable(str(error))}: check the AWS settings, "
            f"and the site's store_region and store_endpoint_url",
            Code.S3_REFUSED,
        ) from None


def _region(meta: Any) -> str:
    return str(meta.region_name).replace("aws-global", "us-east-1")


def _credentials(session: boto3.Session) -> Credentials:
    if (credentials := session.get_credentials()) is None:
        raise boto_errors.NoCredentialsError
    keys = credentials.get_frozen_credentials()
    return Credentials(keys.access_key, keys.secret_key, keys.token)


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
        status, code = _status(error), _code(error)
        answer = f"S3 answers {status} {printable(code)}"
        if status >= 500:
            raise BadResponseError(answer) from None
        if code == "NoSuchKey":
            raise ObjectError(GONE.reason, GONE.code) from None
        if code == "InvalidObjectState":
            raise ObjectError(
                f"{answer}; it is archived, so restore it at the source", Code.ARCHIVED
            ) from None
        if _is_temporary(error):
            raise
        raise ObjectError(
            f"{answer}: check that the source's credentials may read it", Code.S3_DENIED
        ) from None


def _is_temporary(error: boto_errors.ClientError) -> bool:
    return _status(error) >= 500 or _status(error) in (408, 429) or _code(error) in _TEMPORARY_CODES


def _code(error: boto_errors.ClientError) -> str:
    return error.response.get("Error", {}).get("Code", "")


def _status(error: boto_errors.ClientError) -> int:
    return error.response.get("ResponseMetadata", {}).get("HTTPStatusCode", 0)
