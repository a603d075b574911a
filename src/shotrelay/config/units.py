"""Quantities as people type them. Each parser raises a ValueError with the fix."""

import re
import unicodedata
from collections.abc import Callable
from datetime import UTC, date, datetime, time, timedelta, tzinfo
from decimal import Decimal
from typing import NamedTuple, TypeVar

from shotrelay.domain.layouts import Layout
from shotrelay.domain.selection import Range, Selection, merged
from shotrelay.errors import UsageError

T = TypeVar("T")

_NUMBER = r"(\d+(?:_\d+)*(?:\.\d+)?|\.\d+)\s*"
_SIZE = re.compile(_NUMBER + r"([kKmMgGtTpP]?)([iI]?)(B|b|(?i:bytes?)|)")
_RATE = re.compile(
    _NUMBER + r"([kKmMgGtT]?)([iI]?)((?i:bits?|bytes?|b))\s*((?i:ps|(?:/|per)\s*s(?:ec|econd)?)|)"
)
DASH = r"(?:[-~\u2010-\u2015\u2212\u301c\u30fc]|\.\.)"
_RANGE = re.compile(rf"([0-9]+)\s*(?:{DASH}|to)\s*([0-9]+)")
_MOST_CAMPAIGNS = 10_000
_SECONDS = {
    unit: seconds
    for units, seconds in (
        ("ms", 0.001),
        ("s sec secs second seconds", 1),
        ("m min mins minute minutes", 60),
        ("h hr hrs hour hours", 3600),
        ("d day days", 86_400),
        ("w week weeks", 7 * 86_400),
    )
    for unit in units.split()
}
_LONGEST_SECONDS = 36_500 * 86_400


def as_typed(value: object) -> str:
    # NFKC turns full-width digits and no-break spaces into the plain ones.
    return unicodedata.normalize("NFKC", str(value)).strip()


def _quantity(value: object) -> str:
    if re.search(r"\d,\d", typed := as_typed(value)):
        raise ValueError(
            f"the comma in {value!r} could mark decimals or thousands: write 1.5 or 1500"
        )
    return typed


def _scale(number: str, prefix: str, binary: str) -> Decimal:
    power = " kmgtp".index(prefix.lower() or " ")
    base = Decimal(1024 if binary else 1000)
    return Decimal(number) * base**power


def parse_size(value: object) -> int:
    """Bytes."""
    match = _SIZE.fullmatch(_quantity(value))
    if not match:
        raise ValueError(f'{value!r} is not a size: write it like "64GiB" or "1.5 TB"')
    number, prefix, binary, unit = match.groups()
    if not prefix and (binary or not unit):
        raise ValueError(f'{value!r} has no unit: write it like "64GiB" or "1.5 TB"')
    if not unit and not binary:
        upper = prefix.upper()
        raise ValueError(
            f'{value!r} has no clear unit: write "{number}{upper}B" or "{number}{upper}iB"'
        )
    if unit == "b" and prefix.isupper() and not binary:
        raise ValueError(f'{value!r} could mean bits: write "{number}{prefix}B" for bytes')
    return _in_range(value, int(_scale(number, prefix, binary)), "1 B and 4 EB")


def parse_rate(value: object) -> int:
    """Bits per second."""
    match = _RATE.fullmatch(_quantity(value))
    # "8Gbit" is how tc writes a rate, but "8GB" is a size.
    if not match or not (match[5] or match[4].lower().startswith("bit")):
        raise ValueError(f'{value!r} is not a rate: give it a unit, like "8Gbps" or "1GB/s"')
    number, prefix, binary, unit, per = match.groups()
    if unit == "B" and per.isupper():
        raise ValueError(f'{value!r} could mean bits or bytes: write "Gbps" or "GB/s"')
    bits = 8 if unit == "B" or unit.lower().startswith("byte") else 1
    return _in_range(value, int(_scale(number, prefix, binary) * bits), "1 bps and 4 Ebps")


