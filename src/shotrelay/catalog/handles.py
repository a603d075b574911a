"""A problem's short name, which is the same each time that the problem is found."""

import functools
import hashlib
import re

_LENGTH = 12

# Only what is known to differ between two tries is left out. A handle that changes costs a red
# night, but one that two faults share would hide the second.
_PASSING_DETAILS = re.compile(
    "|".join(
        (
            r"(?<!\S)\S*-\d{6,}-[0-9a-f]{6}\b\S*",  # A volume's name, or a path with one in it.
            r"(?:request|host) ?id: ?\S*",
            r"\b[0-9a-f]{16,}\b",
            r"\d{4}[-/]\d\d[-/]\d\d[ T]\d\d:\d\d[\d:.]*",
            r"\b\d[\d,.]* ?(?:[kMGTP]i?B|B|bytes?|m?s|seconds?|minutes?|hours?|days?)\b",
            r"(?<=[\d\]]):\d{4,5}\b",  # A port.
            r"\b(?:port|pid|lease) \d+",
        )
    ),
    re.IGNORECASE,
)


def handle_of(source: str, step: str, site: str | None, key: bytes | None, reason: str) -> str:
    subject = b"" if key is None else b"/" + key
    whole = f"{source}\0{step}\0{site or ''}\0{_gist(reason)}\0".encode() + subject
    return hashlib.sha256(whole).hexdigest()[:_LENGTH]


@functools.lru_cache(maxsize=256)
def _gist(reason: str) -> str:
    return _PASSING_DETAILS.sub("#", reason)
