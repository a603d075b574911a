"""A source's S3 client, which outlasts its credentials, and the same access for s5cmd."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import botocore.config
import botocore.exceptions as boto_errors
import botocore.parsers

from shotrelay.agent.client import Credentials, Renewable
from shotrelay.codes import Code
from shotrelay.config import Source
from shotrelay.errors import ShotrelayError, TemporaryError, UsageError
from shotrelay.sites.credentials import AwsLogin, Connections
from shotrelay.sources import s3_login
from shotrelay.sources.s3_pages import take_objects
from shotrelay.text import printable

_TEMPORARY_CODES = {"SlowDown", "RequestTimeout", "Throttling", "ExpiredToken"}
# s5cmd must not fall back on an identity that the node happens to have.
_NO_OTHER_IDENTITY: dict[str, str | None] = {
    "AWS_EC2_METADATA_DISABLED": "true",
    "AWS_SHARED_CREDENTIALS_FILE": "/dev/null",
    **dict.fromkeys(("AWS_PROFILE", "AWS_DEFAULT_PROFILE", "AWS_SDK_LOAD_CONFIG")),
    **dict.fromkeys(("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN")),
    **dict.fromkeys(("AWS_ACCESS_KEY", "AWS_SECRET_KEY", "AWS_WEB_IDENTITY_TOKEN_FILE")),
}


class Access(NamedTuple):
    """What s5cmd needs to see what the scan saw."""

    flags: list[str]
    env: dict[str, str | None]
    certificates: str
    credentials: Renewable | None = None


class Client:
    def __init__(self, name: str, source: Source, connections: Connections, at_once: int) -> None:
        self._key, self._source = f"sources.{name}", source
        self._connections, self._at_once = connections, at_once
        self._renewing = threading.Lock()
        with self.explained():
            self._use(self._log_in())

    def call(self, method: str, **options: Any) -> Any:
        """After a refusal it tries once more, if there are newer credentials."""
        client = self._client
        try:
            return getattr(client, method)(**options)
        except boto_errors.ClientError as error:
            # An answer to HEAD has no body that could say that a token has expired.
            if self._source.anonymous or status(error) not in (400, 401, 403):
                raise
            if self._client is client:
                self._newest()
            if self._client is client:
                raise
        return getattr(self._client, method)(**options)

    def access(self) -> Access:
        meta, region = self._client.meta, self._source.region
        flags, env = [], dict(_NO_OTHER_IDENTITY)
        if self._source.endpoint_url or not meta.endpoint_url.endswith(".amazonaws.com"):
            flags, region = ["--endpoint-url", meta.endpoint_url], s3_login.region_of(meta)
        if region:
            env["AWS_REGION"] = region
        trust = s3_login.trust(self._login, meta.endpoint_url)
        flags += ["--no-verify-ssl"] if trust.any_certificate else []
        if self._source.anonymous:
            return Access([*flags, "--no-sign-request"], env, trust.certificates)
        if (keys := self._newest()).token:
            return Access(flags, env, trust.certificates, Renewable(keys, self._newest))
        env |= {"AWS_ACCESS_KEY_ID": keys.key, "AWS_SECRET_ACCESS_KEY": keys.secret}
        return Access(flags, env, trust.certificates)

    def _log_in(self) -> AwsLogin:
        source = self._source
        return s3_login.log_in(self._connections, source.aws_conn_id, source.aws_profile)

    def _newest(self) -> Credentials:
        """Somebody may have put new credentials into the file or the connection."""
        with self._renewing, self.explained():
            if not s3_login.renews_itself(self._login):
                login = self._log_in()
                if s3_login.credentials(login) != s3_login.credentials(self._login):
                    self._use(login)
            return s3_login.credentials(self._login)

    def _use(self, login: AwsLogin) -> None:
        source = self._source
        config = botocore.config.Config(
            signature_version=botocore.UNSIGNED if source.anonymous else None,
            retries={"mode": "standard", "max_attempts": 3},
            connect_timeout=15,
            max_pool_connections=self._at_once,
            proxies=login.proxies,
        )
        endpoint = source.endpoint_url or login.endpoint_url
        try:
            client = login.session.client(
                "s3", source.region, endpoint_url=endpoint, verify=login.verify, config=config
            )
        except boto_errors.InvalidRegionError:
            raise UsageError(f'{self._key}.region: write it like "ap-northeast-1"') from None
        except ValueError:
            raise UsageError(
                f"{self._key}.endpoint_url: a host name may contain only letters, digits, - and ."
            ) from None
        # The * puts it before botocore's search for an error, which would parse the whole page too.
        client.meta.events.register("before-parse.*.ListObjectsV2", take_objects)
        self._login, self._client = login, client

    @contextmanager
    def explained(self) -> Iterator[None]:
        try:
            yield
        except boto_errors.ClientError as error:
            raise self._refusal(error) from None
        except (boto_errors.BotoCoreError, botocore.parsers.ResponseParserError) as error:
            raise s3_login.explain(
                error, self._source.url, f"{self._key}.", is_source=True
            ) from None

    def _refusal(self, error: boto_errors.ClientError) -> ShotrelayError:
        key, denied = self._key, status(error) in (401, 403)
        answer = f"{self._source.url}: S3 answers {status(error)} {printable(code(error))}"
        if code(error) == "ExpiredToken":
            return TemporaryError(f"{answer}: renew the source's credentials", Code.S3_UNAVAILABLE)
        if is_temporary(error):
            return TemporaryError(f"{answer}: try again later", Code.S3_UNAVAILABLE)
        if status(error) == 404:
            fix = f"check the bucket's name in {key}.url"
        elif not denied:
            fix = f"check {key}.region and endpoint_url"
        elif self._source.anonymous:
            fix = f"the bucket isn't public; remove {key}.anonymous and give credentials"
        else:
            fix = "check the credentials, and that they may list and get objects"
        return ShotrelayError(f"{answer}: {fix}", Code.S3_DENIED if denied else Code.S3_REFUSED)


def is_temporary(error: boto_errors.ClientError) -> bool:
    return status(error) >= 500 or status(error) in (408, 429) or code(error) in _TEMPORARY_CODES


def code(error: boto_errors.ClientError) -> str:
    return error.response.get("Error", {}).get("Code", "")


def status(error: boto_errors.ClientError) -> int:
    return error.response.get("ResponseMetadata", {}).get("HTTPStatusCode", 0)
