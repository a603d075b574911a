"""A FUSE file system that keeps writes back, like a network one's client. Debian's Python runs it.

    faulty_fuse.py DISK MOUNT_POINT

Data reaches DISK only by fsync, so what DISK has is what a power cut would leave. Files whose
names are in DISK/../fail-at-close get an error at close, and are left as zeros.
"""

import errno
import os
import sys
from pathlib import Path

from fusepy import FUSE, FuseOSError, Operations

DISK = sys.argv[1]


class Faulty(Operations):
    def __init__(self):
        self.kept_back = {}

    def __call__(self, op, path, *args):
        return super().__call__(op, DISK + path if path else path, *args)

    chmod, chown, mkdir, readlink = map(staticmethod, (os.chmod, os.lchown, os.mkdir, os.readlink))
    rmdir, unlink = map(staticmethod, (os.rmdir, os.unlink))

    def getattr(self, path, fh=None):
        found = os.fstat(fh) if fh else os.lstat(path)
        names = ("mode", "nlink", "uid", "gid", "size", "atime", "mtime", "ctime", "ino")
        return {f"st_{name}": getattr(found, f"st_{name}") for name in names}

    def statfs(self, path):
        found = os.statvfs(path)
        return {name: getattr(found, name) for name in ("f_bavail", "f_bsize", "f_frsize")}

    def readdir(self, path, fh):
        return [".", "..", *os.listdir(path)]

    def rename(self, old, new):
        os.rename(old, DISK + new)

    def link(self, new, old):
        os.link(DISK + old, new)

    def utimens(self, path, times=None):
        os.utime(path, follow_symlinks=False)

    def create(self, path, mode, fi=None):
        return os.open(path, os.O_RDWR | os.O_CREAT, mode)

    def open(self, path, flags):
        return os.open(path, os.O_RDWR)

    def truncate(self, path, length, fh=None):
        os.truncate(path, length)

    def read(self, path, size, offset, fh):
        return os.pread(fh, size, offset)

    def write(self, path, data, offset, fh):
        found = os.fstat(fh)
        os.ftruncate(fh, max(found.st_size, offset + len(data)))
        self.kept_back.setdefault(found.st_ino, []).append((data, offset))
        return len(data)

    def fsync(self, path, datasync, fh):
        found = os.fstat(fh)
        if not self.fails(path):
            for data, offset in self.kept_back.pop(found.st_ino, ()):
                os.pwrite(fh, data, offset)
            os.ftruncate(fh, found.st_size)

    def flush(self, path, fh):
        if self.fails(path) and self.kept_back.pop(os.fstat(fh).st_ino, None):
            raise FuseOSError(errno.EIO)

    def release(self, path, fh):
        os.close(fh)

    def fails(self, path):
        return os.path.basename(path) in (Path(DISK).parent / "fail-at-close").read_text().split()


FUSE(Faulty(), sys.argv[2], foreground=True, nothreads=True, use_ino=True, big_writes=True)
