"""A revision has one hash, and its first bytes match the source's own checksum."""

import os
import random
from urllib.parse import parse_qs, urlsplit

import pytest

from tests.support import pulses, s3_proxy, stores
from tests.support.world import flip, read, shots, write

MIB = 2**20
DATA = random.Random(1).randbytes(12 * MIB)
pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("no_waits")]


def upload(s3, key, sizes, algorithm=None, kind=None):
    """DATA in parts of these sizes, and one with the rest. With None, in one piece."""
    target = {"Bucket": s3.bucket, "Key": key}
    summed = {"ChecksumAlgorithm": algorithm} if algorithm else {}
    if sizes is None:
        s3.client.put_object(**target, **summed, Body=DATA)
        return
    typed = {"ChecksumType": kind} if kind else {}
    target["UploadId"] = s3.client.create_multipart_upload(**target, **summed, **typed)["UploadId"]
    parts, start = [], 0
    for number, size in enumerate([*sizes, len(DATA)], 1):
        part = s3.client.upload_part(
            **target, **summed, PartNumber=number, Body=DATA[start:][:size]
        )
        names = ("ETag", f"Checksum{algorithm}")
        parts.append({"PartNumber": number} | {name: part[name] for name in names if name in part})
        start += size
    s3.client.complete_multipart_upload(**target, **typed, MultipartUpload={"Parts": parts})


@pytest.fixture
def proxy(world, minio):
    with s3_proxy.serve(minio.endpoint) as proxy:
        world.site("here")
        world.bucket(minio, "here", ["here"], endpoint_url=proxy.endpoint)
        yield proxy


def flipping(proxy):
    def tamper(request):
        answer = proxy.forward(request)
        if request.downloads and request.start == 0:
            answer.body = bytes([answer.body[0] ^ 1]) + answer.body[1:]
        return answer

    proxy.tamper = tamper


def located(world, key="a", status=0):
    return world.json("locate", "lhd", "--key", key, status=status)["files"][0]


def codes(report):
    return {problem["code"] for problem in report["problems"]}


@pytest.mark.parametrize(
    ("sizes", "algorithm", "kind", "proof"),
    [
        (None, None, None, "md5"),
        ([], None, None, "etag"),
        ([5 * MIB + 7, 5 * MIB + 7], None, None, "etag"),
        ([5 * MIB, 6 * MIB], None, None, "etag"),
        ([5 * MIB], None, None, "etag"),
        (None, "SHA1", None, "sha1"),
        (None, "CRC32", None, "crc32"),
        ([5 * MIB, 6 * MIB], "SHA256", "COMPOSITE", "sha256"),
        ([7 * MIB], "CRC32", "COMPOSITE", "crc32"),
        ([7 * MIB], "CRC32", "FULL_OBJECT", "crc32"),
    ],
)
def test_a_flipped_download_is_never_verified(world, minio, proxy, sizes, algorithm, kind, proof):
    upload(minio, "a", sizes, algorithm, kind)
    world.settings["sources"]["lhd"]["check_etag"] = not algorithm
    flipping(proxy)

    assert codes(world.json("sync", status=1)) == {"checksum"}
    assert located(world, status=1)["sites"] == []

    proxy.mend()
    world.run("sync")
    assert located(world)["proof"] == {"here": proof}
    assert read(world.store("here")) == {"a": DATA}


@pytest.mark.parametrize(("part", "proof"), [(8 * MIB, "etag"), (6 * MIB + 1, "blake3")])
def test_where_a_server_tells_of_no_parts_the_usual_sizes_are_tried(
    world, minio, proxy, part, proof
):
    upload(minio, "a", [part])

    def tamper(request):
        if "partNumber" in parse_qs(urlsplit(request.target).query):
            return s3_proxy.error(501, "NotImplemented")
        return proxy.forward(request)

    def noisily(request):
        answer = tamper(request)
        if request.downloads and request.start == 0:
            answer.body = bytes([next(noise)]) + answer.body[1:]
        return answer

    proxy.tamper, noise = noisily, (byte for byte in range(256) if byte != DATA[0])
    assert codes(world.json("sync", status=1)) == {"checksum"}
    proxy.tamper = tamper
    world.run("sync")

    assert located(world)["proof"] == {"here": proof}
    assert read(world.store("here")) == {"a": DATA}


