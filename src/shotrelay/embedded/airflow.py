"""Airflow on one machine: its four services on loopback, with the embedded PostgreSQL."""

import base64
import fcntl
import json
import os
import secrets
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from importlib.metadata import version
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import httpx

from shotrelay.cancel import in_background
from shotrelay.config import load
from shotrelay.embedded import housekeeping
from shotrelay.embedded.postgres import Postgres
from shotrelay.embedded.process import LOOPBACK, Service, free_port, stop_all
from shotrelay.errors import ShotrelayError

USER = "admin"
DEFAULT_PORT = 8080
# The log servers would listen on every interface, and the logs are on this disk anyway.
_SERVICES = {
    "api-server": (),
    "dag-processor": (),
    "scheduler": ("--skip-serve-logs",),
    "triggerer": ("--skip-serve-logs",),
}
# Tasks are forked from the scheduler, so they don't have to import these again.
_PRELOADED = """
from airflow.__main__ import main
import sqlalchemy.orm, shotrelay.operators, shotrelay.sites.remote, shotrelay.sources.s3
from shotrelay.embedded.airflow import await_api_server
sqlalchemy.orm.configure_mappers()
await_api_server()
main()
"""
_BUNDLES = {
    "shotrelay": "shotrelay.provider.bundle.ShotrelayBundle",
    "dags-folder": "airflow.dag_processing.bundles.local.LocalDagBundle",
}


def hostname() -> str:
    return "localhost"


def await_api_server() -> None:
    """The API server starts last, and a task that resumes before it is up would lose a try."""
    url = os.environ["AIRFLOW__CORE__EXECUTION_API_SERVER_URL"] + "health"
    with httpx.Client(trust_env=False, timeout=60) as client:
        while True:
            with suppress(httpx.TransportError):
                client.get(url)
                return
            time.sleep(0.2)


@dataclass
class Airflow:
    url: str
    password: str
    home: Path
    env: dict[str, str]
    services: dict[str, Service]
    _postgres: Postgres
    _token: str | None = None

    def start(self, name: str) -> None:
        program = ("-c", _PRELOADED) if name == "scheduler" else ("-m", "airflow")
        argv = [sys.executable, *program, name, *_SERVICES[name]]
        self.services[name] = Service(
            f"Airflow's {name}", argv, self.home / f"{name}.log", self.env
        )

    def check(self) -> None:
        for service in self.services.values():
            service.check()

    def revive(self) -> list[str]:
        """Restarts the services that have stopped, and returns their names."""
        self._postgres.revive()
        dead = [name for name, one in self.services.items() if one.process.poll() is not None]
        for name in dead:
            self.start(name)
        return dead

    @cached_property
    def _client(self) -> httpx.Client:
        """Making one takes longer than a request. It keeps no connection, so it needs no close."""
        limits = httpx.Limits(max_keepalive_connections=0)
        return httpx.Client(base_url=self.url, trust_env=False, timeout=60, limits=limits)

    def api(self, method: str, path: str, **options: Any) -> Any:
        if not self.services["api-server"].listens_on(urlsplit(self.url).port or 0):
            raise httpx.ConnectError(f"Airflow's API server doesn't listen at {self.url}")
        if self._token is None:
            login = {"username": USER, "password": self.password}
            answer = self._client.post("/auth/token", json=login).raise_for_status()
            self._token = answer.json()["access_token"]
        headers = {"Authorization": f"Bearer {self._token}"}
        self._client.cookies.clear()
        answer = self._client.request(method, f"/api/v2{path}", headers=headers, **options)
        return answer.raise_for_status().json() if answer.content else None

    def every(self, path: str, field: str, **query: str) -> list[Any]:
        """All pages of a list."""
        found: list[Any] = []
        while True:
            page = self.api("GET", path, params=query | {"offset": len(found), "limit": 100})
            found += page[field]
            if not page[field] or len(found) >= page["total_entries"]:
                return found

    def knows(self, dag_ids: set[str]) -> bool:
        self.check()
        try:
            health = self.api("GET", "/monitor/health")
            dags = self.every("/dags", "dags", tags="shotrelay")
            errors = self.api("GET", "/importErrors")["import_errors"]
        except httpx.HTTPError:
            return False
        known = {dag["dag_id"] for dag in dags if dag["bundle_name"] == "shotrelay"}
        ours = [error for error in errors if error["bundle_name"] == "shotrelay"]
        if ours and not dag_ids <= known:
            raise ShotrelayError(f"Airflow can't load the DAGs: {ours[0]['stack_trace'].strip()}")
        healthy = all(health[part]["status"] == "healthy" for part in ("scheduler", "triggerer"))
        return healthy and dag_ids <= known


