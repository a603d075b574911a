"""Finds files from whatever a person pastes: a shot, a key, a name, a part, a URL or a path."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from shotrelay import text
from shotrelay.catalog import Connection
from shotrelay.catalog.reports import coverage_grid, file_search
from shotrelay.catalog.reports.file_search import Browser, Files
from shotrelay.catalog.reports.progress import SourceState
from shotrelay.catalog.sites.space import SiteState

_SHOT = re.compile(r"(?:shot|pulse)?\s*#?(\d{1,18})", re.IGNORECASE)
_SPELT = re.compile(r"\\(?:[rnt]|x[0-9a-f]{2}|u[0-9a-f]{4}|U000[0-9a-f]{5})")


@dataclass(frozen=True)
class Hits:
    source: str
    found: Files
    shot: coverage_grid.Row[int] | None = None
    waiting: list[str] = field(default_factory=list)


def search(
    db: Connection,
    sources: Sequence[SourceState],
    stores: Sequence[SiteState],
    typed: str,
    after: bytes | None,
) -> tuple[list[Hits], bool]:
    """Also returns whether it could look at every key. It tries that if no index has a match."""
    hits = list(filter(None, (_indexed(db, source, stores, typed, after) for source in sources)))
    if hits or not typed.strip():
        return hits, True
    for source in sources:
        browser = Browser(db, source.name, [site.name for site in stores], after)
        if (found := browser.containing(text.encode(typed.strip()))) is None:
            return hits, False
        hits += [Hits(source.name, found)] * bool(found.files)
    return hits, True


def _indexed(
    db: Connection,
    source: SourceState,
    stores: Sequence[SiteState],
    typed: str,
    after: bytes | None,
) -> Hits | None:
    browser = Browser(db, source.name, [site.name for site in stores], after)
    if match := _SHOT.fullmatch(typed.strip()):
        number = int(match[1])
        found, waiting = browser.of_shot(number), file_search.why_waiting(db, source.name, number)
        if found.files or waiting:
            return Hits(source.name, found, coverage_grid.shot(db, source.name, number), waiting)
    roots = [source.url, *(f"{site.store}/{source.name}" for site in stores)]
    for key in dict.fromkeys(filter(None, _readings(typed, roots))):
        found = browser.beginning_with(key)
        if not found.files:
            found = browser.named(key)
        if found.files:
            return Hits(source.name, found)
    return None


def _readings(typed: str, roots: Sequence[str]) -> Iterator[bytes]:
    """As it was typed first, since a key may really hold a backslash or end in a space."""
    for words in (typed, typed.strip()):
        below = (words.removeprefix(f"{root}/") for root in roots if words.startswith(f"{root}/"))
        key = next(below, words)
        yield text.encode(key)
        yield text.encode(_SPELT.sub(_unspelt, key))


def _unspelt(match: re.Match[str]) -> str:
    char = match[0].encode().decode("unicode_escape")
    if match[0][1] == "x":
        return text.decode(bytes([ord(char)]))
    return match[0] if "\ud800" <= char <= "\udfff" else char
