"""How a node reaches a store on MinIO: credentials, certificates and a proxy."""

import ssl
import subprocess
import threading

import boto3
import pytest

from shotrelay import programs, stores
from shotrelay.agent.node import Prepare
from shotrelay.cancel import Cancel
from shotrelay.config import Site
from shotrelay.errors import TemporaryError
from shotrelay.sites.credentials import NoConnections
from shotrelay.sources.s3_login import for_store
from tests.support import s3_proxy
from tests.support.minio import KEY, SECRET
from tests.support.s3_proxy import error
from tests.support.tls import certificate, secured, tunnel_to
from tests.support.world import shots

pytestmark = pytest.mark.slow

ARCHIVE = shots(range(948600, 948603))


@pytest.fixture
def proxy(minio):
    with s3_proxy.serve(minio.endpoint) as proxy:
        yield proxy


class Tokens:
    """Real temporary credentials, in a profile that a login program keeps fresh."""

    def __init__(self, minio, path):
        session = boto3.Session(KEY, SECRET, region_name="us-east-1")
        self._sts, self._path = session.client("sts", endpoint_url=minio.endpoint), path
        self.given = []
        self.rotate()

    def rotate(self):
        role = "arn:aws:iam::000000000000:role/any"
        new = self._sts.assume_role(RoleArn=role, RoleSessionName="test")["Credentials"]
        self.given.append(new)
        draft = self._path.with_suffix(".new")
        draft.write_text(
            f"[default]\naws_access_key_id = {new['AccessKeyId']}\n"
            f"aws_secret_access_key = {new['SecretAccessKey']}\n"
            f"aws_session_token = {new['SessionToken']}\n"
        )
        draft.rename(self._path)

    def expired(self, request):
        return request.headers["x-amz-security-token"] != self.given[-1]["SessionToken"]


@pytest.fixture
def tokens(minio, tmp_path, monkeypatch):
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(tmp_path / "credentials"))
    return Tokens(minio, tmp_path / "credentials")


def test_a_token_that_expires_during_a_call_is_renewed(world, minio, proxy, tokens, monkeypatch):
    world.site("rec", store=f"s3://{minio.bucket}/copies", store_endpoint_url=proxy.endpoint)
    world.directory("rec", ["rec"], ARCHIVE)
    # A step that is tried again would get new credentials anyway.
    monkeypatch.setattr(Cancel, "sleep", lambda *_: pytest.fail("a step was tried again"))
    # It expires at the first request of each method for a file, so in the middle of a call.
    methods, turn = {"GET", "PUT", "HEAD"}, threading.Lock()

    def expire(request):
        with turn:
            if request.key.startswith("copies/lhd/") and request.method in methods:
                methods.remove(request.method)
                tokens.rotate()
        return error(400, "ExpiredToken") if tokens.expired(request) else proxy.forward(request)

    proxy.tamper = expire
    said = world.run("sync")
    assert world.sql("SELECT count(*) FROM volume") == [(1,)]
    world.sql("DROP SCHEMA shotrelay CASCADE")
    world.run("catalog", "rebuild")

    assert methods == set()
    assert world.sql("SELECT count(*) FROM problem") == [(0,)]
    assert not any(one["SecretAccessKey"] in said.out + said.err for one in tokens.given)


@pytest.mark.parametrize("lost", [False, True])
def test_a_token_that_cannot_be_renewed_is_a_temporary_error(world, minio, proxy, tokens, lost):
    world.site("rec", store=f"s3://{minio.bucket}/copies", store_endpoint_url=proxy.endpoint)
    world.directory("rec", ["rec"])
    proxy.tamper = lambda _: error(400, "ExpiredToken")
    with world.context() as ctx:
        node = ctx.sites.open("rec")
        store = stores.describe(node, None, NoConnections())
        assert tokens.given[0]["SecretAccessKey"] not in repr(store)
        if lost:
            (world.root / "credentials").unlink()
        with pytest.raises(TemporaryError, match="no AWS credentials" if lost else "ExpiredToken"):
            Prepare(node.site.spool, store).call(node.agent, Cancel())


