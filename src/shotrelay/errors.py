"""Errors for users. Each message is one line that names the cause and, if known, the fix."""

import re

from shotrelay.codes import Code, Fault

_LIMITS = {
    "out of memory|Cannot allocate": "free some memory, or raise the limit (`ulimit -v`)",
    "Too many open files in system": "raise the sysctl fs.file-max",
    "Too many open files": "raise the limit with `ulimit -n 4096`",
    "Resource temporarily unavailable": "raise the limit on processes (`ulimit -u`)",
}


def fix_for_limit(error: object) -> str | None:
    """What to do if the error says that memory, open files or processes ran out."""
    return next((fix for text, fix in _LIMITS.items() if re.search(text, str(error))), None)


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
    """One volume's copy in a spool is missing or wrong. The site itself is fine."""

    code = Code.SPOOL_DAMAGED


class CancelledError(ShotrelayError):
    """The caller asked the work to stop."""

    code = Code.CANCELLED
