"""A source, as the people and disks that change it see it."""

import os
import shutil
import subprocess
import time
from contextlib import ExitStack
from typing import NamedTuple

from tests.model.layouts import is_below
from tests.model.trees import EVERYTHING, Item, Tree, read_tree
from tests.support import s3_proxy

NAME = "archive"


class File(NamedTuple):
    data: bytes
    mtime: int
    is_link: bool = False


class Source:
    def __init__(self):
        self.files: dict[str, File] = {}
        # Long ago, so that every shot has settled.
        self.now = int(time.time()) - 30 * 86400

    def below(self, folder):
        return sorted(key for key in self.files if is_below(key, folder))

    def regular(self):
        """The files that have bytes to change."""
        return sorted(key for key, file in self.files.items() if file.data and not file.is_link)


class Directory(Source):
    def __init__(self, world, **settings):
        super().__init__()
        self.top = world.directory(name=NAME, **settings)

    def put(self, key, file):
        """A file is rewritten in place, and so keeps its mode."""
        path = self.top / key
        path.parent.mkdir(parents=True, exist_ok=True)
        if path.is_symlink() or (file.is_link and path.is_file()):
            path.unlink()
        elif path.is_dir():
            shutil.rmtree(path)
        elif path.exists() and path.stat().st_nlink > 1:
            shutil.copy2(path, own := self.top.with_name("unlinked"))
            os.chown(own, -1, path.stat().st_gid)
            own.rename(path)
        if file.is_link:
            path.symlink_to(os.fsdecode(file.data))
        else:
            path.write_bytes(file.data)
        os.utime(path, (file.mtime, file.mtime), follow_symlinks=False)
        self.files[key] = file

    def remove(self, key):
        """Its folders stay."""
        (self.top / key).unlink()
        del self.files[key]

    def rename(self, old, new):
        """A file or a folder."""
        target = self.top / new
        target.parent.mkdir(parents=True, exist_ok=True)
        if target.is_dir() and not target.is_symlink():
            shutil.rmtree(target)
        (self.top / old).rename(target)
        for key in self.below(old) or [old]:
            self.files[new + key.removeprefix(old)] = self.files.pop(key)

    def link(self, old, new):
        (self.top / new).parent.mkdir(parents=True, exist_ok=True)
        os.link(self.top / old, self.top / new)
        self.files[new] = self.files[old]

    def move_to_new_disk(self):
        old = self.top.rename(self.top.with_name("old-disk"))
        subprocess.run(["cp", "-a", old, self.top], check=True)
        shutil.rmtree(old)

    def tree(self):
        return read_tree(self.top)


class Bucket(Source):
    """It is read through a proxy, since S3 itself lets no object rot under its ETag."""

    def __init__(self, world, s3, stack: ExitStack, *, anonymous, **settings):
        super().__init__()
        self._s3, self._rights = s3, EVERYTHING if anonymous else frozenset()
        self.rotten = set()
        if not anonymous:
            s3.client.delete_bucket_policy(Bucket=s3.bucket)
        self._proxy = stack.enter_context(s3_proxy.serve(s3.endpoint))
        self._proxy.tamper = self._answer
        settings |= {"anonymous": anonymous, "endpoint_url": self._proxy.endpoint}
        world.bucket(s3, name=NAME, **settings)

    def _answer(self, request):
        answer = self._proxy.forward(request)
        if request.downloads and request.key in self.rotten and answer.status < 300:
            answer.body = flipped(answer.body, 0)
        return answer

    def put(self, key, file):
        # A third of the objects get an ETag that is no MD5.
        self._upload(key, file.data, in_parts=file.data and len(file.data) % 3 == 0)
        self.rotten.discard(key)
        self.files[key] = file

    def _upload(self, key, data, in_parts):
        if in_parts:
            s3_proxy.put_in_parts(self._s3, key, data)
        else:
            self._s3.client.put_object(Bucket=self._s3.bucket, Key=key, Body=data)

    def remove(self, key):
        self._s3.client.delete_object(Bucket=self._s3.bucket, Key=key)
        self.rotten.discard(key)
        del self.files[key]

    def rename(self, old, new):
        self.put(new, self.files[old])
        self.remove(old)

    def link(self, old, new):
        self.put(new, self.files[old])

    def move_to_new_disk(self):
        """Each object gets another ETag."""
        for key in set(self.regular()) - self.rotten:
            etag = self._s3.client.head_object(Bucket=self._s3.bucket, Key=key)["ETag"]
            self._upload(key, self.files[key].data, in_parts="-" not in etag)

    def tree(self):
        return Tree({key: Item(file.data, self._rights) for key, file in self.files.items()}, {})


def flipped(data, offset):
    return data[:offset] + bytes([data[offset] ^ 1]) + data[offset + 1 :]
