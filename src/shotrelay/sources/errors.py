"""Why one file of a source can't be read as it was listed."""

from shotrelay.codes import Code, Fault
from shotrelay.errors import ShotrelayError, TemporaryError

CHANGED = Fault(
    Code.CHANGED, "it changed while it was read: the next scan will find the new version"
)
GONE = Fault(Code.GONE, "it vanished before it was read: the next scan will record that")


class ObjectError(ShotrelayError):
    """One object can't be read. The rest of the bucket may be fine."""


class BadResponseError(TemporaryError):
    """The server sent a bad response for one object. Another try may work."""

    code = Code.S3_UNAVAILABLE
