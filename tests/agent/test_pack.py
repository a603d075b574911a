import hashlib
import json
import os
import random
import subprocess
from contextlib import contextmanager

import pytest

from tests.agent.driver import (
    MANIFEST,
    MARKER,
    Refused,
    contents,
    manifest_text,
    offsets,
    revision,
    snapshot,
    write,
)
from tests.support.needs import need_program, need_root

BLAKE3_OF_ABC = "6437b3ac38465133ffb63b75273a8db548c558465d79db03fd359c6cd5bd9d85"


def fsck(image):
    program = need_program("fsck.erofs", "erofs-utils")
    checked = subprocess.run([program, image], capture_output=True, text=True)
    assert (checked.returncode, checked.stderr) == (0, "")


@contextmanager
def mounted(image):
    need_root("to mount a volume")
    point = image.with_name("mounted")
    point.mkdir()
    subprocess.run(["mount", "-t", "erofs", "-o", "loop,ro", image, point], check=True)
    try:
        yield point
    finally:
        subprocess.run(["umount", point], check=True)


def causes(packed):
    return {left["id"]: left["code"] for left in packed["left_out"]}


@pytest.mark.slow
def test_fsck_accepts_a_volume(varied):
    assert varied.pack()["image_size"] == varied.image().stat().st_size
    fsck(varied.image())


@pytest.mark.slow
def test_the_kernel_shows_every_file_as_it_was(varied):
    assert varied.pack()["left_out"] == []
    with mounted(varied.image()) as top:
        assert snapshot(top) == snapshot(varied.root)
        assert (top / MANIFEST).read_bytes() == manifest_text(varied.image())
        assert (top / "names").stat().st_nlink == 2 + len(os.listdir(top / "names"))


@pytest.mark.slow
def test_the_kernel_shows_impossible_keys_under_escaped_names(site):
    site.pack_objects({"a": b"1", "a//b": b"2", "../x": b"3", MANIFEST: b"4", "": None})
    fsck(site.image())
    with mounted(site.image()) as top:
        assert contents(top) == {
            f"{MARKER}file-a": b"1",
            f"a/{MARKER}name-/b": b"2",
            f"{MARKER}name-../x": b"3",
            f"{MARKER}name-%25shotrelay%25manifest.json": b"4",
            MANIFEST: manifest_text(site.image()),
        }


@pytest.mark.slow
def test_a_directory_of_50000_entries_is_listed_in_batches_and_comes_out_right(site):
    names = {f"{number:x}" + "x" * (number % 23) for number in range(50_000)}
    (site.root / "big").mkdir()
    for name in names:
        os.mknod(site.root / "big" / name)
    files = site.scan()
    assert max(len(e["files"]) for events in site.agent.events.values() for e in events) <= 2000
    site.pack(files)
    fsck(site.image())
    with mounted(site.image()) as top:
        assert set(os.listdir(top / "big")) == names
        assert all(os.path.isfile(f"{top}/big/{name}") for name in names)


@pytest.mark.slow
def test_a_file_over_4_gib_is_packed_mounted_and_published(site):
    size, marks = (
        (4 << 30) + 5000,
        {0: b"first", (4 << 30) - 2: b"across", (4 << 30) + 4996: b"last"},
    )
    with (site.root / "huge").open("wb") as file:
        for offset, mark in marks.items():
            os.pwrite(file.fileno(), mark, offset)
    write(site.root, {"later": b"beyond 4 GiB"})

    def check(top):
        assert (top / "huge").stat().st_size == size
        with (top / "huge").open("rb") as file:
            assert {at: os.pread(file.fileno(), len(m), at) for at, m in marks.items()} == marks
        assert (top / "later").read_bytes() == b"beyond 4 GiB"

    assert site.publish(site.pack())["failed"] == []
    check(site.shown)
    fsck(site.image())
    with mounted(site.image()) as top:
        check(top)


def test_the_manifest_is_found_without_a_mount_and_holds_every_field(site):
    [file] = site.stage_by_hand({"26/Bolometer/a.zip": b"abc"})
    file |= {"md5": hashlib.md5(b"abc").hexdigest(), "shot": 948609, "diagnostic": "Bolometer"}
    assert site.pack([file], staged=True)["hashes"] == [[1, BLAKE3_OF_ABC]]
    assert json.loads(manifest_text(site.image())) == {
        "format": 1,
        "volume": "v",
        "source": "src",
        "source_url": "s3://bucket/prefix",
        "campaign": "26",
        "files": [file | {"blake3": BLAKE3_OF_ABC, "offset": 4096}],
    }
    assert site.image().read_bytes()[4096:8192] == b"abc".ljust(4096, b"\0")


def test_the_same_files_give_the_same_image_in_any_order(varied):
    files = varied.scan()
    first, image = varied.pack(files), varied.image().read_bytes()
    (varied.spool / "v/image.part").write_bytes(b"\xff" * (len(image) + 9999))
    assert varied.pack(files[::-1]) == first
    assert varied.image().read_bytes() == image


