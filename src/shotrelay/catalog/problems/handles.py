"""A problem's short name, which is the same each time that the problem is found."""

import hashlib

_LENGTH = 12


def handle_of(source: str, step: str, site: str | None, key: bytes | None, code: str) -> str:
    subject = b"" if key is None else b"/" + key
    whole = f"{source}\n{step}\n{site or ''}\n{code}\n".encode() + subject
    return hashlib.sha256(whole).hexdigest()[:_LENGTH]
