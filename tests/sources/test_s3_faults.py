"""S3 misbehaves. Nothing false is ever verified, and the next run makes the copy whole."""

import gzip
import itertools
import re
import time
from collections import Counter
from dataclasses import replace

import psutil
import pytest

from shotrelay.errors import ShotrelayError
from shotrelay.sources.s3_client import Client
from shotrelay.steps.scan.scan import scan
from tests.support import s3_proxy
from tests.support.s3_proxy import error, put_in_parts
from tests.support.world import read

pytestmark = pytest.mark.slow

# s5cmd fetches the first two, and boto3 the last.
FILES = {"a": b"first", "b": b"second", "c/": b"third"}
RANGE = 50 * 2**20


@pytest.fixture
def proxy(world, s3, no_waits, monkeypatch):
    monkeypatch.setattr("botocore.retries.standard.ExponentialBackoff.delay_amount", lambda *_: 0)
    with s3_proxy.serve(s3.endpoint) as proxy:
        world.site("here")
        world.bucket(s3, "here", ["here"], FILES, endpoint_url=proxy.endpoint)
        yield proxy


@pytest.fixture
def impatient(monkeypatch):
    """s5cmd's own retries take seconds."""
    access = Client.access

    def without_retries(self):
        found = access(self)
        return found._replace(flags=[*found.flags, "--retry-count", "0"])

    monkeypatch.setattr(Client, "access", without_retries)


def assert_holds(world, files):
    """The store has just these, the catalog says the same, and nothing else is left."""
    stored = {re.sub("/$", "/%shotrelay%name-", key): data for key, data in files.items()}
    assert read(world.store("here")) == stored
    coverage = world.json("status", status=None)["coverage"]
    assert sum(row["verified_files"] for row in coverage) == len(files)
    assert world.spooled() == []
    assert list(world.root.glob("here/**/.scratch-*")) == []
    processes = psutil.process_iter(["cwd"])
    assert [p for p in processes if (p.info["cwd"] or "").startswith(str(world.root))] == []


def assert_converges(world, proxy, files=FILES):
    proxy.mend()
    assert world.json("sync")["problems"] == []
    assert_holds(world, files)


def reasons(report):
    return {problem["key"]: problem["reason"] for problem in report["problems"]}


def spoil(proxy, request, fault):
    if fault != "cut":
        return error(*fault)
    answer = proxy.forward(request)
    answer.cut = True
    return answer


FAULTS = pytest.mark.parametrize("fault", [(503, "SlowDown"), "cut"], ids=["503", "cut"])


@FAULTS
def test_a_fault_that_passes_is_got_over_in_the_same_run(world, proxy, impatient, fault):
    seen = Counter()

    def tamper(request):
        seen[request.target] += 1
        bad = seen[request.target] <= (4 if request.lists or request.key == "c/" else 2)
        return spoil(proxy, request, fault) if bad else proxy.forward(request)

    proxy.tamper = tamper

    assert world.json("sync")["problems"] == []
    assert_holds(world, FILES)


@FAULTS
def test_an_object_that_s3_always_botches_costs_only_itself(world, proxy, impatient, fault):
    def tamper(request):
        bad = request.downloads and request.key != "a"
        return spoil(proxy, request, fault) if bad else proxy.forward(request)

    proxy.tamper = tamper

    assert reasons(world.json("sync", status=1)).keys() == {"b", "c/"}
    assert_holds(world, {"a": FILES["a"]})
    assert_converges(world, proxy)


def test_an_outage_is_blamed_on_no_object(world, proxy, impatient):
    requests = itertools.count()
    proxy.tamper = lambda r: (
        error(503, "ServiceUnavailable") if next(requests) else proxy.forward(r)
    )

    ((key, reason),) = reasons(world.json("sync", status=1)).items()

    assert (key, "503" in reason) == (None, True)
    assert_holds(world, {})
    assert_converges(world, proxy)


def test_a_listing_that_breaks_off_marks_nothing_as_gone(world, s3, proxy):
    def page(request):
        return proxy.forward(replace(request, target=f"{request.target}&max-keys=1"))

    def repeated(request):
        return page(replace(request, target=re.sub("continuation-token", "x", request.target)))

    def edited(pattern, new=b""):
        return lambda r: replace(answer := page(r), body=re.sub(pattern, new, answer.body))

    def later_pages(fault):
        return lambda request: (fault if "continuation-token" in request.target else page)(request)

    world.run("sync")
    s3.client.put_object(Bucket=s3.bucket, Key="d", Body=b"new")
    for fault in (
        lambda _: error(500, "InternalError"),
        lambda _: error(403, "AccessDenied"),
        lambda request: replace(page(request), cut=True),
        edited(rb"<Contents>.*"),
        edited(rb"(?s).+", b"<html>Sign in</html>"),
        edited(rb"<NextContinuationToken>.*</NextContinuationToken>"),
        repeated,
    ):
        proxy.tamper = later_pages(fault)
        with world.context() as ctx, pytest.raises(ShotrelayError):
            scan(ctx, "lhd")
        assert world.sql("SELECT count(*), count(gone_at) FROM revision") == [(3, 0)]
    assert_converges(world, proxy, FILES | {"d": b"new"})


@pytest.mark.parametrize("denied", ["listing", "objects"])
def test_an_acknowledged_403_does_not_fail_a_sync(world, proxy, denied):
    def tamper(request):
        refused = bool(request.lists) == (denied == "listing")
        return error(403, "AccessDenied") if refused else proxy.forward(request)

    proxy.tamper = tamper
    world.run("sync", status=1)
    world.run("problems", "acknowledge", "--all", "--reason", "asked them", "--until", "2d")

    problems = world.json("sync")["problems"]

    assert {(one["code"], one["status"]) for one in problems} == {("s3_denied", "acknowledged")}