def test_bad_files_are_left_out_and_the_rest_is_packed(site, plain_agent, tmp_path):
    names = ("changed", "fifo", "gone", "good", "locked", "swapped/file")
    write(site.root, dict.fromkeys(names, b"data"))
    (site.root / "locked").chmod(0)
    files = site.scan()
    write(site.root, {"changed": b"longer"})
    (site.root / "fifo").unlink()
    os.mkfifo(site.root / "fifo")
    (site.root / "gone").unlink()
    (site.root / "swapped").rename(tmp_path / "outside")
    (site.root / "swapped").symlink_to(tmp_path / "outside")
    files.append(files[5] | {"id": 7, "key": "../outside/file"})
    site.agent = plain_agent
    assert causes(site.pack(files)) == {
        1: "changed",
        2: "changed",
        3: "gone",
        5: "unreadable",
        6: "gone",
        7: "unreadable",
    }
    assert list(offsets(site.image())) == ["good"]


def test_a_file_that_changes_while_it_is_read_is_left_out(site):
    with (site.root / "busy").open("wb") as busy:
        busy.truncate(1 << 30)
        call = site.agent.start_pack(**site.pack_args(site.scan()))
        assert "event" in json.loads(site.agent.process.stdout.readline())
        os.pwrite(busy.fileno(), b"x", 0)
    packed = site.agent.finish(call)
    assert causes(packed) == {1: "changed"}
    assert packed["image_size"] < 1 << 20


@pytest.mark.parametrize("size", [5000, 9 << 20])
def test_a_wrong_md5_costs_only_that_file_and_leaves_none_of_its_bytes(site, size):
    data = random.Random(1).randbytes(size)
    files = site.stage_by_hand({"bad": data, "good": data})
    for file, digest in zip(files, ("0" * 32, hashlib.md5(data).hexdigest()), strict=False):
        file["checksum"] = {"kind": "md5", "digest": digest}
    assert causes(site.pack(files, staged=True)) == {1: "checksum"}
    start = offsets(site.image())["good"]
    assert site.image().read_bytes()[4096 : start + size] == bytes(start - 4096) + data


@pytest.mark.slow
def test_a_volume_with_no_files_left_is_valid(site):
    files = site.stage_by_hand({"a": b"data"})
    (site.spool / "v/staged/1").unlink()
    packed = site.pack(files, staged=True)
    assert causes(packed) == {1: "unreadable"}
    published = site.publish(packed)
    assert published == {"stored": [], "late": [], "failed": [], "escaped": []}
    fsck(site.image())
    with mounted(site.image()) as top:
        assert os.listdir(top) == [MANIFEST]


def test_packing_again_after_the_staged_files_were_released_spares_the_image(site):
    files = site.stage_by_hand({"a": b"data"})
    site.pack(files, staged=True)
    site.agent.call("release", spool=site.spool, volumes=["v"], staged_only=True)
    with pytest.raises(Refused, match=r"^damaged: .*stage the volume again"):
        site.pack(files, staged=True)
    assert list(offsets(site.image())) == ["a"]


@pytest.mark.parametrize(
    "key", ["{}", "{}/a/b/c/d", "{}" + "/" * 300, "{}" + "\1" * 900, "{}" + "%" * 900]
)
def test_the_image_stays_within_the_documented_bound(site, key):
    objects = {key.format(number): b"x" for number in range(40)}
    bound = 32768 + sum(
        1 + 6144 + 12 * len(key) + 4608 * (key.count("/") + len(key) // 64) for key in objects
    )
    assert site.pack_objects(objects)["image_size"] <= bound


@pytest.mark.slow
@pytest.mark.parametrize(
    ("files", "words"),
    [
        (lambda: [revision(n, str(n), 0) for n in range(200_001)], "limit of 200000"),
        (lambda: [revision(1, "a", 1 << 63)], "limit of 15 TiB"),
        (lambda: [revision(1, "a", 0), revision(2, "a", 0)], "repeated"),
    ],
    ids=["files", "bytes", "keys"],
)
def test_an_impossible_volume_is_refused_before_anything_is_written(site, files, words):
    with pytest.raises(Refused, match=f"^permanent: .*{words}"):
        site.pack(files())
    assert os.listdir(site.spool) == []


@pytest.mark.parametrize(
    ("kind", "digest"),
    [("crc32", "cbf43926"), ("crc32c", "e3069283"), ("crc64nvme", "ae8b14860a799888")],
)
def test_each_crc_gives_its_published_check_value(site, kind, digest):
    files = site.stage_by_hand({"a": b"123456789", "b": b"123456780"})
    checksum = {"checksum": {"kind": kind, "digest": digest}}

    packed = site.pack([file | checksum for file in files], staged=True)

    assert (packed["proofs"], packed["left_out"][0]["code"]) == ([[1, kind]], "checksum")
