"""The deployment's files in a folder of an unprivileged user, as `docker-compose` reads them."""

import json
import os
import shutil
import subprocess
import tempfile
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from tests import CHECKOUT
from tests.support.needs import need_program

TUNING = "src/shotrelay/embedded/airflow.env"
NOBODY = 65534
USER = (NOBODY, NOBODY) if os.geteuid() == 0 else (os.getuid(), os.getgid())


@dataclass
class Checkout:
    path: Path

    def configure(self, *words, user=USER, **env):
        account = {"user": user[0], "group": user[1], "extra_groups": []}
        return self._run("docker/configure", *words, env=env, **account if not os.geteuid() else {})

    def compose(self, *words, **env):
        # `config` needs no engine, and this makes sure that it finds none.
        env |= {"DOCKER_HOST": f"unix://{self.path}/none", "DOCKER_CONFIG": str(self.path / "none")}
        return self._run(need_program("docker-compose"), *words, env=env)

    def services(self, *flags, **env):
        result = self.compose(*flags, "config", "--format", "json", **env)
        assert (result.returncode, result.stderr) == (0, "")
        # The output is a compose file itself, in which a $ is still doubled.
        return json.loads(result.stdout.replace("$$", "$"))["services"]

    def variables(self):
        lines = (self.path / ".env").read_text().splitlines()
        return dict(line.split("=", 1) for line in lines if not line.startswith("#"))

    def secrets(self):
        ends = ("_PASSWORD", "_SECRET", "_KEY")
        return {name: value for name, value in self.variables().items() if name.endswith(ends)}

    def _run(self, *argv, env, **options):
        env = {"PATH": os.environ["PATH"], **env}
        return subprocess.run(
            argv, cwd=self.path, env=env, capture_output=True, text=True, **options
        )


@contextmanager
def fresh():
    need_program("ssh-keygen", "openssh-client")
    # Not in pytest's own folder, which other users can't enter.
    with tempfile.TemporaryDirectory(prefix="shotrelay-compose-") as folder:
        path = Path(folder)
        shutil.copytree(CHECKOUT / "docker", path / "docker")
        shutil.copy(CHECKOUT / "docker-compose.yml", path)
        (path / TUNING).parent.mkdir(parents=True)
        shutil.copy(CHECKOUT / TUNING, path / TUNING)
        for file in (path, *path.rglob("*")):
            os.chown(file, *USER)
        yield Checkout(path)
