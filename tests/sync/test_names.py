"""Every key that S3 allows and every name that Linux allows arrives, and costs no other file."""

import os
import random
import re
import socket
import subprocess
from urllib.parse import unquote
from xml.sax.saxutils import escape

import pytest

from shotrelay.catalog.scan.listing import LONGEST_KEY
from shotrelay.text import encode
from tests.agent.kinds import KINDS
from tests.support import s3_proxy
from tests.support.loss import lose_catalog
from tests.support.pulses import folder
from tests.support.stores import configure
from tests.support.world import assert_same_tree, read, write

pytestmark = pytest.mark.slow

SHOT = 7
COPY = {"engine": "command", "command": ["cp", "{source}", "{target}"]}
CONTROLS = [chr(code) for code in (*range(1, 32), 0x7F, 0x85)]
SIGNS = [*" !\"#$%&'()*+,-.:;<=>?@[\\]^_`{|}~", "%2F", "%00", "&amp;", "&#1;", "$(x)", "--", ".."]
SCRIPTS = ["核融合", "\u00e9", "e\u0301", "\U0001f525", "\u202e", "\u2028", "\ufeff", "\uffff"]
OURS = ["%shotrelay%", "%shotrelay%name-", "%shotrelay%manifest.json", ".shotrelay", "1.whole"]
# Each is a trap for another, or for one of the tools on the way.
S3_KEYS = [
    *("a", "a/", "a/b", "a//b", "A/b", "../x", "a/../b", "./a", "/a", "/", "-rf", "*", "a?"),
    *("nul\0", "line\nbreak", "end\r", " both ", "s3://x/y", "#", "核" * 86),
]
LINUX_NAMES = [
    *("a/b", "A/b", "-rf", "*", "a?", "line\nbreak", "end\r", " both ", "\udcff\udcfe", "..."),
    *("%shotrelay%manifest.json", "核" * 85, "\x01" * 255),
]
# Longer keys have tests of their own.
LONG = 300


def drawn(chance, more):
    """A key of one to three names. Most belong to the shot, since `get` takes only shots."""

    def name():
        groups = chance.choices([CONTROLS, SIGNS, SCRIPTS, OURS, more], [3, 5, 2, 1, 3], k=3)
        return "".join(chance.choice(group) for group in groups[: chance.randint(1, 3)])

    names = [name() for _ in range(chance.randint(1, 3))]
    return "/".join(names) + chance.choice(["", *[f"-{SHOT}-1.{name()}"] * 2])


def s3_keys(chance, count):
    keys = {*S3_KEYS, *(drawn(chance, ["/", "/", "\0", "x" * 250]) for _ in range(count))}
    return sorted(key for key in keys if len(key.encode()) <= LONG)


def linux_names(chance, count):
    keys = {*LINUX_NAMES, *(drawn(chance, ["\udc80", "\udcff", "x" * 100]) for _ in range(count))}
    return sorted(
        key
        for key in keys
        if all(name not in (".", "..") and len(encode(name)) <= 255 for name in key.split("/"))
        and len(encode(key)) <= LONG
        and not any(other.startswith(f"{key}/") for other in keys)
    )


def content_at(path):
    """Name by name, since an escaped path may be longer than Linux takes at once."""
    descriptor = os.open("/", os.O_RDONLY)
    for name in path.split("/")[1:]:
        parent, descriptor = descriptor, os.open(name, os.O_RDONLY, dir_fd=descriptor)
        os.close(parent)
    with open(descriptor, "rb") as file:
        return file.read()


def object_at(s3, url):
    key = url.removeprefix(f"s3://{s3.bucket}/")
    # moto takes longer keys than S3 does.
    assert len(key.encode()) <= 1024
    return s3.client.get_object(Bucket=s3.bucket, Key=key)["Body"].read()


@pytest.fixture
def proxy(s3):
    with s3_proxy.serve(s3.endpoint) as proxy:
        yield proxy


@pytest.fixture
def deep_world(world):
    yield world
    # Python's rmtree recurses, and gives up at a depth of about 1,000.
    subprocess.run(["rm", "-rf", "--", *world.root.iterdir()], check=True)


def every_store(world, s3, endpoint, monkeypatch):
    """A site of each kind, with a link from the origin."""
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "local")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "local")
    stores = [kind.replace(" ", "-") for kind in KINDS]
    world.site("origin", store=False)
    for site in stores:
        in_s3 = {"store": f"s3://{s3.bucket}/{site}", "store_endpoint_url": endpoint}
        world.site(site, store_format=site.removeprefix("s3-"), **(in_s3 if "s3" in site else {}))
        world.link("origin", site, **COPY)
    return stores