def parse_duration(value: object) -> timedelta:
    """`"60s"`, `"1.5 hours"` or `"1h 30min"`. Only zero needs no unit."""
    if str(value).strip() == "0":
        return timedelta()
    if re.search(r"\d\s*M(?![A-Za-z])", typed := _quantity(value)):
        raise ValueError(
            f'{value!r} could mean minutes or months: write "min", or a number of days'
        )
    typed = typed.lower()
    if re.search(r"\d\s*(months?|mo|years?|yrs?|y)\b", typed):
        raise ValueError(f'months and years differ in length: write {value!r} like "90 days"')
    parts = re.findall(_NUMBER + "([a-z]+)", typed)
    whole = re.fullmatch(rf"(?:{_NUMBER}[a-z]+\s*)+", typed)
    if not whole or any(unit not in _SECONDS for _, unit in parts):
        raise ValueError(f'{value!r} is not a duration: give it a unit, like "60s" or "30 days"')
    seconds = sum(float(number) * _SECONDS[unit] for number, unit in parts)
    if seconds > _LONGEST_SECONDS:
        raise ValueError(f"{value!r} is too long: write at most 100 years, in days")
    return timedelta(seconds=seconds)


def _in_range(value: object, parsed: int, limits: str) -> int:
    if not 0 < parsed < 2**62:
        raise ValueError(f"{value!r} is out of range: it must be between {limits}")
    return parsed


def parse_mode(value: object) -> int:
    """A file's permission bits."""
    match = re.fullmatch(r"(?:0o?)?([0-7]{3})", as_typed(value))
    readings = [int(match[1], 8)] if match else []
    if isinstance(value, int):
        # TOML gives both 640 and 0o640 as a plain number. Only one reading makes sense as a mode.
        readings.append(value)
    for mode in readings:
        owner, group, others = mode >> 6, mode >> 3 & 7, mode & 7
        if 4 <= owner <= 7 and not (group | others) & ~owner:
            return mode
    raise ValueError(
        f'{value!r} is not a valid file mode: write three octal digits, like "640", '
        "that let the owner read and give nobody more than the owner"
    )


def parse_campaigns(value: object) -> frozenset[str]:
    """`7`, `"7, 19-21"` or `[7, "19-21"]`."""
    items = value if isinstance(value, list) else [value]
    if any(isinstance(item, bool) or not isinstance(item, int | str) for item in items):
        raise ValueError(f'{value!r} names no campaigns: write it like "7, 19-21"')
    campaigns: set[str] = set()
    for part in re.split(r"[,;\u3001]", ",".join(map(as_typed, items))):
        if span := _RANGE.fullmatch(part := part.strip()):
            first, last = int(span[1]), int(span[2])
            if first > last:
                raise ValueError(f'the range {part!r} runs backwards: write "{last}-{first}"')
            if last - first > _MOST_CAMPAIGNS:
                raise ValueError(f"the range {part!r} is too long: leave it out to get everything")
            campaigns.update(map(str, range(first, last + 1)))
            # Two years may also be one campaign's name.
            campaigns.update([part] * (first >= 1000))
        elif "*" in part or "?" in part:
            raise ValueError(f"{part!r} has a wildcard: name each campaign, with commas between")
        elif named := re.fullmatch(r"(\D+)(\d{1,3})-\1(\d{1,3})", part):
            numbers = range(int(named[2]), int(named[3]) + 1)
            campaigns.update([part], (f"{named[1]}{n:0{len(named[2])}}" for n in numbers))
        elif part:
            campaigns.add(str(int(part)) if re.fullmatch("[0-9]+", part) else part)
    if not campaigns:
        raise ValueError('it names no campaign: write it like "7, 19-21", or leave it out')
    return frozenset(campaigns)


