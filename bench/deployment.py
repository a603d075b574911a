"""A whole deployment across an emulated link: shotrelay runs near, and reaches far over SSH."""

import ctypes
import json
import os
import random
import shutil
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any

import tomli_w

from bench.link import Link, Site
from bench.registry import Run
from shotrelay import programs
from shotrelay.embedded.process import Service, listens

SHOTRELAY = Path(sys.executable).with_name("shotrelay")
S3_PORT = 9000
BUCKET = "synthetic"
_CLONE_NEWNET = 0x40000000


@contextmanager
def inside(site: Site) -> Iterator[None]:
    """This thread, and whatever it starts, is at the site meanwhile."""
    libc = ctypes.CDLL(None, use_errno=True)
    with open("/proc/thread-self/ns/net") as home, open(f"/run/netns/{site.namespace}") as there:
        if libc.setns(there.fileno(), _CLONE_NEWNET):
            raise OSError(ctypes.get_errno(), "setns")
        try:
            yield
        finally:
            libc.setns(home.fileno(), _CLONE_NEWNET)


def write_files(root: Path, count: int, mean_size: int) -> int:
    """Synthetic, incompressible files in one directory. Returns their bytes."""
    chance = random.Random(count)
    noise = memoryview(b"".join(chance.randbytes(mean_size) for _ in range(3)))
    root.mkdir(parents=True)
    total = 0
    for number in range(count):
        if number % 2 == 0:
            spread = chance.randrange(mean_size // 2)
        size = mean_size + (spread if number % 2 else -spread)
        start = chance.randrange(mean_size)
        total += (root / f"Bolometer-{number}-1.zip").write_bytes(noise[start : start + size])
    return total


@dataclass(frozen=True)
class SshServer:
    address: str
    key: Path
    known_hosts: Path

    def site(self) -> dict[str, str]:
        return {
            "ssh": f"root@{self.address}",
            "identity_file": str(self.key),
            "known_hosts": str(self.known_hosts),
            "ssh_config": os.devnull,
            "tools_dir": str(self.key.with_name("tools")),
        }


@contextmanager
def ssh_server(site: Site, address: str, home: Path) -> Iterator[SshServer]:
    home.mkdir(parents=True)
    os.makedirs("/run/sshd", exist_ok=True)
    for key in ("host", "id"):
        subprocess.run(
            ["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", home / key], check=True
        )
    (home / "known_hosts").write_text(f"{address} {(home / 'host.pub').read_text()}")
    settings = [
        *(f"HostKey={home / 'host'}", f"AuthorizedKeysFile={home / 'id.pub'}", "PidFile=none"),
        *("StrictModes=no", "MaxStartups=1000", "Subsystem=sftp internal-sftp"),
        f"SetEnv=HOME={home}",
    ]
    argv = site.argv("/usr/sbin/sshd", "-De", "-f", os.devnull, *(f"-o{s}" for s in settings))
    with Service("sshd", argv, home / "log") as server:
        with inside(site):
            server.wait_until(lambda: listens(22))
        yield SshServer(address, home / "id", home / "known_hosts")


S3_ENV = {
    "AWS_ACCESS_KEY_ID": "benchmark",
    "AWS_SECRET_ACCESS_KEY": "benchmark",
    "AWS_REGION": "us-east-1",
    "AWS_EC2_METADATA_DISABLED": "true",
}


def s5cmd(address: str, *args: str | Path) -> list[str]:
    endpoint = f"http://{address}:{S3_PORT}"
    settings = (f"{name}={value}" for name, value in S3_ENV.items())
    return ["env", *settings, str(programs.s5cmd()), "--endpoint-url", endpoint, *map(str, args)]


@contextmanager
def s3_server(site: Site, home: Path) -> Iterator[None]:
    """MinIO, with one empty bucket."""
    env = os.environ | {
        "MINIO_ROOT_USER": S3_ENV["AWS_ACCESS_KEY_ID"],
        "MINIO_ROOT_PASSWORD": S3_ENV["AWS_SECRET_ACCESS_KEY"],
        "MINIO_UPDATE": "off",
        "MINIO_BROWSER": "off",
        "MINIO_CALLHOME_ENABLE": "off",
        "MINIO_SCANNER_SPEED": "slowest",
        "MINIO_DRIVE_SYNC": "off",
        "MINIO_API_ODIRECT": "read",
        "HOME": str(home),
    }
    argv = site.argv("minio", "server", "--quiet", "--address", f":{S3_PORT}", home / "data")
    with Service("MinIO", argv, home / "log", env) as server:
        make_bucket = site.argv(*s5cmd("127.0.0.1", "mb", f"s3://{BUCKET}"))
        server.wait_until(lambda: not subprocess.run(make_bucket, capture_output=True).returncode)
        yield


def upload(site: Site, directory: Path, prefix: str = "") -> None:
    """In one part each, so that every ETag is an MD5, which shotrelay then checks."""
    copy = ("cp", "--part-size", "500", f"{directory}/", f"s3://{BUCKET}/{prefix}")
    argv = s5cmd("127.0.0.1", "--log", "error", "--numworkers", "16", *copy)
    subprocess.run(site.argv(*argv), check=True)


S3_SOURCE = {"url": f"s3://{BUCKET}", "endpoint_url": f"http://127.0.0.1:{S3_PORT}"}


@dataclass(frozen=True)
class Deployment:
    link: Link
    far: SshServer
    home: Path
    spools: Path

    @property
    def state(self) -> Path:
        """In memory, or every commit to the databases would queue behind a store's writes."""
        return self.spools / "state"

    def configure(
        self,
        source: dict[str, Any],
        rate_bps: float,
        more_sources: dict[str, Any] | None = None,
        every_site: dict[str, str] | None = None,
        **beyond: dict[str, str],
    ) -> Path:
        """A new catalog, with the agent already at each site, as after `shotrelay doctor`.

        Further sites follow `far` in a chain.
        """
        stores = {
            name: keys | {"spool": f"{self.spools}/{name}", "store": f"{self.home}/{name}/store"}
            for name, keys in ({"far": self.far.site()} | beyond).items()
        }
        usual = {"origin": "near", "replicate_to": list(stores), "layout": "lhd"}
        sites = {"near": {"spool": f"{self.spools}/near"}} | stores
        settings = {
            "state_dir": str(self.state),
            "sources": {"lhd": usual | source} | (more_sources or {}),
            "sites": {name: keys | (every_site or {}) for name, keys in sites.items()},
            "links": [
                {"from": sender, "to": receiver, "rate": f"{rate_bps:.0f}bps"}
                for sender, receiver in pairwise(["near", *stores])
            ],
        }
        self.home.mkdir(exist_ok=True)
        shutil.rmtree(self.state, ignore_errors=True)
        (self.home / "shotrelay.toml").write_text(tomli_w.dumps(settings))
        self.shotrelay("doctor")
        return self.home / "shotrelay.toml"

    def shotrelay(self, *args: str, may_fail: bool = False) -> tuple[Any, float]:
        """The command's JSON, and the seconds from its start to its end."""
        argv = self.link.near.argv(SHOTRELAY, "--config", self.home / "shotrelay.toml", *args)
        start = time.monotonic()
        result = subprocess.run(
            [*argv, "--json"], env=os.environ | S3_ENV, capture_output=True, text=True
        )
        if result.returncode > may_fail:
            raise RuntimeError(result.stdout + result.stderr)
        return json.loads(result.stdout), time.monotonic() - start


def keep_logs(logs: Path, name: str) -> None:
    """Airflow's task logs outlive the case, for whoever asks where the time went."""
    kept = Path(__file__).parents[1] / ".bench" / f"{name}-logs"
    shutil.rmtree(kept, ignore_errors=True)
    shutil.copytree(logs, kept, symlinks=True)


@contextmanager
def deployment(link: Link, run: Run) -> Iterator[Deployment]:
    """The store is on disk. The spools are in memory, since all sites share that one disk."""
    spools = run.disk / "spools"
    spools.mkdir()
    # With small pages, handing out memory would take more of the CPU than the transfer does.
    options = "huge=within_size,size=70%"
    subprocess.run(["mount", "-t", "tmpfs", "-o", options, "tmpfs", spools], check=True)
    try:
        with ssh_server(link.far, link.far_address, run.disk / "sshd") as far:
            yield Deployment(link, far, run.disk / "shotrelay", spools)
    finally:
        subprocess.run(["umount", "--lazy", spools], check=True)
