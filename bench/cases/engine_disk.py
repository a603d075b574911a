"""The native engine, from images in memory to the disk."""

import os
import shutil
import subprocess
import time
from collections.abc import Iterator
from pathlib import Path

from bench import gridftp, usage
from bench.engines import Pair, far_apart
from bench.link import Shape
from bench.registry import Run, case
from bench.results import Figure
from shotrelay.cancel import Cancel

GB = 10**9
_PROGRAMS = ("ip", "ss", "rustc")
# Files at once, and streams for each. globus-url-copy aborts above 1,024 descriptors.
_SWEEP = (4, 64), (8, 32), (8, 64), (8, 112)


def _make_images(pair: Pair, size: int, count: int) -> list[Path]:
    """They are links to one file, so that 16 GB of source fit in any machine's memory."""
    spool = pair.sender.spool
    slot = {"spool": str(spool), "volume": "v0", "lease": 1}
    pair.sender.agent.call("disk_probe", Cancel(), slot=slot, size=size, keep=True)
    images = [spool / f"v{number}" / "image.erofs" for number in range(count)]
    for image in images[1:]:
        image.parent.mkdir()
        os.link(images[0], image)
    return images


def _until_synced(argv: list[str], destination: Path) -> float:
    began = time.monotonic()
    subprocess.run(argv, check=True, timeout=900)
    subprocess.run(["sync", "--file-system", destination], check=True)
    return time.monotonic() - began


@case("disk", programs=(*_PROGRAMS, "globus-gridftp-server", "globus-url-copy"))
def disk(run: Run) -> Iterator[Figure]:
    """16 GB to disk at 400 ms, against GridFTP at the best of a sweep.

    Both send the same 8 files to the same disk, and are timed until the files are synced. GridFTP
    runs unencrypted, with `-fast -pp`. A virtual disk can stall for tenths of a second.
    """
    size, count = int(2 * GB * run.scale), 8
    with far_apart(run.memory, run.disk, Shape(400)) as pair:
        images = _make_images(pair, size, count)
        ours = pair.move(8e9, [size] * count, memory=False)
        named = {result["bottleneck"] for result in ours.sent} - {None}
        note = f"bottleneck: {', '.join(sorted(named))}" if named else ""
        yield Figure("native, encrypted, set to 8 Gbps", ours.goodput_bps / GB, "Gbps", note=note)
        peak = usage.peak_resident_bytes(pair.receiver.pid)
        yield Figure("receiver's memory", peak / 1e6, "MB", at_most=512)
        shutil.rmtree(pair.receiver.spool)

        source, copy = run.memory / "flat", run.disk / "copy"
        source.mkdir()
        for number, image in enumerate(images):
            os.link(image, source / str(number))
        best = 0.0
        with gridftp.server(pair.links[0], run.disk):
            for files, streams in _SWEEP:
                copy.mkdir()
                seconds = _until_synced(
                    gridftp.copy(pair.links[0], source, copy, files, streams), copy
                )
                if [file.stat().st_size for file in copy.iterdir()] != [size] * count:
                    raise RuntimeError("GridFTP's copy is incomplete")
                shutil.rmtree(copy)
                bps = 8 * size * count / seconds
                best = max(best, bps)
                yield Figure(f"GridFTP -cc {files} -p {streams}, unencrypted", bps / GB, "Gbps")
    yield Figure("native against the best of GridFTP", ours.goodput_bps / best, "x", at_least=3)


@case("clear", programs=_PROGRAMS)
def clear(run: Run) -> Iterator[Figure]:
    """The processor time that encrypt = false saves: 8 GB to disk at 4 Gbps and 200 ms.

    The kernel's work in the emulator's process is not counted. The two settings are separate runs,
    so the saving has the noise of both.
    """
    size, count = int(2 * GB * run.scale), 4
    costs = {}
    for encrypt in True, False:
        with far_apart(run.memory, run.disk, Shape(200)) as pair:
            _make_images(pair, size, count)
            pair.move(4e9, [size] * count, memory=False, encrypt=encrypt)
            for name, end in ("sender", pair.sender), ("receiver", pair.receiver):
                costs[name, encrypt] = usage.cpu_seconds(end.pid) / (size * count / GB)
        shutil.rmtree(pair.sender.spool)
        shutil.rmtree(pair.receiver.spool)
    for name in "sender", "receiver":
        yield Figure(f"{name}, encrypted", costs[name, True], "s/GB")
        yield Figure(f"{name}, in clear", costs[name, False], "s/GB")
        yield Figure(f"{name}, saved", 100 * (1 - costs[name, False] / costs[name, True]), "%")
