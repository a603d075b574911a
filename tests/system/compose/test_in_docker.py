"""The real images and the real compose file, in Docker. Each test goes on from the one before."""

import hashlib
import json
import time

import httpx
import pytest

from shotrelay.embedded import synthetic
from tests.support import release
from tests.support.world import eventually
from tests.system.airflow.browser import chromium
from tests.system.compose import stand_ins
from tests.system.compose.engine import Docker
from tests.system.compose.project import Project, copy_checkout

pytestmark = [pytest.mark.slow, pytest.mark.timeout(3600)]

ARCHIVE = {
    key.replace("\r", "?"): hashlib.sha256(content).hexdigest()
    for key, content in synthetic.archive()
}
# At the demo's 100 Mbps, a file takes 24 s.
LARGE = 300 * 10**6
LARGE_SOURCE = """
[sources.large]
url = "/data/large"
origin = "tokyo"
replicate_to = ["nii"]
schedule = "manual"
"""


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    docker, path = Docker(tmp_path_factory.mktemp("docker")), tmp_path_factory.mktemp("checkout")
    copy_checkout(path)
    with stand_ins.made(docker) as images:
        project = Project(docker, path, images)
        project.configure("demo")
        with (path / "deployment/demo/config/shotrelay.toml").open("a") as config:
            config.write(LARGE_SOURCE)
        try:
            project.up("--build")
            project.shell("tokyo", "mkdir /data/large; echo first > /data/large/first")
            yield project
        finally:
            project.remove()


def assert_verified(project, source, hashes):
    assert project.hashes("nii", f"/data/store/{source}") == hashes
    coverage = json.loads(project.shotrelay("status", source, "--json").stdout)["coverage"]
    assert sum(row["verified_files"] for row in coverage if row["site"] == "nii") == len(hashes)


def start_large_transfer(project, name):
    """Returns when rec has a quarter of a new file."""

    def received():
        return int(project.shell("rec", "cat /sys/class/net/eth*/statistics/rx_bytes"))

    project.shell("tokyo", f"head -c {LARGE} /dev/urandom > /data/large/{name}")
    before = received()
    project.trigger("large_sync")
    eventually(lambda: received() - before > LARGE / 4, seconds=300, every=0.5)
    assert received() - before < LARGE * 0.9


def assert_large_arrives(project):
    project.finish("large_sync")
    assert_verified(project, "large", project.hashes("tokyo", "/data/large"))


def test_the_first_sync_is_verified_at_the_last_site(project):
    tasks = project.finish("lhd_sync")

    assert_verified(project, "lhd", ARCHIVE)
    log = project.api(
        f"/dags/lhd_sync/dagRuns/{tasks[0]['dag_run_id']}/taskInstances/report/logs/1"
    )
    assert f"{len(ARCHIVE)} files" in json.dumps(log)
    pools = {pool["name"]: pool["slots"] for pool in project.api("/pools")["pools"]}
    assert pools == {"default_pool": 16, "shotrelay_live": 16}


def test_doctor_takes_a_file_to_the_last_site(project):
    checks = json.loads(project.shotrelay("doctor", "--json").stdout)["checks"]

    assert {check["status"] for check in checks} == {"ok"}
    assert "sample of lhd at nii" in {check["subject"] for check in checks}


def test_the_ui_and_the_databases_let_in_only_their_own(project):
    with pytest.raises(httpx.HTTPStatusError, match="401"), project.client("admin"):
        pass
    with project.client() as client:
        assert 'site="nii"' in client.get("/shotrelay/metrics").raise_for_status().text
    script = (
        "import os, psycopg; psycopg.connect(os.environ['SHOTRELAY_CATALOG'], dbname='airflow')"
    )

    refused = project("run", "--rm", "-T", "cli", "python", "-c", script, check=False)

    assert 'permission denied for database "airflow"' in refused.stderr


def test_a_person_logs_in_and_sees_the_page(project):
    with chromium() as browser:
        page = browser.new_page()
        page.goto(f"http://127.0.0.1:{project.port}/")
        page.fill("input[name=username]", "admin")
        page.fill("input[name=password]", project.checkout.secrets()["SHOTRELAY_ADMIN_PASSWORD"])
        page.click("button[type=submit]")
        page.get_by_role("link", name="Replication").first.click(timeout=120_000)

        page.frame_locator("iframe").get_by_text("nii").first.wait_for(timeout=120_000)


