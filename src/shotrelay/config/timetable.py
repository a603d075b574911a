"""Times of the week, as people type them. Each parser raises a ValueError with the fix."""

import re
from datetime import time

from shotrelay.config.units import DASH, as_typed

_DAYS = ("monday", "tuesday", "wednesday", "thursday", "friday", "saturday", "sunday")
EVERY_DAY = frozenset(range(7))


def parse_days(value: object) -> frozenset[int]:
    """`"Mon-Fri"`, `"Sat, Sun"` or a list. Monday is 0."""
    typed = ",".join(map(str, value)) if isinstance(value, list) else str(value)
    days: set[int] = set()
    for part in as_typed(typed).rstrip(",").split(","):
        first, *rest = (_day(name) for name in re.split(DASH, part, maxsplit=1))
        length = (rest[0] - first) % 7 if rest else 0
        days.update((first + offset) % 7 for offset in range(length + 1))
    return frozenset(days)


def _day(name: str) -> int:
    typed = name.strip().lower()
    for number, day in enumerate(_DAYS):
        if len(typed) >= 3 and day.startswith(typed):
            return number
    raise ValueError(f'{name.strip()!r} is not a day: write days like "Mon-Fri" or "Sat, Sun"')


def parse_time(value: object) -> time:
    """`"08:00"`, `"8:00"`, `"24:00"`, or one of TOML's own times."""
    match = re.fullmatch(
        r"([01]?[0-9]|2[0-3]|24(?=:00$)):([0-5][0-9])(?::([0-5][0-9]))?", as_typed(value)
    )
    if not match:
        raise ValueError(f'{value!r} is not a time of day: write it like "08:00" or "18:30"')
    return time(int(match[1]) % 24, int(match[2]), int(match[3] or 0))
