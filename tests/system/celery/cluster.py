"""Airflow with Celery and Redis, set up as docs/how-to/use-your-own-airflow.md says."""

import configparser
import contextlib
import json
import os
import secrets
import shutil
import subprocess
import sys
import tempfile
from dataclasses import dataclass, field
from pathlib import Path

import psutil
import psycopg

from shotrelay import programs
from shotrelay.embedded import airflow as embedded
from shotrelay.embedded import postgres
from shotrelay.embedded.process import LOOPBACK, Service, free_port, listens, stop_all
from tests import CHECKOUT
from tests.support.deployment import ENDED, Deployment
from tests.support.needs import need_program
from tests.support.wire import Wire
from tests.support.world import eventually


def documented():
    """The settings that the docs give, as they stand there."""
    settings = configparser.ConfigParser(interpolation=None)
    for block in (
        (CHECKOUT / "docs/how-to/use-your-own-airflow.md").read_text().split("```ini\n")[1:]
    ):
        settings.read_string(block.partition("```")[0])
    return settings


class Plain(embedded.Airflow):
    """Its services start as they do anywhere, with nothing of shotrelay loaded beforehand."""

    def start(self, name):
        argv = [sys.executable, "-m", "airflow", name]
        argv += ["--skip-serve-logs"] * (name in ("scheduler", "triggerer"))
        self.services[name] = Service(name, argv, self.home / f"{name}.log", self.env)


@dataclass
class Worker:
    home: Path
    service: Service

    @property
    def process(self):
        """The first of its PID namespace."""
        (first,) = psutil.Process(self.service.process.pid).children()
        return first

    def sees(self, path):
        return os.path.exists(f"/proc/{self.process.pid}/root{path}")

    def kill(self):
        """The kernel ends every other process of the namespace before this one is reaped."""
        self.process.kill()
        self.service.process.wait()


@dataclass
class Cluster(Deployment):
    database: str
    wire: Wire
    """All data for rec passes it."""
    machines: Path
    workers: dict[str, Worker] = field(default_factory=dict)

    def log(self, dag, run, task):
        logs = self.machines.glob(f"*/logs/dag_id={dag}/run_id={run}/task_id={task}/*.log")
        lines = (
            line
            for log in sorted(logs, key=lambda p: p.name)
            for line in log.read_text().splitlines()
        )
        return "\n".join(json.loads(line)["event"] for line in lines)

    def ended(self, dag, run):
        return eventually(lambda: {self.runs(dag)[run]} & set(ENDED), 900, every=1).pop()

    def finish(self, source, run, kind="sync"):
        self.ended(f"{source}_{kind}", run)
        return super().finish(source, run, kind)

    def workers_said(self, words):
        logs = (worker.service.log.read_text() for worker in self.workers.values())
        return sum(log.count(words) for log in logs)

    def sql(self, query, *values):
        """On Airflow's own database."""
        with psycopg.connect(self.database) as db:
            return db.execute(query, values).fetchall()

    def restart(self, service, **env):
        self.airflow.services[service].stop()
        usual, self.airflow.env = self.airflow.env, self.airflow.env | env
        self.airflow.start(service)
        self.airflow.env = usual

    @contextlib.contextmanager
    def working(self, *names, release=None, **env):
        """Workers with a copy each of airflow.cfg, shotrelay.toml and the site's DAGs."""
        try:
            for name in names:
                self.workers[name] = self._start(name, release, env)
            for worker in self.workers.values():
                log = worker.service.log
                worker.service.wait_until(lambda log=log: " ready." in log.read_text(), 600)
            yield
        finally:
            stop_all([worker.service for worker in self.workers.values()], grace_seconds=30)
            self.workers.clear()

    def _start(self, name, release, env):
        home = self.machines / name
        shutil.copytree(self.airflow.home / "dags", home / "dags", dirs_exist_ok=True)
        for file in ("airflow.cfg", "shotrelay.toml"):
            shutil.copy(self.airflow.home / file, home)
        hidden = {
            self.world.root.parent,
            Path.home(),
            tempfile.gettempdir(),
            "/var/tmp",
            "/dev/shm",
        }
        code = {CHECKOUT, sys.prefix, sys.base_prefix, programs.agent().parent, release or CHECKOUT}
        # The interpreter may be a link that leads through other directories.
        code.add(Path(sys._base_executable).parents[1])
        argv = ["unshare", "--mount", "--uts", "--pid", "--mount-proc", "--kill-child"]
        argv += [sys.executable, Path(__file__).with_name("machine.py"), name, home]
        argv += [":".join(map(str, paths)) for paths in (hidden, code)]
        # Airflow's log server can't be told to listen on loopback only.
        argv += [sys.executable, "-m", "airflow", "celery", "worker", "--skip-serve-logs"]
        argv += ["--concurrency", "3", "--without-mingle", "--without-gossip"]
        env = os.environ | _offline() | env | {"AIRFLOW_HOME": str(home), "HOME": str(home)}
        env["C_FORCE_ROOT"] = "1"
        if release:
            env["PYTHONPATH"] = f"{release}:{env.get('PYTHONPATH', '')}".rstrip(":")
        (log := self.machines / f"{name}.log").unlink(missing_ok=True)
        return Worker(home, Service(f"the worker {name}", list(map(str, argv)), log, env))


