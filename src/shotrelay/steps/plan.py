"""plan: cuts what is missing into volumes, and makes a replica for each site on their route."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import groupby

import sqlalchemy as sa

from shotrelay import cutting, routes, text
from shotrelay.catalog import coverage, outcomes, plans, problems, registry, replicas
from shotrelay.catalog.models import Step
from shotrelay.catalog.plans import Plan
from shotrelay.catalog.problems import Problem
from shotrelay.cutting import Limits, Missing
from shotrelay.errors import PassingError
from shotrelay.routes import Route
from shotrelay.steps.context import Context, log
from shotrelay.steps.prepare import Readiness, prepare
from shotrelay.steps.release import release_unneeded

# Even a small plan is cut into this many volumes, so that its steps overlap...
_FEWEST_VOLUMES = 16
# ...but not into smaller ones than this, since each volume has a fixed cost.
_SMALLEST_VOLUME = 128 * 2**20
_VOLUMES_IN_A_SPOOL = 3


def plan(ctx: Context, source: str) -> int:
    """Returns the plan's id."""
    ctx.config.source(source)
    with ctx.catalog.transaction() as db:
        registry.register(db, ctx.config)
    with ctx.catalog.transaction() as db:
        replicas.cancel_other_sources(db, list(ctx.config.sources))
        new = plans.create(db, source)
    plan_round(ctx, new)
    return new.id


def plan_round(ctx: Context, plan: Plan) -> None:
    release_unneeded(ctx, leftovers=True)
    coverage.refresh(ctx.catalog, plan.source)
    with ctx.catalog.transaction() as db:
        gaps = [row for row in coverage.read(db, [plan.source]) if not row.complete]
    lacking: dict[str, list[str]] = defaultdict(list)
    bytes_lacking: dict[str, int] = defaultdict(int)
    for gap in gaps:
        lacking[gap.campaign].append(gap.site)
        bytes_lacking[gap.site] += gap.wanted_bytes - gap.verified_bytes

    ways = _find_ways(ctx, plan.source, set(bytes_lacking))
    size = max(max(bytes_lacking.values(), default=0) // _FEWEST_VOLUMES, _SMALLEST_VOLUME)
    size = min(size, ctx.config.sources[plan.source].volume_size)
    with ctx.catalog.transaction() as db:
        plans.begin_round(db, plan)
        problems.record(db, ways.problems(plan))
        planner = _Planner(ctx, db, plan, ways, size)
        for campaign, sites in lacking.items():
            planner.add_campaign(campaign, [site for site in sites if ways.serves(site)])
        left = outcomes.standing(db, plan)
    volumes = text.count(left.volumes_left, "volume")
    log.info(f"{plan.source} has {volumes} to deliver ({text.size(left.size_left)})")


@dataclass(frozen=True)
class _Ways:
    """The routes from the origin, round the sites that are down."""

    tree: Route
    sites: dict[str, Readiness]
    destinations: set[str]

    def serves(self, site: str) -> bool:
        return site in self.tree and not self.sites[site].fault

    def problems(self, plan: Plan) -> Iterator[Problem]:
        if all(map(self.serves, self.destinations)):
            return
        for site in sorted({*self.sites, *self.destinations}):
            fault = self.sites.get(site, Readiness()).fault
            if fault or (site in self.destinations and not self.serves(site)):
                reason = str(fault or f"{site}: every route to it crosses a site that is down")
                passing = isinstance(fault, PassingError)
                yield Problem(
                    plan.source, Step.PLAN, reason, site, plan_id=plan.id, mendable=passing
                )


def _find_ways(ctx: Context, source: str, destinations: set[str]) -> _Ways:
    sites: dict[str, Readiness] = {}
    while True:
        down = frozenset(name for name, site in sites.items() if not site.spool_bytes)
        everywhere = ctx.config.reachable(ctx.config.sources[source].origin, down)
        tree = routes.leading_to(everywhere, destinations)
        if not (unasked := [site for site in tree if site not in sites]):
            return _Ways(tree, sites, destinations)
        sites |= prepare(ctx, unasked, destinations)


@dataclass(frozen=True)
class _Planner:
    ctx: Context
    db: sa.Connection
    plan: Plan
    ways: _Ways
    volume_size: int

    def add_campaign(self, campaign: str, sites: list[str]) -> None:
        if not sites:
            return
        staged = self.ctx.config.sources[self.plan.source].in_s3
        missing = plans.missing(self.db, self.plan.source, campaign, sites)
        for destinations, group in groupby(missing, key=lambda pair: pair[0]):
            route = routes.leading_to(self.ways.tree, destinations)
            room, tightest = min(
                (self.ways.sites[site].spool_bytes // (2 if staged and not upstream else 1), site)
                for site, upstream in route.items()
            )
            files = self._fitting((file for _, file in group), room, tightest)
            for cut in cutting.cut(files, Limits(self.volume_size, room // _VOLUMES_IN_A_SPOOL)):
                self.ctx.cancel.check()
                plans.add_volume(self.db, self.plan, campaign, cut, route, destinations, staged)

    def _fitting(self, files: Iterable[Missing], room: int, site: str) -> Iterator[Missing]:
        for file in files:
            if cutting.EMPTY_IMAGE + cutting.footprint(file) <= room:
                yield file
                continue
            reason = (
                f"its {text.size(file.size)} don't fit through the spool at {site}, which takes "
                f"files up to {text.size(room)}: raise sites.{site}.spool_size"
            )
            problem = Problem(
                self.plan.source, Step.PLAN, reason, site, file.key, None, self.plan.id
            )
            problems.record(self.db, [problem])