@pytest.mark.parametrize("found_by", ["adopt", "repair"])
def test_a_hash_that_was_never_checked_gives_way_to_the_checksum(world, minio, proxy, found_by):
    """As an earlier version left uploads in parts."""
    source = world.settings["sources"]["lhd"]
    s3_proxy.put_in_parts(minio, "good", b"right")
    source["check_etag"] = False
    world.run("sync")
    s3_proxy.put_in_parts(minio, "a", b"right")
    flipping(proxy)
    world.run("sync")
    proxy.mend()
    source["check_etag"] = True

    if found_by == "adopt":
        report = world.json("adopt", "lhd", "--site", "here", status=1)
        assert (report["evidence"], report["mismatched"]) == ({"etag": 1}, ["a"])
        assert located(world, status=1)["sites"] == []
        assert located(world, "good")["proof"] == {"here": "etag"}
    else:
        (world.store("here") / "a").unlink()
        world.run("audit", "here", "--yes", status=1)
    world.run("sync")

    assert read(world.store("here")) == {"a": b"right", "good": b"right"}
    assert located(world)["proof"] == {"here": "etag"}
    assert world.json("audit", "here", "--full")["findings"] == []


def unchecked(world, proxy, *, flipped=False):
    """Syncs as an earlier version did, which checked no upload in parts."""
    source = world.settings["sources"]["lhd"]
    source["check_etag"] = False
    if flipped:
        flipping(proxy)
    world.run("sync")
    proxy.mend()
    source["check_etag"] = True


@pytest.mark.parametrize("kind", ["files", "volumes", "s3 files", "s3 volumes"])
def test_the_audit_checks_an_upload_in_parts_once(world, request, minio, proxy, kind):
    store = stores.configure(world, request, kind, "here")
    upload(minio, "uneven", [5 * MIB, 6 * MIB])
    unchecked(world, proxy)
    s3_proxy.put_in_parts(minio, "a", b"right")
    unchecked(world, proxy, flipped=True)
    assert located(world, "uneven")["proof"] == {"here": "blake3"}

    for _ in range(2):
        assert world.json("audit", "here", "--full", status=1)["corrupt"] == ["a"]
        assert located(world, status=1)["sites"] == []

    assert world.json("sync")["files"] == 1
    assert [located(world, key)["proof"] for key in ("a", "uneven")] == [{"here": "etag"}] * 2
    assert any(b"right" in data for data in store.contents().values())
    asked = []
    proxy.tamper = lambda request: asked.append(request) or proxy.forward(request)
    assert (world.json("audit", "here", "--full")["findings"], asked) == ([], [])


def test_a_wrong_upload_counts_at_no_site_and_its_image_is_never_found_good(world, minio, proxy):
    world.site("rec", store_format="volumes")
    world.link("here", "rec")
    source = world.settings["sources"]["lhd"]
    source["replicate_to"].append("rec")
    s3_proxy.put_in_parts(minio, "a", b"right")
    unchecked(world, proxy, flipped=True)

    world.run("audit", "here", "--full", "--yes", status=1)
    assert located(world, status=1)["sites"] == []
    world.run("sync")
    assert located(world)["proof"] == {"here": "etag", "rec": "etag"}

    os.unlink(located(world)["paths"]["rec"])
    # The second audit looks at the wrong image again, since the site has no other.
    for _ in range(2):
        world.run("audit", "rec", "--full", "--yes", status=1)
    assert located(world, status=1)["sites"] == ["here"]


@pytest.mark.parametrize("repaired", [False, True])
def test_a_rebuild_does_not_bring_a_disproved_hash_back(world, minio, proxy, postgres, repaired):
    world.site("here", store_format="volumes")
    s3_proxy.put_in_parts(minio, "a", b"right")
    unchecked(world, proxy, flipped=True)
    world.run("audit", "here", "--full", "--yes", *["--repair"] * repaired, status=None)
    right = located(world, status=None)

    with postgres.dropping(postgres.new_catalog()) as world.settings["catalog"]:
        world.run("catalog", "rebuild", status=None)
        found = located(world, status=None)

    assert found["sites"] == ["here"] * repaired
    assert not repaired or found["blake3"] == right["blake3"]


def test_a_backup_from_before_the_audit_does_not_bring_it_back(world, minio, proxy, postgres):
    s3_proxy.put_in_parts(minio, "a", b"right")
    unchecked(world, proxy, flipped=True)
    backup = world.json("catalog", "backup")["path"]
    world.run("audit", "here", "--full", "--yes", status=1)

    with postgres.dropping(postgres.new_catalog()) as world.settings["catalog"]:
        world.run("catalog", "restore", backup)
        world.run("catalog", "rebuild", status=None)
        assert located(world, status=None)["sites"] == []


