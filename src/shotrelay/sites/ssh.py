"""Logs in with paramiko, through jump hosts if need be. Host keys are always checked."""

import contextlib
import io
import logging
import os
import shlex
import socket
from dataclasses import dataclass
from typing import Any

import paramiko

from shotrelay.agent.client import Pipes
from shotrelay.codes import Code
from shotrelay.config import Site
from shotrelay.errors import ShotrelayError, TemporaryError
from shotrelay.sites import ssh_config
from shotrelay.sites.credentials import SshLogin
from shotrelay.sites.known_hosts import known_keys, parse_key
from shotrelay.sites.node import SshAccess
from shotrelay.sites.shell import KEEPALIVE_SECONDS, TIMEOUT
from shotrelay.sites.ssh_config import Host

_DEAD_PEER_MS = 45_000
_MOST_JUMPS = 8
# Large enough that the window doesn't slow down a listing on a long link.
_WINDOW = 32 * 2**20

# paramiko logs a traceback for each error that it also raises.
logging.getLogger("paramiko").setLevel(logging.CRITICAL)


@dataclass
class Session:
    title: str
    transport: paramiko.Transport
    hostname: str
    access: SshAccess
    _clients: contextlib.ExitStack

    def run(self, command: str) -> Pipes:
        try:
            channel = self.transport.open_session(window_size=_WINDOW, timeout=TIMEOUT)
            channel.exec_command(command)
        except (paramiko.SSHException, OSError, EOFError) as error:
            raise self._broken(f" ({error})") from None
        return Pipes(channel.sendall, channel.recv, channel.recv_stderr, channel.close)

    def fault(self, said: str) -> ShotrelayError | None:
        return None if self.transport.is_active() else self._broken("")

    def close(self) -> None:
        self._clients.close()

    def _broken(self, why: str) -> TemporaryError:
        return TemporaryError(
            f"{self.title}: the SSH connection broke{why}: if this repeats, check the node and "
            "its network connection",
            Code.SSH_UNREACHABLE,
        )


def connect(name: str, site: Site, login: SshLogin) -> Session:
    with contextlib.ExitStack() as clients:
        hop = _Dialler(name, site).reach(login, clients)
        return Session(site.title(name), hop.transport, hop.hostname, hop.access, clients.pop_all())


@dataclass(frozen=True)
class _Hop:
    transport: paramiko.Transport
    hostname: str
    access: SshAccess


class _OnlyThese(paramiko.MissingHostKeyPolicy):
    def __init__(self, keys: list[paramiko.PKey], refusal: str) -> None:
        self._keys = keys
        self._refusal = refusal

    def missing_host_key(
        self, client: paramiko.SSHClient, hostname: str, key: paramiko.PKey
    ) -> None:
        if key not in self._keys:
            raise ShotrelayError(
                self._refusal.replace("{fingerprint}", key.fingerprint), Code.HOST_KEY
            )


