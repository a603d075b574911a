"""The selection that a command's flags give."""

import glob
from bisect import bisect_left
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

from shotrelay.config import Source
from shotrelay.config.units import parse_selection
from shotrelay.domain.selection import Selection
from shotrelay.errors import UsageError
from shotrelay.text import decode

Texts = Sequence[str] | None


@dataclass(frozen=True)
class Asked:
    selection: Selection
    shots: tuple[int, ...]
    """Those that were named one by one."""
    campaigns: tuple[str, ...] = ()
    """The same for campaigns."""

    @classmethod
    def of(
        cls,
        campaigns: Texts,
        shots: Texts,
        diagnostics: Texts,
        keys: Texts,
        shot: Sequence[int] | None,
        key: Texts,
        source: Source | None = None,
    ) -> "Asked":
        """A `key` may start with the source's `url`."""
        shots = [*(shots or ()), *map(str, shot or ())]
        campaign_list, *lists = (
            ",".join(part) if part else None for part in (campaigns, shots, diagnostics, keys)
        )
        selection = parse_selection(
            campaign_list, lists[0], lists[1], lists[2], source.keys if source else None
        )
        exact = {
            glob.escape(one.removeprefix(f"{source.url}/" if source else "")) for one in key or ()
        }
        if "" in exact:
            raise UsageError("key: it is empty; write a file's path below the source's url")
        every = tuple(sorted(exact.union(selection.keys or ()))) or None
        single = (int(one) for part in shots for one in part.split(",") if one.strip().isdecimal())
        typed = [name.strip() for name in (campaign_list or "").split(",")]
        named = tuple(name for name in selection.sorted_campaigns or () if name in typed)
        return cls(replace(selection, keys=every), tuple(dict.fromkeys(single)), named)

    def required(self) -> "Asked":
        if self.selection == Selection():
            raise UsageError("choose files with --shots, --campaigns, --diagnostics or --keys")
        return self

    def unmatched(
        self, campaigns: Collection[str], shots: Collection[int | None], keys: Collection[bytes]
    ) -> list[str]:
        """What was asked for, and is not among what was found."""
        numbers = sorted(shot for shot in shots if shot is not None)
        lacking = [f"shot {shot}" for shot in self.shots if shot not in shots]
        for first, last in self.selection.shots or ():
            is_empty = bisect_left(numbers, first) == bisect_left(numbers, last + 1)
            if is_empty and not all(shot in self.shots for shot in range(first, last + 1)):
                lacking.append(f"shots {first}-{last}")
        lacking += [f"key {decode(key)}" for key in self.selection.exact_keys if key not in keys]
        # With more conditions, a campaign may well have nothing that meets them.
        if shots and self.selection.is_by_campaign:
            lacking += [f"campaign {name}" for name in self.campaigns if name not in campaigns]
        return lacking or ([] if shots else [f"file in {self.selection}"])