@pytest.mark.parametrize(
    ("service", "variable", "line"),
    [
        ("worker", "NOTHING=", "run 'docker/configure celery'"),
        ("first-sync", "SHOTRELAY_CONFIG=/dev/null", "run 'docker/configure demo'"),
        ("init", "PGPASSWORD=another", "restore the .env"),
        ("init", "CATALOG_PASSWORD=a/b", "only letters and digits"),
        ("init", "SHOTRELAY_CONFIG=/etc/shotrelay/bare.toml", "set backup.directory"),
    ],
)
def test_a_service_that_cannot_work_says_why(project, service, variable, line):
    config = project.path / "deployment/demo/config/shotrelay.toml"
    config.with_stem("bare").write_text(config.read_text().replace('directory = "/backups"', ""))

    result = project("run", "--rm", "-T", "--no-deps", "-e", variable, service, check=False)

    assert result.returncode and line in result.stderr and "Traceback" not in result.stderr


def test_a_site_that_is_stopped_in_mid_transfer_catches_up(project):
    start_large_transfer(project, "stopped")

    project("kill", "rec")
    time.sleep(15)
    project("start", "rec")

    assert_large_arrives(project)


def test_a_site_that_is_cut_off_in_mid_transfer_catches_up(project):
    network, rec = f"{project.name}_default", project("ps", "-q", "rec").stdout.strip()
    start_large_transfer(project, "cut-off")

    project.docker("network", "disconnect", network, rec)
    # Longer than SSH and the engine wait for a silent peer.
    time.sleep(70)
    assert "cut-off" not in project.hashes("nii", "/data/store/large")
    project.docker("network", "connect", "--alias=rec", network, rec)

    assert_large_arrives(project)


def test_a_restart_loses_nothing_and_celery_takes_over(project):
    project.finish("large_deliver")
    facts = [
        ("SELECT id FROM shotrelay.volume ORDER BY 1",),
        ("SELECT count(*) FROM dag_run WHERE dag_id LIKE 'large%'", "airflow"),
    ]
    before = [project.sql(*query) for query in facts]
    project.shell("nii", "rm /data/store/lhd/index.html")
    assert project.shotrelay("audit", "nii", check=False).returncode == 1

    project("down")
    project.configure("demo", "celery")
    project("up", "-d", "--no-build", "postgres", "--wait")
    assert [project.sql(*query) for query in facts] == before
    project.up()

    worker = project.shell("worker", "uname -n").strip()
    assert worker in {task["hostname"] for task in project.finish("lhd_sync")}
    assert_verified(project, "lhd", ARCHIVE)
    assert_verified(project, "large", project.hashes("tokyo", "/data/large"))
    project.trigger("shotrelay_backup")
    project.finish("shotrelay_backup")
    assert "catalog-" in project.shell("worker", "ls /backups")


def test_an_upgrade_in_mid_transfer_migrates_and_goes_on(project):
    release.advance(project.path / "src")
    project("build")
    start_large_transfer(project, "upgraded")

    project.up("--build")

    assert project.sql("SELECT * FROM shotrelay.alembic_version") == [release.VERSION]
    assert "before-upgrade" in project.shell("worker", "ls /backups")
    assert_large_arrives(project)


def test_no_service_is_root_or_shows_a_secret(project):
    running = [one for one in project.containers() if one["State"]["Running"]]
    tops = [project.docker("top", one["Id"], "-o", "pid,uid,args").stdout for one in running]
    text = "".join(
        [
            *tops,
            project("logs").stdout,
            project.shell("worker", "find /logs -type f -exec cat {} +"),
        ]
    )
    history = project.docker("history", "--no-trunc", f"{project.name}-airflow").stdout

    assert "0" not in {line.split()[1] for top in tops for line in top.splitlines()[1:]}
    secrets = project.checkout.secrets()
    assert [name for name in secrets if secrets[name] in text + history] == []
    assert "Couldn't remove" not in project("logs", "housekeeping").stdout
    assert {one["RestartCount"] for one in running} == {0}


def test_the_builder_gets_nothing_that_configure_writes(project, tmp_path):
    (tmp_path / "Dockerfile").write_text("FROM scratch\nCOPY . /\n")

    project.docker("build", "-f", tmp_path / "Dockerfile", "-o", tmp_path / "seen", project.path)

    seen = {path.name for path in (tmp_path / "seen").iterdir()}
    assert "src" in seen and not seen & {".env", "deployment"}


def test_a_stopped_service_is_unhealthy(project):
    project("stop", "scheduler")
    check = ("exec", "-T", "api-server", "python", "/opt/docker/health.py")

    eventually(lambda: project(*check, "scheduler", check=False).returncode, every=3)

    assert project(*check, "triggerer").returncode == 0