def test_a_listing_goes_on_from_the_page_that_failed(world, proxy):
    pages = []

    def tamper(request):
        if not request.lists:
            return proxy.forward(request)
        pages.append("continuation-token" in request.target)
        if 1 < len(pages) < 10:
            return error(503, "SlowDown")
        return proxy.forward(replace(request, target=f"{request.target}&max-keys=2"))

    proxy.tamper = tamper

    assert world.json("sync")["files"] == len(FILES)
    assert pages.count(False) == 1


@pytest.mark.parametrize("now", [b"other", None], ids=str)
def test_an_object_that_changes_after_the_scan_is_left_for_the_next(world, s3, proxy, now):
    def tamper(request):
        if request.downloads and request.key != "b":
            target = {"Bucket": s3.bucket, "Key": request.key}
            s3.client.put_object(**target, Body=now) if now else s3.client.delete_object(**target)
        return proxy.forward(request)

    proxy.tamper = tamper

    found = reasons(world.json("sync", status=1))

    assert found.keys() == {"a", "c/"}
    assert all(re.search("changed" if now else "vanished", why) for why in found.values())
    assert_holds(world, {"b": FILES["b"]})
    assert_converges(world, proxy, {"b": FILES["b"]} | ({"a": now, "c/": now} if now else {}))


@pytest.mark.parametrize("change", ["replaced", "replaced in parts", "put back", "deleted"])
def test_two_versions_are_never_mixed_between_ranges(world, s3, proxy, change):
    old, new = b"o" * (RANGE + 1), b"n" * (RANGE + 1)
    changes = []

    def put(content):
        if change == "replaced":
            return s3.client.put_object(Bucket=s3.bucket, Key="large", Body=content)
        return put_in_parts(s3, "large", content)

    def tamper(request):
        if request.start < RANGE or changes:
            return proxy.forward(request)
        changes.append(change)
        s3.client.delete_object(Bucket=s3.bucket, Key="large") if change == "deleted" else put(new)
        answer = proxy.forward(request)
        if change == "put back":
            # S3's times have whole seconds.
            time.sleep(max(0, written + 2 - time.time()))
            put(old)
        return answer

    put(old)
    written, proxy.tamper = time.time(), tamper

    report = world.json("sync", status=None)

    assert changes == [change]
    if change == "put back":
        assert_holds(world, FILES | {"large": old})
    else:
        assert reasons(report).keys() == {"large"}
        assert_holds(world, FILES)
        assert_converges(world, proxy, FILES | ({} if change == "deleted" else {"large": new}))
    s3.client.delete_object(Bucket=s3.bucket, Key="large")


def test_a_download_with_a_wrong_byte_is_never_verified(world, proxy):
    def tamper(request):
        answer = proxy.forward(request)
        return replace(answer, body=answer.body.upper()) if request.downloads else answer

    proxy.tamper = tamper

    assert reasons(world.json("sync", status=1)).keys() == FILES.keys()
    assert_holds(world, {})
    assert_converges(world, proxy)


def test_archived_objects_wait_and_arrive_once_they_are_restored(world, s3, proxy):
    cold = {"cold": "GLACIER", "colder/": "DEEP_ARCHIVE"}
    for key, storage in cold.items():
        s3.client.put_object(Bucket=s3.bucket, Key=key, Body=b"ice", StorageClass=storage)

    found = reasons(world.json("sync", status=1))

    assert found.keys() == cold.keys()
    assert all("restore it" in reason for reason in found.values())
    assert_holds(world, FILES)
    for key in cold:
        s3.client.restore_object(Bucket=s3.bucket, Key=key, RestoreRequest={"Days": 1})
    assert_converges(world, proxy, FILES | dict.fromkeys(cold, b"ice"))


@pytest.mark.parametrize("server", ["kms", "weak", "none", "unlisted", "lookalike"])
def test_an_etag_that_is_no_md5_raises_no_false_alarm(world, proxy, server):
    def disguised(md5):
        return {"weak": f"v-{md5}", "unlisted": md5}.get(server, md5[::-1])

    def tamper(request):
        answer = proxy.forward(request)
        if request.lists:
            body = answer.body.decode().replace(".000Z", ".250Z")
            if server in ("none", "unlisted"):
                body = re.sub("<ETag>.*?</ETag>", "", body)
            answer.body = re.sub("[0-9a-f]{32}", lambda md5: disguised(md5[0]), body).encode()
        elif (md5 := answer.headers.pop("etag", "").strip('"')) and server != "none":
            answer.headers["etag"] = f'{"W/" * (server == "weak")}"{disguised(md5)}"'
        if server == "kms":
            answer.headers["x-amz-server-side-encryption"] = "aws:kms"
        return answer

    proxy.tamper = tamper
    if server == "lookalike":
        # Nothing tells it from damage, so a person has to say which it is.
        assert "check_etag = false" in reasons(world.json("sync", status=1))["a"]
        world.settings["sources"]["lhd"]["check_etag"] = False

    assert world.json("sync")["problems"] == []
    assert_holds(world, FILES)


def test_an_object_with_a_content_encoding_is_copied_as_it_is_stored(world, s3, proxy):
    packed = dict.fromkeys(["y.gz", "z.gz/"], gzip.compress(b"text"))
    for key, data in packed.items():
        s3.client.put_object(Bucket=s3.bucket, Key=key, Body=data, ContentEncoding="gzip")

    assert_converges(world, proxy, FILES | packed)
