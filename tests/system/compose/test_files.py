"""docker/configure, and what `docker-compose config` makes of its work."""

import json
import re
import stat
import subprocess

import pytest
from cryptography.fernet import Fernet

from shotrelay import programs
from shotrelay.config import load
from tests import CHECKOUT
from tests.support.needs import need_program, need_root
from tests.system.compose.checkout import USER, fresh

pytestmark = pytest.mark.slow

BASE = {"postgres", "init", "api-server", "dag-processor", "scheduler", "triggerer", "housekeeping"}
CELERY = {"redis", "worker"}
DEMO = {"s3", "tokyo", "rec", "nii", "first-sync"}


@pytest.fixture
def every(checkout):
    checkout.configure()
    services = checkout.services("--profile", "*")
    assert set(services) == BASE | CELERY | DEMO | {"cli"}
    return services


def test_nothing_starts_before_configure(checkout):
    result = checkout.compose("config")

    assert result.returncode and "run docker/configure" in result.stderr


def test_no_secret_has_a_default(checkout):
    checkout.configure()

    assert len(checkout.secrets()) == 8
    for name in checkout.secrets():
        result = checkout.compose("config", **{name: ""})
        assert result.returncode and f"{name} is missing a value" in result.stderr


def test_secrets_are_private_and_never_the_same(checkout):
    said = checkout.configure("demo")
    with fresh() as other:
        other.configure()
        values = [*checkout.secrets().values(), *other.secrets().values()]

    assert len(set(values)) == 16 and min(map(len, values)) >= 32
    assert not any(value in said.stdout + said.stderr for value in values)
    Fernet(checkout.secrets()["SHOTRELAY_FERNET_KEY"])
    made = [checkout.path / ".env", *checkout.path.glob("deployment/**/*")]
    assert [path for path in made if path.stat().st_mode & 0o077] == []


def test_git_ignores_what_configure_writes(checkout, tmp_path):
    checkout.configure("demo")
    (checkout.path / ".gitignore").write_bytes((CHECKOUT / ".gitignore").read_bytes())
    subprocess.run(["git", "init", "--quiet", tmp_path / "git"], check=True)
    git = ["git", f"--git-dir={tmp_path}/git/.git", f"--work-tree={checkout.path}"]

    seen = subprocess.check_output([*git, "status", "--short"], text=True).split()[1::2]

    assert seen == [".gitignore", "docker-compose.yml", "docker/", "src/"]


def test_configuring_again_keeps_secrets_keys_and_edits(checkout):
    checkout.configure()
    with (checkout.path / ".env").open("a") as file:
        file.write("SHOTRELAY_PORT=9090")
    (checkout.path / "deployment/config/shotrelay.toml").write_text("# mine")
    (checkout.path / "deployment/ssh/known_hosts").write_text("# mine")
    variables = checkout.variables()
    files = {p: p.read_bytes() for p in checkout.path.glob("deployment/**/*") if p.is_file()}

    for words in (["demo", "celery"], []):
        assert checkout.configure(*words).returncode == 0

    assert checkout.variables() == variables
    assert {path: path.read_bytes() for path in files} == files
    assert stat.S_IMODE((checkout.path / ".env").stat().st_mode) == 0o600


def test_an_unknown_profile_changes_nothing(checkout):
    result = checkout.configure("demo", "cellery")

    assert result.returncode == 2 and "there is no profile cellery" in result.stderr
    names = {path.name for path in checkout.path.iterdir()}
    assert names == {"docker", "docker-compose.yml", "src"}


def test_every_service_of_airflow_gets_the_tuning(every):
    for name in (BASE | {"worker"}) - {"postgres"}:
        settings = every[name]["environment"]
        assert settings["AIRFLOW__CORE__PARALLELISM"] == "32"
        assert settings["AIRFLOW__LOGGING__NAMESPACE_LEVELS"] == "http.access=WARNING"


@pytest.mark.parametrize(
    ("env", "user"), [({}, (50000, 50000)), ({"SUDO_UID": "1234", "SUDO_GID": "99"}, (1234, 99))]
)
def test_root_hands_the_files_to_the_containers_user(checkout, env, user):
    need_root("to be root")

    assert checkout.configure("demo", user=(0, 0), **env).returncode == 0

    assert checkout.services()["scheduler"]["user"] == "{}:{}".format(*user)
    assert {(p.stat().st_uid, p.stat().st_gid) for p in checkout.path.glob("deployment/**/*")} == {
        user
    }


