"""A local S3 server (moto) for the demo and the tests. It holds its objects in memory."""

import json
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Self

import boto3

from shotrelay.embedded.process import LOOPBACK, Service, free_port, listens

if TYPE_CHECKING:
    from mypy_boto3_s3 import S3Client


@dataclass(frozen=True)
class LocalS3:
    endpoint: str
    client: "S3Client"

    @classmethod
    def at(cls, port: int) -> Self:
        endpoint = f"http://{LOOPBACK}:{port}"
        session = boto3.Session("local", "local", region_name="us-east-1")
        return cls(endpoint, session.client("s3", endpoint_url=endpoint))

    def make_public_bucket(self, bucket: str) -> None:
        self.client.create_bucket(Bucket=bucket)
        anyone_reads = {
            "Effect": "Allow",
            "Principal": "*",
            "Action": ["s3:GetObject", "s3:HeadObject", "s3:ListBucket"],
            "Resource": [f"arn:aws:s3:::{bucket}", f"arn:aws:s3:::{bucket}/*"],
        }
        policy = {"Version": "2012-10-17", "Statement": [anyone_reads]}
        self.client.put_bucket_policy(Bucket=bucket, Policy=json.dumps(policy))


@contextmanager
def serve(log: Path) -> Iterator[LocalS3]:
    port = free_port()
    argv = [sys.executable, "-m", "moto.server", "--host", LOOPBACK, "--port", str(port)]
    env = {**os.environ, "AWS_EC2_METADATA_DISABLED": "true"}
    with Service("the S3 server", argv, log, env) as server:
        server.wait_until(lambda: listens(port))
        yield LocalS3.at(port)
