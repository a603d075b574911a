"""Synthetic files with the names of MDSplus trees, in a source named d3d."""

import random

from tests.support.world import read

PARTS = ("characteristics", "datafile", "tree")


def tree(stem, size=2000, seed=0):
    chance = random.Random(f"{stem} {seed}")
    return {f"{stem}.{part}": chance.randbytes(size) for part in PARTS}


def trees(world, files, **keys):
    world.pair()
    keys = {"name": "d3d", "layout": "mdsplus", "settle": "0s"} | keys
    return world.directory("tokyo", ["rec"], files, **keys)


def stored(world):
    return read(world.store("rec", "d3d"))


def located(world, *selection):
    return [file["key"] for file in world.json("locate", "d3d", *selection)["files"]]
