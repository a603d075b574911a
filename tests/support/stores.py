"""Damages any kind of store, as a disk or a person would."""

import os
import shutil

from shotrelay import text
from tests.support.world import read


def configure(world, request, kind, name="rec"):
    """Gives a site a store of one of `KINDS`."""
    store_format = kind.removeprefix("s3 ")
    if not kind.startswith("s3"):
        return DirectoryStore(world.site(name, store_format=store_format)["store"])
    s3, patch = request.getfixturevalue("s3"), request.getfixturevalue("monkeypatch")
    patch.setenv("AWS_ACCESS_KEY_ID", "local")
    patch.setenv("AWS_SECRET_ACCESS_KEY", "very-secret")
    patch.setenv("AWS_ENDPOINT_URL", s3.endpoint)
    store = S3Store(s3)
    world.site(name, store=store.top, store_format=store_format, store_endpoint_url=s3.endpoint)
    return store


class Store:
    def paths(self, part):
        return sorted(path for path in self.contents() if part in path)

    def flip(self, path, offset):
        data = bytearray(self.contents()[path])
        data[offset] ^= 1
        self.put(path, bytes(data))

    def spoil(self, content):
        """Flips a bit of a file, wherever the store shows it."""
        for path, data in self.contents().items():
            if content in data and not path.startswith(".shotrelay/"):
                self.flip(path, data.index(content) + len(content) // 2)


class DirectoryStore(Store):
    def __init__(self, top):
        self.top = top

    def contents(self):
        return read(self.top)

    def put(self, path, data):
        whole = os.path.join(self.top, path)
        os.makedirs(os.path.dirname(whole), exist_ok=True)
        with open(whole, "wb") as file:
            file.write(data)

    def remove(self, path):
        whole = os.path.join(self.top, path)
        (shutil.rmtree if os.path.isdir(whole) else os.unlink)(whole)


class S3Store(Store):
    def __init__(self, s3):
        self.client, self.bucket, self.top = s3.client, s3.bucket, f"s3://{s3.bucket}/copies"

    def contents(self):
        listed = self.client.list_objects_v2(Bucket=self.bucket, Prefix="copies/")["Contents"]
        return {
            item["Key"].removeprefix("copies/"): self.client.get_object(
                Bucket=self.bucket, Key=item["Key"]
            )["Body"].read()
            for item in listed
        }

    def put(self, path, data):
        self.client.put_object(Bucket=self.bucket, Key=f"copies/{path}", Body=data)

    def remove(self, path):
        self.client.delete_object(Bucket=self.bucket, Key=f"copies/{path}")


def odd_files(root):
    """Names that need an escape somewhere, a symlink and an empty directory."""
    names = [
        "a b",
        "-dash",
        "new\nline",
        "back\\slash",
        "mid\rdle",
        "end\r",
        "核融合",
        "%shotrelay%x",
    ]
    names.append(text.decode(b"not-\xff-text"))
    for name in names:
        (root / name).write_bytes(b"bytes of " + text.encode(name))
    (root / "nothing").touch()
    (root / "link").symlink_to("a b")
    (root / "hollow").mkdir()
    return names
