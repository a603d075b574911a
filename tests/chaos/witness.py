"""Holds the catalog's word "verified" against the stores' bytes, and both against the source's.

It shares no code with the agent or the catalog, and reads the formats as the docs give them.

After each kill, every verified file must have the source's bytes and a receipt, no partial file or
mixed shot may be visible, and `status` must not count too much. After one more run, every copy must
be complete, little may have been sent twice, and no process or temporary file may be left.
"""

import contextlib
import json
import os
import struct
import threading
from collections import Counter, defaultdict
from pathlib import Path

import psycopg

_CLAIMS = """
SELECT replica.site, revision.source, key, revision.size, volume.name, revision.campaign, current
FROM shotrelay.replica
JOIN shotrelay.volume ON volume.id = replica.volume_id
JOIN shotrelay.member ON member.volume_id = volume.id
JOIN shotrelay.revision ON revision.id = member.revision_id
WHERE state = 'verified' AND kind = 'file' AND NOT EXISTS (
    SELECT FROM shotrelay.exception WHERE (replica_id, revision_id) = (replica.id, revision.id))
"""
_TOTALS = """
SELECT site, source, campaign, verified_files FROM shotrelay.coverage
WHERE (source, campaign) IN (SELECT source, name FROM shotrelay.campaign WHERE NOT stale)
"""


class Witness:
    def __init__(self, root, url):
        self.root, self._url = root, url
        self.versions = defaultdict(lambda: defaultdict(list))
        """By source and key, all that the file ever held. No two versions have one size."""
        self.shots = defaultdict(list)
        """By (source, folder), each complete version as names and sizes."""
        self.withdrawn = set()
        """The (source, key) that a shot has lost."""
        self.excused = set()
        """The (site, key) that a test has damaged itself. A key of None is the whole store."""
        self.fetch = lambda: None
        """Copies a store in S3 to where a directory's would be."""
        self.findings = []
        self.looks = self.claims = 0
        self.pause = threading.RLock()
        self._db = None
        self._known = {}

    @contextlib.contextmanager
    def watching(self, every=0.5):
        done = threading.Event()

        def watch():
            while not done.wait(every):
                try:
                    self.look()
                except Exception as error:
                    self.findings.append(f"the witness broke: {error!r}")

        thread = threading.Thread(target=watch, daemon=True)
        thread.start()
        try:
            yield self
        finally:
            done.set()
            thread.join()
            self.hang_up()

    def testify(self):
        self.look()
        assert not self.findings, "\n".join(list(dict.fromkeys(self.findings))[:20])

    def look(self):
        """The catalog is read first: what it claims must be in the store already."""
        with self.pause:
            claims, totals = self._ask()
            self.fetch()
            self.findings += (*self._false_claims(claims), *_false_totals(claims, totals))
            for store in self.root.glob("*/store"):
                self.findings += (*self._torn_files(store), *self._torn_shots(store))
            self.looks += bool(claims)
            self.claims += len(claims)
            return claims

    def hang_up(self):
        if self._db:
            self._db.close()
        self._db = None

    def shown(self, site, source):
        """The newest content of each key that a reader of the store finds."""
        top, found = self.root / site / "store" / source, {}
        for path in _files(top):
            if path.endswith(".erofs"):
                for key, (sequence, content) in _unpacked(path).items():
                    found[key] = max(found.get(key, (0, b"")), (sequence, content))
            else:
                found[os.path.relpath(path, top)] = (0, Path(path).read_bytes())
        return {key: content for key, (_, content) in found.items()}

    def _ask(self):
        try:
            if not self._db:
                self._db = psycopg.connect(self._url)
                self._db.isolation_level = psycopg.IsolationLevel.REPEATABLE_READ
            with self._db.transaction():
                return [self._db.execute(query).fetchall() for query in (_CLAIMS, _TOTALS)]
        except (psycopg.OperationalError, psycopg.errors.UndefinedTable):
            self.hang_up()  # The catalog is down, or not yet made, and so claims nothing.
            return [], []

    def _false_claims(self, claims):
        receipts = {}
        for site, source, key, size, volume, *_ in claims:
            store, key = f"{self.root}/{site}/store", key.decode()
            if {(site, key), (site, None)} & self.excused:
                continue
            if (site, source) not in receipts:
                names = _files(f"{store}/.shotrelay/receipts/{source}")
                whole = (os.path.basename(name) for name in names if name.endswith(".jsonl"))
                images = (path for path in _files(f"{store}/{source}") if path.endswith(".erofs"))
                receipts[site, source] = (
                    {name.split(".")[1] for name in whole},
                    {os.path.basename(path): path for path in images},
                )
            volumes, images = receipts[site, source]
            if volume not in volumes:
                yield f"{volume} is verified at {site}, and has no receipt"
            if not self._holds(store, source, key, size, images.get(f"{volume}.erofs")):
                yield f"{key} ({size} B) is verified at {site}, and isn't so in the store"

    def _holds(self, store, source, key, size, image):
        if image:
            return self._sizes(source, image).get(key) == size
        order = [len(content) for content in self.versions[source][key]]
        there = self._sizes(source, f"{store}/{source}/{key}", key).get(key)
        if there == size:
            return True
        newer = there and size in order and order.index(there) > order.index(size)
        newer = newer or (source, key) in self.withdrawn
        kept = (
            p for p in _files(f"{store}/.shotrelay/superseded/{source}") if p.endswith(f"/{key}")
        )
        return newer and any(self._sizes(source, path, key).get(key) == size for path in kept)

    def _torn_files(self, store):
        site = store.parent.name
        for source in list(self.versions):
            for path in _files(store / source):
                key = os.path.relpath(path, store / source)
                sizes = self._sizes(source, path, None if path.endswith(".erofs") else key)
                for key, size in sizes.items():
                    if not size and not {(site, key), (site, None)} & self.excused:
                        yield f"a reader finds {key} at {site} with bytes that the source never had"

    def _torn_shots(self, store):
        site = store.parent.name
        damaged = {key and os.path.dirname(key) for place, key in self.excused if place == site}
        for (source, folder), versions in list(self.shots.items()):
            path = store / source / folder
            with contextlib.suppress(FileNotFoundError):
                before = path.stat().st_ino
                found = {file.name: file.stat().st_size for file in os.scandir(path)}
                # A folder that was exchanged meanwhile may be taken apart already.
                same = path.stat().st_ino == before
                if same and found not in versions and not damaged & {None, folder}:
                    yield f"a reader finds a mix in {folder} at {site}: {found}"

    def _sizes(self, source, path, key=None):
        """For each key in the file or image, its size; or None if the source never had it so."""
        try:
            stat = os.stat(path)
            mark = (stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)
            if self._known.get(path, [None])[0] != mark:
                held = {key: (0, Path(path).read_bytes())} if key else _unpacked(path)
                true = self.versions[source]
                sizes = {k: len(c) if c in true.get(k, ()) else None for k, (_, c) in held.items()}
                self._known[path] = mark, sizes
        except FileNotFoundError:
            return {}
        return self._known[path][1]


