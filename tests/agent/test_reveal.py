"""Shots as exact sets of files, in every kind of store."""

import json
import os

import pytest

from tests.agent.driver import MARKER, Refused, raw, snapshot, write
from tests.agent.kinds import below, vary
from tests.agent.shots import (
    FOLDER,
    bring,
    find,
    got,
    hide,
    litter,
    read,
    reveal,
    show,
    staged,
    version,
    visible,
)

FIRST = {"same": b"stays", "rewritten": b"first", "grown": b"1", "gone/removed": b"goes"}
CHANGES = {"rewritten": b"other", "grown": b"22", "added": b""}
SECOND = {"same": b"stays"} | CHANGES
# S3 is slow, and holds images just as a directory does.
most_kinds = pytest.mark.parametrize("any_site", ["files", "volumes", "s3 files"], indirect=True)


def pack_from_store(site, entries):
    args = site.pack_args(list(entries), "relayed") | {"root": None, "store": site.identity}
    return site.agent.pack(**args)


def lines(text):
    return [json.loads(line) for line in text.splitlines()]


def test_a_shot_counts_only_as_its_newest_record_has_it(any_site):
    site, names = any_site, list(FIRST)
    is_folder = site.identity["format"] == "files" and "s3" not in site.identity
    first = bring(site, {name: FIRST[name] for name in names[:2]}, "v1", 10)
    first |= bring(site, {name: FIRST[name] for name in names[2:]}, "v2", 10)
    assert find(site) == []
    assert not is_folder or os.listdir(site.shown) == []

    show(site, version(first, 10))
    found = find(site)
    second = {"same": first["same"]} | bring(site, CHANGES, "v3", 20)
    assert find(site) == found
    assert read(site, found) == FIRST
    assert not is_folder or visible(site) == FIRST
    # Either version can fill another site meanwhile.
    for entries in (first, second):
        assert pack_from_store(site, entries.values())["left_out"] == []

    show(site, version(second, 20))
    assert got(site) == SECOND
    assert pack_from_store(site, second.values())["left_out"] == []

    del second["grown"]
    show(site, version(second, 30))
    assert got(site) == {name: SECOND[name] for name in second}
    assert reveal(site, version(first, 10))["shots"] == [
        {"lacking": [], "stale": True, "failed": None}
    ]

    stored = site.stored()
    receipts = [lines(text)[0] for text in below(stored, ".shotrelay/receipts/src/").values()]
    assert sorted(summary["hidden"] for summary in receipts) == [[1, 2], [3, 4], [5, 6, 7]]
    records = sorted(below(stored, ".shotrelay/shots/src/7/").items())
    assert [lines(text)[0]["sequence"] for _, text in records] == [10, 20, 30]
    summary, files = lines(records[-1][1])
    assert (summary["format"], summary["folder"], summary["shot"]) == (1, FOLDER, 7)
    assert [(f["file"]["key"], f["file"]["blake3"], f["volume"]) for f in files] == sorted(
        (entry["key"], entry["blake3"], entry["volume"]) for entry in second.values()
    )
    if is_folder:
        assert site.superseded() == {
            f"@20/replaced/{FOLDER}rewritten": b"first",
            f"@20/replaced/{FOLDER}grown": b"1",
            f"@20/replaced/{FOLDER}gone/removed": b"goes",
            f"@30/replaced/{FOLDER}grown": b"22",
        }
        assert sorted(os.listdir(site.shown / FOLDER)) == sorted(second)
        assert litter(site) == set()


CHUNKS = {f"c/{number}": b"%d" % number for number in range(300)}


def records_of(site):
    """The path and the two lines of each, from the oldest to the newest."""
    found = sorted(below(site.stored(), ".shotrelay/shots/src/7/").items())
    return [(f".shotrelay/shots/src/7/{name}", *lines(text)) for name, text in found]


