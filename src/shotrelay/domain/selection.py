"""Part of a source, as a rule or a command names it."""

import json
import re
from collections.abc import Iterable
from dataclasses import asdict, dataclass, replace
from typing import Any

from shotrelay.domain.layouts import campaign_order
from shotrelay.text import encode, printable

Range = tuple[int, int]
_TOKEN = re.compile(r"\[([*?[])\]|\[([!^]?)(-?(?:[\w.](?:-\w)?)+-?)\]|.", re.DOTALL)


@dataclass(frozen=True)
class Selection:
    """A file must match all the parts that are given. None means any."""

    campaigns: frozenset[str] | None = None
    shots: tuple[Range, ...] | None = None
    """In order, and no two touch."""
    diagnostics: tuple[str, ...] | None = None
    """Globs."""
    keys: tuple[str, ...] | None = None
    """Globs, whose `*` also matches `/`."""
    without: tuple["Selection", ...] = ()

    def touches(self, campaign: str) -> bool:
        whole = Selection(frozenset([campaign]))
        within = self.campaigns is None or campaign in self.campaigns
        return within and not any(part.covers(whole) for part in self.without)

    def has_shot(self, campaign: str, number: int | None) -> bool:
        """Whether all files of the shot are selected."""
        shots = None if number is None else ((number, number),)
        return self.covers(Selection(frozenset([campaign]), shots))

    def covers(self, other: "Selection") -> bool:
        """Whether it surely has all of `other`."""
        globs = ((self.diagnostics, other.diagnostics), (self.keys, other.keys))
        return (
            _has_all(self.campaigns, other.campaigns)
            and (self.shots is None or (_common(self.shots, other.shots or ()) == other.shots))
            and all(_has_all(ours, theirs) for ours, theirs in globs)
            and not any(part.meets(other) for part in self.without)
        )

    def meets(self, other: "Selection") -> bool:
        """Whether a file may be in both."""
        return not (
            (self.campaigns and other.campaigns and self.campaigns.isdisjoint(other.campaigns))
            or (self.shots and other.shots and not _common(self.shots, other.shots))
            or any(part.covers(other) for part in self.without)
            or any(part.covers(self) for part in other.without)
        )

    def minus(self, other: "Selection") -> "Selection | None":
        """None if nothing is left."""
        if not self.meets(other):
            return self
        if other.covers(self):
            return None
        if self.campaigns and other.campaigns and replace(other, campaigns=None).covers(self):
            return replace(self, campaigns=self.campaigns - other.campaigns)
        return replace(self, without=(*self.without, other))

    def within(self, other: "Selection") -> "Selection":
        """What is in both. They must meet."""
        both = Selection(
            self.campaigns & other.campaigns
            if self.campaigns and other.campaigns
            else self.campaigns or other.campaigns,
            _common(self.shots, other.shots)
            if self.shots and other.shots
            else self.shots or other.shots,
            self.diagnostics or other.diagnostics,
            self.keys or other.keys,
            tuple(dict.fromkeys((*self.without, *other.without))),
        )
        globs = Selection(diagnostics=other.diagnostics, keys=other.keys)
        if globs.covers(both):
            return both
        return replace(both, without=(*both.without, Selection(without=(globs,))))

    @property
    def sorted_campaigns(self) -> list[str] | None:
        return None if self.campaigns is None else sorted(self.campaigns, key=campaign_order)

    @property
    def span(self) -> Range | None:
        """Its first and its last shot."""
        return (self.shots[0][0], self.shots[-1][1]) if self.shots else None

    @property
    def named_parts(self) -> set[str]:
        """Which of campaigns, shots, diagnostics and keys it goes by."""
        return set(self.typed).union(*(part.named_parts for part in self.without))

    @property
    def is_by_campaign(self) -> bool:
        return self == Selection(self.campaigns)

    @property
    def exact_keys(self) -> list[bytes]:
        """The keys that are named by globs without a wildcard."""
        return [encode(start(glob)) for glob in self.keys or () if not has_wildcard(glob)]

    @property
    def key_globs(self) -> list[str]:
        return list(filter(has_wildcard, self.keys or ()))

    def as_json(self) -> dict[str, Any]:
        parts = {"campaigns": self.sorted_campaigns, "without": [p.as_json() for p in self.without]}
        return asdict(replace(self, without=())) | parts

    @classmethod
    def from_json(cls, parts: dict[str, Any]) -> "Selection":
        return cls(
            frozenset(parts["campaigns"] or ()) or None,
            tuple((first, last) for first, last in parts["shots"] or ()) or None,
            tuple(parts["diagnostics"] or ()) or None,
            tuple(parts["keys"] or ()) or None,
            tuple(map(cls.from_json, parts["without"])),
        )

    @property
    def details(self) -> str | None:
        """All of it as text, unless its campaigns, span and diagnostics say everything."""
        is_plain = self == Selection.stored(self.campaigns, self.span, self.diagnostics, None)
        return None if is_plain else json.dumps(self.as_json())

    @classmethod
    def stored(
        cls,
        campaigns: Iterable[str] | None,
        span: Range | None,
        diagnostics: Iterable[str] | None,
        details: str | None,
    ) -> "Selection":
        if details:
            return cls.from_json(json.loads(details))
        shots = (span,) if span else None
        return cls(frozenset(campaigns or ()) or None, shots, tuple(diagnostics or ()) or None)

    @property
    def typed(self) -> dict[str, str]:
        """Its parts as a person would type them, but for `without`."""
        shots = (f"{a}-{b}" if a != b else str(a) for a, b in self.shots or ())
        named = {
            "campaigns": self.sorted_campaigns,
            "shots": list(shots),
            "diagnostics": self.diagnostics,
            "keys": self.keys,
        }
        return {name: ", ".join(values) for name, values in named.items() if values}

    def __str__(self) -> str:
        parts = [f"{name} {values}" for name, values in self.typed.items()]
        less = "".join(f", without ({part})" for part in self.without)
        return printable(("; ".join(parts) or "everything") + less)


