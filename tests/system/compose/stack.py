"""Runs the services of `docker-compose config` without Docker.

Each gets its own command, environment, health check, user, mounts and host name, in namespaces that
bubblewrap makes. The root is read-only, and /usr is this machine's.
"""

import contextlib
import os
import subprocess
from pathlib import Path

import psutil

from shotrelay.embedded.process import Service
from tests.support.world import eventually

_IMAGE_USERS = {"postgres": "999:999", "redis": "998:998"}
_PASSWD = "root:x:0:0::/root:/bin/sh\npostgres:x:999:999::/:/bin/sh\nredis:x:998:998::/:/bin/sh\n"
_SYSTEM = ("/usr", "/bin", "/sbin", "/lib", "/lib64", "/etc/alternatives", "/etc/ld.so.cache")


class Stack:
    def __init__(self, home, network, images):
        self.home, self.network, self._images = home, network, images
        self.services, self._running = {}, {}
        (home / "passwd").write_text(_PASSWD)
        (home / "nsswitch.conf").write_text("hosts: files\n")

    def define(self, services):
        self.services |= services
        for name in services:
            self.network.join(name)
        hosts = {"localhost": "127.0.0.1"} | self.network.addresses
        (self.home / "hosts").write_text("".join(f"{at} {name}\n" for name, at in hosts.items()))
        for file in ("hosts", "passwd", "nsswitch.conf"):
            (self.home / file).chmod(0o644)

    def up(self, services):
        """As Compose does: what has changed or ended starts anew, once what it needs is ready."""
        for name, running in list(self._running.items()):
            if services.get(name) != self.services[name] or running.process.poll() is not None:
                self.stop(name)
        self.define(services)
        ready = {}

        def all_ready():
            for name, service in services.items():
                needs = service.get("depends_on", {})
                if name in ready or any(ready.get(n) != needs[n]["condition"] for n in needs):
                    continue
                if name not in self._running:
                    argv, env = self._container(name)
                    self._running[name] = Service(name, argv, self.home / f"{name}.log", env)
                if condition := self._condition(name):
                    ready[name] = condition
            return len(ready) == len(services)

        eventually(all_ready, seconds=1200, every=2)

    def stop(self, name):
        running = self._running.pop(name)
        with contextlib.suppress(psutil.Error, subprocess.TimeoutExpired, IndexError):
            psutil.Process(running.process.pid).children()[0].children()[0].terminate()
            running.process.wait(10)
        running.stop()

    def close(self):
        for name in reversed(list(self._running)):
            self.stop(name)

    def run(self, name, *command, **env):
        """As `docker compose run`."""
        argv, own = self._container(name, command)
        return _run(argv, own | env)

    def is_healthy(self, name):
        kind, *test = self.services[name]["healthcheck"]["test"]
        command = ["/bin/sh", "-c", *test] if kind == "CMD-SHELL" else test
        return _run(*self._container(name, command, entrypoint=False)).returncode == 0

    def processes(self):
        started = (running.process for running in self._running.values())
        tops = (psutil.Process(top.pid) for top in started if top.poll() is None)
        return [process for top in tops for process in top.children(recursive=True)]

    def volume(self, name):
        return self.home / "volumes" / name

    def _condition(self, name):
        status = self._running[name].process.poll()
        if status == 0 and self.services[name]["restart"] == "no":
            return "service_completed_successfully"
        assert status is None, f"{name} ended:\n{self._running[name].log.read_text()[-4000:]}"
        return "healthcheck" in self.services[name] and self.is_healthy(name) and "service_healthy"

    def _container(self, name, command=(), entrypoint=True):
        service = self.services[name]
        image = self._images[service["build"]["target"] if "build" in service else name]
        argv = ["nsenter", f"--net={self.network.path(name)}", "bwrap", "--die-with-parent"]
        argv += ["--unshare-pid", "--unshare-ipc", "--unshare-uts", "--hostname", name]
        argv += ["--proc", "/proc", "--dev", "/dev", "--perms", "1777", "--tmpfs", "/dev/shm"]
        for folder in service.get("tmpfs", ()) if service.get("read_only") else ["/tmp"]:
            argv += ["--bind", _folder(self.home / "tmpfs" / name, 0o1777), folder]
        files = {path: path for path in _SYSTEM if os.path.exists(path)} | image.files
        files |= {f"/etc/{file}": self.home / file for file in ("hosts", "passwd", "nsswitch.conf")}
        for path, source in files.items():
            argv += ["--dir", Path(path).parent, "--ro-bind", source, path]
        for folder in image.folders:
            argv += ["--dir", folder]
        for mount in service.get("volumes", ()):
            source = mount["source"]
            if mount["type"] == "volume":
                source = _folder(self.volume(source), image.folders[mount["target"]])
            argv += ["--ro-bind" if mount.get("read_only") else "--bind", source, mount["target"]]
        # The image has its bytecode. Compiling only what is used saves a minute.
        argv += [
            "--dir",
            "/var",
            "--bind",
            _folder(self.home / "bytecode", 0o1777),
            "/var/bytecode",
        ]
        uid, gid = _IMAGE_USERS.get(service["user"], service["user"]).split(":")
        argv += ["--remount-ro", "/", "--chdir", image.workdir, "setpriv", "--no-new-privs"]
        argv += [f"--reuid={uid}", f"--regid={gid}", "--clear-groups", "--bounding-set=-all", "--"]
        argv += [*image.entrypoint * entrypoint, *(command or service["command"] or image.command)]
        env = image.env | service.get("environment", {}) | {"PYTHONPYCACHEPREFIX": "/var/bytecode"}
        return list(map(str, argv)), env


def _folder(path, mode):
    if not path.exists():
        path.mkdir(parents=True)
        path.chmod(mode)
    return path


def _run(argv, env):
    return subprocess.run(argv, env=env, capture_output=True, text=True, timeout=300)
