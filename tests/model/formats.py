"""Images, receipts and names, read as docs/internals/volume-format.md describes them."""

import functools
import json
import re
import struct
import subprocess

_ENTRY = re.compile(rb'"key":\s*"([ !#-~]*)"[^{}]*?"blake3":\s*"([0-9a-f]{64})"')


@functools.cache
def blake3(data):
    done = subprocess.run(["b3sum", "--no-names"], input=data, capture_output=True, check=True)
    return done.stdout.decode().strip()


def is_image(data):
    return data.startswith(b"shotrelay volume")


def _entries(image):
    """An image whose manifest can't be read has none."""
    try:
        start, length = struct.unpack_from("<QQ", image, 24)
        files = json.loads(image[start : start + length])["files"]
        return [(f["key"], image[f["offset"] : f["offset"] + f["size"]], f) for f in files]
    except (ValueError, KeyError, TypeError, struct.error):
        return []


@functools.lru_cache(1024)
def unpacked(image):
    """Each key and its bytes."""
    return [(key, data) for key, data, entry in _entries(image) if "lies_in" not in entry]


@functools.lru_cache(1024)
def borrowed(image):
    """Each key whose bytes are in another image, with their hash and that image's name."""
    entries = _entries(image)
    return [(k, f.get("blake3"), f"{v}.erofs") for k, _, f in entries for v in f.get("lies_in", ())]


@functools.lru_cache(1024)
def named(data):
    """Each key and hash that a manifest, an image, a receipt or a shot's record gives away."""
    return [(key.decode(), digest.decode()) for key, digest in _ENTRY.findall(data)]


def plain(path):
    """A file gets this prefix when a folder takes its name."""
    return path.replace("%shotrelay%file-", "")


def stands_for(path, key):
    """Whether the path ends in that of the key."""
    return plain(path).endswith(f"/{key}")


def can_be_had(path):
    """Files that wait for their shot, and scratch files, aren't kept for a reader."""
    return not path.startswith(".shotrelay/") or path.startswith(".shotrelay/superseded/")
