"""Sites of several nodes, each with an OpenSSH server and a spool of its own."""

import contextlib
import os
import subprocess

import psutil

from shotrelay import programs
from shotrelay.embedded.process import Service, listens
from tests.support import sshd
from tests.support.needs import need_program, need_root


class Machine:
    def __init__(self, home, key, undo, own_mounts):
        self.spool, self._undo, self._wrapper = home / "spool", undo, []
        if own_mounts:
            need_root()
            self._wrapper = [need_program("unshare", "util-linux"), "--mount"]
        trusting = f"AuthorizedKeysFile {key}.pub"
        self.server = undo.enter_context(sshd.serve(home, trusting, wrapper=self._wrapper))
        self.name = self.server.site()["ssh"]
        self._program = psutil.Process(self.server.service.process.pid).exe()
        undo.callback(self.die)

    def die(self):
        """As in a power cut. The engine has left the server's family, and is known by its spool."""
        doomed = [
            process
            for process in psutil.process_iter(["cmdline"])
            if (process.info["cmdline"] or [])[-2:] == ["engine", str(self.spool)]
        ]
        if self.server.service.process.poll() is None:
            server = psutil.Process(self.server.service.process.pid)
            doomed += [server, *server.children(recursive=True)]
        for process in doomed:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        self.server.service.process.wait()

    def boot(self):
        home = self.server.home
        argv = [*self._wrapper, self._program, "-D", "-e", "-f", str(home / "sshd_config")]
        self.server.service = self._undo.enter_context(Service("sshd", argv, home / "log"))
        self.server.service.wait_until(lambda: listens(self.server.port))

    def run(self, *argv):
        """Among its own mounts."""
        target = f"--target={self.server.service.process.pid}"
        subprocess.run(["nsenter", target, "--mount", *map(str, argv)], check=True)

    def lose(self, directory):
        """It sees an empty mount point there."""
        self.run("mount", "-t", "tmpfs", "tmpfs", directory)


def spread(world, undo, name, count=2, *, own_mounts=False, **keys):
    """Adds the site to the world, and returns its machines."""
    home = world.root / name
    home.mkdir(exist_ok=True)
    sshd.keygen(key := home / "id")
    machines = [Machine(world.root / f"{name}-{n}", key, undo, own_mounts) for n in range(count)]
    (home / "known_hosts").write_text("".join(m.server.known_hosts.read_text() for m in machines))
    usual = {
        "ssh": [machine.name for machine in machines],
        "spool": [str(machine.spool) for machine in machines],
        "identity_file": str(key),
        "known_hosts": str(home / "known_hosts"),
        "ssh_config": os.devnull,
        "agent_path": str(programs.agent()),
        "s5cmd_path": str(programs.s5cmd()),
    }
    world.site(name, **(usual | keys))
    return machines
