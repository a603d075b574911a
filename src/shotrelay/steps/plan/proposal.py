"""Works out the volumes for what is missing. A plan records them, and a forecast counts them."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import groupby, product

from shotrelay import text
from shotrelay.catalog import Connection
from shotrelay.catalog.delivery import drafts, shots
from shotrelay.catalog.models import Step, Work
from shotrelay.catalog.plan import backfills, missing_files, rules
from shotrelay.catalog.plan.missing_files import Need
from shotrelay.catalog.plan.plans import Plan, Proposed, VolumeRoute
from shotrelay.catalog.plan.rules import Rule
from shotrelay.catalog.problems.problems import Problem
from shotrelay.catalog.totals import coverage
from shotrelay.codes import Code
from shotrelay.domain import volume_cuts
from shotrelay.domain.volume_cuts import Limits, Missing
from shotrelay.steps.context import Context
from shotrelay.steps.plan.allowance import Allowance
from shotrelay.steps.plan.routing import Router

# Even a small plan is cut into this many volumes, so that its steps overlap.
_FEWEST_VOLUMES = 16
_SMALLEST_LIVE_VOLUME = 768 * 2**20
_LOST = "no good copy is left, in any store or at the source: restore it from a backup, and audit"


@dataclass
class Proposal:
    ctx: Context
    db: Connection
    source: str
    router: Router
    plan: Plan | None
    _found: list[Problem] = field(default_factory=list)
    _allowance: Allowance | None = None

    def volumes(self, plan_rules: Sequence[Rule]) -> Iterator[Proposed]:
        settings, work = self.ctx.config.sources[self.source], self.plan and self.plan.work
        only = missing_files.scope_of(self.db, self.plan, settings.keys.has_folders)
        campaigns, expected = self._where_to_look(plan_rules, only)
        smallest = _SMALLEST_LIVE_VOLUME if work and work.is_urgent else self.ctx.smallest_volume
        # If little is left to send, more volumes would only cost more tasks.
        ahead = bool(work and work.is_urgent) and self._has_gone_ahead(only, expected)
        fewest = len(self.ctx.config.sites[settings.origin].nodes) if ahead else _FEWEST_VOLUMES
        size = min(max(expected // fewest, smallest), settings.volume_size)
        if work == Work.REPAIR:
            plan_rules = ()
        stores = self.ctx.config.stores
        wanting = {site: rule for rule in reversed(plan_rules) for site in rule.sites}
        for site in sorted(wanting.keys() - set(stores)):
            self._note(Code.CONFIGURATION, self._no_store(wanting[site], site), site, None)
        if self.plan:
            self._allowance = Allowance(self.ctx, self.db, self.plan, self.router)
        for campaign in campaigns:
            self.router.enter(campaign)
            missing = missing_files.missing(
                self.db, self.source, campaign, plan_rules, stores, self.plan, only
            )
            for need, group in groupby(self._complete(missing), key=lambda pair: pair[0]):
                files = (file for _, file in group)
                if need.gone and not need.holders:
                    for file, site in product(files, need.lacking):
                        self._note(Code.NO_GOOD_COPY, _LOST, site, file.key)
                else:
                    yield from self._cut(campaign, need, files, size, alone=ahead)

    def _cut(
        self, campaign: str, need: Need, missing: Iterator[Missing], size: int, *, alone: bool
    ) -> Iterator[Proposed]:
        if not (choices := self.router.find(need)):
            return
        room, tightest = min(map(self.router.room, choices))
        any_size = all(map(self.router.takes_any_size, choices))
        layout = self.ctx.config.sources[self.source].keys
        fitting = self._fitting_trees if layout.named_shots else self._fitting
        files = fitting(missing, None if any_size else room, tightest)
        portion = min(self.router.portion(route, alone=alone) for route in choices)
        limits = Limits(size, portion, volume_cuts.MOST_DATA if any_size else room)
        while True:
            for_fewer = defaultdict[tuple[str, ...], list[Missing]](list)
            allowed = self._allowed(files, need, choices, for_fewer)
            for cut in volume_cuts.cut(allowed, limits, layout.tree):
                self.ctx.cancel.check()
                for route in choices:
                    is_bare = route.destinations[0] in need.bare
                    its = replace(cut, reusable=0, twins=0) if is_bare else cut
                    yield Proposed(campaign, its, route, cut.image_size > room, need.age > 0)
            if not for_fewer:
                return
            for sites, some in for_fewer.items():
                fewer = need._replace(lacking=sites, bare=tuple(s for s in need.bare if s in sites))
                yield from self._cut(campaign, fewer, iter(some), size, alone=alone)

    def _allowed(
        self,
        files: Iterator[Missing],
        need: Need,
        choices: Sequence[VolumeRoute],
        for_fewer: dict[tuple[str, ...], list[Missing]],
    ) -> Iterator[Missing]:
        """Puts aside those that only some of the sites can have, and stops when they are many."""
        every = sum(len(route.destinations) for route in choices)
        for file in files:
            if not self._allowance:
                yield file
                continue
            file, sites = self._allowance.take(file, need, choices)
            if len(sites) == every:
                yield file
            elif sites:
                for_fewer[sites].append(file)
                if len(for_fewer[sites]) == volume_cuts.MOST_ENTRIES:
                    return

    def _has_gone_ahead(self, only: missing_files.Scope | None, size: int) -> bool:
        return only is not None and 2 * drafts.size_of(self.db, self.source, only) > size

    def problems(self) -> list[Problem]:
        """The problems that `volumes` has found so far."""
        limits = self._allowance.problems() if self._allowance else ()
        return [*self.router.problems(self.source, self.plan), *self._found, *limits]

    def _no_store(self, rule: Rule, site: str) -> str:
        """The configuration's own rule is checked when it is loaded, so this is a backfill."""
        lack, fix = "is not in shotrelay.toml", "Add the site"
        if site in self.ctx.config.sites:
            lack, fix = "has no store", f"Set sites.{site}.store"
        return (
            f"backfill {rule.id} wants {self.source} at {site}, which {lack}. "
            f"{fix}, or drop the rule (`shotrelay rules drop {rule.id}`)"
        )

    def _complete(self, missing: Iterator[tuple[Need, Missing]]) -> Iterator[tuple[Need, Missing]]:
        """Leaves out the files of shots that are still changing, unless a store has them."""
        settings = self.ctx.config.sources[self.source]
        waiting = shots.waiting(self.db, self.source) if settings.keys.has_folders else None
        if not waiting:
            return missing
        return (p for p in missing if p[0].holders or settings.keys.folder(p[1].key) not in waiting)

    def _where_to_look(
        self, plan_rules: Sequence[Rule], only: missing_files.Scope | None
    ) -> tuple[list[str], int]:
        """The campaigns in which files may be missing, and an estimate of the missing bytes."""
        if only is not None:
            sizes = missing_files.sizes(self.db, self.source, only)
            return list(sizes), sum(sizes.values())
        if all(rule.nightly for rule in plan_rules):
            gaps = [
                row
                for row in coverage.read(self.db, [self.source], away_too=True)
                if not row.complete and row.site in rules.sites_of(plan_rules, row.campaign)
            ]
            lacking: dict[str, int] = {}
            for gap in gaps:
                size = gap.wanted_bytes - gap.verified_bytes
                lacking[gap.campaign] = max(size, lacking.get(gap.campaign, 0))
            # Coverage doesn't count a damaged copy that is gone from the source.
            for campaign, size in missing_files.sizes(
                self.db, self.source, missing_files.damaged()
            ).items():
                lacking.setdefault(campaign, size)
            return list(lacking), sum(lacking.values())
        selections = [rule.selection for rule in plan_rules]
        names = (n for one in selections for n in coverage.campaigns(self.db, self.source, one))
        size = max(backfills.size_of(self.db, self.source, one) or 0 for one in selections)
        return list(dict.fromkeys(names)), size

    def _fitting_trees(
        self, files: Iterable[Missing], room: int | None, site: str
    ) -> Iterator[Missing]:
        """As `_fitting`, but an MDSplus tree goes with all its files or with none."""
        tree = self.ctx.config.sources[self.source].keys.tree
        for _, members in groupby(files, key=lambda file: tree(file.key) or file.revision):
            fitting = list(self._fitting(its := list(members), room, site))
            if len(fitting) == len(its):
                yield from its
                continue
            for file in fitting:
                reason = "it waits for another file of its tree, which is too large"
                self._note(Code.TOO_LARGE, reason, site, file.key)

    def _fitting(self, files: Iterable[Missing], room: int | None, site: str) -> Iterator[Missing]:
        """Yields the files that fit into a volume and a spool. Each other file gets a problem."""
        for file in files:
            if (footprint := volume_cuts.footprint(file)) > volume_cuts.MOST_DATA:
                reason = (
                    f"this file has {text.size(file.size)}, but a volume holds at most 15 TiB: "
                    "split the file"
                )
                self._note(Code.TOO_LARGE, reason, site, file.key)
                continue
            needed = volume_cuts.EMPTY_IMAGE + footprint
            if room is None or needed <= room:
                yield file
                continue
            # In bytes, since rounded sizes could look equal.
            reason = (
                f"with its metadata this file needs {needed:,} bytes, but the spool at {site} has "
                f"room for only {room:,}: raise sites.{site}.spool_size. Only a file that goes "
                "from a directory to directory stores, by the native engine, needs no spool"
            )
            self._note(Code.TOO_LARGE, reason, site, file.key)

    def _note(self, code: Code, reason: str, site: str, key: bytes | None) -> None:
        plan_id = self.plan.id if self.plan else None
        self._found.append(
            Problem(self.source, Step.PLAN, code, reason, site, key, plan_id=plan_id)
        )
