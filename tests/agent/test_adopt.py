import hashlib
import os
import random
import shutil

import pytest

from tests.agent.driver import Refused, receipt, revision, snapshot, write


def adopt(site, files, **changes):
    args = {"store": site.identity, "source": "src", "source_url": "s3://bucket/prefix"}
    args |= {"campaign": "26", "volume": "found", "dry_run": False}
    files = [{"blake3": None, "checksum": None} | file for file in files]
    return site.agent.call("adopt", **args | changes, files=files)


def evidence(result):
    return {number: kind for number, _, kind in result["adopted"]}


def md5(data):
    return {"checksum": {"kind": "md5", "digest": hashlib.md5(data).hexdigest().upper()}}


def etag(data, part, guessed=False):
    parts = [hashlib.md5(data[at : at + part]).digest() for at in range(0, len(data), part)]
    cuts = [[5 << 20], [8 << 20]]
    how = {"kind": "etag", "cuts": cuts, "guessed": guessed}
    return {"size": len(data), "checksum": md5(b"".join(parts))["checksum"] | how}


def test_a_copy_of_a_directory_is_adopted_by_the_origins_hashes_and_not_changed(varied):
    shutil.copytree(varied.root, varied.shown, symlinks=True)
    files, before = varied.scan(), snapshot(varied.shown)
    hashes = varied.agent.call("hash", root=varied.root, files=files)["hashes"]

    result = adopt(varied, [file | {"blake3": dict(hashes)[file["id"]]} for file in files])

    assert result["adopted"] == [[*pair, "blake3"] for pair in hashes]
    assert (result["mismatched"], result["missing"]) == ([], [])
    assert snapshot(varied.shown) == before
    assert varied.litter() == set()


def test_each_file_is_judged_by_the_best_evidence_and_the_receipt_has_the_matches(site):
    big = random.Random(1).randbytes(11 << 20)
    write(site.shown, dict.fromkeys("abcdej", b"data") | dict.fromkeys("fghk", big))
    claims = {
        "a": md5(b"data"),
        "b": md5(b"else"),
        "c": md5(b"data") | {"blake3": "0" * 64},
        "d": {},
        "e": {"size": 5},
        "f": etag(big, 8 << 20),
        "g": etag(big, 5 << 20),
        "h": etag(big, 7_777_777, guessed=True),
        "i": {},
        "j": etag(b"data", 8 << 20),
        "k": etag(big, 7_777_777),
    }

    result = adopt(site, [revision(n, key, 4) | claims[key] for n, key in enumerate(claims, 1)])

    assert evidence(result) == {1: "md5", 4: "size", 6: "etag", 7: "etag", 8: "size", 10: "etag"}
    reasons = {file["id"]: file["reason"] for file in result["mismatched"]}
    assert reasons.keys() == {2, 3, 5, 11}
    assert "MD5" in reasons[2] and "BLAKE3" in reasons[3] and "4 bytes" in reasons[5]
    assert result["missing"] == [9]
    [path] = (site.own / "receipts/src").iterdir()
    summary, manifest = receipt(path)
    assert summary["manifest_hash"] == result["manifest_hash"]
    assert dict(summary["adopted"]) == evidence(result)
    assert [file["key"] for file in manifest["files"]] == list("adfghj")


def test_no_symlink_or_fifo_passes_for_a_file(site):
    write(site.root, {"a": b"data"})
    site.shown.mkdir()
    (site.shown / "link").symlink_to(site.root / "a")
    (site.shown / "folder").symlink_to(site.root)
    os.mkfifo(site.shown / "fifo")

    result = adopt(
        site, [revision(1, "link", 4), revision(2, "folder/a", 4), revision(3, "fifo", 0)]
    )

    assert (result["adopted"], result["missing"]) == ([], [2])
    assert {file["id"] for file in result["mismatched"]} == {1, 3}
    assert not (site.own / "receipts").exists()


def test_a_dry_run_needs_no_identity_and_makes_nothing(site, tmp_path):
    write(tmp_path / "old", {"src/a": b"data"})
    for top, adopted in (("old", {1: "size"}), ("nowhere", {})):
        store = {"path": tmp_path / top, "site": "rec", "id": None}
        assert evidence(adopt(site, [revision(1, "a", 4)], store=store, dry_run=True)) == adopted
        with pytest.raises(Refused, match=r"^permanent: .*without its id"):
            adopt(site, [revision(1, "a", 4)], store=store)
    assert os.listdir(tmp_path / "old") == ["src"]
    assert not (tmp_path / "nowhere").exists()


def test_an_adopted_revision_is_not_replaced_by_an_older_one(site):
    write(site.shown, {"a": b"new"})
    adopt(site, [revision(1, "a", 3, sequence=5)])
    site.deliver({"a": b"old"}, sequence=4)
    assert (site.shown / "a").read_bytes() == b"new"
    assert site.superseded() == {"v/late/a": b"old"}


def test_a_store_of_volumes_cannot_adopt(site_of):
    with pytest.raises(Refused, match=r"^permanent: only a directory of plain files"):
        adopt(site_of("volumes"), [])