def _offline():
    return {"no_proxy": LOOPBACK, "DO_NOT_TRACK": "1", "PYTHONDONTWRITEBYTECODE": ""}


@contextlib.contextmanager
def database_server(root):
    """PostgreSQL on loopback. Yields its URL, without a database."""
    with postgres.Postgres(root) as server:
        for name in ("airflow", "catalog"):
            server.create_database(name)
    port = free_port()
    argv = [*postgres._without_root(), str(programs.postgres("postgres")), "-F", "-k", ""]
    argv += ["-D", str(root / "postgres/data"), "-h", LOOPBACK, "-p", str(port)]
    with Service("PostgreSQL", argv, root / "postgres.log") as service:
        service.wait_until(lambda: "ready to accept" in service.log.read_text())
        yield f"postgresql://shotrelay@{LOOPBACK}:{port}"


@contextlib.contextmanager
def broker(root):
    port = free_port()
    argv = [need_program("redis-server"), "--bind", LOOPBACK, "--port", str(port)]
    with Service("Redis", [*argv, "--save", "", "--dir", str(root)], root / "redis.log") as service:
        service.wait_until(lambda: listens(port))
        yield f"redis://{LOOPBACK}:{port}/0"


@contextlib.contextmanager
def services(home, database, broker_url, env):
    """All but the workers. Nothing in their environment names shotrelay."""
    port, password = free_port(), secrets.token_urlsafe()
    url = f"http://{LOOPBACK}:{port}"
    (home / "passwords.json").write_text(json.dumps({embedded.USER: password}))
    settings = documented()
    settings.read_dict(
        {
            "core": {
                "load_examples": "False",
                "fernet_key": "",
                "hostname_callable": "socket.gethostname",
                "execution_api_server_url": f"{url}/execution/",
                "simple_auth_manager_users": f"{embedded.USER}:admin",
                "simple_auth_manager_passwords_file": home / "passwords.json",
                # The site's habits, which shotrelay's DAGs must not inherit.
                "max_consecutive_failed_dag_runs_per_dag": 1,
                "default_task_execution_timeout": 5,
            },
            "scheduler": {"catchup_by_default": "True", "task_instance_heartbeat_timeout": 40},
            "dag_processor": {"parsing_processes": 1, "min_file_process_interval": 600},
            "database": {"sql_alchemy_conn": database.replace("://", "+psycopg://")},
            "api": {"host": LOOPBACK, "port": port, "base_url": url, "secret_key": password},
            "api_auth": {"jwt_secret": secrets.token_urlsafe(64), "jwt_leeway": 0},
            "celery": {"broker_url": broker_url, "sync_parallelism": 1},
            # Redis is usually searched for overdue messages only every 100 s.
            "celery_broker_transport_options": {
                "visibility_timeout": 3,
                "unacked_restore_interval": 1,
                "unacked_restore_throttle": 1,
            },
        }
    )
    with (home / "airflow.cfg").open("w") as file:
        settings.write(file)
    env = os.environ | _offline() | env | {"AIRFLOW_HOME": str(home)}
    migrate = [sys.executable, "-m", "airflow", "db", "migrate"]
    subprocess.run(migrate, env=env, check=True)
    airflow = Plain(url, password, home, env, {}, None)
    try:
        for name in ("api-server", "dag-processor", "scheduler", "triggerer"):
            airflow.start(name)
        eventually(lambda: airflow.knows({"lhd_sync", "shotrelay_audit"}), 900, every=1)
        yield airflow
    finally:
        stop_all(list(airflow.services.values()))
