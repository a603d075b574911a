"""Parses the objects in a page of an S3 listing, because botocore's parser is too slow."""

import re
from datetime import datetime
from typing import Any, NamedTuple
from urllib.parse import quote, unquote_plus
from xml.etree import ElementTree

import botocore.parsers
import botocore.utils

from shotrelay.text import printable

_END = b"</ListBucketResult>"
_UNSAFE_IN_XML = re.compile(rb"&#x([0-9A-Fa-f]{1,4});|&#([0-9]{1,5});|[%+]|[^ -~]")


class Object(NamedTuple):
    key: str
    size: int
    mtime_ns: int
    token: str


def take_objects(
    response_dict: dict[str, Any], customized_response_dict: dict[str, Any], **_: Any
) -> None:
    """For botocore's `before-parse`. The page gets `Objects`, and botocore parses the rest."""
    if _END not in (body := response_dict["body"]):
        return
    try:
        root = ElementTree.fromstring(body if b"<EncodingType>url<" in body else _encoded(body))
        space = root.tag.removesuffix("ListBucketResult")
        key, size, time, etag = (space + tag for tag in ("Key", "Size", "LastModified", "ETag"))
        objects = []
        for found in root.findall(f"{space}Contents"):
            if not (name := found.findtext(key)):
                raise ValueError("an object has no key")
            modified = _parse_time(found.findtext(time))
            its_token = token(found.findtext(etag, ""), modified)
            objects.append(
                Object(unquote_plus(name), int(found.findtext(size, "")), modified, its_token)
            )
    except (ElementTree.ParseError, ValueError) as error:
        raise botocore.parsers.ResponseParserError(f"the listing is damaged ({error})") from None
    root[:] = (child for child in root if child.tag != f"{space}Contents")
    customized_response_dict["Objects"] = objects
    # botocore may have taken a body that it couldn't parse for a 500.
    response_dict.update(body=ElementTree.tostring(root), status_code=200)


def token(etag: str, mtime_ns: int) -> str:
    # A proxy that may compress an answer marks its ETag as weak.
    return printable(etag.removeprefix("W/").strip('"')) or f"{mtime_ns // 10**9}.0"


def nanoseconds(time: datetime | None) -> int:
    """The time in whole seconds, since a listing may be more exact than an object's headers."""
    return int(time.timestamp()) * 10**9 if time else 0


def _parse_time(text: str | None) -> int:
    if not text:
        return 0
    quick = text.endswith("Z")
    return nanoseconds((datetime.fromisoformat if quick else botocore.utils.parse_timestamp)(text))


def _encoded(body: bytes) -> bytes:
    """URL-encode the keys, for a server that ignores `encoding-type=url`.

    An XML parser would refuse a whole page for one control character, and read CR as LF.
    """

    def encoded(match: re.Match[bytes]) -> bytes:
        if match[1] or match[2]:
            char = chr(int(match[1], 16) if match[1] else int(match[2]))
            return quote(char, errors="replace").encode()
        return quote(match[0]).encode()

    def element(match: re.Match[bytes]) -> bytes:
        return match[1] + _UNSAFE_IN_XML.sub(encoded, match[2])

    body = re.sub(rb"(<Key>|<Prefix>)([^<]*)", element, body)
    return body.replace(_END, b"<EncodingType>url</EncodingType>" + _END)
