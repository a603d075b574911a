"""Synthetic pulses under IMAS's keys."""

import os
import random
import time

from tests.support.world import write

MARKER = "DONE"


def pulse(number, size=2000, run=1, seed=0, names=("master", "equilibrium", "magnetics")):
    chance = random.Random(f"{seed} {number} {run}")
    return {f"{folder(number, run)}/{name}.h5": chance.randbytes(size) for name in names}


def folder(number, run=1):
    return f"iter/3/{number}/{run}"


def mark(root, number, run=1):
    write(root, {f"{folder(number, run)}/{MARKER}": b""})


def age(root, seconds):
    """As if everything below had been written that long ago."""
    then = time.time() - seconds
    for path in root.rglob("*"):
        os.utime(path, (then, then), follow_symlinks=False)