def test_a_receipt_that_could_not_be_read_learns_of_the_withdrawal_later(
    world, request, minio, proxy, s3
):
    stores.configure(world, request, "s3 files", "here")
    s3_proxy.put_in_parts(minio, min(shots([7])), b"right")
    with s3_proxy.serve(s3.endpoint) as store:
        world.settings["sites"]["here"]["store_endpoint_url"] = store.endpoint
        unchecked(world, proxy, flipped=True)
        store.tamper = lambda asked: (
            s3_proxy.error(403, "AccessDenied")
            if asked.downloads and asked.key.endswith(".jsonl")
            else store.forward(asked)
        )
        world.run("audit", "here", "--full", "--yes", status=None)
    world.settings["sites"]["here"]["store_endpoint_url"] = s3.endpoint
    assert world.sql("SELECT receipt_behind FROM replica") == [(True,)]

    world.run("audit", "here", status=1)

    get = ("get", "lhd", "--shot", 7, "--site", "here", "--into", world.root / "got")
    assert [file["verified"] for file in world.json(*get, status=1)["files"]] == [False]


@pytest.mark.parametrize("layout", ["lhd", "imas"])
def test_get_vouches_for_a_wrong_upload_at_no_site_until_it_is_replaced(
    world, minio, proxy, layout
):
    world.site("rec", store_format="volumes")
    world.link("here", "rec")
    source = world.settings["sources"]["lhd"]
    source |= {"replicate_to": ["here", "rec"], "layout": layout, "settle": 0}
    key = min(shots([7]) if layout == "lhd" else pulses.pulse(7, names=["master"]))
    s3_proxy.put_in_parts(minio, key, b"right")
    unchecked(world, proxy, flipped=True)

    def verified(status):
        for site in "here", "rec":
            into = world.root / f"got-{site}-{status}"
            got = world.json(
                "get", "lhd", "--shot", 7, "--site", site, "--into", into, status=status
            )
            yield from (file["verified"] for file in got["files"])

    world.run("audit", "here", "--full", "--yes", status=1)
    assert list(verified(1)) == [False, False]
    world.run("sync")
    assert list(verified(0)) == [True, True]


def test_a_wrong_upload_is_not_found_good_while_its_source_is_down(world, minio, proxy):
    s3_proxy.put_in_parts(minio, "a", b"right")
    unchecked(world, proxy, flipped=True)
    world.run("audit", "here", "--full", "--yes", status=1)
    proxy.tamper = lambda _: s3_proxy.error(400, "InvalidRequest")

    assert world.json("audit", "here", "--full", status=1)["corrupt"] == ["a"]

    proxy.mend()
    assert world.json("sync")["files"] == 1


def test_a_source_that_refuses_holds_up_no_audit(world, minio, proxy):
    s3_proxy.put_in_parts(minio, "a", b"right")
    unchecked(world, proxy)
    proxy.tamper = lambda _: s3_proxy.error(400, "InvalidRequest")

    assert world.json("audit", "here", "--full")["read_files"] == 1

    assert located(world)["proof"] == {"here": "blake3"}


def test_a_flipped_copy_of_an_upload_in_parts_is_not_adopted(world, minio, proxy):
    for key in "ab":
        upload(minio, key, [5 * MIB, 6 * MIB])
    write(world.store("here"), dict.fromkeys("ab", DATA))
    flip(world.store("here") / "b", 9 * MIB)

    report = world.json("adopt", "lhd", "--site", "here", status=1)

    assert (report["evidence"], report["mismatched"]) == ({"etag": 1}, ["b"])


def test_an_object_that_rots_under_its_etag_repairs_no_copy(world, s3):
    world.site("here")
    with s3_proxy.serve(s3.endpoint) as proxy:
        world.bucket(s3, "here", ["here"], endpoint_url=proxy.endpoint, check_etag=False)
        s3_proxy.put_in_parts(s3, "a", b"right")
        world.run("sync")
        first = located(world)["blake3"]
        (world.store("here") / "a").unlink()
        flipping(proxy)

        assert world.json("audit", "here", "--repair", "--yes", status=1)["repaired"] == []

        assert "source_damaged" in codes(world.json("sync", status=1))
    assert (located(world, status=1)["blake3"], read(world.store("here"))) == (first, {})


def test_a_file_that_rots_unseen_reaches_no_new_site(world):
    world.site("here", store=False)
    for site in ("rec", "nii"):
        world.site(site)
        world.link("here", site)
    source = world.directory("here", ["rec"], {"a": b"right"})
    world.run("sync")
    flip(source / "a", 1)
    # Decay changes no time, so the catalog's token must be the file's.
    stat = os.stat(source / "a")
    world.sql(
        "UPDATE revision SET token = :token", token=f"5:{stat.st_mtime_ns}:{stat.st_ctime_ns}"
    )
    world.settings["sources"]["lhd"]["replicate_to"].append("nii")

    assert codes(world.json("sync", status=1)) == {"source_damaged"}
    assert located(world, status=1)["sites"] == ["rec"]
