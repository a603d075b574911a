"""A real OpenSSH server on loopback, for the account that runs the tests."""

import getpass
import os
import subprocess
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from shotrelay.embedded.process import Service, free_port, listens
from tests.support.needs import need_program


def keygen(path, kind="ed25519", passphrase=""):
    subprocess.run(["ssh-keygen", "-q", "-t", kind, "-N", passphrase, "-f", path], check=True)
    return " ".join(Path(f"{path}.pub").read_text().split()[:2])


@dataclass
class Sshd:
    home: Path
    port: int
    host_key: str
    service: Service
    user: str = getpass.getuser()

    @property
    def key(self):
        return self.home / "id"

    @property
    def known_hosts(self):
        return self.home / "known_hosts"

    def site(self):
        """The keys of a site that is reached through this server."""
        return {
            "ssh": f"{self.user}@127.0.0.1:{self.port}",
            "identity_file": str(self.key),
            "known_hosts": str(self.known_hosts),
            "ssh_config": os.devnull,
        }

    def logins(self):
        return (self.home / "log").read_text().count("Accepted publickey")


@contextmanager
def serve(home, *settings, wrapper=(), certify=None):
    """`certify` is the key of a CA that signs the host key."""
    program = need_program("sshd", "openssh-server")
    if os.geteuid() == 0:
        os.makedirs("/run/sshd", exist_ok=True)
    home.mkdir(exist_ok=True)
    port, host_key = free_port(), keygen(home / "host")
    keygen(home / "host_ecdsa", "ecdsa")
    keygen(home / "id")
    (home / "known_hosts").write_text(f"[127.0.0.1]:{port} {host_key}\n")
    if certify:
        subprocess.run(["ssh-keygen", "-qhs", certify, "-I", "host", home / "host"], check=True)
        settings = (*settings, f"HostCertificate {home / 'host-cert.pub'}")
    lines = [
        *settings,
        f"ListenAddress 127.0.0.1:{port}",
        f"HostKey {home / 'host'}",
        f"HostKey {home / 'host_ecdsa'}",
        f"AuthorizedKeysFile {home / 'id.pub'}",
        "PidFile none",
        "StrictModes no",
        "PasswordAuthentication no",
        "KbdInteractiveAuthentication no",
        "MaxStartups 200",
        # A home of its own keeps the account's shell start-up files out.
        f"SetEnv HOME={home}",
        "Subsystem sftp internal-sftp",
    ]
    (home / "sshd_config").write_text("\n".join(lines) + "\n")
    argv = [*wrapper, program, "-D", "-e", "-f", str(home / "sshd_config")]
    with Service("sshd", argv, home / "log") as service:
        service.wait_until(lambda: listens(port))
        yield Sshd(home, port, host_key, service)
