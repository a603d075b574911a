"""Figures, and how they are shown and kept."""

import json
import os
from dataclasses import asdict, dataclass
from datetime import UTC, datetime
from pathlib import Path


@dataclass(frozen=True)
class Figure:
    name: str
    value: float
    unit: str = ""
    at_least: float | None = None
    at_most: float | None = None
    note: str = ""

    @property
    def missed(self) -> bool:
        too_low = self.at_least is not None and self.value < self.at_least
        return too_low or (self.at_most is not None and self.value > self.at_most)

    def __str__(self) -> str:
        bounds = ("at least", self.at_least), ("at most", self.at_most)
        remarks = [f"target {words} {bound:g}" for words, bound in bounds if bound is not None]
        remarks += filter(None, ["MISSED" if self.missed else "", self.note])
        return f"{self.name:<62} {self.value:>9.4g} {self.unit:<7} {'; '.join(remarks)}".rstrip()


def save(path: Path, figures: list[Figure], scale: float) -> None:
    record = {
        "measured_at": datetime.now(UTC).isoformat(timespec="seconds"),
        "kernel": os.uname().release,
        "cores": os.cpu_count(),
        "scale": scale,
        "figures": [asdict(figure) for figure in figures],
    }
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(record, indent=2) + "\n")
