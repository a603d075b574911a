"""How OpenSSH would reach a host. `ssh -G` says that, so no second parser can disagree."""

import getpass
import hashlib
import os
import pwd
import re
import shutil
import socket
import subprocess
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path

from shotrelay import text
from shotrelay.codes import Code
from shotrelay.config import Site
from shotrelay.errors import ShotrelayError, fix_for_limit
from shotrelay.sites.credentials import SshLogin

_OWN_FILE = "~/.ssh/config"
_KNOWN_HOSTS = ["~/.ssh/known_hosts", "~/.ssh/known_hosts2"]
_SECONDS = 60


@dataclass(frozen=True)
class Host:
    hostname: str
    port: int
    user: str
    known_as: str
    """Its name in known_hosts."""
    known_hosts: list[str]
    identity_files: list[str] = field(default_factory=list)
    jumps: list[str] = field(default_factory=list)
    proxy_command: str | None = None

    def __str__(self) -> str:
        return f"{self.user}@{self.hostname}:{self.port}"


def file_of(site: Site) -> str | None:
    """The site's configuration file, if there is one."""
    path = site.ssh_config or os.path.expanduser(_OWN_FILE)
    return path if site.ssh_config or os.path.exists(path) else None


def arguments(site: Site, login: SshLogin) -> list[str]:
    """OpenSSH's options for this login, and the host."""
    # Without -F, ssh reads /etc/ssh/ssh_config too, but it looks for the user's file without $HOME.
    is_usual = not site.ssh_config and Path.home() == _home_of_account()
    options = [] if is_usual else ["-F", file_of(site) or os.devnull]
    options += ["-l", login.user] if login.user else []
    options += ["-p", str(login.port)] if login.port else []
    return [*options, "--", login.host]


def look_up(name: str, site: Site, login: SshLogin) -> Host:
    said = _ask(name, site, login)
    hostname = "".join(said["hostname"]) or login.host
    port = int("".join(said["port"]) or login.port or 22)
    user = "".join(said["user"]) or login.user or getpass.getuser()
    alias = "".join(said["hostkeyalias"])
    here = socket.gethostname()
    tokens = {"%": "%", "h": hostname, "p": str(port), "r": user, "n": login.host}
    tokens |= {"k": alias or login.host, "d": "~", "i": str(os.getuid()), "l": here}
    tokens |= {"L": here.partition(".")[0], "j": "".join(said["proxyjump"])}
    tokens["C"] = hashlib.sha1("".join(tokens[t] for t in "lhprj").encode()).hexdigest()

    def expand(value: str) -> str:
        return re.sub(
            "%(.)", lambda t: getpass.getuser() if t[1] == "u" else tokens.get(t[1], t[0]), value
        )

    def files(key: str) -> list[str]:
        return [path for line in said[key] for path in re.split(" (?=[/~])", line)]

    known = files("userknownhostsfile")
    if not known or known == [f"{_home_of_account()}{path[1:]}" for path in _KNOWN_HOSTS]:
        known = _KNOWN_HOSTS
    keys = (os.path.expanduser(os.path.expandvars(expand(key))) for key in said["identityfile"])
    return Host(
        hostname,
        port,
        user,
        alias or (hostname if port == 22 else f"[{hostname}]:{port}"),
        [
            *([site.known_hosts] if site.known_hosts else known),
            *(files("globalknownhostsfile") or ["/etc/ssh/ssh_known_hosts"]),
        ],
        list(filter(os.path.isfile, keys)),
        [hop for line in said["proxyjump"] for hop in line.split(",")],
        next(map(expand, said["proxycommand"]), None),
    )


def _ask(name: str, site: Site, login: SshLogin) -> dict[str, list[str]]:
    said, file = defaultdict[str, list[str]](list), file_of(site)
    if file and not os.path.exists(file):
        raise ShotrelayError(f"{name}: {file} doesn't exist: check ssh_config", Code.CONFIGURATION)
    has_settings = file and os.path.getsize(file)
    # ssh refuses to run for a uid that has no account, as in some containers.
    has_system_file = not site.ssh_config and _home_of_account() and shutil.which("ssh")
    if not (site.ssh_command or has_settings or has_system_file):
        return said
    program = site.ssh_command or ["ssh"]
    # With one key named, ssh lists only those that the files name, and not its defaults too.
    argv = [*program, "-G", f"-oIdentityFile={os.devnull}", *arguments(site, login)]
    other = f"set sites.{name}.ssh_config to another file"
    try:
        done = subprocess.run(
            argv,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=_SECONDS,
            start_new_session=True,
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        fix = f"install OpenSSH's client, which reads {file}, or {other}"
        fix = f"check sites.{name}.ssh_command" if site.ssh_command else fix
        why = error.strerror if isinstance(error, OSError) else "it hangs"
        raise ShotrelayError(
            f"{name}: can't run {program[0]}: {why}: {fix_for_limit(why) or fix}",
            Code.CONFIGURATION,
        ) from None
    if done.returncode:
        why = text.printable(b"; ".join(done.stderr.strip().splitlines()[-2:]))
        raise ShotrelayError(
            f"{name}: {program[0]} can't read its configuration ({why}): fix it, or {other}",
            Code.CONFIGURATION,
        )
    for line in text.decode(done.stdout).splitlines():
        key, _, value = line.partition(" ")
        said[key].append(value)
    return said


def _home_of_account() -> Path | None:
    try:
        return Path(pwd.getpwuid(os.getuid()).pw_dir)
    except KeyError:
        return None
