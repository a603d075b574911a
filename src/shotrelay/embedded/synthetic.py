"""Small synthetic archives in the shapes of LHD's and ITER's. They hold random bytes, not data."""

import random
from collections.abc import Iterator
from pathlib import Path

_DIAGNOSTICS = {"Bolometer": 60_000, "FIR1": 250_000, "SXfluc": 30_000, "Thomson_YAG": 900_000}
_SHOTS = 12
_IDS = {"master": 2000, "equilibrium": 3_000_000, "magnetics": 1_500_000, "summary": 200_000}
MARKER = "DONE"


def archive(seed: int = 1998) -> Iterator[tuple[str, bytes]]:
    """Keys and contents: an old campaign, a new one, and some keys that fit no pattern."""
    chance = random.Random(seed)
    for folder, first, old in (("2003_7th", 45_095, True), ("2025-26th", 948_595, False)):
        for shot in range(first, first + _SHOTS):
            hundred = shot - shot % 100
            for name, mean in _DIAGNOSTICS.items():
                for sub_shot in range(1, 4 if shot % 6 == 0 else 2):
                    file = (
                        f"{name}{shot:06}-{sub_shot:03}.dat"
                        if old
                        else f"{name}-{shot}-{sub_shot}.zip"
                    )
                    size = int(mean * chance.uniform(0.5, 1.5) / (4 if old else 1))
                    yield f"{folder}/{name}/{hundred}-{hundred + 99}/{file}", chance.randbytes(size)
    yield (
        "index.html",
        b"<p>A synthetic archive in the shape of LHD's. It holds no real data.</p>\n",
    )
    yield "2025-26th/FIR1/948600-948699/FIR1-948600-9.zip\r", chance.randbytes(1000)


def write_pulse(entries: Path, number: int) -> str:
    """Writes a pulse shaped like an ITER IMAS entry, with its marker last. Returns its folder."""
    chance, folder = random.Random(number), f"iter/3/{number}/1"
    (entries / folder).mkdir(parents=True)
    for name, mean in _IDS.items():
        size = int(mean * chance.uniform(0.5, 1.5))
        (entries / folder / f"{name}.h5").write_bytes(chance.randbytes(size))
    (entries / folder / MARKER).touch()
    return folder
