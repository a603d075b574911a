"""Drives the real agent over its protocol, with none of the core's code in between."""

import itertools
import json
import os
import stat
import subprocess
import time
from pathlib import Path

MARKER = "%shotrelay%"
MANIFEST = f"{MARKER}manifest.json"
ENV = {
    "AWS_ACCESS_KEY_ID": "local",
    "AWS_SECRET_ACCESS_KEY": "very-secret",
    "AWS_REGION": "us-east-1",
    "AWS_EC2_METADATA_DISABLED": "true",
}
ORDERS = {}
"""What a catalog would tell `publish` of each volume that was packed, by its manifest's hash."""


def _order(args, hashes):
    fields = ("id", "key", "sequence", "kind", "size")
    packed = (file for file in args["files"] if file["id"] in hashes)
    files = [{name: f[name] for name in fields} | {"blake3": hashes[f["id"]]} for f in packed]
    return {"source": args["source"], "campaign": args["campaign"], "files": files}


class Refused(Exception):
    """An error reply. Its text starts with the kind."""


class Agent:
    def __init__(self, binary, wrapper=()):
        self.process = subprocess.Popen(
            [*wrapper, binary, "serve"], stdin=subprocess.PIPE, stdout=subprocess.PIPE
        )
        self.greeting = json.loads(self.process.stdout.readline())
        self.events = {}
        self._replies = {}
        self._ids = itertools.count(1)

    def send(self, line):
        self.process.stdin.write(json.dumps(line, default=os.fspath).encode() + b"\n")
        self.process.stdin.flush()

    def start(self, op, **args):
        call = next(self._ids)
        self.events[call] = []
        self.send({"id": call, "op": op, "args": args})
        return call

    def finish(self, call):
        while call not in self._replies:
            line = json.loads(self.process.stdout.readline())
            if "event" in line:
                self.events[line["id"]].append(line["event"])
            else:
                self._replies[line["id"]] = line
        reply = self._replies.pop(call)
        if "error" in reply:
            raise Refused("{kind}: {message}".format(**reply["error"]))
        return reply["result"]

    def call(self, op, **args):
        return self.finish(self.start(op, **args))

    def start_pack(self, keep="image", landing=None, **args):
        """Takes the arguments of `lay_out`, and starts the `pack` that follows it."""
        laid = self.call("lay_out", **args)
        same = {"slot": args["slot"], "files": args["files"], "layout_hash": laid["layout_hash"]}
        return self.start("pack", keep=keep, landing=landing, **same)

    def pack(self, **args):
        result = self.finish(self.start_pack(**args))
        ORDERS[result["manifest_hash"]] = _order(args, dict(result["hashes"]))
        return result

    def listing(self, root, prefixes=None):
        call = self.start("list", root=root, prefixes=prefixes, top_only=False)
        self.finish(call)
        parts = ("files", "skipped", "unreadable")
        return {part: [row for e in self.events[call] for row in e[part]] for part in parts}

    def kill(self):
        self.process.kill()
        self.process.communicate()


