"""A site reached over SSH. It needs nothing but sshd: the programs are uploaded on first use."""

import threading
from contextlib import suppress
from pathlib import Path

from shotrelay import programs
from shotrelay.agent.client import Agent, NoGreetingError
from shotrelay.agent.node import Inspect
from shotrelay.cancel import Cancel
from shotrelay.codes import Code
from shotrelay.config import Site
from shotrelay.errors import ShotrelayError
from shotrelay.sites import shell, ssh, ssh_command, upload
from shotrelay.sites.credentials import SshLogin
from shotrelay.sites.node import SshAccess
from shotrelay.sites.shell import Shell

_SERVE_FIRST = 'for agent; do if [ -x "$agent" ]; then exec "$agent" serve; fi; done'


class RemoteNode:
    def __init__(self, name: str, site: Site, login: SshLogin | None) -> None:
        self.name = name
        self.title = site.title(name)
        self.site = site
        connect = ssh_command.Command if site.ssh_command else ssh.connect
        self._shell: Shell = connect(name, site, login or SshLogin.to(str(site.ssh)))
        self.address = site.address or self._shell.hostname
        self.ssh: SshAccess | None = self._shell.access
        self._uploading = threading.Lock()
        self._s5cmd = site.s5cmd_path
        try:
            self.agent = self._start_agent()
        except BaseException:
            self._shell.close()
            raise

    def s5cmd(self) -> str:
        with self._uploading:
            self._s5cmd = (
                self._s5cmd
                or self._uploaded_s5cmd()
                or self._upload(programs.s5cmd(), "s5cmd_path")
            )
            return self._s5cmd

    def close(self) -> None:
        self.agent.close()
        self._shell.close()

    def _upload(self, program: Path, key: str) -> str:
        return upload.upload(self._shell, self.name, self.site, program, key)

    def _uploaded_s5cmd(self) -> str | None:
        places = upload.places(self.site, programs.s5cmd())
        found = Inspect(programs=places).call(self.agent, Cancel()).programs
        return next(filter(None, map(found.get, places)), None)

    def _start_agent(self) -> Agent:
        path, fix = self.site.agent_path, "check agent_path, or remove it"
        if not path:
            places = map(upload.from_home, upload.places(self.site, programs.agent()))
            # Try to run it first, which saves the round trips of looking for it.
            with suppress(NoGreetingError):
                return self._serve(upload.script(_SERVE_FIRST, *places))
            path = self._upload(programs.agent(), "agent_path")
            fix = "set tools_dir to a directory in which programs are allowed to run"
        try:
            return self._serve(shell.command(["exec", upload.from_home(path), "serve"]))
        except NoGreetingError as error:
            raise ShotrelayError(
                f"{error}: in sites.{self.name}, {fix}", Code.AGENT_UNUSABLE
            ) from None

    def _serve(self, command: str) -> Agent:
        try:
            return Agent(self.name, self._shell.run(command), self.title, self.site.environment)
        except NoGreetingError as error:
            raise self._shell.fault(error.said) or error from None
