"""How a source's keys give campaign, shot and diagnostic.

Every key has a place: one that fits no pattern has no shot, and perhaps no campaign.
"""

import re
from typing import NamedTuple, Protocol

NO_CAMPAIGN = ""


class Place(NamedTuple):
    campaign: str = NO_CAMPAIGN
    shot: int | None = None
    diagnostic: str | None = None


class Layout(Protocol):
    has_campaigns: bool

    def place(self, key: bytes) -> Place: ...

    def campaign_of(self, folder: bytes) -> str:
        """The campaign of every key below this top-level folder."""


class Plain:
    has_campaigns = False

    def place(self, key: bytes) -> Place:
        return Place()

    def campaign_of(self, folder: bytes) -> str:
        return NO_CAMPAIGN


class Lhd:
    """`2025-26th/Bolometer/948600-948699/Bolometer-948609-1.zip`. The campaign is the cycle."""

    has_campaigns = True

    _CYCLE = re.compile(rb"\d{4}[-_](\d{1,4})(?:st|nd|rd|th)")
    # Diagnostics end in digits and hold dashes, so both forms are anchored on the right.
    _DASHED = re.compile(rb"(.+)-(\d{1,18})-\d+\.[^/]+", re.DOTALL)
    _PADDED = re.compile(rb"(.+)(\d{6})-\d{3}\.[^/]+", re.DOTALL)

    def place(self, key: bytes) -> Place:
        parts = key.split(b"/")
        campaign = self.campaign_of(parts[0]) if len(parts) > 1 else NO_CAMPAIGN
        name = self._DASHED.fullmatch(parts[-1]) or self._PADDED.fullmatch(parts[-1])
        if campaign and len(parts) > 2:
            diagnostic: str | None = _label(parts[1])
        else:
            diagnostic = _label(name[1]) if name else None
        return Place(campaign, int(name[2]) if name else None, diagnostic)

    def campaign_of(self, folder: bytes) -> str:
        cycle = self._CYCLE.fullmatch(folder)
        return str(int(cycle[1])) if cycle else NO_CAMPAIGN


def _label(name: bytes) -> str:
    # The catalog's text columns take neither NUL nor broken UTF-8.
    return name.decode(errors="replace").replace("\0", "\ufffd")


LAYOUTS: dict[str, Layout] = {"lhd": Lhd(), "plain": Plain()}


def campaign_order(campaign: str) -> tuple[bool, int, str]:
    """A sort key: numbers by value, then names."""
    numeric = campaign.isascii() and campaign.isdigit()
    return (not numeric, int(campaign) if numeric else 0, campaign)