@pytest.mark.parametrize("any_site", ["files", "s3 volumes"], indirect=True)
def test_the_record_of_a_large_shot_has_only_what_differs_from_a_complete_one(any_site):
    site = any_site
    entries = bring(site, CHUNKS, "v1", 10)
    show(site, version(entries, 10))
    entries |= bring(site, {"c/1": b"other", "a": b"added"}, "v2", 20)
    show(site, version(entries, 20))
    del entries["c/2"]
    show(site, version(entries, 30))

    expected = CHUNKS | {"c/1": b"other", "a": b"added"}
    del expected["c/2"]
    assert got(site) == expected
    (_, complete, _), _, (_, summary, difference) = records_of(site)
    assert summary["base"] == {"sequence": 10, "files_hash": complete["files_hash"]}
    assert [f["file"]["key"] for f in difference["changed"]] == [f"{FOLDER}a", f"{FOLDER}c/1"]
    assert (summary["format"], difference["dropped"]) == (2, [f"{FOLDER}c/2"])

    entries |= bring(site, {f"c/{number}": b"many" for number in range(100, 175)}, "v3", 40)
    show(site, version(entries, 40))
    _, summary, files = records_of(site)[-1]
    assert (summary["format"], len(files)) == (1, 300)


@pytest.mark.parametrize("harm", ["lost", "damaged"])
@pytest.mark.parametrize("any_site", ["files", "s3 volumes"], indirect=True)
def test_a_record_without_its_base_is_damaged_and_a_reveal_writes_it_complete(any_site, harm):
    site = any_site
    entries = bring(site, CHUNKS, "v1", 10)
    show(site, version(entries, 10))
    entries |= bring(site, {"c/1": b"other"}, "v2", 20)
    show(site, version(entries, 20))
    base = records_of(site)[0][0]
    site.remove(base) if harm == "lost" else site.put(base, b"{}\n[]\n")

    with pytest.raises(Refused, match=r"^permanent: the shot record .* is damaged"):
        find(site)
    show(site, version(entries, 20))

    assert got(site) == CHUNKS | {"c/1": b"other"}


@pytest.mark.parametrize("any_site", ["files"], indirect=True)
def test_a_record_that_has_more_readers_than_the_last_one_names_no_dropped_file(any_site):
    site = any_site
    closed = [file | {"mode": 0o600} for file in staged(site, {"secret": b"1"}, "v0", 10)]
    entries = list(bring(site, CHUNKS, "v1", 10).values())
    show(site, version(entries + hide(site, closed, "v0"), 10))
    show(site, version(entries, 20))

    _, summary, files = records_of(site)[-1]
    assert "base" not in summary and "secret" not in json.dumps(files)


@pytest.mark.parametrize("any_site", ["files"], indirect=True)
def test_a_record_does_not_build_on_one_that_was_closed_later(any_site):
    site = any_site
    entries = bring(site, CHUNKS, "v1", 10)
    show(site, version(entries, 10))
    (site.own.parent / records_of(site)[0][0]).chmod(0o600)
    del entries["c/2"]
    show(site, version(entries, 20))

    assert "base" not in records_of(site)[-1][1]


def test_a_shot_that_lacks_a_file_stays_as_it_is_and_a_repair_mends_it(any_site):
    site, other = any_site, "db/7/2/"
    whole = bring(site, {"a": b"second run"}, "v1", 10, folder=other)
    entries = bring(site, {"a": b"intact"}, "v2", 10) | bring(site, {"b": b"unlucky"}, "v3", 10)
    never = entries["a"] | {"id": 99, "key": f"{FOLDER}never"}
    (path,) = (path for path, data in site.stored().items() if b"unlucky" in data)
    site.remove(path)

    result = reveal(site, version([*entries.values(), never], 10), version(whole, 10, other))

    lacking = [[file["id"] for file in shot["lacking"]] for shot in result["shots"]]
    assert lacking == [[entries["b"]["id"], 99], []]
    assert got(site) == {f"{other}a": b"second run"}
    entries |= bring(site, {"b": b"unlucky"}, "v4", 10)
    show(site, version(entries, 10))
    assert got(site) == {"a": b"intact", "b": b"unlucky", f"{other}a": b"second run"}


@most_kinds
def test_a_repair_replaces_one_damaged_file(any_site):
    site = any_site
    entries = bring(site, {"a": b"intact", "b": b"rotting"}, "v1", 10)
    show(site, version(entries, 10))
    for path, data in below(site.stored(), "src/").items():
        if b"rotting" in data:
            site.put(f"src/{path}", data.replace(b"rotting", b"r0tting"))
            if "s3" not in site.identity:
                os.utime(site.shown / path, ns=(0, entries["b"]["mtime_ns"]))

    entries |= bring(site, {"b": b"rotting"}, "v2", 10)
    show(site, version(entries, 10))

    assert got(site) == {"a": b"intact", "b": b"rotting"}
    assert any(b"r0tting" in data for data in site.stored().values())


