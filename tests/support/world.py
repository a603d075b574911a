"""A deployment in a temporary directory, driven through the command line."""

import contextlib
import io
import json
import os
import random
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

import sqlalchemy as sa
import tomli_w

from shotrelay.cli.main import run
from shotrelay.config import load
from shotrelay.embedded.catalog import open_catalog
from shotrelay.steps.context import open_context

SHOTRELAY = str(Path(sys.executable).parent / "shotrelay")


@dataclass
class Result:
    status: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)


class World:
    def __init__(self, root, catalog=None):
        self.root = root
        self.path = root / "shotrelay.toml"
        self.settings = {"sources": {}, "sites": {}, "links": []}
        if catalog:
            self.settings["catalog"] = catalog

    def site(self, name, *, sshd=None, store=True, **keys):
        site = {"spool": str(self.spool(name))}
        if store:
            site["store"] = str(self.root / name / "store") if store is True else store
        if sshd:
            site |= sshd.site() | {"tools_dir": str(sshd.home / "tools")}
        self.settings["sites"][name] = site | keys
        return self.settings["sites"][name]

    def link(self, sender, receiver, **keys):
        self.settings["links"].append({"from": sender, "to": receiver, "rate": "4Gbps"} | keys)
        return self.settings["links"][-1]

    def directory(self, origin, to, files=None, name="lhd", **keys):
        """A source, whose directory is returned."""
        root = self.root / f"{name}-source"
        root.mkdir(exist_ok=True)
        write(root, files or {})
        source = {"url": str(root), "origin": origin, "replicate_to": to, "layout": "lhd"}
        self.settings["sources"][name] = _without_waiting(source | keys)
        return root

    def bucket(self, s3, origin, to, files=None, name="lhd", **keys):
        for key, content in (files or {}).items():
            s3.client.put_object(Bucket=s3.bucket, Key=key, Body=content)
        source = {
            "url": f"s3://{s3.bucket}",
            "endpoint_url": s3.endpoint,
            "anonymous": True,
            "origin": origin,
            "replicate_to": to,
            "layout": "lhd",
        }
        self.settings["sources"][name] = _without_waiting(source | keys)
        return self.settings["sources"][name]

    def pair(self, **link):
        """The usual sites: tokyo, which has no store, and rec."""
        self.site("tokyo", store=False)
        self.site("rec")
        self.link("tokyo", "rec", **link)

    def spool(self, site):
        return self.root / site / "spool"

    def store(self, site, source="lhd"):
        return self.root / site / "store" / source

    def spooled(self):
        """The volumes in every spool."""
        return sorted(path for path in self.root.glob("*/spool/[!.]*") if path.is_dir())

    def save(self):
        part = self.path.with_suffix(".part")
        part.write_text(tomli_w.dumps(self.settings))
        return part.rename(self.path)

    def run(self, *args, status=0):
        out, err = io.StringIO(), io.StringIO()
        with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
            try:
                run(["--config", str(self.save()), *map(str, args)])
            except SystemExit as end:
                result = Result(end.code or 0, out.getvalue(), err.getvalue())
        assert status is None or result.status == status, result.out + result.err
        return result

    def json(self, *args, status=0):
        return self.run(*args, "--json", status=status).json

    def start(self, *args):
        """As a process of its own."""
        argv = [SHOTRELAY, "--config", self.save(), *args]
        # A shell's background job ignores SIGINT, and so would all that it starts.
        argv = ["env", "--default-signal=INT", *argv]
        return subprocess.Popen(argv, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)

    def context(self, holder="test", **options):
        return open_context(load(self.save()), holder, **options)

    def sql(self, query, **values):
        with open_catalog(load(self.save())) as catalog, catalog.transaction() as db:
            db.execute(sa.text("SET LOCAL search_path = shotrelay"))
            result = db.execute(sa.text(query), values)
            return [tuple(row) for row in result] if result.returns_rows else None


def _without_waiting(source):
    """Whole shots needn't settle, unless the test says `settle=None` for the default."""
    whole = source["layout"] in ("imas", "zarr") or source.get("pattern", "").endswith("/")
    if whole and "marker" not in source:
        source = {"settle": "0s"} | source
    return {key: value for key, value in source.items() if value is not None}


def shots(numbers, size=2000, folder="2025-26th", diagnostics=("Bolometer", "FIR1"), seed=0):
    """Synthetic files under LHD's keys."""
    chance = random.Random(f"{seed} {folder} {numbers}")
    return {
        f"{folder}/{name}/{shot // 100}00-{shot // 100}99/{name}-{shot}-1.zip": chance.randbytes(
            size
        )
        for shot in numbers
        for name in diagnostics
    }


def write(root, files):
    for key, content in files.items():
        path = root / key
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)


def read(root):
    return {
        os.path.relpath(Path(folder, name), root): Path(folder, name).read_bytes()
        for folder, _, names in os.walk(root)
        for name in names
    }


def assert_same_tree(source, copy):
    argv = ["diff", "-r", "--no-dereference", source, copy]
    result = subprocess.run(argv, capture_output=True, text=True, errors="replace")
    assert result.returncode == 0, (result.stdout + result.stderr)[:2000]


def eventually(condition, seconds=90, every=0.1):
    """The condition's value, once it is true. The limit only ends a test that hangs."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(every)
    return value


def flip(path, offset):
    with open(path, "r+b") as file:
        file.seek(offset)
        byte = file.read(1)[0]
        file.seek(offset)
        file.write(bytes([byte ^ 1]))


def landed_bytes(world, site):
    """By the site's journals, which have 40 bytes for each piece of 128 KiB."""
    journals = (path.read_bytes() for path in world.spool(site).glob("*/journal"))
    return sum(len(journal.replace(b"\0", b"")) for journal in journals) // 40 * 2**17
