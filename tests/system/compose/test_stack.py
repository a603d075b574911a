"""The demo profile's services, run as stack.py says. The tests go on with the same services."""

import contextlib
import json
import shutil
import sys
from pathlib import Path

import httpx
import psutil
import psycopg
import pytest

from shotrelay import programs
from shotrelay.embedded import synthetic
from tests.support.building import reuse_bytecode
from tests.support.needs import need_library, need_program, need_root
from tests.support.world import eventually
from tests.system.compose import image
from tests.system.compose.checkout import USER, fresh
from tests.system.compose.image import Image
from tests.system.compose.network import Network
from tests.system.compose.stack import Stack

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1800)]
EXECUTOR = "AIRFLOW__CORE__EXECUTOR"


@pytest.fixture(scope="module")
def checkout():
    with fresh() as made:
        assert made.configure("demo").returncode == 0
        yield made


@pytest.fixture(scope="module")
def images(tmp_path_factory):
    need_root("to make namespaces. The services run without it")
    need_program("docker-compose")
    need_program("bwrap", "bubblewrap")
    need_program("ip", "iproute2")
    need_program("sshd", "openssh-server")
    need_program("redis-server")
    need_library("libnss_wrapper.so", "libnss-wrapper")
    home = tmp_path_factory.mktemp("images")
    context = image.make_context(home / "context")
    venv = image.install(context, home)
    bundled = programs.postgres("postgres").parent
    postgres = Image(
        env={"PATH": f"{bundled}:/usr/bin:/bin", "PGDATA": "/var/lib/postgresql/18/docker"},
        files={sys.prefix: sys.prefix, "/opt/entrypoint": Path(__file__).with_name("postgres.sh")},
        folders={"/var/lib/postgresql": 0o1777},
        entrypoint=["/opt/entrypoint"],
    )
    ours = {name: image.stage(name, context, venv, home) for name in ("airflow", "site")}
    yield ours | {"postgres": postgres, "redis": Image(folders={"/data": 0o1777}, workdir="/data")}
    shutil.rmtree(home)


@pytest.fixture(scope="module")
def stack(images, checkout, tmp_path_factory):
    home = tmp_path_factory.mktemp("stack")
    venv, bytecode = images["airflow"].files["/opt/shotrelay"], home / "bytecode"
    # The containers have the environment under both names.
    (bytecode / "opt").mkdir(parents=True)
    (bytecode / "opt/shotrelay").symlink_to(f"..{venv}")
    reuse_bytecode(venv, bytecode)
    with Network() as network, contextlib.closing(Stack(home, network, images)) as stack:
        stack.define(checkout.services("--profile", "*"))
        stack.up(checkout.services())
        yield stack
    for large in ("volumes", "bytecode"):
        shutil.rmtree(home / large)


@pytest.fixture
def ui(stack, checkout):
    url = f"http://{stack.network.addresses['api-server']}:8080"
    with stack.network.entered(), httpx.Client(base_url=url, trust_env=False, timeout=60) as client:
        login = {"username": "admin", "password": checkout.secrets()["SHOTRELAY_ADMIN_PASSWORD"]}
        token = client.post("/auth/token", json=login).raise_for_status().json()["access_token"]
        client.headers.update({"Authorization": f"Bearer {token}", "Connection": "close"})
        yield client


def api(ui, path):
    return ui.get(f"/api/v2{path}").raise_for_status().json()


def finish(ui, dag):
    """The tasks of all runs so far, once these have ended well."""

    def states():
        found = {run["state"] for run in api(ui, f"/dags/{dag}/dagRuns")["dag_runs"]}
        return found <= {"success", "failed"} and found

    assert eventually(states, seconds=900, every=2) == {"success"}
    return api(ui, f"/dags/{dag}/dagRuns/~/taskInstances")["task_instances"]


def trigger(ui, dag):
    ui.post(f"/api/v2/dags/{dag}/dagRuns", json={"logical_date": None}).raise_for_status()


def copies(stack, site):
    root = stack.volume(site) / "store/lhd"
    return {str(p.relative_to(root)): p.read_bytes() for p in root.rglob("*") if p.is_file()}


def test_the_first_sync_is_verified_at_the_far_site(stack, ui):
    tasks = finish(ui, "lhd_sync")

    archive = dict(synthetic.archive())
    assert copies(stack, "nii") == archive
    status = stack.run("cli", "shotrelay", "status", "--json")
    assert status.returncode == 0, status.stderr
    coverage = json.loads(status.stdout)["coverage"]
    assert sum(row["verified_files"] for row in coverage if row["site"] == "nii") == len(archive)
    assert {task["hostname"] for task in tasks if task["task_id"] == "scan"} == {"scheduler"}
    log = api(ui, f"/dags/lhd_sync/dagRuns/{tasks[0]['dag_run_id']}/taskInstances/report/logs/1")
    assert f"{len(archive)} files" in json.dumps(log)
    assert 'site="nii"' in ui.get("/shotrelay/metrics").raise_for_status().text