@pytest.mark.parametrize("origin", ["directory", "bucket"])
def test_any_key_arrives_is_relayed_located_and_got(world, s3, proxy, monkeypatch, origin):
    chance = random.Random(origin)
    keys = (s3_keys if origin == "bucket" else linux_names)(chance, 16)
    chance.shuffle(keys)
    # All have one size, so only its bytes tell a file from one that took its place.
    files = {key: chance.randbytes(16) for key in keys}
    stores = every_store(world, s3, proxy.endpoint, monkeypatch)

    # Over two nights, so that keys also clash with what is in the store already.
    for night in (keys[::2], keys[1::2]):
        if origin == "bucket":
            objects = {f"in/{k}".replace("\n", s3_proxy.NEWLINE): files[k] for k in night}
            url = f"s3://{s3.bucket}/in"
            world.bucket(s3, "origin", stores, objects, url=url, endpoint_url=proxy.endpoint)
        else:
            world.directory("origin", stores, {key: files[key] for key in night})
        assert world.json("sync")["problems"] == []

    relays = [f"from-{site}" for site in stores]
    for site, relay in zip(stores, relays, strict=True):
        world.site(relay)
        world.link(site, relay, **COPY)
    world.settings["sources"]["lhd"]["replicate_to"] = stores + relays
    assert world.json("sync")["problems"] == []
    packed_at = world.sql("SELECT DISTINCT sites[1] FROM volume WHERE from_store")
    assert sorted(packed_at) == sorted((site,) for site in stores)

    shot = world.json("locate", "lhd", "--shot", SHOT)["files"]
    of_shot = {file["key"]: files[file["key"]] for file in shot}
    others = [world.json("locate", "lhd", f"--key={key}") for key in files.keys() - of_shot.keys()]
    paths = {file["key"]: file["paths"] for file in shot + [one["files"][0] for one in others]}
    for site in ("files", *relays):
        assert {key: content_at(paths[key][site]) for key in files} == files, site
    for key, content in files.items():
        assert object_at(s3, paths[key]["s3-files"]) == content

    for site in stores:
        into = world.root / f"got-{site}"
        got = world.json("get", "lhd", "--shot", SHOT, "--site", site, "--into", into)["files"]
        assert {file["key"]: content_at(file["path"]) for file in got} == of_shot, site


def test_the_longest_keys_arrive_everywhere(deep_world, s3, monkeypatch):
    world = deep_world
    files = {"/" * 1021: b"1", "核" * 340: b"2", "\0" * 1021: b"3", "short": b"4"}
    stores = every_store(world, s3, s3.endpoint, monkeypatch)
    objects = {f"in/{key}": data for key, data in files.items()}
    world.bucket(s3, "origin", stores, objects, url=f"s3://{s3.bucket}/in")

    assert world.json("sync")["problems"] == []

    for key, content in files.items():
        (file,) = world.json("locate", "lhd", f"--key={key}")["files"]
        assert set(file["sites"]) == set(stores)
        assert content_at(file["paths"]["files"]) == content
        assert object_at(s3, file["paths"]["s3-files"]) == content


def test_a_key_under_its_hash_in_s3_is_like_any_other(world, s3, request, postgres):
    """It is revised, audited, repaired, rebuilt, got and relayed."""
    store = configure(world, request, "s3 files")
    key = f"{folder(SHOT)}/{'long/' * 210}FIR1-{SHOT}-1.zip"
    for content in b"first", b"second":
        files = {key: content, f"{folder(SHOT)}/master.h5": b"master"}
        world.directory("rec", ["rec"], files, layout="imas")
        world.run("sync")
    (path,) = store.paths("lhd/%shotrelay%key-")
    assert b"first" in [store.contents()[kept] for kept in store.paths("/superseded/")]

    def findings(*command, status=1):
        found = world.json("audit", *command, status=status)
        return found["missing"], found["corrupt"], found["unknown"]

    store.put(stray := f"lhd/%shotrelay%key-{'0' * 64}", b"stray")
    unknown = [f"{store.top}/{stray}"]
    store.flip(path, 0)
    assert findings("--store", store.top) == ([], [key], unknown)
    assert findings("rec", "--repair", status=0) == ([], [key], unknown)
    lose_catalog(world, postgres)
    world.run("catalog", "rebuild")
    assert world.json("sync")["files"] == 0
    (file,) = world.json("locate", "lhd", f"--key={key}")["files"]
    assert object_at(s3, file["paths"]["rec"]) == b"second"
    world.run("get", "lhd", "--shot", SHOT, "--site", "rec", "--into", world.root / "got")
    assert read(world.root / "got")[key] == b"second"

    world.site("far")
    world.link("rec", "far", **COPY)
    world.run("backfill", "lhd", "--to", "far")
    assert world.sql("SELECT DISTINCT from_store FROM volume WHERE 'far' = ANY(sites)") == [(True,)]
    assert read(world.store("far")) == files


