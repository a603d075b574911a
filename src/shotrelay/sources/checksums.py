"""An object's own checksum: its ETag where that is made of MD5s, or else an additional one."""

import base64
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

Headers = dict[str, Any]
Ask = Callable[..., Headers]
"""HEAD of the object, with these options. It raises ObjectError unless it is as it was listed."""

_ETAG = re.compile(r"([0-9a-fA-F]{32})(?:-([1-9][0-9]{0,4}))?")
_ADDITIONAL = ("CRC64NVME", "SHA256", "SHA1", "CRC32C", "CRC32")
_MIB = 2**20
# The defaults of the AWS tools, s3cmd, rclone, MinIO's client and s5cmd, and round settings.
_USUAL_MIB = (5, 8, 10, 15, 16, 25, 32, 50, 64, 100, 128, 256, 512, 1024)


class NoPartsError(Exception):
    """The server gives no information about an object's parts."""


@dataclass(frozen=True)
class Checksum:
    """A checksum in the form that the agent takes."""

    kind: str
    digest: str
    cuts: tuple[tuple[int, ...], ...] = ()
    """For a checksum of the parts' checksums: their sizes, of which the last is repeated."""
    guessed: bool = False


def find(
    ask: Ask, etag: str, size: int, *, by_etag: bool, thorough: bool, encrypted: bool
) -> Checksum | None:
    """Find the object's checksum. Unless `thorough`, it guesses, so a mismatch may be false.

    With `encrypted`, it doesn't guess that the ETag is an MD5.
    """
    digest, parts = match.groups() if (match := _ETAG.fullmatch(etag)) else (None, None)
    if by_etag and digest and not (parts or thorough or encrypted):
        return Checksum("md5", digest.lower())
    if by_etag and digest and parts and not thorough:
        with suppress(NoPartsError):
            first = _part(ask, 1, int(parts), size)
            if not is_opaque(first) and _count(size, first["ContentLength"]) == int(parts):
                return Checksum("etag", digest.lower(), ((first["ContentLength"],),))
    whole, found = ask(ChecksumMode="ENABLED"), []
    if by_etag and digest and not is_opaque(whole):
        found.append(("etag" if parts else "md5", digest.lower(), int(parts or 0)))
    for name in (name for name in _ADDITIONAL if whole.get(f"Checksum{name}")):
        value, _, count = whole[f"Checksum{name}"].partition("-")
        of_parts = count or (whole.get("ChecksumType") == "COMPOSITE" and parts)
        found.append((name.lower(), base64.b64decode(value).hex(), int(of_parts or 0)))
    if not found:
        return None
    # Prefer a checksum of the whole object, which needs no part sizes.
    kind, value, count = min(found, key=lambda one: bool(one[2]))
    if not count:
        return Checksum(kind, value)
    try:
        return Checksum(kind, value, (_sizes(ask, count, size, thorough),))
    except NoPartsError:
        guesses = _usual_cuts(size, count) or ((_count(size, count),),)
        return Checksum(kind, value, guesses, guessed=True)


def is_opaque(headers: Headers) -> bool:
    """Encryption with KMS or a customer's key gives an ETag that only looks like an MD5."""
    kms = headers.get("ServerSideEncryption", "").startswith("aws:kms")
    return kms or "SSECustomerAlgorithm" in headers


def _count(size: int, part: int) -> int:
    return -(-size // part) if part else 0


def _part(ask: Ask, number: int, count: int, size: int) -> Headers:
    if count == 1:
        return ask()
    found = ask(PartNumber=number)
    if found["ContentLength"] == size and "PartsCount" not in found:
        raise NoPartsError
    return found


def _sizes(ask: Ask, count: int, size: int, thorough: bool) -> tuple[int, ...]:
    sizes = [_part(ask, 1, count, size)["ContentLength"]]
    if not thorough and _count(size, sizes[0]) == count:
        return (sizes[0],)
    sizes += (_part(ask, n, count, size)["ContentLength"] for n in range(2, count + 1))
    if sum(sizes) != size:
        raise NoPartsError
    return tuple(sizes)


def _usual_cuts(size: int, count: int) -> tuple[tuple[int], ...]:
    # For a huge file, tools grow the parts to the least that keeps their number in bounds.
    least = _count(_count(size, count), _MIB) * _MIB
    usual = {least, *(n * unit for n in _USUAL_MIB for unit in (_MIB, 10**6))}
    return tuple((part,) for part in sorted(usual) if _count(size, part) == count)
