"""One Airflow serves every test here, since it takes a minute to start.

Each module adds sources and sites of its own in `configure(world, s3)`. All share the origin tokyo,
and rec, which only Airflow's connection can log in to.
"""

import json
import shutil
import uuid
from types import SimpleNamespace

import pytest

from shotrelay.embedded import airflow as embedded
from shotrelay.embedded.process import free_port
from tests.support.deployment import Deployment
from tests.support.world import World
from tests.system.airflow.browser import chromium


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture(scope="package")
def deployment(request, tmp_path_factory, s3_server, sshd):
    world = World(tmp_path_factory.mktemp("airflow"))
    s3 = SimpleNamespace(endpoint=s3_server.endpoint, client=s3_server.client)
    s3.bucket = f"private-{uuid.uuid4().hex[:8]}"
    s3.client.create_bucket(Bucket=s3.bucket)
    world.site("tokyo", store=False)
    world.site("rec", ssh_conn_id="rec", tools_dir=str(sshd.home / "tools"))
    world.link("tokyo", "rec")
    users = (test for test in request.session.items if "deployment" in test.fixturenames)
    for module in dict.fromkeys(test.module for test in users):
        module.configure(world, s3)
    connections = {
        "AIRFLOW_CONN_S3": {
            "conn_type": "aws",
            "login": "someone",
            "password": "hunter2-secret",
            "extra": {"endpoint_url": s3.endpoint, "region_name": "us-east-1"},
        },
        "AIRFLOW_CONN_REC": {
            "conn_type": "ssh",
            "host": "127.0.0.1",
            "port": sshd.port,
            "login": sshd.user,
            "extra": {"private_key": sshd.key.read_text(), "host_key": sshd.host_key},
        },
    }
    with pytest.MonkeyPatch.context() as patch:
        for name, connection in connections.items():
            patch.setenv(name, json.dumps(connection))
        with embedded.run(world.save(), free_port()) as airflow:
            yield Deployment(world, airflow, s3)
    shutil.rmtree(world.root)
