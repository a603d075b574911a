"""A store, as the people and disks that harm it see it."""

import os
from pathlib import Path

from tests.model.layouts import collide
from tests.model.trees import Item, Tree, read_tree


class Store:
    away = False
    in_s3 = False

    def __init__(self, site, settings):
        self.site, self.settings = site, settings
        self.top = settings["store"]
        self.holds_files = settings["store_format"] == "files"
        self.relocated: dict[str, Path] = {}
        """Folders that an operator has moved to another disk, leaving a symlink."""

    def landings(self):
        """Where data waits that has arrived, and isn't published."""
        return [] if self.in_s3 else sorted(Path(self.top).glob(".shotrelay/.landing-*"))

    def inside(self, path):
        """A path that `locate` gave, from the store's top."""
        return path.removeprefix(f"{self.settings['store']}/")


class DirectoryStore(Store):
    @property
    def disk(self):
        return Path(f"{self.top}.unmounted" if self.away else self.top)

    def tree(self, keys=()):
        return read_tree(self.disk, self.relocated)

    def overwrite(self, path, data):
        """Like decay, it changes no mtime."""
        before = (self.disk / path).stat()
        (self.disk / path).write_bytes(data)
        os.utime(self.disk / path, ns=(before.st_atime_ns, before.st_mtime_ns))

    def remove(self, path):
        (self.disk / path).unlink()

    def unmount(self):
        self.away = True
        os.rename(self.top, self.disk)
        os.mkdir(self.top)

    def mount(self):
        """Returns what was written into the bare mount point."""
        litter = os.listdir(self.top)
        if not litter:
            os.rename(self.disk, self.top)
            self.away = False
        return litter


class BucketStore(Store):
    in_s3 = True

    def __init__(self, site, settings, s3):
        super().__init__(site, settings)
        self._client, self._bucket = s3.client, s3.bucket
        self._prefix = self.top.removeprefix(f"s3://{s3.bucket}/")
        self._read = {}

    def _list(self, prefix):
        pages = self._client.get_paginator("list_objects_v2")
        return {
            item["Key"]: item["ETag"]
            for page in pages.paginate(Bucket=self._bucket, Prefix=prefix)
            for item in page.get("Contents", ())
        }

    def tree(self, keys=()):
        """MinIO lists no `a/b` beside an object `a`, so such `keys` are asked for by name."""
        listed = self._list(f"{self._prefix}/")
        items = {}
        for name, etag in listed.items():
            if (name, etag) not in self._read:
                self._read[name, etag] = self._get(name)
            items[name.removeprefix(f"{self._prefix}/")] = Item(self._read[name, etag])
        for path in [key for key in keys if key not in items]:
            if any(collide(path, other) for other in items):
                data = self._get(f"{self._prefix}/{path}")
                items |= {} if data is None else {path: Item(data)}
        return Tree(items, {})

    def _get(self, name):
        try:
            return self._client.get_object(Bucket=self._bucket, Key=name)["Body"].read()
        except self._client.exceptions.NoSuchKey:
            return None

    def overwrite(self, path, data):
        self._client.put_object(Bucket=self._bucket, Key=f"{self._prefix}/{path}", Body=data)

    def remove(self, path):
        self._client.delete_object(Bucket=self._bucket, Key=f"{self._prefix}/{path}")

    def unmount(self):
        """A bucket is never unmounted, but its prefix can be mistyped."""
        self.away, self.settings["store"] = True, f"{self.top}-mistyped"

    def mount(self):
        self.away, self.settings["store"] = False, self.top
        return sorted(self._list(f"{self._prefix}-mistyped/"))
