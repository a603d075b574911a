"""A real S3 server. Unlike moto, MinIO checks signatures, checksums and conditions."""

import os
import shutil
from contextlib import contextmanager
from pathlib import Path
from urllib.error import URLError
from urllib.request import ProxyHandler, build_opener

import boto3

from shotrelay.embedded.process import LOOPBACK, Service, free_port
from shotrelay.embedded.s3 import LocalS3
from tests.support.needs import need_program

# moto takes any credentials, so tests can give these to both servers.
KEY, SECRET = "local", "very-secret"


@contextmanager
def serve(directory: Path):
    program, address = need_program("minio", "minio-server"), f"{LOOPBACK}:{free_port()}"
    argv = [program, "server", "--quiet", "--address", address, str(directory / "data")]
    env = {
        "PATH": os.environ["PATH"],
        "HOME": str(directory),
        "MINIO_ROOT_USER": KEY,
        "MINIO_ROOT_PASSWORD": SECRET,
        "MINIO_UPDATE": "off",
        "MINIO_BROWSER": "off",
        # Lets it use the root disk, and less memory.
        "MINIO_CI_CD": "on",
    }
    endpoint = f"http://{address}"

    def ready():
        try:
            with build_opener(ProxyHandler({})).open(f"{endpoint}/minio/health/cluster"):
                return True
        except (URLError, ConnectionError):
            return False

    with Service("MinIO", argv, directory / "log", env) as server:
        server.wait_until(ready)
        session = boto3.Session(KEY, SECRET, region_name="us-east-1")
        yield LocalS3(endpoint, session.client("s3", endpoint_url=endpoint))
    shutil.rmtree(directory / "data", ignore_errors=True)
