"""The list of cases, and what each is given."""

import importlib
import pkgutil
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path

from bench import cases
from bench.results import Figure


@dataclass(frozen=True)
class Run:
    """Both directories are empty, and are removed after the case."""

    disk: Path
    memory: Path
    plots: Path
    scale: float
    """Sizes and durations are multiplied by this. Only figures at 1 are fit to quote."""


Measure = Callable[[Run], Iterable[Figure]]


@dataclass(frozen=True)
class Case:
    name: str
    measure: Measure
    programs: tuple[str, ...]
    root: bool

    @property
    def summary(self) -> str:
        return (self.measure.__doc__ or "").partition("\n")[0]


_CASES: dict[str, Case] = {}


def case(
    name: str, *, programs: tuple[str, ...] = (), root: bool = True
) -> Callable[[Measure], Measure]:
    """Register a function that yields figures. Without `programs` or `root` it is skipped."""

    def register(measure: Measure) -> Measure:
        _CASES[name] = Case(name, measure, programs, root)
        return measure

    return register


def all_cases() -> dict[str, Case]:
    for module in pkgutil.iter_modules(cases.__path__):
        importlib.import_module(f"{cases.__name__}.{module.name}")
    return dict(_CASES)
