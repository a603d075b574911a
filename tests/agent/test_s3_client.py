"""The agent's S3 client, on MinIO behind a proxy that cuts connections and refuses requests."""

import hashlib
import itertools
import random
import re
import shutil
import threading
from pathlib import Path
from types import SimpleNamespace

import pytest

from tests.agent.driver import MARKER, Refused, write
from tests.agent.kinds import SUPERSEDED, below, deliver, new_site, pack_from_store, vary
from tests.support import s3_proxy
from tests.support.s3_proxy import Answer, error

pytestmark = pytest.mark.slow

KINDS = ("s3 files", "s3 volumes")
MIB = 2**20


@pytest.fixture
def proxy(minio):
    with s3_proxy.serve(minio.endpoint) as proxy:
        yield proxy


@pytest.fixture
def site_of(agent, tmp_path, minio, proxy):
    through = SimpleNamespace(**vars(minio) | {"endpoint": proxy.endpoint})
    yield lambda kind: new_site(agent, tmp_path, kind, through)
    shutil.rmtree(tmp_path, ignore_errors=True)


def data(size, seed=1):
    return random.Random(seed).randbytes(size)


def of_data(request):
    return request.key.startswith("our copies/src/")


def hashes(entries):
    return [[entry["id"], entry["blake3"]] for entry in entries]


def audit(site, entries):
    """Each finding, by its file's key."""
    files = [{name: one[name] for name in ("key", "kind", "size", "blake3")} for one in entries]
    args = {"store": site.identity, "source": "src", "files": files, "volumes": []}
    found = site.agent.call("audit_read", **args, kept=[], read_rate=None)["files"]
    return {entries[index]["key"]: damage for index, damage in found}


@pytest.mark.parametrize("kind", KINDS)
def test_every_kind_of_name_is_signed_listed_and_read_back(site_of, kind):
    site = vary(site_of(kind), largest=300_000)
    write(site.root, {"a+b c%41&=~;,.": b"signs"})
    files = site.scan()
    entries = deliver(site, files)

    assert pack_from_store(site, entries, "x") == site.pack(files, "x")
    call = site.agent.start("audit_alone", store=site.identity, b3sum=False)
    assert site.agent.finish(call)["files"] > 20
    assert [event for event in site.agent.events[call] if "finding" in event] == []


def test_a_replaced_object_of_any_name_is_kept(site_of):
    site, names = site_of("s3 files"), ("a+b c%41&=?#", "核融合", "empty")
    old = {name: b"" if name == "empty" else name.encode() for name in names}
    site.deliver(old | {"cr\r": b"cr"}, "v1")
    site.deliver(dict.fromkeys([*names, "cr\r"], b"new"), "v2", sequence=2)

    kept = below(site.stored(), f"{SUPERSEDED}v2/replaced/")
    assert kept == old | {f"{MARKER}code-cr%0D": b"cr"}


def test_a_listing_of_many_pages_is_complete_or_fails(site_of, proxy):
    site = site_of("s3 files")
    site.deliver({"a": b"data"})
    for number in range(1001):
        site.put(f"src/stray/{number}", b"")

    call = site.agent.start("audit_alone", store=site.identity, b3sum=False)
    site.agent.finish(call)
    assert sum("finding" in event for event in site.agent.events[call]) == 1001

    def break_off(request):
        answer = proxy.forward(request)
        answer.body = re.sub(
            rb"<NextContinuationToken>.*</NextContinuationToken>", b"", answer.body
        )
        return answer

    proxy.tamper = break_off
    with pytest.raises(Refused, match=r"^passing: .*the listing ends too early"):
        site.agent.call("audit_alone", store=site.identity, b3sum=False)


def test_only_the_wanted_ranges_of_an_image_are_read(site_of, proxy):
    site = site_of("s3 volumes")
    write(site.root, {"a": b"first", "b": data(3 * MIB), "c": b"third", "d": b"", "e": b"fifth"})
    a, _, *rest = deliver(site, site.scan())
    read = []

    def measure(request):
        answer = proxy.forward(request)
        read.extend([len(answer.body)] * of_data(request))
        return answer

    proxy.tamper = measure
    assert pack_from_store(site, [a, *rest], "x")["hashes"] == hashes([a, *rest])
    assert len(read) == 2 and sum(read) < 20_000


