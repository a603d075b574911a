"""What the steps around the engine cost a node and the catalog."""

import time
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import psutil
import sqlalchemy as sa
import tomli_w

from bench import deployment as deploy
from bench import usage
from bench.registry import Run, case
from bench.results import Figure
from shotrelay.catalog.delivery import admission
from shotrelay.config import load
from shotrelay.steps.context import open_context
from shotrelay.steps.deliver.pack import pack
from shotrelay.steps.deliver.publish import publish
from shotrelay.steps.deliver.release import release
from shotrelay.steps.plan.plan import plan
from shotrelay.steps.scan.scan import scan

_SIZE = """
SELECT sum(pg_total_relation_size(oid)) FROM pg_class
WHERE relnamespace = 'shotrelay'::regnamespace AND relkind = 'r'
"""


@case("costs", root=False)
def costs(run: Run) -> Iterator[Figure]:
    """Processor time of pack and publish, from memory through a spool to a store on disk."""
    size = deploy.write_files(run.memory / "large", int(32 * run.scale), 125_000_000)
    spent = _deliver(run.memory / "large", run.disk / "large")
    for step in ("pack", "publish"):
        yield Figure(f"{step}, files of 125 MB", spent[step] / (size / 1e9), "CPU s/GB")

    files = int(100_000 * run.scale)
    deploy.write_files(run.memory / "small", files, 1000)
    spent = _deliver(run.memory / "small", run.disk / "small")
    for step in ("pack", "publish"):
        yield Figure(f"{step}, files of 1 kB", 1e6 * spent[step] / files, "CPU us/file")
    yield Figure("scan, plan, pack and publish, one by one", files / spent["all"], "files/s")
    yield Figure("the catalog", spent["catalog"] / files, "B/file")


def _deliver(source: Path, home: Path) -> dict[str, float]:
    home.mkdir()
    settings = {
        "sources": {"lhd": {"url": str(source), "origin": "here", "replicate_to": ["here"]}},
        "sites": {"here": {"spool": "spool", "store": "store"}},
    }
    (home / "shotrelay.toml").write_text(tomli_w.dumps(settings))
    spent: Counter[str] = Counter()
    with open_context(load(home / "shotrelay.toml"), "bench") as ctx:
        start = time.monotonic()
        scan(ctx, "lhd")
        plan(ctx, "lhd")
        (agent,) = (p for p in psutil.Process().children() if p.cmdline()[1:] == ["serve"])
        while True:
            with ctx.catalog.transaction() as db:
                admitted = admission.admit(db, sa.true())
            if not admitted:
                break
            for replica in admitted:
                for name, step in (("pack", pack), ("publish", publish)):
                    before = usage.cpu_seconds(agent.pid)
                    step(ctx, replica.id)
                    spent[name] += usage.cpu_seconds(agent.pid) - before
                release(ctx, replica.id)
        seconds = time.monotonic() - start
        with ctx.catalog.transaction() as db:
            return {**spent, "all": seconds, "catalog": float(db.scalar(sa.text(_SIZE)))}
