"""The volumes that would bring what is missing. A plan records them; a forecast only counts."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import groupby

import sqlalchemy as sa

from shotrelay import cutting, text
from shotrelay.catalog import backfills, coverage, plans, rules
from shotrelay.catalog.models import Step
from shotrelay.catalog.plans import Plan, Way
from shotrelay.catalog.problems import Problem
from shotrelay.catalog.rules import Rule
from shotrelay.cutting import Cut, Limits, Missing
from shotrelay.steps.context import Context
from shotrelay.steps.ways import Ways

# Even a small plan is cut into this many volumes, so that its steps overlap.
_FEWEST_VOLUMES = 16
_VOLUMES_IN_A_SPOOL = 3


@dataclass
class Proposal:
    ctx: Context
    db: sa.Connection
    source: str
    ways: Ways
    plan: Plan | None
    _found: list[Problem] = field(default_factory=list)

    def volumes(self, wishes: Sequence[Rule]) -> Iterator[tuple[str, Cut, Way]]:
        """Each with its campaign."""
        campaigns, expected = self._where_to_look(wishes)
        size = max(expected // _FEWEST_VOLUMES, self.ctx.smallest_volume)
        size = min(size, self.ctx.config.sources[self.source].volume_size)
        stores = [name for name, site in self.ctx.config.sites.items() if site.store]
        for site in sorted({site for rule in wishes for site in rule.sites} - set(stores)):
            reason = (
                f"a rule asks for {site}, which has no store: set sites.{site}.store, or drop it"
            )
            self._note(reason, site, None)
        coming = plans.on_its_way(self.plan) if self.plan else sa.false()
        for campaign in campaigns:
            missing = plans.missing(self.db, self.source, campaign, wishes, stores, coming)
            for need, group in groupby(missing, key=lambda pair: pair[0]):
                if not (ways := self.ways.find(need)):
                    continue
                room, tightest = min(map(self.ways.room, ways))
                files = self._fitting((file for _, file in group), room, tightest)
                for cut in cutting.cut(files, Limits(size, room // _VOLUMES_IN_A_SPOOL)):
                    self.ctx.cancel.check()
                    for way in ways:
                        yield campaign, cut, way

    def problems(self) -> list[Problem]:
        """Those that the volumes so far ran into."""
        return [*self.ways.problems(self.source, self.plan), *self._found]

    def _where_to_look(self, wishes: Sequence[Rule]) -> tuple[list[str], int]:
        """The campaigns that may lack something, and roughly how many bytes."""
        if all(rule.nightly for rule in wishes):
            gaps = [
                row
                for row in coverage.read(self.db, [self.source])
                if not row.complete and row.site in rules.sites_of(wishes, row.campaign)
            ]
            lacking: dict[str, int] = {}
            for gap in gaps:
                size = gap.wanted_bytes - gap.verified_bytes
                lacking[gap.campaign] = max(size, lacking.get(gap.campaign, 0))
            return list(lacking), sum(lacking.values())
        (rule,) = wishes
        campaigns = coverage.campaigns(self.db, self.source, rule.selection)
        return campaigns, backfills.size_of(self.db, self.source, rule.selection) or 0

    def _fitting(self, files: Iterable[Missing], room: int, site: str) -> Iterator[Missing]:
        for file in files:
            if cutting.EMPTY_IMAGE + cutting.footprint(file) <= room:
                yield file
                continue
            reason = (
                f"its {text.size(file.size)} don't fit through the spool at {site}, which takes "
                f"files up to {text.size(room)}: raise sites.{site}.spool_size"
            )
            self._note(reason, site, file.key)

    def _note(self, reason: str, site: str, key: bytes | None) -> None:
        plan_id = self.plan.id if self.plan else None
        self._found.append(Problem(self.source, Step.PLAN, reason, site, key, plan_id=plan_id))