class Site:
    """A directory source named `src`, a spool and a store, below one directory."""

    def __init__(self, agent, top, **store):
        """`store` has more keys for the store's description."""
        self.agent = agent
        self.root, self.spool, self.store = top / "root", top / "spool", top / "store"
        self.shown, self.own = self.store / "src", self.store / ".shotrelay"
        self.ids = {}
        self.root.mkdir()
        wanted = {"path": self.store, "site": "rec", "id": None} | store
        made = agent.call("prepare", spool=self.spool, store=wanted | {"create": True})
        self.identity = wanted | {"id": made["store_id"]}

    def slot(self, volume="v", lease=1):
        return {"spool": self.spool, "volume": volume, "lease": lease}

    def image(self, volume="v"):
        return self.spool / volume / "image.erofs"

    def scan(self, sequence=1):
        fields = ("key", "kind", "size", "mtime_ns", "mode", "token")
        rows = sorted(self.agent.listing(self.root)["files"], key=lambda row: raw(row[0]))
        return [
            revision(number, sequence=sequence, **dict(zip(fields, row, strict=True)))
            for number, row in enumerate(rows, 1)
        ]

    def pack_args(self, files, volume="v", staged=False):
        return {
            "slot": self.slot(volume),
            "source": "src",
            "source_url": "s3://bucket/prefix",
            "campaign": "26",
            "root": None if staged else self.root,
            "files": files,
        }

    def pack(self, files=None, volume="v", staged=False):
        files = self.scan() if files is None else files
        return self.agent.pack(**self.pack_args(files, volume, staged))

    def stage_by_hand(self, objects, volume="v", sequence=1):
        """`objects` maps keys to their bytes, or to None for a folder marker."""
        staged = self.spool / volume / "staged"
        staged.mkdir(parents=True, exist_ok=True)
        files = []
        for number, (key, data) in enumerate(objects.items(), 1):
            kind = "directory" if data is None else "file"
            files.append(revision(number, key, len(data or b""), kind=kind, sequence=sequence))
            if data is not None:
                (staged / str(number)).write_bytes(data)
        return files

    def pack_objects(self, objects, volume="v", sequence=1):
        return self.pack(self.stage_by_hand(objects, volume, sequence), volume, staged=True)

    def publish_args(self, packed, volume="v"):
        digest = packed["manifest_hash"]
        where = {"slot": self.slot(volume), "store": self.identity}
        return where | {"manifest_hash": digest} | ORDERS[digest]

    def publish(self, packed, volume="v"):
        return self.agent.call("publish", **self.publish_args(packed, volume))

    def deliver(self, objects, volume="v", sequence=1):
        return self.publish(self.pack_objects(objects, volume, sequence), volume)

    def superseded(self):
        return contents(self.own / "superseded" / "src")

    def litter(self):
        return set(os.listdir(self.own)) - {"identity.json", "receipts", "excerpts", "superseded"}


def revision(number, key, size, **fields):
    return {
        "id": number,
        "key": key,
        "sequence": 1,
        "kind": "file",
        "size": size,
        "mtime_ns": 1_700_000_000_123_456_789,
        "mode": 0o644,
        "token": "etag",
        "md5": None,
        "shot": None,
        "diagnostic": None,
    } | fields


def raw(key):
    return key.encode() if isinstance(key, str) else bytes.fromhex(key["hex"])


def write(root, files):
    for name, data in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(data)


def _walk(top):
    for parent, directories, files in os.walk(top):
        for name in directories + files:
            yield Path(parent, name)


def contents(top):
    """The regular files below `top`, and their bytes."""
    files = (path for path in _walk(top) if path.is_file() and not path.is_symlink())
    return {str(path.relative_to(top)): path.read_bytes() for path in files}


def snapshot(top):
    """All that a copy of `top` must preserve."""
    found = {}
    for path in _walk(top):
        status, name = path.lstat(), str(path.relative_to(top))
        if stat.S_ISDIR(status.st_mode):
            found[name] = "directory" if os.listdir(path) else (status.st_mode, status.st_mtime_ns)
        elif name != MANIFEST:
            data = os.readlink(path) if path.is_symlink() else path.read_bytes()
            found[name] = (status.st_mode, status.st_mtime_ns, data)
    return found


def manifest_text(image):
    with image.open("rb") as file:
        locator = file.read(40)
        file.seek(int.from_bytes(locator[24:32], "little"))
        return file.read(int.from_bytes(locator[32:40], "little"))


def offsets(image):
    return {file["key"]: file["offset"] for file in json.loads(manifest_text(image))["files"]}


def receipt(path):
    """Its summary and its manifest."""
    return [json.loads(line) for line in path.read_bytes().splitlines()]


def flip_bit(path, offset):
    with path.open("r+b") as file:
        byte = os.pread(file.fileno(), 1, offset)[0]
        os.pwrite(file.fileno(), bytes([byte ^ 1]), offset)


def eventually(condition):
    """Waits for a true value and returns it. The limit only keeps a failure from hanging."""
    deadline = time.monotonic() + 60
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.002)
    return value


def alive(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] != "Z"
    except OSError:
        return False
