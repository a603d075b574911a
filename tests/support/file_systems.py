"""Network file systems to put spools and stores on."""

import os
import subprocess
from contextlib import contextmanager

from shotrelay.embedded.process import Service
from tests.support.needs import need_program, need_root
from tests.support.nfs import nfs

# Two bricks, so that a file's new name may belong to another brick than its data. The address is in
# a network namespace of the server's own.
_GLUSTER = """
    ip link set lo up; ip address add 10.99.0.1/32 dev lo
    for folder in /run /var/lib/glusterd /var/log/glusterfs; do
        mkdir -p $folder; mount -t tmpfs tmpfs $folder
    done
    glusterd
    gluster --mode=script volume create test 10.99.0.1:"$1/a" 10.99.0.1:"$1/b" force
    gluster --mode=script volume start test
    touch "$1/started"; exec sleep infinity
"""


@contextmanager
def _mounted(name, argv, point):
    need_root("to mount")
    point.mkdir()
    with Service(name, list(map(str, argv)), point.with_name(f"{name}.log")) as client:
        client.wait_until(lambda: os.path.ismount(point))
        try:
            point.chmod(0o755)
            yield point
        finally:
            subprocess.run(["umount", "--lazy", point], check=True)


@contextmanager
def glusterfs(home):
    """A real server, and its FUSE client with the default settings."""
    client = need_program("glusterfs", "glusterfs-server")
    argv = ["unshare", "--mount", "--net", "--pid", "--fork", "--kill-child", "--mount-proc"]
    with Service(
        "glusterd", [*argv, "sh", "-ec", _GLUSTER, "sh", str(home)], home / "log"
    ) as server:
        server.wait_until((home / "started").exists)
        argv = ["nsenter", f"--net=/proc/{server.process.pid}/ns/net", client, "--no-daemon"]
        argv += ["--log-file=-", "--volfile-server=10.99.0.1", "--volfile-id=test", home / "mount"]
        with _mounted("glusterfs", argv, home / "mount") as point:
            yield point
        # unshare ignores SIGTERM.
        server.process.kill()


def bindfs(home):
    """A stand-in for NFS: it hides a removed file while it is open, and has only a plain rename."""
    (home / "behind").mkdir()
    # Each name of a file has its own cached attributes there, which hard links would make stale.
    argv = [need_program("bindfs"), "-f", "--multithreaded", "-o", "attr_timeout=0"]
    return _mounted("bindfs", [*argv, home / "behind", home / "mount"], home / "mount")


KINDS = {"glusterfs": glusterfs, "bindfs": bindfs, "nfs": nfs}
