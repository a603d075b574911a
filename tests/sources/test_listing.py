"""A bucket is listed folder by folder in parallel, and every key comes exactly once."""

import random
import re
import threading
from collections import Counter
from dataclasses import replace
from urllib.parse import parse_qs, urlsplit

import pytest

from bench import listing_server
from bench.synthetic_listing import Keys
from shotrelay.cancel import Cancel
from shotrelay.errors import CancelledError, ShotrelayError
from shotrelay.sources import parallel_listing
from shotrelay.sources.interface import Batch
from shotrelay.steps.scan.scan import scan
from tests.support import s3_proxy
from tests.support.s3_proxy import error

pytestmark = pytest.mark.slow


@pytest.fixture
def proxy(world, s3, no_waits, monkeypatch):
    """Its pages have three entries, and it notes the prefixes that are asked for."""
    monkeypatch.setattr("botocore.retries.standard.ExponentialBackoff.delay_amount", lambda *_: 0)
    with s3_proxy.serve(s3.endpoint) as proxy:

        def page(request):
            proxy.asked.append(prefix_of(request))
            return proxy.forward(replace(request, target=f"{request.target}&max-keys=3"))

        proxy.asked, proxy.page, proxy.tamper = [], page, page
        world.site("here")
        yield proxy


def prefix_of(request):
    return parse_qs(urlsplit(request.target).query).get("prefix", [""])[0]


def fill(world, s3, proxy, keys):
    world.bucket(s3, "here", ["here"], dict.fromkeys(keys, b""), endpoint_url=proxy.endpoint)


def listed(world):
    with world.context() as ctx:
        batches = ctx.sources.bucket("lhd").listing(None, ctx.cancel)
        return sorted(file[0].decode() for batch in batches for file in batch.files)


FOLDERS = [f"{folder}/{number}" for folder in "abc" for number in range(4)]


@pytest.mark.parametrize("most_waiting", [0, 10_000])
@pytest.mark.parametrize("seed", range(2))
def test_every_key_comes_once_however_the_folders_are_split(
    world, s3, proxy, monkeypatch, seed, most_waiting
):
    monkeypatch.setattr(parallel_listing, "_MOST_WAITING", most_waiting)
    chance, names = random.Random(seed), ["a", "a.b", "a0", "", "+ %2F", "核"]
    keys = {"a/" + "/".join(chance.choices(names, k=chance.randint(2, 4))) for _ in range(70)}
    keys |= {"a", "a/", "a/a", "b"}
    fill(world, s3, proxy, keys)

    assert listed(world) == sorted(keys)
    assert max(prefix.count("/") for prefix in proxy.asked) > 1


def test_large_folders_are_listed_at_the_same_time(world, s3, proxy):
    fill(world, s3, proxy, FOLDERS)
    together = threading.Barrier(3, timeout=60)

    def tamper(request):
        if prefix_of(request):
            together.wait()
        return proxy.page(request)

    proxy.tamper = tamper

    assert listed(world) == FOLDERS
    assert Counter(proxy.asked) == {"": 2, "a/": 2, "b/": 2, "c/": 2}


def test_small_folders_cost_no_request_of_their_own(world, s3, proxy):
    keys = [f"{number:04}/file" for number in range(1001)]
    fill(world, s3, proxy, keys)
    proxy.tamper = lambda request: proxy.asked.append(prefix_of(request)) or proxy.forward(request)

    assert listed(world) == keys
    assert proxy.asked == ["", ""]


def test_a_fault_at_the_start_of_a_folder_is_waited_out(world, s3, proxy):
    fill(world, s3, proxy, FOLDERS)
    faults = iter(range(9))

    def tamper(request):
        if prefix_of(request) == "b/" and next(faults, None) is not None:
            return error(503, "SlowDown")
        return proxy.page(request)

    proxy.tamper = tamper

    assert listed(world) == FOLDERS
    assert next(faults, None) is None


def test_one_folder_that_fails_fails_the_scan_and_nothing_is_gone(world, s3, proxy):
    def edited(pattern, new):
        return lambda r: replace(answer := proxy.page(r), body=re.sub(pattern, new, answer.body))

    def only_in_b(fault):
        return lambda request: (fault if prefix_of(request) == "b/" else proxy.page)(request)

    fill(world, s3, proxy, FOLDERS)
    with world.context() as ctx:
        scan(ctx, "lhd")
        for fault in (
            lambda _: error(403, "AccessDenied"),
            edited(rb"<Size>0", b"<Size>none"),
            edited(rb"<Key>b/0</Key>", b""),
            edited(rb"</Contents>", b"</Content>"),
            edited(b"<IsTr", b"<CommonPrefixes><Prefix>b/</Prefix></CommonPrefixes><IsTr"),
        ):
            proxy.tamper = only_in_b(fault)
            with pytest.raises(ShotrelayError, match=r"S3 answers|listing"):
                scan(ctx, "lhd", accept_gone=True)
            assert world.sql("SELECT count(*), count(gone_at) FROM revision") == [(12, 0)]


def test_a_folder_that_cannot_be_asked_for_is_a_problem(world, s3, proxy):
    def tamper(request):
        answer = proxy.page(request)
        return replace(answer, body=answer.body.replace(b"<Prefix>c/", b"<Prefix>caf%E9/"))

    fill(world, s3, proxy, FOLDERS)
    proxy.tamper = tamper

    with world.context() as ctx:
        scan(ctx, "lhd")

    (problem,) = world.json("status", status=1)["problems"]
    assert (problem["key"], "isn't UTF-8" in problem["reason"]) == ("caf\ufffd/", True)


@pytest.mark.parametrize("ending", ["closed", "cancelled"])
def test_the_walks_end_with_their_reader(ending):
    cancel, threads = Cancel(), set()

    def endless(folder, hand_over, cancel):
        threads.add(threading.current_thread())
        while True:
            yield Batch([])

    batches = parallel_listing.fan_out(endless, map(str, range(100)), cancel)
    next(batches)
    if ending == "closed":
        batches.close()
    else:
        cancel.set()
        with pytest.raises(CancelledError):
            list(batches)

    for thread in list(threads):
        thread.join(60)
        assert not thread.is_alive()
    assert 0 < len(threads) <= parallel_listing.AT_ONCE


def test_a_rescan_of_an_archive_like_lhds_rewrites_no_row(world, tmp_path):
    world.site("here")
    versions = "SELECT id, xmin::text, xmax::text, ctid::text FROM revision ORDER BY id"
    with listing_server.serve(0.001, 0, tmp_path / "log") as endpoint:
        bucket = type("Bucket", (), {"bucket": "synthetic", "endpoint": endpoint})
        world.bucket(bucket, "here", ["here"])
        with world.context() as ctx:
            assert scan(ctx, "lhd").new == len(Keys(0.001))
            before = world.sql(versions)
            scan(ctx, "lhd")

    assert world.sql(versions) == before
    assert world.sql("SELECT count(DISTINCT campaign), count(*) - count(shot) FROM revision") == [
        (28, 0)
    ]
