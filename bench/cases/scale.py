"""The catalog at LHD's full size: listing, scanning and planning 22 million synthetic keys."""

import bisect
import io
import json
import marshal
import multiprocessing
import os
import subprocess
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import closing, contextmanager, redirect_stdout
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import boto3
import botocore.config
import psutil
import sqlalchemy as sa
import tomli_w

from bench import listing_server, usage
from bench.registry import Run, case
from bench.results import Figure
from bench.synthetic_listing import LARGEST, Keys
from shotrelay import programs
from shotrelay.admin import backfill
from shotrelay.cancel import Cancel
from shotrelay.catalog import Catalog
from shotrelay.catalog.plan import outcomes, plans
from shotrelay.catalog.sites import space
from shotrelay.cli.asked import Asked
from shotrelay.cli.commands.locate import locate
from shotrelay.cli.commands.status import status
from shotrelay.config import load
from shotrelay.config.units import parse_selection
from shotrelay.embedded.postgres import Postgres
from shotrelay.sources import parallel_listing
from shotrelay.sources.interface import Batch
from shotrelay.steps.context import Context, open_context
from shotrelay.steps.plan.plan import plan
from shotrelay.steps.scan.scan import scan

_PAGE = 1000
_PAGE_SECONDS = 0.2
_PEER_SECONDS = 15
_MOST_MB = 500
# A row that is written anew gets another transaction's number, and one that is deleted too.
_VERSIONS = (
    "SELECT count(*), sum(xmin::text::bigint), sum(xmax::text::bigint) FROM shotrelay.revision"
)


def _configure(home: Path, endpoint: str) -> Path:
    """The nightly sync keeps everything at rec, and nii waits for a backfill."""
    source = {"url": "s3://synthetic", "endpoint_url": endpoint, "anonymous": True}
    source |= {"region": "us-east-1", "layout": "lhd", "origin": "tokyo", "replicate_to": ["rec"]}
    sites = {
        name: {"spool": f"{name}/spool", "spool_size": "3TB", "store": f"{name}/store"}
        for name in ("tokyo", "rec", "nii")
    }
    links = [{"from": a, "to": b, "rate": "8Gbps"} for a, b in (("tokyo", "rec"), ("rec", "nii"))]
    home.mkdir()
    settings = {"state_dir": "state", "sources": {"lhd": source}, "sites": sites, "links": links}
    (home / "shotrelay.toml").write_text(tomli_w.dumps(settings))
    return home / "shotrelay.toml"


