"""Formats values for people to read."""

import difflib
import os
import re
from collections.abc import Iterable, Sequence


def printable(text: str | bytes) -> str:
    """Escapes control characters, so that a key can't move the cursor or fake a log line."""
    plain = decode(text) if isinstance(text, bytes) else text
    if plain.isprintable():
        return plain
    return "".join(
        char if char.isprintable() or char == "\u3000" else _escaped(char) for char in plain
    )


def _escaped(char: str) -> str:
    if "\udc80" <= char <= "\udcff":
        return f"\\x{ord(char) - 0xDC00:02x}"
    return char.encode("unicode_escape").decode()


def decode(key: bytes) -> str:
    """Bytes that aren't UTF-8 become lone surrogates, as in Python's file names."""
    return key.decode(errors="surrogateescape")


def encode(key: str | os.PathLike[str]) -> bytes:
    return os.fspath(key).encode(errors="surrogateescape")


def without_commands(message: str) -> str:
    """A message puts a command in brackets if the Replication page has a button that does it."""
    return re.sub(r" \(`shotrelay [^`]*`\)", "", message)


def size(count: float) -> str:
    return _scaled(count, ("B", "kB", "MB", "GB", "TB", "PB"))


def rate(bps: float) -> str:
    return _scaled(bps, ("bps", "kbps", "Mbps", "Gbps", "Tbps"))


def _scaled(value: float, units: Sequence[str]) -> str:
    power = 0
    while abs(value) >= 999.5 and power < len(units) - 1:
        value /= 1000
        power += 1
    return f"{value:.3g} {units[power]}"


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def amount(files: int, total: float) -> str:
    return f"{count(files, 'file')} ({size(total)})"


def suggestion(word: str, known: Iterable[str]) -> str:
    choices = list(known)
    if nearest := difflib.get_close_matches(word.lower(), choices, n=1):
        return f"did you mean {nearest[0]}?"
    return f"choose one of {', '.join(choices)}" if choices else "none is configured yet"


def duration(seconds: float) -> str:
    for unit, length in (("days", 86_400), ("hours", 3600), ("minutes", 60)):
        if seconds >= 2 * length:
            return f"{seconds / length:,.1f} {unit}"
    return f"{seconds:.0f} s"
