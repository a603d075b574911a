"""What holds for every kind of store, and what is special to volumes and to S3."""

import grp
import hashlib
import json
import os
import random
import stat

import pytest

from shotrelay import stores
from shotrelay.config import Site
from tests.agent.driver import MARKER, Refused, eventually, flip_bit, offsets, write
from tests.agent.kinds import SUPERSEDED, below, deliver, pack_from_store, vary
from tests.support.needs import need_root

VOLUMES = ("volumes", "s3 volumes")


def test_a_store_gives_the_very_image_that_the_source_would(any_site):
    site = vary(any_site)
    write(site.root, {f"{MARKER}odd": b"escaped"})
    files = site.scan()
    entries = deliver(site, files[::2], "v") + deliver(site, files[1::2], "w")
    from_source, image = site.pack(files, "x"), site.image("x").read_bytes()

    assert pack_from_store(site, entries, "x") == from_source
    assert site.image("x").read_bytes() == image
    assert sorted(os.listdir(site.spool)) == ["v", "w", "x"]
    assert "fetched" not in os.listdir(site.spool / "x")


def test_a_missing_or_damaged_copy_costs_only_that_file(any_site):
    site = any_site
    write(site.root, {"a": b"first", "b": b"second", "c": b"third"})
    a, b, c = site.scan()
    entries = deliver(site, [a], "v") + deliver(site, [b, c], "w")
    for path, data in below(site.stored(), "src/").items():
        if b"first" in data:
            site.remove(f"src/{path}")
        else:
            site.put(f"src/{path}", data.replace(b"second", b"sec0nd"))

    packed = pack_from_store(site, entries, "x")

    assert {file["id"]: file["code"] for file in packed["left_out"]} == {1: "gone", 2: "checksum"}
    assert packed["hashes"] == [[3, entries[2]["blake3"]]]


def test_publishing_again_changes_nothing(any_site):
    packed = any_site.pack_objects({"a": b"data", "empty": b""})
    any_site.publish(packed)
    before = any_site.stored()

    published = any_site.publish(packed)
    assert published["stored"] and published["failed"] == published["escaped"] == []
    assert any_site.stored().keys() == before.keys()
    assert below(any_site.stored(), "src/") == below(before, "src/")


def test_a_store_refuses_another_format_or_identity(any_site):
    site, was = any_site, any_site.identity["format"]
    other = "files" if was == "volumes" else "volumes"
    with pytest.raises(Refused, match=f'^permanent: .*set store_format = "{was}" again'):
        site.agent.call("prepare", spool=site.spool, store=site.identity | {"format": other})
    site.remove(".shotrelay/identity.json")
    with pytest.raises(Refused, match=r"^permanent: .*has no identity file"):
        site.deliver({"a": b"data"})


@pytest.mark.parametrize("kind", VOLUMES)
def test_a_store_of_volumes_has_the_image_and_its_receipt(site_of, kind):
    site = site_of(kind)
    packed = site.pack_objects({"a": b"data"})
    site.publish(packed)

    assert below(site.stored(), "src/") == {"26/v.erofs": site.image().read_bytes()}
    [receipt] = below(site.stored(), ".shotrelay/receipts/src/").values()
    summary = json.loads(receipt.splitlines()[0])
    assert (summary["store_format"], summary["manifest_hash"]) == (
        "volumes",
        packed["manifest_hash"],
    )


@pytest.mark.parametrize("campaign", [None, "", "_", "..", "a/b %", "v1.2_b~", "核" * 90])
def test_the_core_knows_where_the_image_of_any_campaign_is(site_of, campaign):
    site = site_of("volumes")
    args = site.pack_args(site.stage_by_hand({"a": b"data"}), staged=True) | {"campaign": campaign}
    site.publish(site.agent.pack(**args))

    settings = Site(spool="-", store=str(site.store), store_format="volumes")
    [image] = site.shown.glob("*/v.erofs")
    assert stores.location(settings, "src", campaign, "v", b"a") == str(image)


@pytest.mark.parametrize("kind", VOLUMES)
def test_no_image_with_a_flipped_bit_enters_a_store(site_of, kind):
    site = site_of(kind)
    packed = site.pack_objects({"a": b"data"})
    right = site.image().read_bytes()
    data, frame = offsets(site.image())["a"], [1030, packed["image_size"] - 4090]
    for offset in [data] if kind == "volumes" else [data, *frame]:
        flip_bit(site.image(), offset)
        with pytest.raises(Refused, match=r"^damaged: .*doesn't match the manifest"):
            site.publish(packed)
        flip_bit(site.image(), offset)
    assert list(site.stored()) == [".shotrelay/identity.json"]

    # A copy into a directory gets all but the files' data from the manifest.
    for offset in frame if kind == "volumes" else ():
        flip_bit(site.image(), offset)
    site.publish(packed)
    assert right in site.stored().values()


@pytest.mark.parametrize("kind", VOLUMES)
def test_an_image_that_is_packed_anew_supersedes_the_old_one(site_of, kind):
    site = site_of(kind)
    write(site.root, {"a": b"first", "b": b"second"})
    files = site.scan()
    deliver(site, files[1:])
    old = site.image().read_bytes()
    entries = deliver(site, files)

    assert below(site.stored(), SUPERSEDED) == {"v/replaced/26/v.erofs": old}
    assert pack_from_store(site, entries, "x")["left_out"] == []