@dataclass(frozen=True)
class _Pages:
    """In place of the sources: a listing that was made beforehand, in pages as S3 gives them."""

    path: Path

    def write(self, keys: Keys) -> None:
        """As many folders are under way at once as in a real listing."""
        starts = range(0, len(keys), _PAGE)
        lane = -(-len(starts) // parallel_listing.AT_ONCE)
        with self.path.open("wb") as file:
            for start in sorted(starts, key=lambda start: start // _PAGE % lane):
                objects = keys.objects(start, min(start + _PAGE, len(keys)))
                page = marshal.dumps([(k.encode(), "file", n, 0, 0o644, t) for k, n, t in objects])
                file.write(len(page).to_bytes(4) + page)

    def open(self, name: str) -> "_Pages":
        return self

    def listing(self, folders: Sequence[bytes] | None, cancel: Cancel) -> Iterator[Batch]:
        with self.path.open("rb") as file:
            while size := int.from_bytes(file.read(4)):
                yield Batch(marshal.loads(file.read(size)))


def _scan(pages: Any, ctx: Context) -> int:
    changes = scan(replace(ctx, sources=pages), "lhd")
    return changes.new + changes.revised + changes.gone


def _plan(ctx: Context) -> int:
    rule = backfill.make_rule(ctx.config, "lhd", ["nii"], parse_selection(LARGEST))
    backfill.check_matches(ctx, rule)
    # A plan leaves out what has no room on this machine's disk.
    with mock.patch.object(space, "room", lambda *_: space.Room(2**60, True)):
        plan_id = plan(ctx, "lhd", backfill.add(ctx, rule, attended=True), approved=True)
    with ctx.catalog.transaction() as db:
        return outcomes.count_volumes(db, plans.get(db, plan_id)).volumes


@dataclass(frozen=True)
class _Spent:
    seconds: float
    count: int
    ours_mb: float
    server_mb: float = 0


def _timed(step: Callable[[Context], int], path: Path) -> _Spent:
    with open_context(load(path), "bench") as ctx:
        start = time.monotonic()
        count = step(ctx)
        seconds = time.monotonic() - start
    return _Spent(seconds, count, usage.peak_resident_bytes(os.getpid()) / 1e6)


def _apart(step: Callable[[Context], int], path: Path) -> _Spent:
    """In a new process, so that its memory is the step's alone."""
    pid_file = path.parent / "state/postgres/data/postmaster.pid"
    server = psutil.Process(int(pid_file.read_text().split()[0]))
    with (
        ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool,
        usage.largest_child(server) as peak,
    ):
        spent = pool.submit(_timed, step, path).result()
    return replace(spent, server_mb=peak[0] / 1e6)


@case("scale", root=False)
def scale(run: Run) -> Iterator[Figure]:
    """Scan, rescan, plan, `locate` and `status` at 2.2 and at 22 million keys.

    The scan is handed a finished listing in pages of 1,000 keys. The catalog is the embedded one,
    on disk. A first scan is one transaction, so one PostgreSQL process limits it: that writes each
    row and its indexes. PostgreSQL's memory includes its part of the shared buffers.
    """
    rates = []
    for share in (0.1 * run.scale, run.scale):
        keys = len(Keys(share))
        size = f"{keys / 1e6:.2g} million keys"
        pages = _Pages(run.memory / "pages")
        pages.write(Keys(share))
        # The listing is handed to the scan, so the server is only there to be named.
        with listing_server.serve(share, 0, run.disk / "log") as endpoint:
            path = _configure(run.disk / str(keys), endpoint)
            with Postgres(path.parent / "state") as server, closing(Catalog(server.url())) as db:
                first = _apart(partial(_scan, pages), path)
                before = _versions(db)
                again = _apart(partial(_scan, pages), path)
                if (first.count, again.count, _versions(db)) != (keys, 0, before):
                    raise RuntimeError(f"keys were lost or rows rewritten: {first}, {again}")
                planned = _apart(_plan, path)
                commands = list(_commands(path, Keys(share), size))
        rates.append((keys / first.seconds, keys / again.seconds))
        yield Figure(f"{size}: first scan", rates[-1][0], "files/s", 50_000)
        yield Figure(f"{size}: unchanged rescan, no row rewritten", rates[-1][1], "files/s", 1e5)
        note = f"{planned.count:,} volumes"
        yield Figure(f"{size}: plan the largest campaign", planned.seconds, "s", None, 60, note)
        yield from commands
        for name, spent in {"first scan": first, "rescan": again, "plan": planned}.items():
            yield Figure(f"{size}: {name}, shotrelay", spent.ours_mb, "MB", None, _MOST_MB)
            yield Figure(f"{size}: {name}, PostgreSQL", spent.server_mb, "MB", None, _MOST_MB)
    for name, small, large in zip(("first scan", "rescan"), *rates, strict=True):
        yield Figure(f"{name}: time for a key, at ten times the keys", small / large, "x")


def _commands(path: Path, keys: Keys, size: str) -> Iterator[Figure]:
    """Each is asked three times, and `locate` each time for files that it hasn't read yet."""
    config, start = load(path), bisect.bisect(keys, "2021-23rd/")
    chosen = [keys[start + 97 * n] for n in range(6)]
    shots = [config.sources["lhd"].keys.place(key.encode()).shot for key in chosen]

    def look_up(shot: list[Any], key: list[str]) -> bool:
        return locate(config, "lhd", Asked.of(None, None, None, None, shot, key), False, True)

    for name, command, field, most in (
        ("locate --shot", lambda n: look_up([shots[n]], []), "files", 50),
        ("locate --key", lambda n: look_up([], [chosen[n + 3]]), "files", 50),
        ("status", lambda n: status(config, None, True), "coverage", 1000),
    ):
        times = []
        for number in range(3):
            with redirect_stdout(io.StringIO()) as printed, _time_in_statements() as spent:
                command(number)
            times.append(1000 * sum(spent))
            if not (rows := json.loads(printed.getvalue())[field]):
                raise RuntimeError(f"{name} found nothing")
        note = f"{len(spent)} statements, {len(rows)} rows; " + ", ".join(f"{t:.0f}" for t in times)
        yield Figure(f"{size}: {name}, in the database", max(times), "ms", None, most, note)


@contextmanager
def _time_in_statements() -> Iterator[list[float]]:
    spent: list[float] = []

    def begin(*_: object) -> None:
        spent.append(-time.perf_counter())

    def end(*_: object) -> None:
        spent[-1] += time.perf_counter()

    hooks = {"before_cursor_execute": begin, "after_cursor_execute": end}
    for event, hook in hooks.items():
        sa.event.listen(sa.Engine, event, hook)
    try:
        yield spent
    finally:
        for event, hook in hooks.items():
            sa.event.remove(sa.Engine, event, hook)


def _versions(catalog: Catalog) -> tuple[int, ...]:
    with catalog.connection() as db:
        return tuple(db.execute(sa.text(_VERSIONS)).one())


@case("listing", root=False)
def listing(run: Run) -> Iterator[Figure]:
    """Listing 2.2 million keys at 200 ms a page, against boto3's paginator and `s5cmd ls`.

    The server is a stand-in for S3 on loopback, and each peer lists for 15 s. shotrelay is limited
    by the one core that parses the XML, which a whole scan also uses to fill the catalog.
    """
    share = 0.1 * run.scale
    keys = len(Keys(share))
    with listing_server.serve(share, _PAGE_SECONDS, run.disk / "log") as endpoint:
        with open_context(load(_configure(run.disk / "ours", endpoint)), "bench") as ctx:
            start = time.monotonic()
            batches = ctx.sources.open("lhd").listing(None, ctx.cancel)
            listed = sum(len(batch.files) for batch in batches)
            middle = time.monotonic()
            changes = scan(ctx, "lhd")
            end = time.monotonic()
        if (listed, changes.new) != (keys, keys):
            raise RuntimeError(f"{listed} of {keys} keys were listed, and the scan found {changes}")
        peers = {"boto3's paginator": _paginator(endpoint), "s5cmd ls": _s5cmd(endpoint)}
        rates = {name: _rate(pages, _PEER_SECONDS * run.scale) for name, pages in peers.items()}
    ours = keys / (middle - start)
    yield Figure("shotrelay's listing", ours, "keys/s")
    yield Figure("a whole first scan, with the listing", keys / (end - middle), "keys/s")
    yield from (Figure(name, rate, "keys/s") for name, rate in rates.items())
    yield Figure("shotrelay's listing to the best peer's", ours / max(rates.values()), "x")


def _rate(counts: Any, seconds: float) -> float:
    """From its first answer on, so that starting costs the peer nothing."""
    with closing(counts):
        next(counts)
        start, total = time.monotonic(), 0
        for count in counts:
            total += count
            if time.monotonic() - start > seconds:
                break
        return total / (time.monotonic() - start)


def _paginator(endpoint: str) -> Iterator[int]:
    config = botocore.config.Config(signature_version=botocore.UNSIGNED)
    client = boto3.client("s3", "us-east-1", endpoint_url=endpoint, config=config)
    for page in client.get_paginator("list_objects_v2").paginate(Bucket="synthetic"):
        yield len(page["Contents"])


def _s5cmd(endpoint: str) -> Iterator[int]:
    argv = [programs.s5cmd(), "--no-sign-request", "--endpoint-url", endpoint, "ls"]
    env = {"AWS_REGION": "us-east-1", "AWS_EC2_METADATA_DISABLED": "true"}
    with subprocess.Popen([*argv, "s3://synthetic/*"], env=env, stdout=subprocess.PIPE) as tool:
        try:
            yield from (1 for _ in tool.stdout or ())
        finally:
            tool.kill()