def parse_shots(value: object) -> tuple[Range, ...]:
    """`"41000-41050, 41077"`."""
    ranges: list[Range] = []
    for part in filter(None, map(str.strip, re.split(r"[,;\u3001]", as_typed(value)))):
        span = _RANGE.fullmatch(f"{part}-{part}" if part.isdigit() else part)
        if not span or len(part) > 50 or int(span[2]) >= 2**62:
            raise ValueError(f'{part!r} is not a range of shots: write it like "90000-90999"')
        if re.fullmatch(r"0\d\d", span[1]) and ranges:
            raise ValueError(f"the comma before {span[1]} could mark thousands: leave it out")
        first, last = int(span[1]), int(span[2])
        if first > last:
            raise ValueError(f'the range {part!r} runs backwards: write "{last}-{first}"')
        ranges.append((first, last))
    if not ranges:
        raise ValueError('it names no shot: write it like "90000-90999", or leave it out')
    return merged(ranges)


def parse_globs(value: object) -> tuple[str, ...]:
    globs = sorted({glob.strip() for glob in str(value).split(",")} - {""})
    if not globs or not all(map(str.isprintable, globs)):
        raise ValueError(f'{value!r} names nothing: write it like "Bolometer, FIR*"')
    return tuple(globs)


def parse_selection(
    campaigns: object = None,
    shots: object = None,
    diagnostics: object = None,
    keys: object = None,
    layout: Layout | None = None,
) -> Selection:
    return Selection(
        (layout or Layout()).campaigns_named(parsed("campaigns", parse_campaigns, campaigns)),
        parsed("shots", parse_shots, shots),
        parsed("diagnostics", parse_globs, diagnostics),
        parsed("keys", parse_globs, keys),
    )


def parse_age(value: object) -> timedelta:
    """A duration, which may be in years of 365 days or in months of 30."""
    if re.fullmatch(_NUMBER + "m", _quantity(value)):
        raise ValueError(f'{value!r} may be months or minutes: write it like "6mo" or "6min"')
    if long := re.fullmatch(_NUMBER + r"(y|yrs?|years?|mo|months?)", _quantity(value).lower()):
        value = f"{float(long[1]) * (365 if long[2][0] == 'y' else 30):f} days"
    return parse_duration(value)


def parse_moment(value: object, zone: tzinfo | None = None, *, end: bool) -> datetime:
    """A time, or the start or the `end` of a date. It is in `zone`, or else in the local one."""
    typed = as_typed(value)
    try:
        try:
            day = date.fromisoformat(typed)
            moment = datetime.combine(day, time(23, 59, 59) if end else time())
        except ValueError:
            moment = datetime.fromisoformat(typed)
        return (moment if moment.tzinfo else moment.replace(tzinfo=zone)).astimezone(UTC)
    except (ValueError, OverflowError):
        raise ValueError(
            f"{typed!r} is not a date: write it like 2031-03-31 or 2031-03-31T09:00"
        ) from None


class Price(NamedTuple):
    per_byte: float
    currency: str

    def of(self, size: int) -> float:
        return round(self.per_byte * size, 2)


def parse_price(value: object) -> Price:
    """`"0.114 USD/GB"`, `"$0.114/GB"` or `"90 EUR per TB"`."""
    pattern = rf"([^\d\s.-]*)\s*{_NUMBER}([^\d\s/]*?)\s*(?:/|\bper\b)\s*([kKMGTP]i?B)"
    if not (match := re.fullmatch(pattern, as_typed(value))):
        raise ValueError(f'{value!r} is not a price: write it with its unit, like "0.114 USD/GB"')
    return Price(float(match[2]) / parse_size(f"1{match[4]}"), match[1] or match[3])


def parsed(name: str, parse: Callable[[object], T], value: object) -> T | None:
    """For a flag or a field of a form, which may be left out."""
    try:
        return None if value is None else parse(value)
    except ValueError as error:
        raise UsageError(f"{name}: {error}") from None