@contextmanager
def run(config_path: Path, port: int | None = None) -> Iterator[Airflow]:
    """Without a port, it uses 8080 if that is free, and otherwise any free port."""
    config = load(config_path)
    home = config.state_dir / "airflow"
    with ExitStack() as stack:
        postgres = stack.enter_context(Postgres(config.state_dir))
        home.mkdir(mode=0o700, exist_ok=True)
        (home / "dags").mkdir(exist_ok=True)
        try:
            fcntl.flock(
                stack.enter_context((home / "lock").open("a")), fcntl.LOCK_EX | fcntl.LOCK_NB
            )
        except BlockingIOError:
            raise ShotrelayError(f"Airflow already runs in {home}: stop that one first") from None
        if port and free_port(port) != port:
            raise ShotrelayError(f"port {port} is in use: choose another with --port")
        postgres.create_database("airflow")
        keys = _secrets(home)
        env = _environment(config_path, home, postgres, keys)
        _migrate(home, env)

        port = port or free_port(DEFAULT_PORT)
        # Where the address behind a proxy has a path, Airflow answers only below that path.
        path = urlsplit(env.get("AIRFLOW__API__BASE_URL", "")).path.rstrip("/")
        url = f"http://{LOOPBACK}:{port}{path}"
        env.setdefault("AIRFLOW__API__BASE_URL", url)
        env["AIRFLOW__API__PORT"] = str(port)
        env["AIRFLOW__CORE__EXECUTION_API_SERVER_URL"] = f"{url}/execution/"
        airflow = Airflow(url, keys["password"], home, env, {}, postgres)
        stack.callback(lambda: stop_all(list(airflow.services.values())))
        for name in _SERVICES:
            airflow.start(name)
        dag_ids = {
            f"{source}_{kind}"
            for source, settings in config.sources.items()
            for kind in (
                "sync",
                "backfill",
                "deliver",
                *["live", "live_deliver", "drafts"] * settings.live,
            )
        }
        airflow.services["dag-processor"].wait_until(lambda: airflow.knows(dag_ids), 300)
        stack.callback((stop := threading.Event()).set)
        logs = [postgres.log, *(service.log for service in airflow.services.values())]
        in_background(lambda: housekeeping.keep_house(env, stop, *logs))
        yield airflow


def _secrets(home: Path) -> dict[str, str]:
    path = home / "secrets.json"
    if not path.exists():
        keys = {
            "password": secrets.token_urlsafe(12),
            "fernet": base64.urlsafe_b64encode(secrets.token_bytes(32)).decode(),
            "jwt": secrets.token_urlsafe(64),
            "api": secrets.token_urlsafe(32),
        }
        _write_private(path, keys)
    stored: dict[str, str] = json.loads(path.read_text())
    _write_private(home / "passwords.json", {USER: stored["password"]})
    return stored


def _write_private(path: Path, content: dict[str, str]) -> None:
    part = path.with_suffix(".part")
    part.touch(0o600)
    part.write_text(json.dumps(content))
    part.rename(path)


def _environment(
    config_path: Path, home: Path, postgres: Postgres, keys: dict[str, str]
) -> dict[str, str]:
    """The caller's own AIRFLOW__ variables may change the tuning, but not where things are."""
    database = postgres.url("airflow").removeprefix("postgresql")
    fixed = {
        "CORE__DAGS_FOLDER": str(home / "dags"),
        "DAG_PROCESSOR__DAG_BUNDLE_CONFIG_LIST": json.dumps(
            [{"name": name, "classpath": path, "kwargs": {}} for name, path in _BUNDLES.items()]
        ),
        "CORE__LOAD_EXAMPLES": "False",
        "CORE__EXECUTOR": "LocalExecutor",
        "CORE__HOSTNAME_CALLABLE": f"{__name__}.hostname",
        "CORE__FERNET_KEY": keys["fernet"],
        "CORE__SIMPLE_AUTH_MANAGER_USERS": f"{USER}:admin",
        "CORE__SIMPLE_AUTH_MANAGER_PASSWORDS_FILE": str(home / "passwords.json"),
        "DATABASE__SQL_ALCHEMY_CONN": f"postgresql+psycopg{database}",
        "DATABASE__SQL_ALCHEMY_CONN_ASYNC": f"postgresql+psycopg_async{database}",
        "API__HOST": LOOPBACK,
        "API__SECRET_KEY": keys["api"],
        "API_AUTH__JWT_SECRET": keys["jwt"],
    }
    tuning = Path(__file__).with_name("airflow.env").read_text()
    unproxied = ",".join(filter(None, (os.environ.get("no_proxy"), os.environ.get("NO_PROXY"))))
    return {
        **dict(line.split("=", 1) for line in tuning.splitlines() if line.startswith("AIRFLOW")),
        "AIRFLOW__LOGGING__UVICORN_LOGGING_LEVEL": "WARNING",
        "AIRFLOW__API__INSTANCE_NAME": "shotrelay",
        **os.environ,
        **{f"AIRFLOW__{key}": value for key, value in fixed.items()},
        **dict.fromkeys(("no_proxy", "NO_PROXY"), f"{LOOPBACK},localhost,{unproxied}".rstrip(",")),
        "AIRFLOW_HOME": str(home),
        "AIRFLOW_CONFIG": str(home / "airflow.cfg"),
        "SHOTRELAY_CONFIG": str(config_path),
        "DO_NOT_TRACK": "1",
        # Otherwise each task might compile its imports again. An empty value counts as unset.
        "PYTHONDONTWRITEBYTECODE": "",
    }


def _migrate(home: Path, env: dict[str, str]) -> None:
    marker, installed = home / "migrated", version("apache-airflow-core")
    if marker.exists() and marker.read_text() == installed:
        return
    argv = [sys.executable, "-m", "airflow", "db", "migrate"]
    with Service("airflow db migrate", argv, home / "migrate.log", env) as migration:
        if migration.process.wait():
            migration.check()
    marker.write_text(installed)
