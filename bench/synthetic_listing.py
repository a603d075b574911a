"""A synthetic listing in the shape of LHD's archive. Keys are computed, so none is in memory."""

import bisect
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import accumulate

# Year, files and TiB of cycles 1-25, from Yamanaka's slides on LHD's open data. The last three
# are made up, to reach the 22 million keys that the bucket has.
CAMPAIGNS = dict(
    enumerate(
        (
            *((1998, 10_949, 0.007), (1998, 42_063, 0.04), (1999, 147_463, 0.263)),
            *((2000, 168_368, 0.444), (2001, 213_867, 0.63), (2002, 153_470, 0.562)),
            *((2003, 222_538, 1.0), (2004, 367_879, 3.4), (2005, 612_506, 6.7)),
            *((2006, 143_156, 1.9), (2007, 711_431, 16.7), (2008, 584_386, 12.6)),
            *((2009, 579_008, 17.3), (2010, 748_787, 35.0), (2011, 888_271, 43.1)),
            *((2012, 804_657, 40.7), (2013, 1_278_307, 62.7), (2014, 937_069, 46.6)),
            *((2017, 1_669_605, 136.3), (2018, 1_234_487, 93.7), (2019, 1_367_519, 97.2)),
            *((2020, 1_457_055, 249.4), (2021, 1_670_475, 284.6), (2022, 1_393_957, 248.8)),
            *((2024, 948_115, 208.8), (2025, 1_216_000, 215.0), (2026, 1_216_000, 215.0)),
            (2027, 1_216_000, 215.0),
        ),
        start=1,
    )
)
LARGEST, NEWEST = "23", "28"
_KINDS = ("Bolometer", "CXS", "ECE", "FIR", "Halpha", "Magnetics", "NBI", "SoftX", "Thomson", "VUV")
# Six digits throughout, so that keys sort as their shots do.
_FIRST_SHOT = 100_000
_ETAG_STEP = 0x9E3779B97F4A7C15F39CC0605CEDC835


@dataclass(frozen=True)
class Campaign:
    """Each shot has one file of each diagnostic."""

    cycle: int
    folder: str
    diagnostics: list[str]
    first_shot: int
    shots: int
    mean_size: int


def campaigns(scale: float, first_shot: int = _FIRST_SHOT) -> Iterator[Campaign]:
    """`scale` multiplies the number of shots."""
    for cycle, (year, files, tebibytes) in CAMPAIGNS.items():
        width = min(150, 10 + 7 * cycle)
        folder = f"{year}-{cycle}{({1: 'st', 2: 'nd', 3: 'rd'}).get(cycle % 20, 'th')}"
        names = sorted(f"{_KINDS[n % 10]}{n // 10 or ''}" for n in range(width))
        shots = max(2, round(files * scale / width))
        yield Campaign(cycle, folder, names, first_shot, shots, int(tebibytes * 2**40 / files))
        first_shot += shots


class Keys:
    """A sorted sequence of every key."""

    def __init__(self, scale: float) -> None:
        self._folders = [(its, name) for its in campaigns(scale) for name in its.diagnostics]
        self._starts = [0, *accumulate(its.shots for its, _ in self._folders)]

    def __len__(self) -> int:
        return self._starts[-1]

    def __getitem__(self, index: int) -> str:
        return next(self.objects(index, index + 1))[0]

    def objects(self, start: int, stop: int) -> Iterator[tuple[str, int, str]]:
        """Key, size and ETag."""
        while start < stop:
            number = bisect.bisect_right(self._starts, start) - 1
            (its, name), end = self._folders[number], min(stop, self._starts[number + 1])
            folder, offset = f"{its.folder}/{name}", its.first_shot - self._starts[number]
            for index in range(start, end):
                shot, noise = index + offset, index * _ETAG_STEP % 2**128
                key = f"{folder}/{shot // 100}00-{shot // 100}99/{name}-{shot}-1.zip"
                yield key, its.mean_size // 2 + noise % its.mean_size, f"{noise:032x}"
            start = end