def _false_totals(claims, totals):
    files = {
        (site, source, campaign, key) for site, source, key, _, _, campaign, now in claims if now
    }
    counted = Counter(file[:3] for file in files)
    for *place, shown in totals:
        if shown > counted[*place]:
            yield f"status shows {shown} files verified for {place}, and {counted[*place]} are"


def _files(top):
    return [f"{folder}/{name}" for folder, _, names in os.walk(top) for name in names]


def manifest(image):
    offset, length = struct.unpack_from("<QQ", image, 24)
    return json.loads(image[offset : offset + length])


def _unpacked(path):
    image = Path(path).read_bytes()
    return {
        file["key"]: (file["sequence"], image[file["offset"] :][: file["size"]])
        for file in manifest(image)["files"]
        if file["kind"] == "file"
    }


def litter(root):
    """What spools and stores hold of work that is over."""
    lasting = (".rate-",)
    found = [path for path in root.glob("*/spool/*") if not path.name.startswith(lasting)]
    for own in root.glob("*/store/.shotrelay"):
        found += (path for path in own.rglob("*") if _is_temporary(path.name))
        found += own.glob("assembly/*/*")
    return sorted(str(path.relative_to(root)) for path in found)


def _is_temporary(name):
    return name.startswith(".") or name.endswith((".lock", ".part", ".new", ".tmp"))
