import os
import shutil
import tempfile
import uuid
from contextlib import ExitStack, contextmanager
from pathlib import Path
from types import SimpleNamespace

import pytest

from tests.model.model import Model
from tests.model.sessions import pooled_sessions
from tests.support.minio import KEY, SECRET
from tests.support.needs import need_program


def pytest_addoption(parser):
    group = parser.getgroup("model")
    group.addoption("--moves", type=int, help="how many in all, over every kind of world")
    group.addoption("--model-seed", type=int, default=1, help="for the moves and the contents")
    group.addoption("--world", help="only this one, like directory,lhd,files,s3-volumes")
    group.addoption("--play", help="these moves, as a failure prints them")
    group.addoption("--keep-going", action="store_true", help="play on after a fault")


@pytest.fixture
def new_model(postgres, minio, monkeypatch, no_waits):
    need_program("b3sum")
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", KEY)
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", SECRET)
    monkeypatch.setenv("AWS_ENDPOINT_URL", minio.endpoint)
    policy = minio.client.get_bucket_policy(Bucket=minio.bucket)["Policy"]

    def new_bucket():
        name = f"model-{uuid.uuid4().hex[:12]}"
        minio.client.create_bucket(Bucket=name)
        minio.client.put_bucket_policy(Bucket=name, Policy=policy.replace(minio.bucket, name))
        return SimpleNamespace(endpoint=minio.endpoint, client=minio.client, bucket=name)

    @contextmanager
    def new(shape):
        with ExitStack() as stack:
            stack.enter_context(pooled_sessions())
            stack.callback(os.umask, os.umask(0o022))
            # A leak could hide behind a closed folder above the stores.
            root = Path(tempfile.mkdtemp(prefix="shotrelay-model-"))
            stack.callback(shutil.rmtree, root, ignore_errors=True)
            root.chmod(0o755)
            yield Model(shape, root, postgres, new_bucket, stack)

    return new
