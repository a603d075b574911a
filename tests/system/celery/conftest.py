"""One Airflow serves every test here. Each starts the workers that it needs."""

import contextlib
import json
import shutil
import uuid
from importlib.resources import files
from types import SimpleNamespace

import pytest

from tests.support.deployment import ENDED
from tests.support.needs import need_root
from tests.support.wire import HOST, Wire
from tests.support.world import World, eventually
from tests.system.celery import cluster as parts

_ENGINES_HOST = "127.0.0.3"


@pytest.fixture(scope="package")
def cluster(request, tmp_path_factory, s3_server, sshd):
    need_root("to give each worker its own mounts")
    root = tmp_path_factory.mktemp("own")
    with contextlib.ExitStack() as stack:
        # The logs stay. An engine ends when its spool goes.
        for bulky in ("postgres", "tokyo", "rec"):
            stack.callback(shutil.rmtree, root / bulky, ignore_errors=True)
        server = stack.enter_context(parts.database_server(root))
        wire = stack.enter_context(contextlib.closing(Wire(_ENGINES_HOST)))
        s3 = SimpleNamespace(endpoint=s3_server.endpoint, client=s3_server.client)
        s3.bucket = f"own-{uuid.uuid4().hex[:8]}"
        s3_server.make_public_bucket(s3.bucket)

        world = World(root, f"{server}/catalog")
        login = {"ssh_conn_id": "dtn", "tools_dir": str(sshd.home / "tools")}
        world.site("tokyo", store=False, **login)
        world.site("rec", address=HOST, bind=_ENGINES_HOST, port=wire.port, **login)
        world.link("tokyo", "rec", rate="8Mbps")
        world.bucket(s3, "tokyo", ["rec"], schedule="manual", volume_size="8MB")
        users = (test for test in request.session.items if "cluster" in test.fixturenames)
        for module in dict.fromkeys(test.module for test in users):
            module.configure(world, s3)

        home = root / "airflow"
        (home / "dags").mkdir(parents=True)
        shutil.copy(world.save(), home)
        shutil.copy(files("shotrelay.example_dags") / "end_of_day.py", home / "dags")
        dtn = {"conn_type": "ssh", "host": "127.0.0.1", "port": sshd.port, "login": sshd.user}
        dtn["extra"] = {"private_key": sshd.key.read_text(), "host_key": sshd.host_key}
        database, redis = f"{server}/airflow", stack.enter_context(parts.broker(root))
        airflow = stack.enter_context(
            parts.services(home, database, redis, {"AIRFLOW_CONN_DTN": json.dumps(dtn)})
        )
        yield parts.Cluster(world, airflow, s3, database, wire, root / "machines")


@pytest.fixture(autouse=True)
def nothing_left_by_a_failure(request, cluster):
    """The next test's workers would take up its runs, and their bytes would pass the same wire."""
    failures = request.session.testsfailed
    yield
    if request.session.testsfailed > failures:
        unfinished = "SELECT 1 FROM dag_run WHERE state <> ALL(%s)"
        with cluster.working("sweeper"):
            eventually(lambda: not cluster.sql(unfinished, list(ENDED)), 300, every=1)
