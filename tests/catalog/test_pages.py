"""However a bucket's listing is cut into pages, the catalog ends up as the bucket is."""

import random
from collections import Counter
from dataclasses import replace

import pytest

from shotrelay.catalog.scan import listing, listing_pages
from shotrelay.catalog.scan.listing import Changes
from shotrelay.domain.selection import Selection
from shotrelay.errors import TemporaryError
from shotrelay.sources.interface import Batch
from shotrelay.steps.scan import ingest
from shotrelay.steps.scan.scan import MassLossError, scan

pytestmark = pytest.mark.slow

FOLDERS = {"1": b"1998_1st", "2": b"1998-2nd", "3": b"1999-3rd"}
NAMES = [b"", b"\0", b"a", b"a\0", b"a/", *(b"FIR1/FIR1-%d-1.zip" % shot for shot in range(12))]
KEYS = [b"", b"index.html", *(b"%s/%s" % (f, name) for f in FOLDERS.values() for name in NAMES)]


class Pages:
    """In place of the sources."""

    def __init__(self, pages):
        self.pages = pages

    def open(self, name):
        return self

    def folders(self, cancel):
        return list(FOLDERS.values())

    def listing(self, folders, cancel):
        for page in self.pages:
            if isinstance(page, Exception):
                raise page
            yield Batch([(key, "file", size, 0, 0o644, token) for key, (size, token) in page])


def paged(bucket, chance):
    """In any order, and a few as a server with quirks would send them."""
    objects, pages, start = sorted(bucket.items()), [], 0
    while start < len(objects):
        end = start + chance.randint(1, 8)
        pages.append(objects[max(0, start - (chance.random() < 0.1)) : end])
        start = end
    for page in list(pages):
        quirk = chance.random()
        if quirk < 0.05:
            page.reverse()
        elif quirk < 0.1:
            pages.append(page[1:2])
        elif quirk < 0.2 and len(page) > 2:
            pages.append([page.pop(1)])
    chance.shuffle(pages)
    return pages


def catalogued(world):
    rows = world.sql("SELECT key, size, token, gone_at IS NULL FROM revision WHERE current")
    return {key: ((size, token), there) for key, size, token, there in rows}


@pytest.fixture
def ctx(world, s3, monkeypatch):
    monkeypatch.setattr(ingest, "_FILES_AT_ONCE", 12)
    monkeypatch.setattr(ingest, "_MANY_NEW", 5)
    world.site("here")
    world.bucket(s3, "here", ["here"])
    with world.context() as ctx:
        yield ctx


@pytest.mark.parametrize("seed", range(3))
def test_the_catalog_follows_the_bucket(world, ctx, monkeypatch, seed):
    chance, bucket, expected, revisions = random.Random(seed), {b"z": (1, "a")}, {}, 0
    judge, verdicts = listing_pages.PageComparer.__call__, Counter()

    def counted(*args):
        verdicts.update(found := judge(*args))
        return found

    monkeypatch.setattr(listing_pages.PageComparer, "__call__", counted)
    history = {}
    for night in range(15):
        for key in chance.sample(KEYS, chance.choice([0, 2, 6]) if night else 35):
            if key in bucket and chance.random() < 0.4:
                history[key] = bucket.pop(key)
            else:
                bucket[key] = history.pop(key, (chance.choice([1, 11]), chance.choice("ab")))
        cycles = chance.choice([None, None, frozenset("2"), frozenset("13")])
        tops = tuple(FOLDERS[cycle] + b"/" for cycle in cycles) if cycles else b""
        seen = {key: its for key, its in bucket.items() if key.startswith(tops)}
        gone = [k for k, (_, there) in expected.items() if there and k.startswith(tops)]
        gone = [key for key in gone if key not in seen]
        revisions += sum(expected.get(key, [None])[0] != its for key, its in seen.items())
        expected |= {key: (its, True) for key, its in seen.items()}
        expected |= {key: (expected[key][0], False) for key in gone}

        # A layout that can't choose by folder gets every page.
        pages = Pages(paged(chance.choice([bucket, seen]), chance))
        changes = scan(replace(ctx, sources=pages), "lhd", Selection(cycles), accept_gone=True)

        assert catalogued(world) == expected
        assert changes.gone == len(gone)
        assert world.sql("SELECT count(*) FROM revision") == [(revisions,)]
        wanted = world.sql("SELECT coalesce(sum(wanted_files), 0) FROM coverage")
        assert wanted == [(sum(there for _, there in expected.values()),)]
    assert verdicts.keys() == set(listing_pages.Range)


def objects(prefix, count):
    return [(b"%s%03d" % (prefix, number), (1, "a")) for number in range(count)]


def test_new_pages_are_counted_and_kept_only_if_the_listing_ends(world, ctx):
    pages = [objects(b"a", 30), objects(b"b", 30)]

    # The error is met while the page before it is being copied in.
    with pytest.raises(TemporaryError, match=r"^cut$"):
        scan(replace(ctx, sources=Pages([*pages, TemporaryError("cut")])), "lhd")
    assert catalogued(world) == {}

    assert scan(replace(ctx, sources=Pages(pages)), "lhd") == Changes(60, 0, 0)
    assert scan(replace(ctx, sources=Pages(pages)), "lhd") == Changes(0, 0, 0)


def test_new_pages_that_overlap_give_each_key_once(world, ctx, monkeypatch):
    monkeypatch.setattr(ingest, "_FILES_AT_ONCE", 1000)
    bucket = objects(b"a", 30)
    pages = [bucket[:10], bucket[9:20:2], bucket[10:20:2], bucket[19:], bucket[19:]]

    assert scan(replace(ctx, sources=Pages(pages)), "lhd") == Changes(30, 0, 0)
    assert catalogued(world) == {key: (its, True) for key, its in bucket}


def test_a_file_that_is_gone_does_not_keep_its_page_in_the_diff(ctx, monkeypatch):
    page = objects(b"a", 30)
    scan(replace(ctx, sources=Pages([page])), "lhd")
    del page[10]
    assert scan(replace(ctx, sources=Pages([page])), "lhd") == Changes(0, 0, 1)
    monkeypatch.setattr(listing, "add", lambda *_: pytest.fail("the page was copied"))

    assert scan(replace(ctx, sources=Pages([page])), "lhd") == Changes(0, 0, 0)


def test_many_new_keys_do_not_hide_that_the_old_ones_are_gone(world, ctx):
    scan(replace(ctx, sources=Pages([objects(b"a", 6)])), "lhd")
    before = catalogued(world)

    with pytest.raises(MassLossError, match="6 of 6 files"):
        scan(replace(ctx, sources=Pages([objects(b"b", 200)])), "lhd")

    assert catalogued(world) == before