@pytest.mark.parametrize(
    ("region", "expected"),
    [
        (None, ("https://s3.{region}.amazonaws.com", "us-east-1")),
        ("ap-northeast-1", ("https://s3.{region}.amazonaws.com", "ap-northeast-1")),
        ("cn-north-1", ("https://s3.cn-north-1.amazonaws.com.cn", "cn-north-1")),
    ],
)
def test_the_server_of_a_store_at_aws(monkeypatch, region, expected):
    """Nothing is sent."""
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", KEY)
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", SECRET)
    found = for_store("rec", Site(spool="/s", store="s3://copies", store_region=region), None)
    assert (found.endpoint, found.region) == expected


def check(bucket, *flags, **env):
    """What the agent says of a bucket that is no store. It can say that only if it reached it."""
    argv = [programs.agent(), "check", f"s3://{bucket}", *flags]
    result = subprocess.run(
        argv, env={"HOME": "/nonexistent"} | env, capture_output=True, text=True
    )
    assert result.returncode == 1
    return result.stderr


REACHED = "is not a store"
KEYS = {"AWS_ACCESS_KEY_ID": KEY, "AWS_SECRET_ACCESS_KEY": SECRET}


def test_the_agent_alone_takes_a_profile_and_guesses_no_server(minio, tmp_path):
    (tmp_path / ".aws").mkdir()
    (tmp_path / ".aws/config").write_text(f"[profile Lab]\nendpoint_url = {minio.endpoint}\n")
    (tmp_path / ".aws/credentials").write_text(
        f"[Lab]\naws_access_key_id = {KEY}\naws_secret_access_key = {SECRET}\n"
    )
    assert REACHED in check(minio.bucket, HOME=tmp_path, AWS_PROFILE="Lab")
    assert "no AWS credentials" in check(minio.bucket, "--endpoint-url", minio.endpoint)
    assert "no S3 server is named" in check(minio.bucket, **KEYS)


@pytest.mark.parametrize("variable", ["SSL_CERT_FILE", "AWS_CA_BUNDLE"])
def test_a_store_behind_a_private_ca(world, minio, tmp_path, monkeypatch, variable):
    ca, own = tmp_path / "ca", tmp_path / "own"
    certificate(own, issuer=certificate(ca), is_ca=False)
    with secured(minio.endpoint, own, ssl.TLSVersion.TLSv1_2) as proxy:
        assert "name its CA" in check(minio.bucket, "--endpoint-url", proxy.endpoint, **KEYS)
        for name, value in (KEYS | {variable: str(ca)}).items():
            monkeypatch.setenv(name, value)
        world.site("rec", store=f"s3://{minio.bucket}/copies", store_endpoint_url=proxy.endpoint)
        world.directory("rec", ["rec"], shots([948600], size=2**20))
        world.run("sync")


@pytest.mark.parametrize(
    ("own", "trusted", "expected"),
    [
        ({}, "own", REACHED),
        ({}, "other", "name its CA"),
        ({"days": -1}, "own", "expired"),
        ({"host": "127.0.0.3"}, "own", "not valid for name"),
    ],
)
def test_a_self_signed_certificate_counts_only_if_trusted(minio, tmp_path, own, trusted, expected):
    certificate(tmp_path / "own", **own)
    certificate(tmp_path / "other")
    with secured(minio.endpoint, tmp_path / "own") as proxy:
        env = KEYS | {"SSL_CERT_FILE": tmp_path / trusted}
        assert expected in check(minio.bucket, "--endpoint-url", proxy.endpoint, **env)


def test_https_proxy_is_used_for_https_only(minio, tmp_path):
    certificate(tmp_path / "own", host="127.0.0.2")
    with (
        secured(minio.endpoint, tmp_path / "own") as proxy,
        tunnel_to(proxy.server_port) as tunnel,
    ):
        env = KEYS | {"SSL_CERT_FILE": tmp_path / "own"}
        env["HTTPS_PROXY"] = tunnel.url
        # Nothing listens at this address.
        far = f"https://127.0.0.2:{proxy.server_port}"

        assert REACHED in check(minio.bucket, "--endpoint-url", minio.endpoint, **env)
        assert tunnel.heads == []
        assert REACHED in check(minio.bucket, "--endpoint-url", far, **env)

    assert tunnel.heads[0].startswith(b"CONNECT 127.0.0.2:")
    assert b"Basic bWU6d29yZA==" in tunnel.heads[0]
