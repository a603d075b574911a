"""The table `[[embargoes]]`."""

from datetime import UTC
from typing import Annotated
from zoneinfo import ZoneInfo

from pydantic import BeforeValidator

from shotrelay.config.fields import Group, Name, Names, Table
from shotrelay.config.units import parse_campaigns, parse_mode, parse_moment
from shotrelay.domain import embargo

_ONLY_THE_GROUP = 0o640


def _moment(value: object) -> str:
    parse_moment(value, UTC, end=True)
    return str(value)


class Embargo(Table):
    source: Name
    sites: Names
    campaigns: Annotated[frozenset[str], BeforeValidator(parse_campaigns)] | None = None
    group: Group | None = None
    mode: Annotated[int, BeforeValidator(parse_mode)] | None = None
    until: Annotated[str, BeforeValidator(_moment)] | None = None

    def in_zone(self, zone: str) -> embargo.Embargo:
        """`zone` is its source's, and applies if `until` names none."""
        # People write the last year for "for ever", and not every zone can express its end.
        until = None if (self.until or "").startswith("9999") else self.until
        return embargo.Embargo(
            *(self.source, self.campaigns, frozenset(self.sites), self.group),
            self.mode or (_ONLY_THE_GROUP if self.group else None),
            parse_moment(until, ZoneInfo(zone), end=True) if until else None,
        )
