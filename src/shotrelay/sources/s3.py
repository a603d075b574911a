"""An S3 prefix, listed with boto3 from here, and what s5cmd needs at a site to reach S3."""

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import datetime
from typing import Any

import boto3
import botocore.config
import botocore.exceptions as boto_errors
import botocore.parsers
import botocore.utils

from shotrelay.cancel import Cancel
from shotrelay.config import Site, Source
from shotrelay.config.model import S3_SCHEME
from shotrelay.errors import PassingError, ShotrelayError
from shotrelay.logins import AwsLogin
from shotrelay.sources.archive import Batch, Listed
from shotrelay.text import printable

_MODE = 0o644
_DIRECTORY_MODE = 0o755
_HEADS_AT_ONCE = 16
_PASSING_CODES = {"SlowDown", "RequestTimeout", "Throttling", "ExpiredToken"}
_BROKEN_CONNECTION = (
    boto_errors.ConnectionError,
    boto_errors.HTTPClientError,
    boto_errors.IncompleteReadError,
    botocore.parsers.ResponseParserError,
)


@dataclass(frozen=True)
class Head:
    token: str
    etag_is_opaque: bool
    """Encryption with KMS or a customer's key gives an ETag that only looks like an MD5."""


class Bucket:
    def __init__(self, name: str, source: Source, login: AwsLogin | None) -> None:
        self._key = f"sources.{name}"
        self._source = source
        self.name, _, prefix = source.url.removeprefix(S3_SCHEME).partition("/")
        self._prefix = f"{prefix}/" if prefix else ""
        with self._explained():
            self._session = login.session if login else boto3.Session()
            _parse_times_quickly(self._session)
            self._client = self._session.client(
                "s3",
                region_name=source.region,
                endpoint_url=source.endpoint_url or (login.endpoint_url if login else None),
                config=botocore.config.Config(
                    signature_version=botocore.UNSIGNED if source.anonymous else None,
                    retries={"mode": "standard", "max_attempts": 3},
                    connect_timeout=15,
                    max_pool_connections=_HEADS_AT_ONCE,
                ),
            )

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
        for folder in below:
            for page in self._pages(self._prefix + folder, cancel):
                objects = page.get("Contents", ())
                yield Batch([self._listed(o) for o in objects if o["Key"] != self._prefix])

    def check(self, cancel: Cancel) -> str:
        first = next(self._pages(self._prefix, cancel, MaxKeys=20))
        files = [found for found in first.get("Contents", ()) if found["Size"]]
        if not files:
            return f"{self._source.url} can be listed, and starts with no file"
        with self._explained():
            self._client.head_object(Bucket=self.name, Key=files[0]["Key"])
        return f"{self._source.url} can be listed and read"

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
            kms = found.get("ServerSideEncryption", "").startswith("aws:kms")
            return Head(_token(found), kms or "SSECustomerAlgorithm" in found)

        with self._explained(), ThreadPoolExecutor(_HEADS_AT_ONCE) as pool:
            return list(pool.map(head, keys))

    def s5cmd_access(self) -> tuple[list[str], dict[str, str]]:
        """The flags and environment with which s5cmd sees what the scan saw."""
        flags, env = _s5cmd_server(self._client, self._source.endpoint_url, self._source.region)
        if self._source.anonymous:
            return [*flags, "--no-sign-request"], env
        with self._explained():
            return flags, env | _s5cmd_credentials(self._session)

    def _pages(self, prefix: str, cancel: Cancel, **options: Any) -> Iterator[Any]:
        with self._explained():
            while True:
                cancel.check()
                page = self._client.list_objects_v2(Bucket=self.name, Prefix=prefix, **options)
                if "IsTruncated" not in page or (
                    page["IsTruncated"] and not page.get("NextContinuationToken")
                ):
                    # Taking this for the end would mark the rest of the archive as gone.
                    raise PassingError(
                        f"{self._source.url}: the answer is no whole S3 listing: "
                        f"check {self._key}.endpoint_url"
                    )
                yield page
                if not page["IsTruncated"]:
                    return
                options["ContinuationToken"] = page["NextContinuationToken"]

    def _listed(self, found: Any) -> Listed:
        key, size = found["Key"][len(self._prefix) :].encode(), found["Size"]
        mtime_ns = int(found["LastModified"].timestamp()) * 10**9
        if not size and key.endswith(b"/"):
            return key, "directory", 0, mtime_ns, _DIRECTORY_MODE, _token(found)
        return key, "file", size, mtime_ns, _MODE, _token(found)

    @contextmanager
    def _explained(self) -> Iterator[None]:
        url, key = self._source.url, self._key
        try:
            yield
        except boto_errors.ClientError as error:
            code = error.response.get("Error", {}).get("Code", "")
            status = _status(error)
            answer = f"{url}: S3 answers {status} {printable(code)}"
            if status >= 500 or status == 429 or code in _PASSING_CODES:
                raise PassingError(answer) from None
            if status == 404:
                mend = f"check the bucket's name in {key}.url"
            elif status not in (401, 403):
                mend = f"check {key}.region and endpoint_url"
            elif self._source.anonymous:
                mend = f"the bucket isn't public; remove {key}.anonymous and give credentials"
            else:
                mend = "check the credentials, and that they may list and get objects"
            raise ShotrelayError(f"{answer}: {mend}") from None
        except boto_errors.NoCredentialsError:
            raise ShotrelayError(
                f"{url}: there are no AWS credentials: give some through the AWS chain or "
                f"{key}.aws_conn_id, or set {key}.anonymous = true for a public bucket"
            ) from None
        except _BROKEN_CONNECTION as error:
            raise PassingError(
                f"{url}: {printable(str(error))[:300]}: check the network and {key}.endpoint_url"
            ) from None
        except boto_errors.BotoCoreError as error:
            raise ShotrelayError(f"{url}: {printable(str(error))}") from None