@most_kinds
def test_a_version_can_be_revealed_after_a_newer_one_has_arrived(any_site):
    site = any_site
    newer = bring(site, {"a": b"newer", "b": b"longer"}, "v2", 20)
    older = bring(site, {"a": b"older", "b": b"short"}, "v1", 10)

    show(site, version(older, 10))
    assert got(site) == {"a": b"older", "b": b"short"}
    show(site, version(newer, 20))
    assert got(site) == {"a": b"newer", "b": b"longer"}


@most_kinds
def test_every_kind_of_file_and_name_is_revealed(any_site):
    site, top = any_site, any_site.root
    folder = f"{MARKER}odd \udcff/7.zarr/"
    site.root = top / folder
    site.root.mkdir(parents=True)
    vary(site, largest=300_000)
    # Without store_group, a folder for one group is closed.
    (site.root / "empty/nested").chmod(0o755)
    source, site.root = site.root, top
    files = [file | {"shot": 7} for file in site.scan()]
    entries = hide(site, files[::2], "v1", staged=False) + hide(site, files[1::2], "v2", False)

    result = show(site, version(entries, 1, {"hex": os.fsencode(folder).hex()}))

    assert {raw(held["file"]["key"]) for held in find(site)} == {raw(f["key"]) for f in files}
    paths = {raw(file["key"]): file["path"] for file in result["escaped"]}
    relayed = [entry | {"path": paths.get(raw(entry["key"]))} for entry in entries]
    assert pack_from_store(site, relayed) == site.pack(files, "relayed")
    if site.identity["format"] == "volumes":
        assert paths == {}
    elif "s3" in site.identity:
        assert set(paths.values()) == set(below(site.stored(), "src/"))
    else:
        name = f"{MARKER}name-%25shotrelay%25odd \udcff/7.zarr/"
        assert snapshot(site.shown / name) == snapshot(source)
        assert {raw(path) for path in paths.values()} == {
            raw(file["key"]).replace(os.fsencode(folder), os.fsencode(name)) for file in files
        }
        assert litter(site) == set()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda v: [v | {"folder": "db/7/1"}], "a folder that ends in /"),
        (lambda v: [v | {"files": []}], "at least one file"),
        (lambda v: [v | {"folder": "db/8/"}], "outside the folder"),
        (lambda v: [v | {"files": v["files"] * 2}], "is repeated"),
        (lambda v: [v | {"files": [v["files"][0] | {"blake3": None}]}], "needs blake3"),
        (lambda v: [v, v], "is another shot"),
        (lambda v: [v, v | {"folder": "db/"}], "is another shot"),
    ],
)
def test_bad_arguments_are_refused_before_anything_is_shown(site, change, message):
    shots = change(version(bring(site, {"a": b"data"}, "v", 1), 1))
    with pytest.raises(Refused, match=f"^permanent: bad arguments for reveal: .*{message}"):
        reveal(site, *shots)
    assert os.listdir(site.shown) == []


def test_nothing_is_revealed_in_a_store_without_its_identity(site):
    entries = bring(site, {"a": b"data"}, "v", 1)
    (site.own / "identity.json").unlink()
    with pytest.raises(Refused, match=r"^permanent: .*has no identity file"):
        reveal(site, version(entries, 1))
    assert os.listdir(site.shown) == []


def test_find_opens_no_other_record_and_a_reveal_mends_a_damaged_one(site):
    entries = bring(site, {"a": b"seven"}, "v7", 1)
    eighth = bring(site, {"a": b"eight"}, "v8", 1, folder="db/8/1/", shot=8)
    show(site, version(entries, 1), version(eighth, 1, "db/8/1/", 8))
    (record,) = (site.own / "shots/src/7").iterdir()
    write(record.parent, {record.name: record.read_bytes().replace(b'"size":5', b'"size":4')})

    assert got(site, 8) == {"db/8/1/a": b"eight"}
    with pytest.raises(Refused, match=f"^permanent: the shot record {record} is damaged"):
        find(site)
    show(site, version(entries, 1))
    assert got(site) == {"a": b"seven"}
