"""Errors for users. Each message is one line that names the cause and, where known, the mend."""


class ShotrelayError(Exception):
    """A fault that a person must mend: trying again won't help."""


class UsageError(ShotrelayError):
    """The command line or the configuration asks for something that can't work."""


class PassingError(ShotrelayError):
    """A fault that may be gone on the next try, such as a broken connection."""


class FencedError(PassingError):
    """Another holder has taken the replica's lease over."""


class VersionError(FencedError):
    """The catalog is of another version than this shotrelay, which therefore may not touch it."""


class DamagedError(ShotrelayError):
    """One volume's copy in a spool is missing or wrong. The site itself is fine."""


class CancelledError(ShotrelayError):
    """The caller asked the work to stop."""
