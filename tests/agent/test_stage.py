import base64
import contextlib
import os
import socket
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote

import pytest

from shotrelay import programs
from tests.agent.driver import ENV, Refused, Site, alive, contents, eventually, revision


def start(site, endpoint, sizes, bucket="bucket", flags=("--retry-count", "0"), each=(), **more):
    return site.agent.start(
        "stage",
        slot=site.slot(),
        s5cmd=programs.s5cmd(),
        flags=["--endpoint-url", endpoint, *flags],
        env=ENV,
        bucket=bucket,
        objects=[dict(each, id=n, key=key, size=sizes[key]) for n, key in enumerate(sizes, 1)],
        **more,
    )


def stage(site, *args, **kwargs):
    result = site.agent.finish(start(site, *args, **kwargs))
    failed = {entry["id"]: entry["reason"] for entry in result["failed"]}
    botched = {entry["id"]: f"botched: {entry['reason']}" for entry in result["botched"]}
    return failed | botched | dict.fromkeys(result["unaskable"], "unaskable")


def staged(site):
    return contents(site.spool / "v/staged")


class Scripted(BaseHTTPRequestHandler):
    """An S3 that answers `data`, unless the server's `faults` name the key."""

    def do_HEAD(self):
        self.answer(200, b"", 4)

    def do_GET(self):
        key = unquote(self.path).removeprefix("/bucket/")
        self.server.fetched.append(key)
        match self.server.faults.get(key):
            case None:
                self.answer(200, b"data", 4)
            case "cut":
                self.answer(200, b"da", 4)
            case "hang":
                self.answer(200, b"da", 4)
                self.rfile.read(1)
            case (status, code):
                body = f"<Error><Code>{code}</Code><Message>no</Message></Error>".encode()
                self.answer(status, body, len(body))

    def answer(self, status, body, length):
        self.send_response(status)
        self.send_header("Content-Length", str(length))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


class Server(ThreadingHTTPServer):
    request_queue_size = 512

    def handle_error(self, *_):
        """s5cmd is stopped in the middle of requests, on purpose."""


@pytest.fixture
def scripted():
    with Server(("127.0.0.1", 0), Scripted) as server:
        server.faults, server.fetched = {}, []
        server.endpoint = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


def test_odd_keys_are_staged_packed_and_published(site, s3):
    keys = ["a/b", "a//b", "a", "../x", "a/../b", "/lead", "-dash", "s* ?#", "q'\"\\$x", "end "]
    keys += ["cr\r", "tab\t", "核融合", "p%20+", "x://y", ".", "L" * 900]
    objects = {key: key.encode() for key in keys} | {"empty": b""}
    for key, data in objects.items():
        s3.client.put_object(Bucket=s3.bucket, Key=key, Body=data)
    assert stage(site, s3.endpoint, {k: len(v) for k, v in objects.items()}, s3.bucket) == {}
    files = [revision(n, key, len(objects[key])) for n, key in enumerate(objects, 1)]
    published = site.publish(site.pack(files, staged=True))
    paths = {entry["key"]: entry["path"] for entry in published["escaped"]}
    assert contents(site.shown) == {paths.get(key, key): data for key, data in objects.items()}


def test_a_key_with_a_newline_is_staged(site, scripted):
    sizes = {"new\nline": 4, "plain": 4}
    assert stage(site, scripted.endpoint, sizes) == {}
    assert sorted(scripted.fetched) == list(sizes)
    assert staged(site) == {"1": b"data", "2": b"data"}


@pytest.mark.parametrize(
    ("objects", "filler", "advice"), [(400, 0, "no free inodes"), (40, 2990, "free some space")]
)
def test_a_spool_that_runs_out_while_s5cmd_writes_says_of_what(
    agent, small_disk, scripted, objects, filler, advice
):
    site = Site(agent, small_disk)
    (small_disk / "filler").write_bytes(bytes(filler << 10))
    with pytest.raises(Refused, match=f"^passing: cannot download .*/spool/.*{advice}"):
        stage(site, scripted.endpoint, {f"key{number}": 4 for number in range(objects)})


def test_a_bad_object_costs_only_itself(site, s3):
    for key in ("good", "resized", "slash/"):
        s3.client.put_object(Bucket=s3.bucket, Key=key, Body=b"data")
    s3.client.put_object(Bucket=s3.bucket, Key="cold", Body=b"data", StorageClass="GLACIER")
    sizes = {"good": 4, "resized": 3, "slash/": 4, "cold": 4, "absent": 4, "nul\0": 4}
    failed = stage(site, s3.endpoint, sizes, s3.bucket)
    words = {2: "size is 4", 3: "unaskable", 4: "archived", 5: "vanished", 6: "unaskable"}
    assert set(failed) == set(words)
    assert all(words[number] in reason for number, reason in failed.items())
    assert staged(site) == {"1": b"data"}


