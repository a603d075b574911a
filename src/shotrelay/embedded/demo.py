"""What the demo runs: a local S3 server, four sites on this machine, and Airflow."""

import os
import shlex
import shutil
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from importlib.metadata import requires
from importlib.util import find_spec
from pathlib import Path

from shotrelay.embedded import airflow, s3, synthetic
from shotrelay.errors import ShotrelayError, UsageError

SOURCE = "lhd"
LIVE_SOURCE = "iter"
FIRST_PULSE = 134_173
_BUCKET = "synthetic-lhd"
_RUN_SECONDS = 600
_CONFIG = """\
[sources.{source}]
url = "s3://{bucket}"
endpoint_url = "{endpoint}"
region = "us-east-1"
anonymous = true
layout = "lhd"
origin = "tokyo"
replicate_to = ["rec", "nii"]
volume_size = "12MiB"

[sources.{live_source}]
url = "cadarache/imasdb"
layout = "imas"
origin = "cadarache"
replicate_to = ["rec", "nii"]
live = true
marker = "{marker}"
deadline = "5min"

[sites.cadarache]
spool = "cadarache/spool"

[sites.tokyo]
spool = "tokyo/spool"

[sites.rec]
spool = "rec/spool"
store = "rec/store"

[sites.nii]
spool = "nii/spool"
store = "nii/store"

[[links]]
from = "tokyo"
to = "rec"
rate = "100Mbps"

[[links]]
from = "cadarache"
to = "rec"
rate = "100Mbps"

[[links]]
from = "rec"
to = "nii"
rate = "100Mbps"
"""


@dataclass(frozen=True)
class Demo:
    config_path: Path
    s3: s3.LocalS3
    airflow: airflow.Airflow

    @property
    def entries(self) -> Path:
        return self.config_path.parent / "cadarache/imasdb"

    def run_sync(self, on_change: Callable[[str], None]) -> None:
        """Trigger the nightly DAG, and wait for it, a live run and their deliveries."""
        dag_id = f"{SOURCE}_sync"
        ours = self.airflow.api("POST", f"/dags/{dag_id}/dagRuns", json={"logical_date": None})
        sync = (dag_id, ours["dag_run_id"])
        deadline = time.monotonic() + _RUN_SECONDS
        logs = self.airflow.home / "logs"
        told: set[tuple[str, str]] = set()
        while True:
            self.airflow.check()
            # A run's id is unique only in its DAG: those on one schedule share it.
            states = {
                (run["dag_id"], run["dag_run_id"]): run["state"]
                for run in self.airflow.every("/dags/~/dagRuns", "dag_runs", order_by="id")
            }
            for run, state in states.items():
                if state in ("success", "failed") and run not in told:
                    told.add(run)
                    on_change(f"{' '.join(run)}: {state}")
            pulses = [state for (dag, _), state in states.items() if dag == f"{LIVE_SOURCE}_live"]
            if sync in told and pulses and told >= states.keys():
                break
            if time.monotonic() > deadline:
                raise ShotrelayError(f"the sync didn't finish within {_RUN_SECONDS} s: see {logs}")
            time.sleep(1)
        if {states[sync], *pulses} != {"success"}:
            raise ShotrelayError(f"a run failed: see {logs}")

    def compare(self, store: Path) -> int:
        """Compares the sources with the store, byte for byte. Returns the number of files."""
        root = store / SOURCE
        copies = {str(path.relative_to(root)) for path in root.rglob("*") if not path.is_dir()}
        pages = self.s3.client.get_paginator("list_objects_v2").paginate(Bucket=_BUCKET)
        keys = {found["Key"] for page in pages for found in page["Contents"]}
        different = sorted(keys ^ copies) + [
            key
            for key in keys & copies
            if self.s3.client.get_object(Bucket=_BUCKET, Key=key)["Body"].read()
            != (root / key).read_bytes()
        ]
        pulses, their_copies = _files(self.entries), _files(store / LIVE_SOURCE)
        different += [key for key, _ in pulses.items() ^ their_copies.items()]
        if different:
            raise ShotrelayError(
                f"{len(different)} copies differ from the source, such as {different[0]!r}: "
                "please report this bug"
            )
        return len(keys) + len(pulses)


def _files(root: Path) -> dict[str, bytes]:
    return {str(p.relative_to(root)): p.read_bytes() for p in root.rglob("*") if p.is_file()}


def _require_extra() -> None:
    if all(map(find_spec, ("flask", "flask_cors", "moto"))):
        return
    # Not `shotrelay[demo]`, for which an installer might look on PyPI.
    needs = (line.partition(";") for line in requires("shotrelay") or ())
    packages = [package.strip() for package, _, marker in needs if "demo" in marker]
    if find_spec("pip"):
        command = [sys.executable, "-m", "pip", "install", *packages]
    else:
        command = ["uv", "pip", "install", "--python", sys.executable, *packages]
    raise UsageError(f"the demo needs the extra `demo`. Install it with: {shlex.join(command)}")


@contextmanager
def run(say: Callable[[str], None]) -> Iterator[Demo]:
    """Runs in a temporary directory, which is kept only after a failure."""
    _require_extra()
    # Nothing of the caller's own deployment may be touched.
    for name in list(os.environ):
        if name.startswith(("AWS_", "AIRFLOW")) or name == "SHOTRELAY_CATALOG":
            del os.environ[name]
    os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
    home = Path(tempfile.mkdtemp(prefix="shotrelay-demo-"))
    home.chmod(0o711)
    failed = False
    try:
        say("Starting a local S3 server with a synthetic archive shaped like LHD's")
        with s3.serve(home / "s3.log") as server:
            server.make_public_bucket(_BUCKET)
            for key, content in synthetic.archive():
                server.client.put_object(Bucket=_BUCKET, Key=key, Body=content)
            path = home / "shotrelay.toml"
            names = {"source": SOURCE, "live_source": LIVE_SOURCE, "marker": synthetic.MARKER}
            path.write_text(_CONFIG.format(bucket=_BUCKET, endpoint=server.endpoint, **names))
            (home / "cadarache/imasdb").mkdir(parents=True)
            say("Starting PostgreSQL and Airflow (about a minute)")
            with airflow.run(path) as running:
                yield Demo(path, server, running)
    except Exception:
        failed = True
        say(f"The logs are kept in {home}")
        raise
    finally:
        if not failed:
            shutil.rmtree(home, ignore_errors=True)
