"""Errors for users. Each message is one line that names the cause and, if known, the fix."""

import re
from typing import NamedTuple

from shotrelay.codes import Code, Fault


class Shortage(NamedTuple):
    """Memory, open files or processes ran out."""

    cause: str
    fix: str


# By text, since Python, its loader, libpq and PostgreSQL each have their own way to say it.
_SHORTAGES = {
    "MemoryError|out of memory|[Cc]an(not|'t) allocate|failed to map segment": Shortage(
        "there is not enough memory",
        "stop other programs, or raise the limit (`ulimit -v`, or the container's) to 2 GB or more",
    ),
    "Too many open files in system": Shortage(
        "this machine has too many open files", "raise the sysctl fs.file-max"
    ),
    "Too many open files|insufficient file descriptors": Shortage(
        "too many files are open", "raise the limit with `ulimit -n 4096`"
    ),
    "Resource temporarily unavailable|can't start new thread": Shortage(
        "can't start another thread or process",
        "raise the limits on memory (`ulimit -v`) and on processes (`ulimit -u`)",
    ),
}


def shortage(error: object) -> Shortage | None:
    said = f"{type(error).__name__}: {error}"
    return next((found for text, found in _SHORTAGES.items() if re.search(text, said)), None)


def fix_for_limit(error: object) -> str | None:
    return found.fix if (found := shortage(error)) else None


class ShotrelayError(Exception):
    """An error that a person must fix. Trying again won't help."""

    code = Code.FAILED

    def __init__(self, message: str, code: Code | None = None) -> None:
        super().__init__(message)
        self.code = code or self.code

    @property
    def fault(self) -> Fault:
        return Fault(self.code, str(self))


class UsageError(ShotrelayError):
    """The command line or the configuration asks for something that can't work."""

    code = Code.CONFIGURATION


class TemporaryError(ShotrelayError):
    """A temporary error, such as a broken connection."""


class FencedError(TemporaryError):
    """Another process has taken over the replica's lease."""

    code = Code.FENCED


class VersionError(FencedError):
    """The catalog and this shotrelay have different versions, so it must not use the catalog."""

    code = Code.CATALOG


class DamagedError(ShotrelayError):
    """One volume's copy in a spool or landing area is missing or wrong. The site itself is fine."""

    code = Code.SPOOL_DAMAGED


class CancelledError(ShotrelayError):
    """The caller asked the work to stop."""

    code = Code.CANCELLED
