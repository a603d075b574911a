"""The synthetic keys of each layout, and what the docs say that they mean."""

import re

WANTED_SHOTS = (11, 12)
"""Those of the configured campaign."""
OLD_SHOTS = (71, 72)
"""Those of a campaign that only a backfill asks for."""


class Layout:
    name: str
    wanted: str
    old: str
    tops: dict[str, str]
    """Each campaign's folder."""
    settings: dict[str, str]
    fixed_depth: int
    """Folders down to this depth stay folders."""

    def keys(self, shot):
        top = self.tops[self.wanted if shot in WANTED_SHOTS else self.old]
        return [f"{top}/{rest}" for rest in self._below_campaign(shot)]

    def campaign(self, key):
        return next(name for name, top in self.tops.items() if key.startswith(f"{top}/"))

    def folder(self, key):
        """That of its shot, where a shot is an exact set of files."""


class Lhd(Layout):
    name, wanted, old, fixed_depth = "lhd", "26", "7", 1

    def __init__(self):
        self.tops, self.settings = {"26": "2025-26th", "7": "2003_7th"}, {}

    def _below_campaign(self, shot):
        return [f"{name}/0-99/{name}-{shot}-{n}.zip" for name in ("Bolo", "FIR") for n in "123"]

    def shot(self, key):
        found = re.search(r"-(\d+)-\d+\.zip$", key)
        return found and int(found[1])


class Imas(Layout):
    name, wanted, old, fixed_depth = "imas", "iter", "jet", 3
    _RUN = re.compile(r"\w+/3/(\d+)/\d+/")

    def __init__(self):
        self.tops, self.settings = {"iter": "iter", "jet": "jet"}, {"settle": "0s"}

    def _below_campaign(self, shot):
        names = ("master.h5", "magnetics.h5", "equilibrium.h5", "more/notes.txt")
        return [f"3/{shot}/{run}/{name}" for run in (0, 1) for name in names]

    def shot(self, key):
        found = self._RUN.match(key)
        return found and int(found[1])

    def folder(self, key):
        found = self._RUN.match(key)
        return found and found[0]


LAYOUTS = {layout.name: layout for layout in (Lhd(), Imas())}


def is_below(key, folder):
    return key.startswith(f"{folder}/")


def collide(one, other):
    """Whether one is a file where the other needs a folder."""
    return is_below(one, other) or is_below(other, one)


def folders_of(key):
    parts = key.split("/")
    return ["/".join(parts[:depth]) for depth in range(1, len(parts))]