def test_both_pools_fit_into_the_executor(stack, ui):
    pools = {pool["name"]: pool["slots"] for pool in api(ui, "/pools")["pools"]}

    assert set(pools) == {"default_pool", "shotrelay_live"}
    slots = stack.services["scheduler"]["environment"]["AIRFLOW__CORE__PARALLELISM"]
    assert sum(pools.values()) == int(slots)


def test_the_ui_and_the_databases_let_in_only_their_own(stack, checkout, ui):
    guess = ui.post("/auth/token", json={"username": "admin", "password": "admin"})
    assert guess.status_code == 401

    with pytest.raises(psycopg.OperationalError, match='permission denied for database "airflow"'):
        psycopg.connect(
            host=stack.network.addresses["postgres"],
            dbname="airflow",
            user="shotrelay",
            password=checkout.secrets()["SHOTRELAY_CATALOG_PASSWORD"],
        )


def test_a_site_with_another_host_key_is_refused(stack, checkout):
    hosts = checkout.path / "deployment/demo/config/other_hosts"
    known = (checkout.path / "deployment/demo/ssh/known_hosts").read_text()
    hosts.write_text(known.replace("[nii]", "[old]").replace("[rec]", "[nii]"))
    other = hosts.with_name("other.toml")
    config = other.with_name("shotrelay.toml").read_text()
    other.write_text(config.replace("[sites.nii]", '[sites.nii]\nknown_hosts = "other_hosts"'))

    result = stack.run(
        "cli", "shotrelay", "--config=/etc/shotrelay/other.toml", "probe", "rec", "nii"
    )

    assert result.returncode == 1 and "differs from the one in" in " ".join(result.stderr.split())


def test_openssh_has_a_name_for_the_hosts_uid(stack):
    result = stack.run("cli", "ssh", "-p", "2222", "rec", "id -u")

    assert (result.returncode, result.stdout) == (0, f"{USER[0]}\n"), result.stderr


@pytest.mark.parametrize(
    ("service", "env", "line"),
    [
        ("worker", {}, "run 'docker/configure celery'"),
        ("first-sync", {"SHOTRELAY_CONFIG": "/dev/null"}, "run 'docker/configure demo'"),
        ("init", {"PGPASSWORD": "another"}, "restore the .env"),
        ("init", {"CATALOG_PASSWORD": "a/b"}, "only letters and digits"),
        ("init", {"SHOTRELAY_CONFIG": "/etc/shotrelay/bare.toml"}, "set backup.directory"),
        (
            "init",
            {"SHOTRELAY_CONFIG": "/etc/shotrelay/local.toml", EXECUTOR: "CeleryExecutor"},
            "set its ssh",
        ),
    ],
)
def test_a_service_that_cannot_work_says_why_in_a_line(stack, checkout, service, env, line):
    folder = checkout.path / "deployment/demo/config"
    config = (folder / "shotrelay.toml").read_text()
    (folder / "bare.toml").write_text(config.replace('directory = "/backups"', ""))
    shutil.copy(checkout.path / "docker/shotrelay.toml", folder / "local.toml")

    result = stack.run(service, **env)

    assert result.returncode and line in result.stderr and result.stderr.count("\n") == 1


def test_the_celery_profile_moves_the_work_to_a_worker(stack, checkout, ui):
    finish(ui, "lhd_sync")
    finish(ui, "lhd_deliver")
    assert not stack.is_healthy("redis") and not stack.is_healthy("worker")
    lost = stack.volume("nii") / "store/lhd/index.html"
    lost.unlink()
    assert stack.run("cli", "shotrelay", "audit", "nii").returncode == 1

    checkout.configure("demo", "celery")
    stack.up(checkout.services())
    trigger(ui, "shotrelay_backup")

    scans = [task for task in finish(ui, "lhd_sync") if task["task_id"] == "scan"]
    assert {task["hostname"] for task in scans} == {"scheduler", "worker"}
    assert lost.read_bytes() == dict(synthetic.archive())["index.html"]
    assert "worker" in {task["hostname"] for task in finish(ui, "shotrelay_backup")}
    assert list(stack.volume("backups").glob("catalog-*.dump"))


def test_no_service_is_root_or_shows_a_secret(stack, checkout):
    shown, users = [], set()
    for process in stack.processes():
        with contextlib.suppress(psutil.NoSuchProcess):
            shown += process.cmdline()
            users |= set() if process.name() == "bwrap" else {process.uids().effective}
    logs = [*stack.home.glob("*.log"), *stack.volume("logs").rglob("*.log")]
    text = "\n".join([*shown, *(log.read_text(errors="replace") for log in logs)])

    assert USER[0] in users and 0 not in users
    assert [name for name, secret in checkout.secrets().items() if secret in text] == []


def test_a_stopped_service_is_unhealthy(stack):
    for name in ("nii", "s3", "triggerer", "dag-processor", "scheduler", "api-server", "postgres"):
        assert stack.is_healthy(name)
        stack.stop(name)
        eventually(lambda name=name: not stack.is_healthy(name), every=2)
