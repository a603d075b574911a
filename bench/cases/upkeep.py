"""`ls`, the planning of an eviction, and the report, on a catalog of LHD's size."""

import json
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

import psutil
import sqlalchemy as sa
import tomli_w

from bench import synthetic_catalog as synthetic
from bench import usage
from bench.registry import Run, case
from bench.results import Figure
from bench.synthetic_listing import LARGEST
from shotrelay.catalog import Catalog
from shotrelay.embedded.postgres import Postgres

_TRIES = 5


def _command(config: Path, *args: str) -> tuple[float, float, Any]:
    """Its seconds, its peak memory in MB, and its JSON."""
    argv = [
        str(Path(sys.executable).with_name("shotrelay")),
        "--config",
        str(config),
        *args,
        "--json",
    ]
    start, peak = time.monotonic(), 0
    with (
        (config.parent / "out").open("w+") as out,
        subprocess.Popen(argv, stdout=out, stderr=subprocess.DEVNULL) as child,
    ):
        while child.poll() is None:
            # A process that has just ended has no such figure.
            with suppress(IndexError):
                peak = usage.peak_resident_bytes(child.pid)
            time.sleep(0.02)
        seconds = time.monotonic() - start
        out.seek(0)
        return seconds, peak / 1e6, json.load(out)


@case("upkeep", root=False)
def upkeep(run: Run) -> Iterator[Figure]:
    """Whole commands on 22 million synthetic files, with a PostgreSQL that is running.

    The evictions are dry runs. The largest campaign is refused at a store of files, and then goes
    because the source counts. The largest one that no configured rule wants at the store of volumes
    goes there.
    """
    with Postgres(run.disk) as postgres, closing(Catalog(postgres.url())) as catalog:
        catalog.prepare()
        synthetic.fill(catalog, run.scale)
        with catalog.transaction() as db:
            db.execute(sa.text("UPDATE shotrelay.site SET store_id = name, paused = false"))
        config = run.disk / "shotrelay.toml"
        config.write_text(tomli_w.dumps(synthetic.CONFIG | {"catalog": postgres.url()}))
        _command(config, "ls", "lhd")
        times, _, listed = zip(*(_command(config, "ls", "lhd") for _ in range(_TRIES)), strict=True)
        files = sum(campaign["files"] for campaign in listed[0]["campaigns"])
        yield Figure("ls: the slowest", max(times), "s", None, 1, f"{files:,} files")
        server = psutil.Process(
            int((run.disk / "postgres/data/postmaster.pid").read_text().split()[0])
        )
        at_both = (one for one in listed[0]["campaigns"] if one["sites"]["nii"] == one["files"])
        shared = max(
            (one for one in at_both if int(one["campaign"]) < 24), key=lambda one: one["files"]
        )
        for site, campaign, copies in (
            ("rec", LARGEST, "2"),
            ("rec", LARGEST, "0"),
            ("nii", shared["campaign"], "1"),
        ):
            flags = ("--campaigns", str(campaign), "--min-copies", copies, "--dry-run")
            with usage.largest_child(server) as peak:
                seconds, ours, found = _command(config, "evict", "lhd", "--site", site, *flags)
            name = f"evict at {site} with --min-copies {copies}"
            note = f"{found['files']:,} would go, {found['refused_files']:,} stay"
            yield Figure(name, seconds, "s", None, 60, note)
            yield Figure(f"{name}: shotrelay", ours, "MB", None, 500)
            yield Figure(f"{name}: PostgreSQL", peak[0] / 1e6, "MB", note="with its shared buffers")
        yield Figure("report", _command(config, "report")[0], "s")