def store_access(site: Site, login: AwsLogin | None) -> tuple[list[str], dict[str, str]]:
    """The flags and environment with which the site's s5cmd reaches its store."""
    endpoint = site.store_endpoint_url or (login.endpoint_url if login else None)
    try:
        session = login.session if login else boto3.Session()
        # It sends nothing. It only resolves the endpoint and the region, as any AWS tool would.
        client = session.client("s3", region_name=site.store_region, endpoint_url=endpoint)
        flags, env = _s5cmd_server(client, endpoint, site.store_region)
        return flags, env | _s5cmd_credentials(session)
    except boto_errors.NoCredentialsError:
        raise ShotrelayError(
            f"{site.store}: there are no AWS credentials: give some through the AWS chain, "
            "or the site's store_conn_id"
        ) from None
    except _BROKEN_CONNECTION as error:
        raise PassingError(f"{site.store}: {printable(str(error))[:300]}") from None
    except (boto_errors.BotoCoreError, boto_errors.ClientError, ValueError) as error:
        raise ShotrelayError(f"{site.store}: {printable(str(error))}") from None


def _s5cmd_server(
    client: Any, endpoint_url: str | None, region: str | None
) -> tuple[list[str], dict[str, str]]:
    env = {"AWS_EC2_METADATA_DISABLED": "true"}
    endpoint = client.meta.endpoint_url
    if endpoint_url or not endpoint.endswith(".amazonaws.com"):
        env["AWS_REGION"] = client.meta.region_name.replace("aws-global", "us-east-1")
        return ["--endpoint-url", endpoint], env
    return [], env | ({"AWS_REGION": region} if region else {})


def _s5cmd_credentials(session: boto3.Session) -> dict[str, str]:
    if (credentials := session.get_credentials()) is None:
        raise boto_errors.NoCredentialsError
    frozen = credentials.get_frozen_credentials()
    return {
        "AWS_ACCESS_KEY_ID": frozen.access_key or "",
        "AWS_SECRET_ACCESS_KEY": frozen.secret_key or "",
        "AWS_SESSION_TOKEN": frozen.token or "",
    }


def _token(found: Any) -> str:
    return printable(found.get("ETag", "").strip('"')) or str(found["LastModified"].timestamp())


def _status(error: boto_errors.ClientError) -> int:
    return error.response.get("ResponseMetadata", {}).get("HTTPStatusCode", 0)


def _parse_times_quickly(session: boto3.Session) -> None:
    """botocore's parser of times takes half of a listing's CPU."""

    def parse(text: str) -> datetime:
        if text.endswith("Z"):
            return datetime.fromisoformat(text)
        return botocore.utils.parse_timestamp(text)

    factory = session._session.get_component("response_parser_factory")
    factory.set_parser_defaults(timestamp_parser=parse)
