"""Credentials, CAs and proxies, for the worker and for a node that has none of them."""

import json
import os
import re
import threading

import boto3
import pytest

from shotrelay.admin.doctor import examine
from shotrelay.agent.client import Agent
from shotrelay.agent.spool import Pack
from shotrelay.cli import foreground
from shotrelay.config import load
from shotrelay.errors import UsageError
from shotrelay.sites.credentials import AwsLogin
from shotrelay.steps.plan.plan import plan
from shotrelay.steps.scan.scan import scan
from tests.support import s3_proxy
from tests.support.stores import S3Store
from tests.support.tls import certificate, secured, tunnel_to
from tests.support.world import read, shots

FILES = shots([1, 2])


@pytest.fixture
def profiles(tmp_path, monkeypatch):
    path = tmp_path / "credentials"
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(path))

    def save(**named):
        sections = (
            f"[{name}]\n"
            + "".join(f"{key} = {value}\n" for key, value in (keys(name) | more).items())
            for name, more in named.items()
        )
        path.with_suffix(".part").write_text("".join(sections))
        path.with_suffix(".part").rename(path)

    return save


def keys(name):
    return {"aws_access_key_id": f"{name}-key", "aws_secret_access_key": f"{name}-secret"}


def private_source(world, s3, endpoint, files=FILES, origin="tokyo", **more):
    more |= {"anonymous": False, "endpoint_url": endpoint}
    return world.bucket(s3, origin, ["rec"], files, **more)


def test_each_node_gets_only_the_credentials_of_its_bucket(world, s3, sshd, profiles, monkeypatch):
    profiles(archive={}, copies={})
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "worker-key")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "worker-secret")
    told, signers, send = {"tokyo": "", "rec": ""}, set(), Agent._send

    def overhear(self, message, encode=None):
        told[self._site] += json.dumps(
            message, default=lambda v: repr(vars(getattr(v, "value", self)))
        )
        send(self, message, encode)

    def note(request):
        signer = re.search(r"Credential=([\w-]+)", request.headers["authorization"])[1]
        signers.add((signer, "copies" in request.target))
        return proxy.forward(request)

    with s3_proxy.serve(s3.endpoint) as proxy:
        proxy.tamper = note
        world.site("tokyo", sshd=sshd, store=False)
        store = S3Store(s3)
        world.site(
            "rec", store=store.top, store_endpoint_url=proxy.endpoint, store_profile="copies"
        )
        world.link("tokyo", "rec")
        files = {f"lhd/{key}": content for key, content in FILES.items()}
        source = private_source(world, s3, proxy.endpoint, files, aws_profile="archive")
        source["url"] += "/lhd"
        monkeypatch.setattr(Agent, "_send", overhear)

        assert world.json("sync")["files"] == len(FILES)

    assert signers == {("archive-key", False), ("copies-key", True)}
    secrets = {site: set(re.findall(r"(\w+)-secret", text)) for site, text in told.items()}
    assert secrets == {"tokyo": {"archive"}, "rec": {"copies"}}


def test_a_profile_that_is_missing_names_its_key(world, s3):
    world.site("rec", store="s3://copies", store_endpoint_url=s3.endpoint, store_profile="nope")
    private_source(world, s3, s3.endpoint, origin="rec", aws_profile="none")

    said = " ".join(world.run("doctor", status=1).out.split())

    assert "sources.lhd.aws_profile" in said and "sites.rec.store_profile" in said


@pytest.fixture
def behind_tls(s3, tmp_path):
    """Go never sends a loopback address to a proxy. 0.0.0.0 reaches this machine too."""
    certificate(tmp_path / "own", "0.0.0.0", certificate(tmp_path / "ca"), is_ca=False)
    with secured(s3.endpoint, tmp_path / "own") as server:
        server.endpoint = f"https://0.0.0.0:{server.server_port}"
        yield server


def far_sites(world, s3, sshd, endpoint, **keys):
    world.site("tokyo", sshd=sshd, store=False, **keys)
    world.site("rec", sshd=sshd, store=S3Store(s3).top, store_endpoint_url=endpoint, **keys)
    world.link("tokyo", "rec")
    source = private_source(
        world, s3, endpoint, {f"lhd/{key}": data for key, data in FILES.items()}
    )
    source["url"] += "/lhd"
    return source


def test_a_private_ca_and_a_proxy_reach_the_nodes(world, s3, sshd, profiles, behind_tls, tmp_path):
    with tunnel_to(behind_tls.server_port) as tunnel:
        far_sites(world, s3, sshd, behind_tls.endpoint, environment={"HTTPS_PROXY": tunnel.url})
        profiles(default={})
        assert "name its CA" in " ".join(world.run("sync", status=1).err.split())
        profiles(default={"ca_bundle": tmp_path / "ca"})

        assert world.json("sync")["files"] == len(FILES)

    assert {b"Go-http-client" in head for head in tunnel.heads} == {True, False}