@pytest.mark.parametrize(
    ("words", "names", "executor"),
    [
        ([], BASE, "LocalExecutor"),
        (["celery"], BASE | CELERY, "CeleryExecutor"),
        (["demo"], BASE | DEMO, "LocalExecutor"),
        (["demo", "celery"], BASE | CELERY | DEMO, "CeleryExecutor"),
    ],
)
def test_a_profile_brings_its_services_and_executor(checkout, words, names, executor):
    checkout.configure(*words)

    services = checkout.services()

    assert set(services) == names
    assert services["scheduler"]["environment"]["AIRFLOW__CORE__EXECUTOR"] == executor
    mounts = [mount for service in services.values() for mount in service.get("volumes", ())]
    for mount in mounts:
        assert mount["type"] == "volume" or (checkout.path / mount["source"]).is_dir()
    (folder,) = {mount["source"] for mount in mounts if mount["target"] == "/etc/shotrelay"}
    config = load(f"{folder}/shotrelay.toml")
    assert config.backup.directory == "/backups"
    assert bool(config.sources["lhd"].replicate_to) == ("demo" in words)


def test_the_demo_has_volumes_of_its_own(checkout):
    def catalog_volume(*words):
        checkout.configure(*words)
        config = json.loads(checkout.compose("config", "--format", "json").stdout)
        return config["volumes"]["postgres"]["name"]

    assert catalog_volume("demo") != catalog_volume() == catalog_volume("celery")


def test_only_the_ui_is_published_and_on_loopback_unless_configured(checkout, every):
    def published(services):
        return [
            (name, port["host_ip"], port["published"])
            for name, service in services.items()
            for port in service.get("ports", ())
        ]

    assert published(every) == [("api-server", "127.0.0.1", "8080")]
    assert not any("network_mode" in service for service in every.values())
    chosen = checkout.services(SHOTRELAY_LISTEN="0.0.0.0", SHOTRELAY_PORT="9090")
    assert published(chosen) == [("api-server", "0.0.0.0", "9090")]


@pytest.mark.parametrize(
    ("url", "path"),
    [("", ""), ("https://relay.example.org/", ""), ("https://example.org:8443/a/b/", "/a/b")],
)
def test_tasks_call_the_api_server_below_the_path_of_its_address(checkout, url, path):
    need_root("to give the entrypoint a /tmp of its own")
    checkout.configure()
    env = checkout.services(SHOTRELAY_URL=url)["scheduler"]["environment"]
    env |= {"USER": "shotrelay", "HOME": "/", "PATH": "/usr/bin:/bin"}
    argv = [need_program("bwrap", "bubblewrap"), "--ro-bind", "/", "/", "--tmpfs", "/tmp"]
    argv += ["sh", "-c", (CHECKOUT / "docker/entrypoint").read_text(), "entrypoint"]
    argv += ["printenv", "AIRFLOW__CORE__EXECUTION_API_SERVER_URL"]

    result = subprocess.run(argv, env=env, capture_output=True, text=True)

    assert result.stdout == f"http://api-server:8080{path}/execution/\n", result.stderr


def test_every_service_runs_an_image_that_up_builds(checkout, every):
    checkout.configure("demo")
    built = {one["image"] for one in checkout.services().values() if "build" in one}

    ours = {name for name, one in every.items() if one.get("pull_policy") == "never"}

    assert set(every) - ours == {"postgres", "redis"}
    assert {every[name]["image"].replace("shotrelay-", "shotrelay-demo-") for name in ours} == built


def test_every_lasting_service_has_a_health_check(every):
    lasting = {name for name, service in every.items() if service["restart"] != "no"}

    assert lasting == set(every) - {"init", "first-sync", "cli"}
    assert lasting - {"housekeeping"} == {name for name in every if "healthcheck" in every[name]}


def test_no_service_has_privileges_or_may_write_keys(every):
    for name, service in every.items():
        assert service["user"] == ("{}:{}".format(*USER) if "pull_policy" in service else name)
        assert service["cap_drop"] == ["ALL"]
        for mount in service.get("volumes", ()):
            assert mount["type"] == "volume" or mount["target"] == "/data" or mount["read_only"]


def test_secrets_reach_no_command_line_and_only_who_needs_them(checkout, every):
    secrets = checkout.secrets()

    def holders(text):
        return {name for name, service in every.items() if text in json.dumps(service)}

    commands = json.dumps([(one["command"], one.get("healthcheck")) for one in every.values()])
    assert not any(secret in commands for secret in secrets.values())
    assert holders(secrets["SHOTRELAY_POSTGRES_PASSWORD"]) == {"postgres", "init"}
    assert holders(secrets["SHOTRELAY_ADMIN_PASSWORD"]) == {"api-server"}
    assert holders("/home/shotrelay/.aws") == holders("/home/shotrelay/.ssh")
    assert holders("/home/shotrelay/.ssh") == {"scheduler", "triggerer", "worker", "cli"}
    assert not any(holders(secret) & {"s3", "tokyo", "rec", "nii"} for secret in secrets.values())


def test_the_bundled_pg_dump_is_as_new_as_the_server(every):
    bundled = subprocess.check_output([programs.postgres("pg_dump"), "--version"], text=True)

    assert every["postgres"]["image"].startswith(f"postgres:{re.findall(r'[0-9]+', bundled)[0]}-")
