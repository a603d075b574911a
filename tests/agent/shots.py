"""Plays the core's part in delivering shots: publishes hidden volumes, and reveals versions."""

import base64
import os
from collections import defaultdict

from tests.agent.driver import contents, raw, revision

FOLDER = "db/7/1/"


def hide(site, files, volume, staged=True):
    """Returns the entries that `reveal` takes."""
    packed = site.pack(files, volume, staged)
    assert publish_hidden(site, packed, volume)["failed"] == []
    hashes = dict(packed["hashes"])
    return [file | {"blake3": hashes[file["id"]], "volume": volume, "path": None} for file in files]


def publish_hidden(site, packed, volume):
    hidden = [number for number, _ in packed["hashes"]]
    return site.agent.call("publish", **site.publish_args(packed, volume), hidden=hidden)


def staged(site, objects, volume, sequence, folder=FOLDER, shot=7):
    """A revision that comes again has the same id and mtime."""
    directory = site.spool / volume / "staged"
    directory.mkdir(parents=True, exist_ok=True)
    files = []
    for name, data in objects.items():
        key = folder + name
        number = site.ids.setdefault((key, sequence), len(site.ids) + 1)
        (directory / str(number)).write_bytes(data)
        files.append(
            revision(number, key, len(data), sequence=sequence, shot=shot, mtime_ns=sequence << 32)
        )
    return files


def bring(site, objects, volume, sequence, **where):
    """Publishes the objects as hidden revisions, and returns their entries by name."""
    entries = hide(site, staged(site, objects, volume, sequence, **where), volume)
    return dict(zip(objects, entries, strict=True))


def version(entries, sequence, folder=FOLDER, shot=7):
    files = list(entries.values() if isinstance(entries, dict) else entries)
    return {"folder": folder, "sequence": sequence, "shot": shot, "files": files}


def reveal(site, *versions):
    return site.agent.call("reveal", store=site.identity, source="src", shots=versions)


def show(site, *versions):
    result = reveal(site, *versions)
    assert result["shots"] == [{"lacking": [], "stale": False, "failed": None}] * len(versions)
    return result


def find(site, shot=7):
    return site.agent.call(
        "find", store=site.identity, source="src", selection={"shots": [[shot, shot]]}
    )["files"]


def read(site, held):
    """The bytes that `read` gives, by name in the folder."""
    call = site.agent.start("read", store=site.identity, source="src", files=held, into=None)
    assert site.agent.finish(call) == {"left_out": []}
    data = defaultdict(bytearray)
    for chunk in site.agent.events[call]:
        piece = base64.b64decode(chunk["data"])
        data[chunk["id"]][chunk["start"] : chunk["start"] + len(piece)] = piece
    names = {h["file"]["id"]: os.fsdecode(raw(h["file"]["key"])) for h in held}
    return {names[number].removeprefix(FOLDER): bytes(got) for number, got in data.items()}


def got(site, shot=7):
    return read(site, find(site, shot))


def visible(site):
    return contents(site.shown / FOLDER)


def litter(site):
    """What a directory store has of its own that it shouldn't keep."""
    assembly = site.own / "assembly" / "src"
    left = os.listdir(assembly) if assembly.exists() else []
    return site.litter() - {"assembly", "shots"} | set(left)