def test_an_object_that_comes_in_pieces_is_staged_only_when_it_is_whole(site):
    def bring(start, data):
        piece = {"start": start, "data": base64.b64encode(data).decode()}
        return stage(site, "http://127.0.0.1:0", {"slash/": 4}, each={"piece": piece})

    bring(0, b"old")
    bring(0, b"da")
    with pytest.raises(Refused, match=r"^passing: .*lost a piece"):
        bring(3, b"a")
    with pytest.raises(Refused, match=r"^permanent: .*within its object"):
        bring(2, b"ta!")
    assert "1" not in staged(site)
    assert bring(2, b"ta") == {}
    assert staged(site) == {"1": b"data"}


def test_a_denied_object_fails_alone_but_a_denied_volume_is_permanent(site, scripted):
    scripted.faults = {str(number): (403, "AccessDenied") for number in range(20)}
    denied = dict.fromkeys(scripted.faults, 4)
    with pytest.raises(Refused, match=r"^permanent: access to all 20"):
        stage(site, scripted.endpoint, denied)
    assert len(stage(site, scripted.endpoint, denied | {"open": 4})) == 20
    assert staged(site) == {"21": b"data"}


@pytest.mark.parametrize("code", ["InvalidAccessKeyId", "SignatureDoesNotMatch"])
def test_refused_credentials_are_permanent(site, scripted, code):
    scripted.faults = {"a": (403, code)}
    with pytest.raises(Refused, match=r"^permanent: .*credentials"):
        stage(site, scripted.endpoint, {"a": 4})


@pytest.mark.parametrize("fault", ["cut", (503, "SlowDown"), (500, "InternalError")], ids=str)
def test_a_passing_fault_keeps_what_arrived_and_only_the_rest_is_fetched_again(
    site, scripted, fault
):
    scripted.faults, sizes = {"bad": fault}, {"good": 4, "bad": 4, "empty": 0}
    [(number, reason)] = stage(site, scripted.endpoint, sizes).items()
    assert (number, reason.startswith("botched")) == (2, True)
    assert staged(site) == {"1": b"data", "3": b""}
    scripted.faults, scripted.fetched = {}, []
    assert stage(site, scripted.endpoint, sizes) == {}
    assert scripted.fetched == ["bad"]


def test_an_outage_ends_the_call_before_every_object_has_been_tried(site, scripted):
    scripted.faults = {str(number): (503, "ServiceUnavailable") for number in range(50_000)}
    with pytest.raises(Refused, match=r"^passing: .*503"):
        stage(site, scripted.endpoint, dict.fromkeys(scripted.faults, 4))
    assert len(scripted.fetched) < len(scripted.faults)


def test_an_unreachable_endpoint_is_a_passing_error(site):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        with pytest.raises(Refused, match=r"^passing: .*connection refused"):
            stage(site, f"http://127.0.0.1:{deaf.getsockname()[1]}", {"a": 4}, flags=())


def test_s5cmd_dies_with_the_agent_and_the_next_call_tidies_up(site, scripted, new_agent):
    scripted.faults, sizes = {"slow": "hang"}, {"quick": 4, "slow": 4}
    start(site, scripted.endpoint, sizes)
    eventually(lambda: "slow" in scripted.fetched and (site.spool / "v/staged/1").exists())
    children = {}
    for process in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            if (process / "cwd").readlink().is_relative_to(site.spool):
                children[process.name] = (process / "cmdline").read_bytes()
    [(pid, argv)] = children.items()
    assert b"very-secret" not in argv
    site.agent.kill()
    eventually(lambda: not alive(pid))

    site.agent, scripted.faults, scripted.fetched = new_agent(), {}, []
    assert stage(site, scripted.endpoint, sizes) == {}
    assert (scripted.fetched, staged(site)) == (["slow"], {"1": b"data", "2": b"data"})


def test_files_staged_before_a_restart_are_not_trusted(site, scripted):
    stage(site, scripted.endpoint, {"a": 4})
    (site.spool / "v/boot").write_text(f"{os.uname().nodename}\nan earlier boot\n")
    with pytest.raises(Refused, match=r"^damaged: .*restarted"):
        site.pack([revision(1, "a", 4)], staged=True)
    stage(site, scripted.endpoint, {"a": 4})
    assert scripted.fetched == ["a", "a"]


def test_s5cmd_is_given_no_object_that_the_read_rate_has_not_paid_for(site, s3):
    for key in ("small", "huge"):
        s3.client.put_object(Bucket=s3.bucket, Key=key, Body=b"data")
    rate = {"spool": site.spool, "name": "lhd", "bps": 8000}
    call = start(site, s3.endpoint, {"small": 4, "huge": 10**12}, s3.bucket, read_rate=rate)
    eventually((site.spool / "v/staged/1").exists)
    site.agent.send({"cancel": call})
    # Had it been fetched, its real size would have failed it and ended the call.
    with pytest.raises(Refused, match=r"^cancelled"):
        site.agent.finish(call)
    assert staged(site) == {"1": b"data"}
