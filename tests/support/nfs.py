"""Linux's own NFS client, in an emulated machine that runs every agent, with NFS-Ganesha here.

The agents see a directory of this machine through NFS, at the same path.
"""

import os
import shutil
import subprocess
from contextlib import contextmanager

from shotrelay import programs
from shotrelay.embedded.process import Service, free_port, listens
from tests.support.needs import need_program, need_root

_MODULES = ("virtio_pci", "virtio_net", "nfsv4")
# Tests change files behind the server's back, so neither side may cache their attributes.
_SERVER = """
NFS_CORE_PARAM {{ Bind_addr = 127.0.0.1; NFS_Port = {port}; Protocols = 4;
    Enable_NLM = false; Enable_RQUOTA = false; Enable_UDP = false; }}
NFSV4 {{ Graceless = true; Only_Numeric_Owners = true; Delegations = false;
    RecoveryRoot = "{home}"; }}
MDCACHE {{ Dir_Chunk = 0; }}
EXPORT {{ Export_Id = 1; Path = "{point}"; Pseudo = /test; Access_Type = RW; Squash = none;
    Attr_Expiration_Time = 0; FSAL {{ Name = VFS; }} }}
"""
# QEMU's address 10.0.2.2 is this machine's loopback.
_INIT = """#!/bin/busybox sh
set -e; /bin/busybox --install -s /bin; mkdir -p /proc /dev {point}
mount -t proc proc /proc; mount -t devtmpfs dev /dev
for module in {modules}; do modprobe $module; done
ip link set lo up; ip link set eth0 up; ip address add 10.0.2.15/24 dev eth0
options=vers=4.1,addr=10.0.2.2,clientaddr=10.0.2.15,port={port},actimeo=0,lookupcache=none
mount -t nfs4 -o $options 10.0.2.2:/test {point}
echo mounted; exec nc -ll -p 7000 -e /bin/shotrelay-agent serve
"""


def _boot_files(home, init):
    """Debian's kernel, and a root file system with BusyBox, the NFS modules and the agent."""

    def run(script):
        return subprocess.check_output(["sh", "-ec", script], cwd=home, text=True)

    package = run("apt-cache depends linux-image-cloud-amd64").split()[2]
    run(f"apt-get download -qq {package} 2>/dev/null; dpkg-deb -x {package}*.deb kernel")
    (root := home / "root/bin").mkdir(parents=True)
    for program in (need_program("busybox", "busybox-static"), programs.agent()):
        shutil.copy(program, root)
    (home / "root/init").write_text(init)
    run(
        "mkdir root/lib; mv kernel/lib/modules root/lib; chmod +x root/init; cd root;"
        f"busybox depmod -b . $(ls lib/modules);"
        f"find . | {need_program('cpio')} --quiet -oH newc >../initrd"
    )
    return next(home.glob("kernel/boot/vmlinuz-*")), home / "initrd"


@contextmanager
def nfs(home):
    need_root("for NFS-Ganesha")
    (point := home / "mount").mkdir()
    port, agents = free_port(), free_port()
    (home / "conf").write_text(_SERVER.format(port=port, home=home, point=point))
    server = [need_program("ganesha.nfsd", "nfs-ganesha-vfs"), "-F", "-L", "STDERR"]
    server += ["-f", f"{home}/conf", "-p", f"{home}/pid"]
    kernel, initrd = _boot_files(
        home, _INIT.format(point=point, port=port, modules=" ".join(_MODULES))
    )
    machine = [need_program("qemu-system-x86_64", "qemu-system-x86"), "-nographic", "-no-reboot"]
    machine += ["-m", "2G", "-cpu", "max", "-kernel", str(kernel), "-initrd", str(initrd)]
    machine += ["-append", "console=ttyS0 quiet panic=-1 ipv6.disable=1"]
    machine += ["-nic", f"user,model=virtio,ipv6=off,hostfwd=tcp:127.0.0.1:{agents}-:7000"]
    (home / "agent").write_text(f"#!/bin/sh\nexec busybox nc 127.0.0.1 {agents}\n")
    (home / "agent").chmod(0o755)
    with Service("NFS-Ganesha", server, home / "server.log") as ganesha:
        ganesha.wait_until(lambda: listens(port))
        with Service("QEMU", machine, home / "machine.log") as qemu:
            qemu.wait_until(lambda: b"mounted" in qemu.log.read_bytes(), 300)
            os.environ["SHOTRELAY_AGENT"] = str(home / "agent")
            yield point
