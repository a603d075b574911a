"""What a sync costs each site and the catalog, on loopback and with no emulator.

A site's time is that of its agent and its engine. The source is in memory, and the stores are on
disk. Each figure is the median of three runs.
"""

import os
import shutil
import time
from collections import Counter
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path
from statistics import median

import psutil
import sqlalchemy as sa
import tomli_w

from bench import deployment as deploy
from bench import parts, usage
from bench.registry import Run, case
from bench.results import Figure
from shotrelay import programs
from shotrelay.cli import foreground
from shotrelay.config import load
from shotrelay.engines.native import idle_engines_stopped
from shotrelay.steps.context import open_context
from shotrelay.steps.plan.plan import plan
from shotrelay.steps.scan.scan import scan

_ROUNDS = 3
_SITES = {"origin": "the origin", "relay": "a store that also relays", "last": "a store"}
_SIZE = """
SELECT sum(pg_total_relation_size(oid)) FROM pg_class
WHERE relnamespace = 'shotrelay'::regnamespace AND relkind = 'r'
"""


@case("costs", root=False, programs=("b3sum",))
def costs(run: Run) -> Iterator[Figure]:
    """Processor time of each end alone, beside the sum of its parts."""
    size = deploy.write_files(large := run.memory / "large", int(32 * run.scale), 125_000_000)
    rounds = [
        _sync(large, run.disk / "sync") | _parts(large, size, run.disk) for _ in range(_ROUNDS)
    ]
    spent = {name: median(one[name] for one in rounds) for name in rounds[0]}
    both = ("BLAKE3", "AES-GCM")
    sending, receiving = ("read", *both, "TCP, sending"), ("TCP, receiving", *both, "write")
    for name in dict.fromkeys(sending + receiving):
        yield Figure(name, spent[name], "CPU s/GB")
    for site, needs in ("origin", sending), ("last", receiving), ("relay", ()):
        note = f"its parts: {sum(spent[name] for name in needs):.2f}" if needs else ""
        yield Figure(_SITES[site], spent[site] / size * 1e9, "CPU s/GB", note=note)

    files = int(100_000 * run.scale)
    deploy.write_files(run.memory / "small", files, 1000)
    rounds = [_sync(run.memory / "small", run.disk / "sync") for _ in range(_ROUNDS)]
    spent = {name: median(one[name] for one in rounds) for name in rounds[0]}
    for site, title in _SITES.items():
        yield Figure(f"{title}, files of 1 kB", 1e6 * spent[site] / files, "CPU us/file")
    yield Figure("the whole sync to two stores", files / spent["seconds"], "files/s")
    yield Figure("the catalog", spent["catalog"] / files, "B/file")


def _parts(source: Path, size: int, disk: Path) -> dict[str, float]:
    files = sorted(source.iterdir())
    found = dict(zip(("TCP, sending", "TCP, receiving"), parts.tcp(size), strict=True))
    found |= {"read": parts.read(files), "write": parts.write(size, disk / "written")}
    return found | {"BLAKE3": parts.blake3(files), "AES-GCM": parts.aes_gcm(size)}


def _configure(source: Path, home: Path) -> Path:
    """Each site's processes have its folder in their command line."""
    origin, *stores = _SITES
    sites = {}
    for name in _SITES:
        (home / name).mkdir(parents=True)
        (agent := home / name / "agent").symlink_to(programs.agent())
        sites[name] = {"spool": f"{name}/spool", "agent_path": str(agent), "address": "127.0.0.1"}
        sites[name] |= {"store": f"{name}/store"} if name in stores else {}
    settings = {
        "sources": {"lhd": {"url": str(source), "origin": origin, "replicate_to": stores}},
        "sites": sites,
        "links": [{"from": a, "to": b, "rate": "8Gbps"} for a, b in pairwise(_SITES)],
    }
    (home / "shotrelay.toml").write_text(tomli_w.dumps(settings))
    return home / "shotrelay.toml"


def _sync(source: Path, home: Path) -> dict[str, float]:
    os.sync()
    spent: Counter[str] = Counter()
    config = load(_configure(source, home))
    with open_context(config, "bench") as ctx, idle_engines_stopped(ctx.sites):
        start = time.monotonic()
        scan(ctx, "lhd")
        (outcome,) = foreground.deliver(ctx, [plan(ctx, "lhd")])
        seconds = time.monotonic() - start
        for process in psutil.process_iter(["cmdline"]):
            for site in _SITES:
                if f"{home}/{site}/" in " ".join(process.info["cmdline"] or ()):
                    spent[site] += usage.cpu_seconds(process.pid)
        with ctx.catalog.transaction() as db:
            catalog = float(db.scalar(sa.text(_SIZE)))
    if len(os.listdir(home / "last/store/lhd")) != len(os.listdir(source)):
        raise RuntimeError(f"the sync ended with {outcome}")
    shutil.rmtree(home)
    return {**spent, "seconds": seconds, "catalog": catalog}