def test_objects_that_s5cmd_cannot_ask_for_arrive_in_pieces(world, s3, monkeypatch):
    monkeypatch.setattr("shotrelay.steps.deliver.stage._PIECE", 1000)
    chance = random.Random(0)
    files = {"": chance.randbytes(2000), "a/": chance.randbytes(2500), "\0": b"x", "a/b": b"y"}
    world.site("here")
    objects = {f"in/{key}": data for key, data in files.items()}
    world.bucket(s3, "here", ["here"], objects, url=f"s3://{s3.bucket}/in")

    assert world.json("sync")["problems"] == []

    assert read(world.store("here")) == {
        "%shotrelay%name-": files[""],
        "a/%shotrelay%name-": files["a/"],
        "%shotrelay%name-%00": b"x",
        "a/b": b"y",
    }


@pytest.mark.parametrize("form", ["{0}", "&#{1};", "&#x{1:X};"])
def test_a_server_that_encodes_no_keys_in_its_listings_loses_none(world, s3, proxy, form):
    def plain(match):
        text = escape(unquote(match[2]))
        return match[1] + re.sub("[^ -~]", lambda c: form.format(c[0], ord(c[0])), text)

    def tamper(request):
        answer = proxy.forward(request)
        body = answer.body.decode().replace("<EncodingType>url</EncodingType>", "")
        answer.body = re.sub("(<Key>|<Prefix>)([^<]*)", plain, body).encode()
        return answer

    keys = ["\x01/a", "cr\r", "nul\0", "1+1 %41", "<&#1;>", "核\uffff\U0010ffff"]
    world.site("here")
    world.bucket(s3, "here", ["here"], dict.fromkeys(keys, b"x"), endpoint_url=proxy.endpoint)
    proxy.tamper = tamper

    with world.context() as ctx:
        bucket = ctx.sources.bucket("lhd")
        listed = [file[0] for batch in bucket.listing(None, ctx.cancel) for file in batch.files]
        assert bucket.folders(ctx.cancel) == [b"\x01"]
    assert listed == sorted(key.encode() for key in keys)


def test_sockets_and_fifos_are_listed_and_skipped_and_any_symlink_stays_one(world, monkeypatch):
    world.site("here")
    source = world.directory("here", ["here"], {"a": b"a"}, symlinks="keep")
    targets = ["a", ".", "/etc/passwd", "\udcff\n", "x/" * 2047 + "y"]
    for number, target in enumerate(targets):
        (source / f"link{number}").symlink_to(target)
    monkeypatch.chdir(source)
    os.mkfifo("fifo\n")
    with socket.socket(socket.AF_UNIX) as server:
        server.bind("socket")

    report = world.json("sync")

    assert {p["key"]: (p["reason"], p["blocking"]) for p in report["problems"]} == {
        "fifo\n": ("skipped: it is a FIFO", False),
        "socket": ("skipped: it is a socket", False),
    }
    assert world.run("status").out.count("(noted: it blocks nothing)") == 2
    os.remove("fifo\n")
    os.remove("socket")
    assert_same_tree(source, world.store("here"))


def test_a_path_over_the_limit_is_refused_by_the_scan_and_costs_only_itself(world):
    # Random names, since PostgreSQL compresses an index entry where it can.
    chance = random.Random(0)
    above = "/".join(chance.randbytes(100).hex() for _ in range(LONGEST_KEY // 201))
    longest = f"{above}/{chance.randbytes(100).hex()}"[:LONGEST_KEY]
    world.site("here")
    source = world.directory("here", ["here"])
    write(source, {longest: b"fits", f"{longest}x": b"doesn't"})

    (problem,) = world.json("sync", status=1)["problems"]

    assert (problem["key"], problem["step"]) == (f"{longest}x", "scan")
    assert f"{LONGEST_KEY} bytes" in problem["reason"]
    assert read(world.store("here")) == {longest: b"fits"}
