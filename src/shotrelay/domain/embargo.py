"""An embargo says which sites may have some campaigns, and who may read them there."""

from collections.abc import Iterable
from dataclasses import dataclass
from datetime import datetime

from shotrelay.domain.selection import Selection


@dataclass(frozen=True)
class Embargo:
    source: str
    campaigns: frozenset[str] | None
    sites: frozenset[str]
    group: str | None
    mode: int | None
    until: datetime | None

    @property
    def selection(self) -> Selection:
        return Selection(self.campaigns)

    def __str__(self) -> str:
        what = f"{self.selection} of {self.source}" if self.campaigns else self.source
        end = f" until {self.until.astimezone():%Y-%m-%d %H:%M %Z}" if self.until else ""
        return f"an embargo keeps {what} at {', '.join(sorted(self.sites)) or 'its origin'}{end}"


def on(embargoes: Iterable[Embargo], campaign: str) -> list[Embargo]:
    return [one for one in embargoes if one.selection.touches(campaign)]


def barred(embargoes: Iterable[Embargo], sites: Iterable[str]) -> frozenset[str]:
    """Those of the sites that one of the embargoes leaves out."""
    every = frozenset(sites)
    return frozenset[str]().union(*(every - one.sites for one in embargoes))


def readers(embargoes: Iterable[Embargo], campaign: str) -> tuple[str | None, int | None]:
    """The group of the campaign's copies, and the most open mode that they may have."""
    group, mode = None, None
    for one in on(embargoes, campaign):
        group = group or one.group
        if one.mode is not None:
            mode = one.mode & (0o777 if mode is None else mode)
    return group, mode