def merged(ranges: Iterable[Range]) -> tuple[Range, ...]:
    found: list[Range] = []
    for first, last in sorted(ranges):
        if found and first <= found[-1][1] + 1:
            found[-1] = (found[-1][0], max(last, found[-1][1]))
        else:
            found.append((first, last))
    return tuple(found)


def _common(ours: Iterable[Range], theirs: tuple[Range, ...]) -> tuple[Range, ...]:
    pairs = ((max(a, c), min(b, d)) for a, b in ours for c, d in theirs)
    return tuple(pair for pair in pairs if pair[0] <= pair[1])


def _has_all(ours: Iterable[str] | None, theirs: Iterable[str] | None) -> bool:
    return ours is None or (theirs is not None and set(theirs) <= set(ours))


def _is_wild(part: re.Match[str]) -> bool:
    return part[0] in "*?" or bool(part[3])


def has_wildcard(glob: str) -> bool:
    return any(map(_is_wild, _TOKEN.finditer(glob)))


def start(glob: str) -> str:
    """What every match starts with."""
    found = []
    for part in _TOKEN.finditer(glob):
        if _is_wild(part):
            break
        found.append(part[1] or part[0])
    return "".join(found)


def regex(globs: Iterable[str]) -> str:
    """In the syntax that PostgreSQL and the agent share."""

    def translate(part: re.Match[str]) -> str:
        if part[0] in "*?":
            return ".*" if part[0] == "*" else "."
        if part[3]:
            members = re.sub(r"(\w)-(\w)", lambda r: r[0] if r[1] <= r[2] else r[1], part[3])
            return f"[{'^' if part[2] else ''}{members}]"
        char = part[1] or part[0]
        return f"\\{char}" if char in "\\.^$|()[]{}*+?" else char

    return f"^({'|'.join(_TOKEN.sub(translate, glob) for glob in globs)})$"
