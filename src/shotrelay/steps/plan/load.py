"""What a plan would move, for the person who must approve it."""

from collections import Counter
from collections.abc import Iterator
from itertools import islice

from shotrelay import text
from shotrelay.catalog.plan.plans import Proposed
from shotrelay.catalog.problems.problems import MOST_KEYS_SHOWN
from shotrelay.domain.layouts import campaign_order


class Load:
    def __init__(self) -> None:
        self.size = 0
        self.first_revisions: list[int] = []
        self._files, self._sizes = Counter[tuple[str, str]](), Counter[tuple[str, str]]()

    def add(self, volume: Proposed) -> None:
        cut, part = volume.cut, (volume.campaign, ", ".join(volume.route.destinations))
        self.size += cut.size - cut.twins
        self._files[part] += cut.files
        self._sizes[part] += cut.size - cut.twins
        self.first_revisions += islice(cut.revisions, MOST_KEYS_SHOWN - len(self.first_revisions))

    def __str__(self) -> str:
        return text.amount(self._files.total(), self.size)

    def lines(self) -> Iterator[str]:
        for part in sorted(self._files, key=lambda part: campaign_order(part[0])):
            of = f" of campaign {part[0]}" if part[0] else ""
            yield f"{text.amount(self._files[part], self._sizes[part])}{of} to {part[1]}"