@pytest.mark.filterwarnings("ignore:Unverified HTTPS")
@pytest.mark.parametrize("verify", ["ca", False])
def test_a_connections_verify_reaches_the_nodes(world, s3, sshd, behind_tls, tmp_path, verify):
    class Connections:
        def aws(self, _):
            return AwsLogin(boto3.Session("key", "secret"), None, verify and str(tmp_path / verify))

    far_sites(world, s3, sshd, behind_tls.endpoint)["aws_conn_id"] = "lab"
    world.settings["sites"]["rec"]["store_conn_id"] = "lab"

    with world.context(connections=Connections()) as ctx:
        scan(ctx, "lhd")
        (outcome,) = foreground.deliver(ctx, [plan(ctx, "lhd")])

    assert outcome.files == len(FILES)


@pytest.mark.slow
def test_doctor_finds_that_a_node_cannot_reach_the_source(
    world, s3, sshd, profiles, behind_tls, tmp_path
):
    profiles(default={"ca_bundle": tmp_path / "ca"})
    world.site("tokyo", sshd=sshd, store=False, environment={"HTTPS_PROXY": "http://127.0.0.1:1"})
    world.site("rec")
    world.link("tokyo", "rec")
    private_source(world, s3, behind_tls.endpoint)

    found = {check.subject: check for check in examine(load(world.save()))}

    assert found["source lhd"].status == "ok"
    assert found["sample of lhd at tokyo"].status == "failed"
    assert "HTTPS_PROXY in the site's environment" in found["sample of lhd at tokyo"].detail


def expiring(proxy, profiles, is_due):
    """The first token expires when a request `is_due`, and the file then has the second."""
    expired = threading.Event()
    profiles(default={"aws_session_token": "first"})

    def tamper(request):
        if request.headers["x-amz-security-token"] == "first" and is_due(request):
            profiles(default={"aws_session_token": "second"})
            expired.set()
            return s3_proxy.error(400, "ExpiredToken")
        return proxy.forward(request)

    proxy.tamper = tamper
    return expired


@pytest.mark.parametrize("method", ["GET", "HEAD"])
def test_a_token_that_expires_at_the_worker_is_read_again(world, s3, profiles, method):
    with s3_proxy.serve(s3.endpoint) as proxy:
        world.pair()
        private_source(world, s3, proxy.endpoint)
        expired = expiring(proxy, profiles, lambda request: request.method == method)

        assert world.json("sync")["files"] == len(FILES)

    assert expired.is_set()


@pytest.mark.slow
def test_one_download_outlasts_its_token(world, s3, sshd, profiles):
    """Its first part takes longer than the token lasts, so starting again would never help."""
    content, tokens = os.urandom(51 * 2**20), []
    profiles(default={"aws_session_token": "first"})

    def slowly(request):
        if request.downloads:
            tokens.append(request.headers["x-amz-security-token"])
            if not request.start:
                profiles(default={"aws_session_token": "second"})
                threading.Event().wait(9)
        return proxy.forward(request)

    with s3_proxy.serve(s3.endpoint) as proxy:
        proxy.tamper = slowly
        world.site("rec", sshd=sshd)
        private_source(world, s3, proxy.endpoint, {"large": content}, origin="rec")
        world.run("sync")

    assert tokens == ["first", "second"]
    assert read(world.store("rec")) == {"large": content}


def test_objects_that_kms_has_encrypted_are_packed_once(world, s3, profiles, monkeypatch):
    profiles(default={})
    packs, call = [], Pack.call
    monkeypatch.setattr(Pack, "call", lambda *args: packs.append(1) or call(*args))

    def encrypt(request):
        answer = proxy.forward(request)
        answer.body = re.sub(rb"(<ETag>[^<]*?)[0-9a-f]{32}", rb"\g<1>" + b"a" * 32, answer.body)
        answer.headers |= {"etag": f'"{"a" * 32}"', "x-amz-server-side-encryption": "aws:kms"}
        return answer

    with s3_proxy.serve(s3.endpoint) as proxy:
        proxy.tamper = encrypt
        world.site("rec")
        private_source(world, s3, proxy.endpoint, origin="rec")
        world.run("sync")

    assert read(world.store("rec")) == FILES
    assert len(packs) == 1


def test_profiles_do_not_hide_that_a_store_is_inside_its_source(world):
    world.site("rec", store="s3://raw/copies", store_profile="writer")
    world.settings["sources"]["raw"] = {"url": "s3://raw", "origin": "rec", "aws_profile": "reader"}

    with pytest.raises(UsageError, match="is inside"):
        load(world.save())
