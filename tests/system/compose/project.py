"""A copy of the checkout, run by `docker compose` as a project of its own."""

import json
import secrets
import shutil
import ssl
import subprocess
from contextlib import contextmanager

import httpx

from shotrelay.embedded.process import free_port
from tests import CHECKOUT
from tests.support.world import eventually
from tests.system.compose.checkout import Checkout


def copy_checkout(path):
    argv = ["git", "ls-files", "-z", "--cached", "--others", "--exclude-standard"]
    for name in subprocess.check_output(argv, cwd=CHECKOUT, text=True).split("\0")[:-1]:
        if (CHECKOUT / name).exists():
            (path / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(CHECKOUT / name, path / name, follow_symlinks=False)


class Project:
    def __init__(self, docker, path, images):
        self.docker, self.checkout, self.path = docker, Checkout(path), path
        self.name, self.port = f"shotrelay-test-{secrets.token_hex(3)}", free_port()
        # These win over .env, so that no volume of a real deployment is touched.
        docker.env |= images | {"COMPOSE_PROJECT_NAME": self.name, "SHOTRELAY_PORT": str(self.port)}
        if trusted := ssl.get_default_verify_paths().cafile:
            docker.env["SHOTRELAY_BUILD_CAS"] = trusted

    def configure(self, *profiles):
        subprocess.run(["docker/configure", *profiles], cwd=self.path, check=True)

    def __call__(self, *words, check=True):
        return self.docker("compose", *words, check=check, cwd=self.path)

    def up(self, *flags):
        """Returns when the demo's sync has been triggered."""
        self("up", "-d", *flags)
        assert self.docker("wait", f"{self.name}-first-sync-1").stdout == "0\n"

    def remove(self):
        self("--profile", "*", "down", "--volumes", "--remove-orphans", "--timeout=1")
        self.docker("rmi", f"{self.name}-airflow", f"{self.name}-site", check=False)

    def shell(self, service, script):
        return self("exec", "-T", service, "sh", "-ec", script).stdout

    def shotrelay(self, *words, check=True):
        return self("run", "--rm", "-T", "cli", "shotrelay", *words, check=check)

    def sql(self, query, database="shotrelay"):
        return self("exec", "-T", "postgres", "psql", "-Atc", query, database).stdout.split()

    def hashes(self, site, folder):
        script = rf"cd {folder}; find . -type f -exec sha256sum -z {{}} + | tr '\r\0' '?\n'"
        return {line[68:]: line[:64] for line in self.shell(site, script).splitlines()}

    def containers(self):
        return json.loads(self.docker("inspect", *self("ps", "-aq").stdout.split()).stdout)

    @contextmanager
    def client(self, password=None):
        """Logged in to the UI through the published port."""
        password = password or self.checkout.secrets()["SHOTRELAY_ADMIN_PASSWORD"]
        url = f"http://127.0.0.1:{self.port}"
        with httpx.Client(base_url=url, trust_env=False, timeout=60) as client:
            login = client.post("/auth/token", json={"username": "admin", "password": password})
            token = login.raise_for_status().json()["access_token"]
            client.headers.update({"Authorization": f"Bearer {token}", "Connection": "close"})
            yield client

    def api(self, path):
        with self.client() as client:
            return client.get(f"/api/v2{path}").raise_for_status().json()

    def trigger(self, dag):
        with self.client() as client:
            client.post(
                f"/api/v2/dags/{dag}/dagRuns", json={"logical_date": None}
            ).raise_for_status()

    def finish(self, dag):
        """The tasks of all runs so far, once these have ended well."""

        def states():
            found = set(self.sql(f"SELECT state FROM dag_run WHERE dag_id = '{dag}'", "airflow"))
            return found <= {"success", "failed"} and found

        assert eventually(states, seconds=600, every=3) == {"success"}, self.task_errors()
        return self.api(f"/dags/{dag}/dagRuns/~/taskInstances")["task_instances"]

    def task_errors(self):
        return self.shell("scheduler", """grep -rh '"level":"error"' /logs/dag_id=* | cut -c-600""")
