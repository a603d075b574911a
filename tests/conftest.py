import json
import os
import shutil
import tempfile
import uuid
from types import SimpleNamespace

import pytest
from hypothesis import settings

from shotrelay import programs
from shotrelay.cancel import Cancel
from shotrelay.embedded import s3 as local_s3
from tests.support import file_systems
from tests.support import minio as real_s3
from tests.support import sshd as ssh_server
from tests.support.postgres import SharedPostgres
from tests.support.speed import quick_commands
from tests.support.world import World

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

# Whatever the developer's shell holds, no test may reach AWS or a real catalog.
for name in list(os.environ):
    if name.startswith(("AWS_", "AIRFLOW")) or name in ("SHOTRELAY_CONFIG", "SHOTRELAY_CATALOG"):
        del os.environ[name]
os.environ.pop("SSH_AUTH_SOCK", None)
os.environ |= {
    "AWS_EC2_METADATA_DISABLED": "true",
    "AWS_CONFIG_FILE": os.devnull,
    "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
}


# They follow those that share an Airflow. If one began last, the other workers would be idle.
_LONG = ("model/test_model", "chaos", "system/test_install")


def pytest_addoption(parser):
    parser.addoption("--docker", action="store_true", help="also run the compose file in Docker")
    parser.addoption(
        "--file-system", choices=file_systems.KINDS, help="put the tests' files on one of these"
    )


def pytest_ignore_collect(collection_path, config):
    return (
        collection_path.name == "test_in_docker.py" and not config.getoption("--docker")
    ) or None


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """A file's tests share a worker, and so do all that need one Airflow. The longest go first."""

    def airflow_of(test):
        return next((name for name in ("deployment", "cluster") if name in test.fixturenames), "")

    def turn(test):
        long = (n for n, part in enumerate(_LONG) if test.nodeid.startswith(f"tests/{part}"))
        return next(long, len(_LONG))

    items.sort(key=turn)
    items.sort(key=airflow_of, reverse=True)
    for test in items:
        test.add_marker(pytest.mark.xdist_group(airflow_of(test) or test.module.__name__))


@pytest.fixture(scope="session", autouse=True)
def shared_start_up():
    with quick_commands():
        yield


@pytest.fixture(scope="session")
def other_file_system(request, tmp_path_factory):
    if kind := request.config.getoption("--file-system"):
        with file_systems.KINDS[kind](tmp_path_factory.mktemp(kind)) as mounted:
            yield mounted
    else:
        yield None


@pytest.fixture
def tmp_path(tmp_path, other_file_system):
    """pytest's folders are private, and so would all the copies of a source in them be."""
    if other_file_system:
        (tmp_path := other_file_system / tmp_path.name).mkdir()
    for folder in (tmp_path, *tmp_path.parents):
        if folder.is_relative_to(tempfile.gettempdir()) and not folder.stat().st_mode & 0o001:
            folder.chmod(0o755)
    return tmp_path


@pytest.fixture(scope="session")
def agent_binary(other_file_system):
    return programs.agent()


@pytest.fixture(scope="session")
def s3_server(tmp_path_factory):
    with local_s3.serve(tmp_path_factory.mktemp("s3") / "log") as server:
        yield server


@pytest.fixture
def s3(s3_server):
    """An empty bucket on moto that anyone may read."""
    bucket = f"test-{uuid.uuid4().hex[:12]}"
    s3_server.make_public_bucket(bucket)
    return SimpleNamespace(endpoint=s3_server.endpoint, client=s3_server.client, bucket=bucket)


@pytest.fixture(scope="session")
def minio_server(tmp_path_factory):
    with real_s3.serve(tmp_path_factory.mktemp("minio")) as server:
        yield server


@pytest.fixture
def minio(minio_server):
    """The same on MinIO. To write, it takes `KEY` and `SECRET` of tests/support/minio.py."""
    bucket, client = f"test-{uuid.uuid4().hex[:12]}", minio_server.client
    client.create_bucket(Bucket=bucket)
    anyone_reads = {
        "Effect": "Allow",
        "Principal": "*",
        "Action": ["s3:GetObject", "s3:ListBucket"],
        "Resource": [f"arn:aws:s3:::{bucket}", f"arn:aws:s3:::{bucket}/*"],
    }
    policy = {"Version": "2012-10-17", "Statement": [anyone_reads]}
    client.put_bucket_policy(Bucket=bucket, Policy=json.dumps(policy))
    return SimpleNamespace(endpoint=minio_server.endpoint, client=client, bucket=bucket)


@pytest.fixture(scope="session")
def postgres(tmp_path_factory):
    with SharedPostgres(tmp_path_factory.mktemp("postgres")) as server:
        yield server


@pytest.fixture
def catalog_url(postgres, request):
    empty = request.node.get_closest_marker("empty_catalog")
    with postgres.dropping(postgres.empty_database() if empty else postgres.new_catalog()) as url:
        yield url


@pytest.fixture
def world(tmp_path, catalog_url):
    yield World(tmp_path, catalog_url)
    # Some tests fill it with gigabytes, and an engine ends when its spool goes.
    shutil.rmtree(tmp_path, ignore_errors=True)


@pytest.fixture(scope="session")
def sshd(tmp_path_factory):
    with ssh_server.serve(tmp_path_factory.mktemp("sshd")) as server:
        yield server


@pytest.fixture
def no_waits(monkeypatch):
    """Retries follow each other at once."""
    sleep = Cancel.sleep
    monkeypatch.setattr(Cancel, "sleep", lambda self, seconds: sleep(self, min(seconds, 0.02)))