@pytest.mark.parametrize("size", [3 * MIB, 40 * MIB])
def test_a_read_that_is_cut_goes_on_where_it_was(site_of, proxy, size):
    site, starts = site_of("s3 files"), []
    write(site.root, {"large": data(size)})
    entries = deliver(site, site.scan())

    def cut(request):
        answer = proxy.forward(request)
        starts.extend([request.start] * of_data(request))
        answer.cut = len(answer.body) > MIB or (request.start == 0 and request.downloads)
        return answer

    proxy.tamper = cut
    assert audit(site, entries) == {}
    assert {size // 2, size // 4 * 3} <= set(starts) or {4 * MIB, 38 * MIB} <= set(starts)
    assert pack_from_store(site, entries, "x")["hashes"] == hashes(entries)


@pytest.mark.parametrize("heeds", [True, False])
def test_two_versions_of_an_object_are_never_joined(site_of, proxy, heeds):
    site = site_of("s3 files")
    write(site.root, {"a": b"a" * 1000})
    entries = deliver(site, site.scan())

    def replace_meanwhile(request):
        if of_data(request) and request.start and not heeds:
            return Answer(206, {"etag": '"new"', "content-range": "bytes 500-999/1000"}, b"b" * 500)
        answer = proxy.forward(request)
        if of_data(request) and not request.start:
            site.put("src/a", b"b" * 1000)
            answer.cut = True
        return answer

    proxy.tamper = replace_meanwhile
    [left_out] = pack_from_store(site, entries, "x")["left_out"]
    assert left_out["code"] == "changed"


def test_an_object_that_s3_does_not_give_costs_only_itself(site_of, proxy):
    site = site_of("s3 files")
    names = ("archived", "broken", "denied", "good", "rotten")
    write(site.root, {name: data(33 * MIB if name == "archived" else 100) for name in names})
    entries = deliver(site, site.scan())
    site.put("src/rotten", data(100, seed=2))
    refusals = {
        "archived": error(403, "InvalidObjectState"),
        "denied": error(403, "AccessDenied"),
        "broken": error(500, "InternalError"),
    }
    proxy.tamper = lambda r: refusals.get(r.key.rpartition("/")[2]) or proxy.forward(r)

    found = audit(site, entries)

    assert {key: (damage["flaw"], damage.get("code")) for key, damage in found.items()} == {
        "archived": ("unreadable", "archived"),
        "denied": ("unreadable", "s3_denied"),
        "broken": ("unreadable", "s3_unavailable"),
        "rotten": ("corrupt", found["rotten"].get("code")),
    }
    assert "restore it in the store" in found["archived"]["reason"]


def test_a_server_that_is_down_is_not_blamed_on_the_objects(site_of, proxy):
    site = site_of("s3 files")
    write(site.root, {"a": b"data"})
    entries = deliver(site, site.scan())
    proxy.tamper = lambda r: proxy.forward(r) if "identity" in r.key else error(503, "SlowDown")

    with pytest.raises(Refused, match=r"^passing: .*503 SlowDown.*check the network"):
        audit(site, entries)


@pytest.mark.parametrize("size", [100, 17 * MIB])
def test_the_server_refuses_bytes_that_changed_on_the_way(site_of, proxy, size):
    site, seen, refused = site_of("s3 files"), set(), []

    def flip_once(request):
        if request.method == "PUT" and of_data(request) and request.target not in seen:
            seen.add(request.target)
            request.body = bytes([request.body[0] ^ 1]) + request.body[1:]
            refused.append(proxy.forward(request))
            return refused[-1]
        return proxy.forward(request)

    proxy.tamper = flip_once
    assert site.deliver({"a": data(size)})["failed"] == []
    assert refused and all(b"BadDigest" in answer.body for answer in refused)
    assert below(site.stored(), "src/") == {"a": data(size)}


@pytest.mark.parametrize("size", [100, 17 * MIB])
def test_a_write_whose_answer_is_lost_counts(site_of, proxy, size):
    site, lost = site_of("s3 files"), []

    def lose_once(request):
        answer = proxy.forward(request)
        if "if-none-match" in request.headers and not lost:
            lost.append(answer.status)
            raise ConnectionResetError
        return answer

    proxy.tamper = lose_once
    assert site.deliver({"a": data(size)})["failed"] == []
    assert lost == [200]


def test_an_object_that_reads_back_wrong_is_not_verified(site_of, proxy):
    site = site_of("s3 files")

    def spoil(request):
        answer = proxy.forward(request)
        if request.method == "PUT" and request.key.endswith("src/a"):
            site.put("src/a", b"wrong")
        return answer

    proxy.tamper = spoil
    [failed] = site.deliver({"a": b"right", "b": b"right"})["failed"]
    assert failed["id"] == 1 and "doesn't read back" in failed["reason"]


def before_writing(request):
    return of_data(request) and request.headers.keys() & {"if-match", "if-none-match"}


def before_looking(request):
    return of_data(request)


def before_starting(request):
    return of_data(request) and "uploads=" in request.target


def before_its_turn(request):
    return "/turns/" in request.key


def before_its_receipt(request):
    return request.method == "PUT" and "/receipts/" in request.key


@pytest.fixture
def race(site_of, proxy, new_agent, tmp_path):
    site = site_of("s3 files")
    site.identity["s3"] = site.identity["s3"] | {"shared": True}

    def frozen_in(content, sequence, freezes):
        """Another node freezes in a publish. Returns what wakes it and gives its result."""
        frozen, woken, volume = threading.Event(), threading.Event(), f"v{sequence}"
        packed = site.pack_objects({"a": content}, volume, sequence=sequence)
        # Its locks are in a spool of its own.
        store = site.identity | {"s3": site.identity["s3"] | {"spool": tmp_path / "other"}}

        def freeze(request):
            if freezes(request) and not frozen.is_set():
                frozen.set()
                woken.wait(60)
            return proxy.forward(request)

        proxy.tamper, node = freeze, new_agent()
        call = node.start("publish", **site.publish_args(packed, volume) | {"store": store})
        assert frozen.wait(60)

        def wake():
            woken.set()
            try:
                return node.finish(call)
            except Refused as refusal:
                return refusal

        return wake

    def run(first, second, third, freezes, receipt=True):
        """A node freezes in a publish of revision 2, and wakes when another has published 3."""
        if first is not None:
            site.deliver({"a": first}, "v1", sequence=1)
        wake = frozen_in(second, 2, freezes)
        assert site.deliver({"a": third}, "v3", sequence=3)["failed"] == []
        for path in site.stored():
            if ".v3." in path and not receipt:
                site.remove(path)
        result = wake()
        assert site.stored()["src/a"] == third
        return result

    return SimpleNamespace(run=run, frozen_in=frozen_in, site=site)


@pytest.mark.parametrize("first", [None, b"first"])
@pytest.mark.parametrize("size", [100, 17 * MIB])
def test_a_node_that_wakes_before_its_write_overwrites_nothing(race, minio, first, size):
    refusal = race.run(first, data(size), b"third", before_writing)

    assert re.match(r"passing: .*written by someone else", str(refusal))
    assert not [path for path in race.site.stored() if ".v2." in path]
    assert not minio.client.list_multipart_uploads(Bucket=minio.bucket).get("Uploads")


@pytest.mark.parametrize("freezes", [before_starting, before_writing])
def test_a_node_that_wakes_to_the_old_bytes_overwrites_nothing(race, freezes):
    """They have their old ETag, so the write's condition holds."""
    refusal = race.run(b"first", b"second", b"first", freezes, receipt=False)

    assert re.match(r"passing: .*written by someone else", str(refusal))


def test_a_node_that_wakes_before_its_turn_finds_itself_late(race):
    assert len(race.run(b"first", b"second", b"first", before_its_turn)["late"]) == 1


def test_old_bytes_that_are_current_again_stay_although_their_receipt_is_held_up(race):
    race.site.deliver({"a": b"first"}, "v1", sequence=1)
    wake = race.frozen_in(b"first", 3, before_its_receipt)

    assert len(race.site.deliver({"a": b"other"}, "v2", sequence=2)["late"]) == 1

    assert (wake()["failed"], race.site.stored()["src/a"]) == ([], b"first")


def test_doctor_finds_nodes_that_cannot_abort_uploads(race, proxy):
    def deny(request):
        denied = request.method == "DELETE" and "uploadId=" in request.target
        return error(403, "AccessDenied") if denied else proxy.forward(request)

    site, proxy.tamper = race.site, deny
    with pytest.raises(Refused, match=r"^permanent: .*abort uploads"):
        site.agent.call("prepare", spool=site.spool, store=site.identity, try_writing=True)


def test_nodes_that_cannot_list_uploads_still_replace_files_and_doctor_says_so(race, proxy):
    site = race.site
    site.agent.call("prepare", spool=site.spool, store=site.identity, try_writing=True)

    def deny(request):
        denied = request.method == "GET" and "uploads=" in request.target
        return error(403, "AccessDenied") if denied else proxy.forward(request)

    proxy.tamper = deny
    for sequence, content in enumerate([b"first", b"", data(17 * MIB)], 1):
        assert site.deliver({"a": content}, f"v{sequence}", sequence=sequence)["failed"] == []
        assert site.stored()["src/a"] == content
    with pytest.raises(Refused, match=r"^permanent: .*s3:ListBucketMultipartUploads"):
        site.agent.call("prepare", spool=site.spool, store=site.identity, try_writing=True)


@pytest.mark.parametrize(("third", "receipt"), [(b"third", False), (b"first", True)])
def test_a_node_that_wakes_before_it_looks_finds_itself_late(race, third, receipt):
    race.run(b"first", b"second", third, before_looking, receipt)

    assert race.site.stored()[f"{SUPERSEDED}v2/late/a"] == b"second"


def test_memory_does_not_grow_with_an_object(agent, tmp_path, minio):
    """It is also large enough to be copied in parts when it is replaced."""
    site, piece = new_site(agent, tmp_path, "s3 files", minio), data(MIB)
    with (site.root / "a").open("wb") as file:
        file.writelines(itertools.repeat(piece, 300))
    packed = site.pack(site.scan(), "v1")
    status = Path(f"/proc/{agent.process.pid}/status")
    status.with_name("clear_refs").write_text("5")

    assert site.publish(packed, "v1")["failed"] == []
    assert site.deliver({"a": b"new"}, "v2", sequence=2)["failed"] == []

    assert int(re.search(r"VmHWM:\s*(\d+)", status.read_text())[1]) < 150 * 1024
    kept = minio.client.get_object(Bucket=minio.bucket, Key=f"our copies/{SUPERSEDED}v2/replaced/a")
    with (site.root / "a").open("rb") as file:
        assert (
            hashlib.md5(kept["Body"].read()).digest() == hashlib.file_digest(file, "md5").digest()
        )
    shutil.rmtree(tmp_path)


@pytest.mark.parametrize("answer", ["ignores", "refuses"])
def test_a_server_without_conditional_writes_works_and_doctor_says_so(site_of, proxy, answer):
    site = site_of("s3 files")
    site.agent.call("prepare", spool=site.spool, store=site.identity, try_writing=True)

    def old_server(request):
        if request.method == "PUT" and request.headers.keys() & {"if-match", "if-none-match"}:
            if answer == "refuses":
                return error(501, "NotImplemented")
            site.put(request.key.removeprefix("our copies/"), request.body)
            return Answer(200, {"etag": '"any"'}, b"")
        return proxy.forward(request)

    proxy.tamper = old_server
    assert site.deliver({"a": b"data"})["failed"] == []
    with pytest.raises(Refused, match=r"^permanent: .*no conditional writes"):
        site.agent.call("prepare", spool=site.spool, store=site.identity, try_writing=True)


def test_the_region_that_the_server_names_is_used(site_of, proxy):
    site = site_of("s3 files")
    site.identity["s3"]["region"] = "eu-north-1"

    def redirect(request):
        if "/us-east-1/s3/" in request.headers["authorization"]:
            return proxy.forward(request)
        return Answer(301, {"x-amz-bucket-region": "us-east-1"}, b"")

    proxy.tamper = redirect
    assert site.deliver({"a": b"data"})["failed"] == []


def test_wrong_credentials_and_a_server_that_is_no_s3_are_named(site_of, proxy):
    site = site_of("s3 files")
    site.identity["s3"]["credentials"]["value"]["secret"] = "a-wrong-secret"
    with pytest.raises(Refused, match=r"^permanent: .*correct the store's credentials") as refusal:
        site.agent.call("prepare", spool=site.spool, store=site.identity)
    assert "a-wrong-secret" not in str(refusal.value)

    proxy.tamper = lambda _: Answer(404, {}, b"<html>Not found</html>")
    with pytest.raises(Refused, match=r"^permanent: .*404; check store_endpoint_url"):
        site.agent.call("prepare", spool=site.spool, store=site.identity | {"id": None})
