"""Every kind of store behind one face, and a source with every kind of file."""

import os
import random

from tests.agent.driver import Site, contents, raw, write
from tests.support.minio import KEY, SECRET

KINDS = ("files", "volumes", "s3 files", "s3 volumes")
SUPERSEDED = ".shotrelay/superseded/src/"


class DirectorySite(Site):
    def stored(self):
        """All that the store holds, by its path."""
        return contents(self.store)

    def put(self, path, data):
        write(self.store, {path: data})

    def remove(self, path):
        (self.store / path).unlink()


class S3Site(Site):
    def __init__(self, agent, top, s3, **store):
        self.s3 = s3
        keys = {"value": {"key": KEY, "secret": SECRET}}
        login = {"endpoint": s3.endpoint, "region": "us-east-1", "credentials": keys}
        login["spool"] = top / "spool"
        super().__init__(agent, top, path=f"s3://{s3.bucket}/our copies", s3=login, **store)

    def stored(self):
        client, bucket = self.s3.client, self.s3.bucket
        return {
            found["Key"].removeprefix("our copies/"): client.get_object(
                Bucket=bucket, Key=found["Key"]
            )["Body"].read()
            for found in client.list_objects_v2(Bucket=bucket)["Contents"]
        }

    def put(self, path, data):
        self.s3.client.put_object(Bucket=self.s3.bucket, Key=f"our copies/{path}", Body=data)

    def remove(self, path):
        self.s3.client.delete_object(Bucket=self.s3.bucket, Key=f"our copies/{path}")


def new_site(agent, top, kind, s3, **store):
    store["format"] = kind.removeprefix("s3 ")
    return S3Site(agent, top, s3, **store) if s3 else DirectorySite(agent, top, **store)


def below(stored, prefix):
    return {
        path.removeprefix(prefix): data for path, data in stored.items() if path.startswith(prefix)
    }


def vary(site, largest=9 << 20):
    """Gives the site's source every kind of file, size and name."""
    data = random.Random(1).randbytes(9 << 20)
    sizes = (0, 1, 4095, 4096, 4097, 300_000, 4 << 20, (4 << 20) + 1, 9 << 20)
    write(site.root, {f"sizes/{size}": data[:size] for size in sizes if size <= largest})
    names = (" a b ", "-rf", "!", "q'\"*?#", "new\nline", "cr\r", "核融合", "\udcff", "n" * 255)
    write(site.root, {f"names/{name}/{name}": os.fsencode(name) for name in names})
    write(site.root, {".shotrelay/identity.json": b"data", "old": b"", "private": b"p"})
    # GlusterFS gives a time before 1970 as 0 in some of its answers.
    old = 1 if "/glusterfs" in str(site.root) else -1_500_000_001
    os.utime(site.root / "old", ns=(0, old))
    (site.root / "private").chmod(0o500)
    (site.root / "empty/nested").mkdir(parents=True, mode=0o750)
    (site.root / "to-directory").symlink_to("sizes")
    (site.root / "dangling").symlink_to("../../\udcfe" + "x" * 3000)
    return site


def deliver(site, files, volume="v"):
    """Returns the entries with which `pack` reads them from the store."""
    packed = site.pack(files, volume)
    published = site.publish(packed, volume)
    assert published["failed"] == []
    paths = {raw(file["key"]): file["path"] for file in published["escaped"]}
    hashes = dict(packed["hashes"])
    return [
        file | {"blake3": hashes[file["id"]], "volume": volume, "path": paths.get(raw(file["key"]))}
        for file in files
    ]


def pack_from_store(site, entries, volume):
    args = site.pack_args(entries, volume) | {"root": None, "store": site.identity}
    return site.agent.pack(**args)