@dataclass(frozen=True)
class _Dialler:
    name: str
    site: Site

    def reach(
        self,
        login: SshLogin,
        clients: contextlib.ExitStack,
        jumps: list[str] | None = None,
        depth: int = 0,
    ) -> _Hop:
        host = ssh_config.look_up(self.name, self.site, login)
        hostname, port, user = host.hostname, host.port, host.user
        config_file, jumps = ssh_config.file_of(self.site), jumps or host.jumps
        if depth > _MOST_JUMPS:
            raise ShotrelayError(
                f"{self.name}: ProxyJump forms a loop: fix {config_file}", Code.CONFIGURATION
            )
        via = self.reach(SshLogin.to(jumps[-1]), clients, jumps[:-1], depth + 1) if jumps else None

        key_files = (*self._named_keys(login), *host.identity_files)
        trusted, refusal = self._trust(login, host)
        client = clients.enter_context(paramiko.SSHClient())
        client.set_missing_host_key_policy(_OnlyThese(trusted, refusal))
        try:
            client.connect(
                hostname,
                port,
                user,
                password=login.password,
                pkey=self._private_key(login),
                key_filename=list(key_files) or None,  # type: ignore[arg-type]
                passphrase=login.passphrase,
                look_for_keys=not (key_files or login.private_key or login.password),
                allow_agent=True,
                sock=_socket(via, host.proxy_command, hostname, port),
                compress=True,
                timeout=TIMEOUT,
                banner_timeout=TIMEOUT,
                auth_timeout=TIMEOUT,
                transport_factory=lambda sock, **more: _transport(sock, trusted, more),
            )
        except (paramiko.SSHException, OSError, EOFError, ValueError) as error:
            raise self._explained(error, client.get_transport(), str(host)) from None
        transport = client.get_transport()
        assert transport
        transport.set_keepalive(KEEPALIVE_SECONDS)
        key = transport.get_remote_server_key()
        host_key = f"{key.get_name()} {key.get_base64()}"
        access = SshAccess(login.host, user, port, (host_key,), key_files, config_file)
        return _Hop(transport, hostname, access)

    def _explained(
        self, error: Exception, transport: paramiko.Transport | None, where: str
    ) -> ShotrelayError:
        # paramiko raises the error of the last kind of key that it tried, which says little.
        greeted = transport and transport.is_active() and transport.initial_kex_done
        if isinstance(error, paramiko.BadAuthenticationType) or (
            greeted and "timeout" not in str(error).lower()
        ):
            return ShotrelayError(
                f"{self.name}: {where} refused the login: add the public key to authorized_keys "
                f"there, and name the private one in sites.{self.name}.identity_file "
                "(or load it into ssh-agent, if it has a passphrase). For Kerberos or one-time "
                f'passwords, set sites.{self.name}.ssh_command = ["ssh"]',
                Code.SSH_REFUSED,
            )
        return TemporaryError(
            f"{self.name}: can't reach {where} over SSH ({error or 'the connection closed'}): "
            f"check sites.{self.name}.ssh, and that sshd runs and the firewall lets it through",
            Code.SSH_UNREACHABLE,
        )

    def _named_keys(self, login: SshLogin) -> list[str]:
        named = [os.path.expanduser(f) for f in (login.key_file, self.site.identity_file) if f]
        for file in named:
            if not os.access(file, os.R_OK):
                raise ShotrelayError(
                    f"{self.name}: can't read the key {file}: "
                    f"check sites.{self.name}.identity_file",
                    Code.CONFIGURATION,
                )
        return named

    def _private_key(self, login: SshLogin) -> paramiko.PKey | None:
        if not login.private_key:
            return None
        for kind in (paramiko.Ed25519Key, paramiko.ECDSAKey, paramiko.RSAKey):
            with contextlib.suppress(paramiko.SSHException, ValueError):
                return kind.from_private_key(io.StringIO(login.private_key), login.passphrase)
        raise ShotrelayError(
            f"{self.name}: the connection's private_key is not an Ed25519, ECDSA or RSA key, "
            f"or its private_key_passphrase is wrong: correct the Airflow connection",
            Code.CONFIGURATION,
        )

    def _trust(self, login: SshLogin, host: Host) -> tuple[list[paramiko.PKey], str]:
        """The host keys to accept, and the message for any other key."""
        shown = f"{self.name}: the host key of {host.hostname} ({{fingerprint}})"
        if login.host_key:
            typed = login.host_key if " " in login.host_key else f"ssh-rsa {login.host_key}"
            return (
                parse_key(typed),
                f"{shown} isn't the connection's host_key: ask the site why, "
                f"before you change the Airflow connection",
            )
        files = host.known_hosts
        if keys := known_keys(host.known_as, files):
            return keys, (
                f"{shown} differs from the one in {files[0]}: "
                "ask the site why, before you replace that line"
            )
        return [], (
            f"{shown} is unknown: check it with the site, "
            f"then run `ssh-keyscan -p {host.port} {host.hostname} >> {files[0]}`. If a CA signs "
            f'its host keys, set sites.{self.name}.ssh_command = ["ssh"] instead'
        )


def _socket(via: _Hop | None, proxy_command: str | None, hostname: str, port: int) -> Any:
    if via:
        return via.transport.open_channel(
            "direct-tcpip", (hostname, port), ("", 0), timeout=TIMEOUT
        )
    if proxy_command:
        return paramiko.ProxyCommand(shlex.join(["sh", "-c", f"exec {proxy_command}"]))
    sock = socket.create_connection((hostname, port), TIMEOUT)
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    # With the keepalives, this notices a cut that sends no reset.
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, _DEAD_PEER_MS)
    return sock


def _transport(sock: Any, trusted: list[paramiko.PKey], more: dict[str, Any]) -> paramiko.Transport:
    """A transport that asks the server for a kind of host key that we know."""
    transport = paramiko.Transport(sock, **more)
    known = {key.get_name() for key in trusted}
    if "ssh-rsa" in known:
        known |= {"rsa-sha2-512", "rsa-sha2-256"}
    options = transport.get_security_options()
    options.key_types = sorted(options.key_types, key=lambda kind: kind not in known)
    return transport
