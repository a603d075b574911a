"""Logs in with the site's `ssh_command`, which can do what paramiko can't, such as Kerberos."""

import re
import subprocess

from shotrelay.agent.client import Pipes
from shotrelay.codes import Code
from shotrelay.config import Site
from shotrelay.errors import ShotrelayError, TemporaryError, fix_for_limit
from shotrelay.sites import shell, ssh_config
from shotrelay.sites.credentials import SshLogin
from shotrelay.sites.known_hosts import known_keys
from shotrelay.sites.node import SshAccess

# The first value of an option wins, so `ssh_command` overrides these, and they override the files.
_OPTIONS = (
    *("-T", "-a", "-x"),
    # Otherwise it would try empty passwords, which can lock the account.
    "-oBatchMode=yes",
    "-oStrictHostKeyChecking=yes",
    "-oClearAllForwardings=yes",
    "-oRemoteCommand=none",
    # It uses a shared connection but never starts one, which would end with this task.
    "-oControlMaster=no",
    "-oCompression=yes",
    f"-oConnectTimeout={shell.TIMEOUT}",
    f"-oServerAliveInterval={shell.KEEPALIVE_SECONDS}",
    "-oServerAliveCountMax=4",
)
_SSH_FAILED = 255


class Command:
    def __init__(self, name: str, site: Site, login: SshLogin) -> None:
        self._name, self._title = name, site.title(name)
        self._host = host = ssh_config.look_up(name, site, login)
        self.hostname = host.hostname
        named = [site.identity_file] if site.identity_file else []
        trusted = known_keys(host.known_as, host.known_hosts)
        self.access = SshAccess(
            login.host,
            host.user,
            host.port,
            tuple(f"{key.get_name()} {key.get_base64()}" for key in trusted),
            (*named, *host.identity_files),
            ssh_config.file_of(site),
        )
        files = {"IdentityFile": site.identity_file, "UserKnownHostsFile": site.known_hosts}
        self._argv = [*(site.ssh_command or ()), *_OPTIONS]
        self._argv += [f"-o{key}={_quoted(path)}" for key, path in files.items() if path]
        self._argv += ssh_config.arguments(site, login)
        self._last: subprocess.Popen[bytes] | None = None

    def run(self, command: str) -> Pipes:
        try:
            self._last, pipes = shell.start([*self._argv, command])
        except OSError as error:
            fix = fix_for_limit(error) or f"check sites.{self._name}.ssh_command"
            raise ShotrelayError(
                f"{self._title}: can't run {self._argv[0]}: {error.strerror}: {fix}",
                Code.CONFIGURATION,
            ) from None
        return pipes

    def fault(self, said: str) -> ShotrelayError | None:
        if not self._last or self._last.poll() != _SSH_FAILED:
            return None
        failed = f"{self._title}: {self._argv[0]} can't log in to {self._host} ({said})"
        if "Host key verification failed" in said:
            fix = f"check the host key with the site, and put it into {self._host.known_hosts[0]}"
            return ShotrelayError(f"{failed}: {fix}", Code.HOST_KEY)
        if re.search("Permission denied|authentication failures", said):
            fix = (
                "renew the Kerberos ticket or the certificate, or open the shared connection again"
            )
            return ShotrelayError(f"{failed}: {fix}", Code.SSH_REFUSED)
        fix = f"check sites.{self._name}.ssh, and that sshd runs and the firewall lets it through"
        return TemporaryError(f"{failed}: {fix}", Code.SSH_UNREACHABLE)

    def close(self) -> None:
        """Each command has a connection of its own."""


def _quoted(path: str) -> str:
    return '"{}"'.format(re.sub(r'["\\]', r"\\\g<0>", path).replace("%", "%%"))
