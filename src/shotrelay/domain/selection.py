"""Part of a source, as a rule or a backfill names it."""

import re
from dataclasses import dataclass

from shotrelay.domain.layouts import campaign_order


@dataclass(frozen=True)
class Selection:
    """None means any."""

    campaigns: frozenset[str] | None = None
    shots: tuple[int, int] | None = None
    diagnostics: tuple[str, ...] | None = None
    """Globs."""

    def touches(self, campaign: str) -> bool:
        return self.campaigns is None or campaign in self.campaigns

    def has_shot(self, number: int | None) -> bool:
        """Whether all files of the shot are selected, ignoring the campaign."""
        within = not self.shots or (number is not None and self.shots[0] <= number <= self.shots[1])
        return within and not self.diagnostics

    @property
    def sorted_campaigns(self) -> list[str] | None:
        return None if self.campaigns is None else sorted(self.campaigns, key=campaign_order)

    @property
    def diagnostics_regex(self) -> str:
        """In the syntax that Python and PostgreSQL share."""
        return f"^({'|'.join(map(_regex, self.diagnostics or ('*',)))})$"

    def __str__(self) -> str:
        parts = []
        if self.campaigns:
            parts.append(f"campaigns {', '.join(self.sorted_campaigns or ())}")
        if self.shots:
            parts.append("shots {}-{}".format(*self.shots))
        if self.diagnostics:
            parts.append(f"diagnostics {', '.join(self.diagnostics)}")
        return "; ".join(parts) or "everything"


def _regex(glob: str) -> str:
    def translate(part: re.Match[str]) -> str:
        if part[0] in "*?":
            return ".*" if part[0] == "*" else "."
        if part[2]:
            members = re.sub(r"(\w)-(\w)", lambda r: r[0] if r[1] <= r[2] else r[1], part[2])
            return f"[{'^' if part[1] else ''}{members}]"
        return part[0] if part[0].isalnum() or not part[0].isascii() else f"\\{part[0]}"

    return re.sub(r"\[(!?)((?:\w(?:-\w)?)+)\]|.", translate, glob, flags=re.DOTALL)
