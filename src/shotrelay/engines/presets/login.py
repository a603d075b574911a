"""How the end that runs a tool logs in to the other with OpenSSH."""

import getpass
import shlex
from dataclasses import dataclass

from shotrelay.agent.node import Inspect
from shotrelay.codes import Code
from shotrelay.engines.presets.invocation import (
    CONNECT_SECONDS,
    STALL_SECONDS,
    ImageCopy,
    KnownError,
)
from shotrelay.errors import ShotrelayError, TemporaryError

_USUAL_KEYS = ("~/.ssh/id_ed25519", "~/.ssh/id_ecdsa", "~/.ssh/id_rsa")
_OPTIONS = (
    "-oBatchMode=yes",
    "-oStrictHostKeyChecking=yes",
    f"-oConnectTimeout={CONNECT_SECONDS}",
    f"-oServerAliveInterval={STALL_SECONDS // 3}",
    # A shared connection was checked against other keys, and would outlive a cancel.
    "-oControlPath=none",
)


@dataclass(frozen=True)
class Login:
    """OpenSSH's options for a tool. They hold only plain names, as each tool splits them its way.

    `script` links those names to the real files, in the command's directory.
    """

    host: str
    port: int
    options: list[str]
    user: str
    keys: list[str]
    known_hosts: str
    files: dict[str, str]
    script: str
    known_errors: list[KnownError]

    @property
    def url_host(self) -> str:
        return f"[{self.host}]" if ":" in self.host else self.host


def login(copy: ImageCopy, *, reads_config: bool = True) -> Login:
    """Build the login. Turn `reads_config` off for a tool with its own SSH client."""
    dialler, listener = copy.ends.dialler, copy.ends.listener
    copy.need(dialler, "openssh-client", "ssh")
    peer, host = listener.ssh, listener.address.lower()
    user, port = (peer.user, peer.port) if peer else (getpass.getuser(), 22)
    options, files, known_hosts = [*_OPTIONS, "-l", user], {}, "~/.ssh/known_hosts"

    links: dict[str, str] = {}
    keys = []
    for number, path in enumerate(_keys(copy)):
        keys.append(key := f"key{number}")
        links |= {key: path, f"{key}-cert.pub": f"{path}-cert.pub"}
        options += ["-i", key]

    if not reads_config:
        options += ["-F", "/dev/null"]
    elif peer and dialler.ssh is None and not listener.site.address:
        host = peer.alias
        if peer.config_file:
            links["ssh_config"] = peer.config_file
            options += ["-F", "ssh_config"]

    if peer:
        options += ["-p", str(port)]
    if peer and peer.host_keys:
        # The host key that our own connection checked is the only one that it trusts.
        known_hosts = "known_hosts"
        alias = "shotrelay-peer" if reads_config else f"[{host}]:{port}"
        files[known_hosts] = "".join(f"{alias} {key}\n" for key in peer.host_keys)
        options += [f"-oHostKeyAlias={alias}"]
        options += [f"-oUserKnownHostsFile={known_hosts}", "-oGlobalKnownHostsFile=/dev/null"]
    script = "".join(f"ln -s -- {shlex.quote(path)} {name}\n" for name, path in links.items())
    return Login(host, port, options, user, keys, known_hosts, files, script, _known_errors(copy))


def _keys(copy: ImageCopy) -> list[str]:
    """The private keys at the end that runs the tool."""
    ends = copy.ends
    own = ends.link.identity_file
    theirs = ends.listener.ssh.identity_files if ends.listener.ssh else ()
    # A relative name is in the home directory, where the agent starts.
    named = [
        key if key.startswith(("/", "~/")) else f"~/{key}" for key in ([own] if own else theirs)
    ]
    found = Inspect([*named, *_USUAL_KEYS]).call(ends.dialler.agent, copy.cancel).paths
    for keys in (found[: len(named)], [] if own else found[len(named) :]):
        if readable := [key.path for key in keys if key.readable]:
            return readable
    if own:
        raise ShotrelayError(
            f"{ends.dialler.name}: can't read the key {own}: "
            f"check identity_file of the link {ends.link.name}",
            Code.CONFIGURATION,
        )
    return []


def _known_errors(copy: ImageCopy) -> list[KnownError]:
    ends = copy.ends
    dialler, listener = ends.dialler.name, ends.listener.name
    return [
        KnownError(
            r"Permission denied \(|unable to authenticate|Too many authentication failures"
            "|(parse|read) private key|ssh-agent",
            f"set identity_file of the link {ends.link.name} to a key at {dialler} that has no "
            f"passphrase, and add its public key to authorized_keys at {listener}",
        ),
        KnownError(
            "Host key verification failed|knownhosts:",
            f"check that sites.{listener}.address leads from {dialler} to {listener}"
            if ends.listener.ssh
            else f"add this machine's host key to ~/.ssh/known_hosts at {dialler}",
        ),
        KnownError(
            "ssh: (connect to host|Could not resolve)|dial tcp",
            f"check sites.{listener}.address, and that {dialler} can reach it over SSH",
            TemporaryError,
        ),
        KnownError(
            "No space left|quota exceeded",
            f"free space in the spool at {ends.receiver.name}",
            TemporaryError,
        ),
        KnownError(
            "Permission denied|Read-only file system",
            f"let the account that logs in from {dialler} use the spool at {listener}",
        ),
    ]
