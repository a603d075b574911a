"""A site reached over SSH. It needs nothing but sshd: the programs are uploaded on first use."""

import contextlib
import functools
import hashlib
import platform
import shlex
import threading
import time
import uuid
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

import paramiko

from shotrelay import programs
from shotrelay.agent.client import Agent, NoGreetingError, Pipes
from shotrelay.agent.node import Inspect
from shotrelay.cancel import Cancel
from shotrelay.codes import Code
from shotrelay.config import Site
from shotrelay.errors import ShotrelayError, TemporaryError
from shotrelay.sites import ssh
from shotrelay.sites.credentials import SshLogin
from shotrelay.sites.node import SshAccess
from shotrelay.text import printable

# Large enough that the window doesn't slow down a listing on a long link.
_WINDOW = 32 * 2**20
_LONGEST_BANNER = 2**20
_ABANDONED_UPLOAD_SECONDS = 3600
_CHECK_NETWORK = "if this repeats, check the node and its network connection"


class RemoteNode:
    def __init__(self, name: str, site: Site, login: SshLogin | None) -> None:
        self.name = name
        self.title = site.title(name)
        self.site = site
        self._session = ssh.connect(name, site, login)
        self.address = site.address or self._session.hostname
        self.ssh: SshAccess | None = self._session.access
        self._uploading = threading.Lock()
        self._s5cmd = site.s5cmd_path
        try:
            with self._ssh_errors():
                self.agent = self._start_agent()
        except BaseException:
            self._session.close()
            raise

    def s5cmd(self) -> str:
        with self._uploading, self._ssh_errors():
            if self._s5cmd is None:
                path = self._versioned(programs.s5cmd())
                found = Inspect([path]).call(self.agent, Cancel()).paths[0]
                if not found.exists:
                    self._upload(programs.s5cmd(), path, "s5cmd_path")
                self._s5cmd = found.path
            return self._s5cmd

    def close(self) -> None:
        self.agent.close()
        self._session.close()

    def _start_agent(self) -> Agent:
        path = self.site.agent_path or self._versioned(programs.agent())
        # Try to run it first, which saves the round trips of checking over SFTP.
        try:
            return self._serve(path)
        except NoGreetingError as error:
            if self.site.agent_path:
                raise self._explained(error, "check agent_path, or remove it") from None
        self._upload(programs.agent(), path, "agent_path")
        try:
            return self._serve(path)
        except NoGreetingError as error:
            raise self._explained(
                error, "set tools_dir to a directory in which programs are allowed to run"
            ) from None

    def _explained(self, error: NoGreetingError, fix: str) -> ShotrelayError:
        if not self._session.transport.is_active():
            return TemporaryError(
                f"{self.title}: the SSH connection broke: {_CHECK_NETWORK}", Code.SSH_UNREACHABLE
            )
        return ShotrelayError(f"{error}: in sites.{self.name}, {fix}", Code.AGENT_UNUSABLE)

    def _serve(self, path: str) -> Agent:
        channel = self._execute(f"exec {shlex.quote(_from_home(path))} serve")
        pipes = Pipes(channel.sendall, channel.recv, channel.recv_stderr, channel.close)
        return Agent(self.name, pipes, self.title)

    def _execute(self, command: str) -> paramiko.Channel:
        channel = self._session.transport.open_session(window_size=_WINDOW, timeout=ssh.TIMEOUT)
        channel.exec_command(command)
        return channel

    def _versioned(self, program: Path) -> str:
        return f"{self.site.tools_dir}/{_digest(program)}/{program.name}"

    def _upload(self, program: Path, path: str, key: str) -> None:
        fix = f"install {program.name} there, and set sites.{self.name}.{key}"
        with self._execute("uname -sm") as channel:
            said = channel.makefile("rb").read(_LONGEST_BANNER)
        theirs = [printable(word) for word in said.split()[-2:]]
        if theirs != ["Linux", platform.machine()]:
            raise ShotrelayError(
                f"{self.title} runs {' '.join(theirs) or 'no shell'}, "
                f"not Linux {platform.machine()}: {fix}",
                Code.AGENT_UNUSABLE,
            )
        target = PurePosixPath(_from_home(path))
        try:
            sftp = paramiko.SFTPClient.from_transport(self._session.transport)
            assert sftp
            with sftp:
                _make_directory(sftp, target.parent)
                _remove_abandoned(sftp, target.parent)
                # Others may upload at the same time, and nobody may run half a program.
                part = f"{target}.{uuid.uuid4().hex}.part"
                sftp.put(str(program), part)
                sftp.chmod(part, 0o700)
                sftp.posix_rename(part, str(target))
        except (OSError, paramiko.SSHException, paramiko.SFTPError) as error:
            if not self._session.transport.is_active():
                raise
            raise ShotrelayError(
                f"{self.title}: can't upload to {target.parent} over SFTP ({error}): "
                f"set tools_dir to a writable directory, or {fix}",
                Code.AGENT_UNUSABLE,
            ) from None

    @contextlib.contextmanager
    def _ssh_errors(self) -> Iterator[None]:
        try:
            yield
        except (TimeoutError, paramiko.SSHException, OSError, EOFError) as error:
            raise TemporaryError(
                f"{self.title}: the SSH connection broke: {error}: {_CHECK_NETWORK}",
                Code.SSH_UNREACHABLE,
            ) from None


@functools.cache
def _digest(program: Path) -> str:
    with program.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:16]


def _from_home(path: str) -> str:
    # Commands and SFTP both start in the home directory.
    return f".{path[1:]}" if path.startswith("~/") else path


def _make_directory(sftp: paramiko.SFTPClient, directory: PurePosixPath) -> None:
    try:
        sftp.stat(str(directory))
    except FileNotFoundError:
        _make_directory(sftp, directory.parent)
        try:
            sftp.mkdir(str(directory), 0o700)
        except OSError as error:
            with contextlib.suppress(FileNotFoundError):
                sftp.stat(str(directory))
                return  # Another task made it meanwhile.
            raise error


def _remove_abandoned(sftp: paramiko.SFTPClient, directory: PurePosixPath) -> None:
    for file in sftp.listdir_attr(str(directory)):
        age = time.time() - (file.st_mtime or 0)
        if file.filename.endswith(".part") and age > _ABANDONED_UPLOAD_SECONDS:
            with contextlib.suppress(FileNotFoundError):
                sftp.remove(str(directory / file.filename))
