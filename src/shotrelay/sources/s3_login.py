"""The login to one bucket: its credentials and CAs, for the worker and for a node."""

import functools
import os
import re
from dataclasses import replace
from pathlib import Path
from typing import Any

import boto3
import botocore.exceptions as boto_errors
import botocore.parsers
import certifi
from botocore.credentials import RefreshableCredentials

from shotrelay.agent.client import Credentials, Renewable
from shotrelay.agent.values import S3, Trust
from shotrelay.codes import Code
from shotrelay.config import Site
from shotrelay.errors import ShotrelayError, TemporaryError
from shotrelay.sites.credentials import AwsLogin, Connections
from shotrelay.text import printable

_AWS = "https://s3.{region}.amazonaws.com"
_BROKEN_CONNECTION = (
    boto_errors.ConnectionError,
    boto_errors.HTTPClientError,
    boto_errors.IncompleteReadError,
    botocore.parsers.ResponseParserError,
)
_CERTIFICATE = re.compile(r"-----BEGIN CERTIFICATE-----([^-]+)-----END CERTIFICATE-----")


def log_in(connections: Connections, conn_id: str | None, profile: str | None) -> AwsLogin:
    """A new session each time, since an old one never reads its files or its connection again."""
    login = connections.aws(conn_id) if conn_id else AwsLogin(boto3.Session(profile_name=profile))
    if login.verify is not None:
        return login
    # In botocore's order. It has no public way to ask which file it uses.
    named = login.session._session.get_config_variable("ca_bundle")
    return replace(login, verify=named or os.environ.get("REQUESTS_CA_BUNDLE") or None)


def credentials(login: AwsLogin) -> Credentials:
    if (found := login.session.get_credentials()) is None:
        raise boto_errors.NoCredentialsError
    keys = found.get_frozen_credentials()
    return Credentials(keys.access_key, keys.secret_key, keys.token)


def renews_itself(login: AwsLogin) -> bool:
    """True for a role, SSO or a `credential_process` that says when its token expires."""
    return isinstance(login.session.get_credentials(), RefreshableCredentials)


def trust(login: AwsLogin, endpoint: str) -> Trust:
    """A bundle often holds all public CAs too. The node has those, so they are left out."""
    if not endpoint.startswith("https:") or not isinstance(login.verify, str):
        return Trust(any_certificate=login.verify is False)
    try:
        private = _certificates(login.verify) - _public_certificates()
    except OSError as error:
        raise ShotrelayError(
            f"can't read the CAs in {login.verify}: {error.strerror}: correct AWS_CA_BUNDLE, the "
            "profile's ca_bundle or the connection's verify",
            Code.CONFIGURATION,
        ) from None
    pem = "-----BEGIN CERTIFICATE-----\n{}\n-----END CERTIFICATE-----\n"
    return Trust("".join(map(pem.format, sorted(private))))


def _certificates(path: str) -> set[str]:
    found = _CERTIFICATE.findall(Path(path).expanduser().read_text(errors="replace"))
    return {"".join(body.split()) for body in found}


@functools.cache
def _public_certificates() -> set[str]:
    return _certificates(certifi.where())


def region_of(meta: Any) -> str:
    return str(meta.region_name).replace("aws-global", "us-east-1")


def for_store(name: str, site: Site, connections: Connections) -> S3:
    """The site's store in S3, as the agent takes it."""

    def resolve() -> tuple[str, str, Credentials, Trust]:
        try:
            login = log_in(connections, site.store_conn_id, site.store_profile)
            endpoint = site.store_endpoint_url or login.endpoint_url
            # It sends nothing. It only resolves the endpoint and the region, as any AWS tool would.
            meta = login.session.client("s3", site.store_region, endpoint_url=endpoint).meta
            url, region = meta.endpoint_url, region_of(meta)
            return url, region, credentials(login), trust(login, url)
        except (boto_errors.BotoCoreError, boto_errors.ClientError, ValueError) as error:
            raise explain(error, str(site.store), f"sites.{name}.store_", is_source=False) from None

    url, region, keys, trusted = resolve()
    if url in ("https://s3.amazonaws.com", _AWS.format(region=region)):
        # The agent fills it in, once AWS has told it where the bucket is.
        url = _AWS
    shared = bool(site.node_name) and site.store_format == "files"
    return S3(url, region, Renewable(keys, lambda: resolve()[2]), site.spool, shared, trusted)


def explain(error: Exception, url: str, prefix: str, *, is_source: bool) -> ShotrelayError:
    """The keys to correct begin with `prefix`, like `sources.lhd.` or `sites.rec.store_`."""
    said = f"{url}: {printable(str(error))[:300]}"
    login = f"{prefix}aws_" if is_source else prefix
    match error:
        case boto_errors.NoCredentialsError():
            public = f", or set {prefix}anonymous = true for a public bucket" if is_source else ""
            return ShotrelayError(
                f"{url}: there are no AWS credentials: set the AWS_* variables, "
                f"~/.aws/credentials, {login}profile or {login}conn_id{public}",
                Code.S3_DENIED,
            )
        case boto_errors.ProfileNotFound():
            fix = f"add it to ~/.aws/credentials, or correct {login}profile"
            return ShotrelayError(f"{said}: {fix}", Code.CONFIGURATION)
        case _ if "CERTIFICATE_VERIFY_FAILED" in str(error):
            fix = "name its CA in AWS_CA_BUNDLE, a profile's ca_bundle or a connection's verify"
        case _ if isinstance(error, _BROKEN_CONNECTION):
            fix = f"check the network and {prefix}endpoint_url"
            return TemporaryError(f"{said}: {fix}", Code.S3_UNAVAILABLE)
        case _:
            fix = f"check the AWS settings, {prefix}region and {prefix}endpoint_url"
    return ShotrelayError(f"{said}: {fix}", Code.S3_REFUSED)