def test_s3_keeps_what_is_replaced_and_what_comes_late(site_of):
    site = site_of("s3 files")
    site.deliver({"a": b"2", "b c": b"2", "same": b"="}, "v2", sequence=2)
    site.deliver({"a": b"3", "b c": b"3", "same": b"="}, "v3", sequence=3)
    site.deliver({"a": b"1", "only": b"1", "same": b"="}, "v1", sequence=1)
    site.put("src/a", b"damage")
    site.deliver({"a": b"3"}, "v3", sequence=3)

    assert below(site.stored(), "src/") == {"a": b"3", "b c": b"3", "same": b"=", "only": b"1"}
    assert below(site.stored(), SUPERSEDED) == {
        "v3/replaced/a": b"2",
        "v3/replaced/b c": b"2",
        "v3/replaced-2/a": b"damage",
        "v1/late/a": b"1",
    }


def test_s3_takes_odd_keys_and_a_bad_file_costs_only_itself(site_of):
    site = site_of("s3 files")
    plain = {key: key.encode() for key in ("a", "a/b", " q'\"*?#+%41& ", "-rf", "核融合")}
    odd = {"cr\r": b"cr", "../x": b"x", (long := "k/" * 600 + "k"): b"long"}
    packed = site.pack_objects(plain | odd | {"bad": b"!"})
    flip_bit(site.image(), offsets(site.image())["bad"])

    published = site.publish(packed)

    escaped = {"cr\r": f"{MARKER}code-cr%0D", "../x": f"{MARKER}name-../x"}
    escaped[long] = f"{MARKER}key-{hashlib.sha256(long.encode()).hexdigest()}"
    assert {file["key"]: file["path"] for file in published["escaped"]} == escaped
    assert below(site.stored(), "src/") == plain | {escaped[key]: odd[key] for key in odd}
    reasons = {file["id"]: file["reason"] for file in published["failed"]}
    assert reasons.keys() == {9}
    assert "BLAKE3" in reasons[9]


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["s3 files", "s3 volumes"])
def test_a_large_object_streams_to_s3_and_back(site_of, kind):
    site = site_of(kind)
    write(site.root, {"a": b"small", "large": random.Random(1).randbytes(33 << 20)})
    entries = deliver(site, site.scan())

    packed = pack_from_store(site, entries, "x")

    assert packed["hashes"] == [[entry["id"], entry["blake3"]] for entry in entries]


@pytest.mark.slow
def test_an_upload_that_is_killed_leaves_no_part_of_an_object(site_of, new_agent):
    site = site_of("s3 volumes")
    packed = site.pack_objects({"large": random.Random(1).randbytes(40 << 20)})
    client, bucket, image = site.s3.client, site.s3.bucket, site.image().read_bytes()
    doomed = new_agent()
    doomed.start("publish", **site.publish_args(packed))
    eventually(
        lambda: (
            client.list_multipart_uploads(Bucket=bucket).get("Uploads")
            or below(site.stored(), "src/")
        )
    )
    doomed.kill()

    assert below(site.stored(), "src/") in ({}, {"26/v.erofs": image})
    site.publish(packed)
    assert below(site.stored(), "src/") == {"26/v.erofs": image}
    assert below(site.stored(), SUPERSEDED) == {}


def test_s3_has_no_free_space_to_tell_and_a_missing_bucket_is_named(site_of):
    site = site_of("s3 files")
    assert site.agent.call("prepare", spool=site.spool, store=site.identity)["store_free"] is None
    store = site.identity | {"path": "s3://no-such-bucket/x", "id": None}
    with pytest.raises(Refused, match=r"^permanent: .*NoSuchBucket.*make the bucket"):
        site.agent.call("prepare", spool=site.spool, store=store)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["files", "volumes"])
def test_all_that_is_published_has_the_sites_group_and_mode(site_of, kind):
    need_root("to give files to any group")
    group = next(group for group in grp.getgrall() if group.gr_gid != os.getegid())
    site = vary(site_of(kind, group=group.gr_name, mode=0o640))
    site.publish(site.pack())
    site.deliver({"private": b"newer", "old/now/a/directory": b""}, "w", sequence=2)

    found = [path.lstat() for path in (site.store, *site.store.rglob("*"))]
    assert {status.st_gid for status in found} == {group.gr_gid}
    modes = {stat.filemode(status.st_mode) for status in found}
    assert modes - {"lrwxrwxrwx"} == {"drwxr-x---", "-rw-r-----"}


def test_an_image_is_no_more_readable_than_its_most_private_file(site_of):
    site = site_of("volumes")
    write(site.root, {"open": b"1", "private": b"2"})
    (site.root / "private").chmod(0o640)
    site.publish(site.pack())
    assert (site.shown / "26/v.erofs").stat().st_mode & 0o777 == 0o600


def test_an_unknown_group_is_refused_before_a_store_is_made(site_of, tmp_path):
    with pytest.raises(Refused, match=r"^permanent: .*no group no-such-group"):
        site_of("files", group="no-such-group")
    assert not (tmp_path / "store").exists()
