"""The `docker` command, with Compose and Buildx as its plugins."""

import os
import shutil
import subprocess

from tests.support.needs import need_program


class Docker:
    def __init__(self, home):
        """`home` replaces ~/.docker, so that plugins that are only on the PATH are found."""
        self.program = need_program("docker", "docker.io")
        (home / "cli-plugins").mkdir(exist_ok=True)
        for plugin in ("docker-compose", "docker-buildx"):
            if found := shutil.which(plugin):
                (home / "cli-plugins" / plugin).symlink_to(found)
        self.env = {
            name: os.environ[name] for name in ("PATH", "DOCKER_HOST") if name in os.environ
        }
        self.env |= {"DOCKER_CONFIG": str(home), "DO_NOT_TRACK": "1", "BUILDKIT_PROGRESS": "plain"}

    def __call__(self, *words, check=True, cwd=None):
        argv = [self.program, *map(str, words)]
        done = subprocess.run(
            argv, cwd=cwd, env=self.env, stdin=subprocess.DEVNULL, capture_output=True, text=True
        )
        assert not (check and done.returncode), f"{words}:\n{done.stdout}{done.stderr[-6000:]}"
        return done
