"""Finds each volume's route: from the nearest copy, and around what is paused or down."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence

from shotrelay.catalog.models import Step
from shotrelay.catalog.plan.missing_files import Need
from shotrelay.catalog.plan.plans import BrokenLink, Plan, VolumeRoute
from shotrelay.catalog.problems.problems import Problem
from shotrelay.codes import Code
from shotrelay.domain import embargo, routes
from shotrelay.domain.embargo import Embargo
from shotrelay.domain.routes import Route
from shotrelay.errors import TemporaryError
from shotrelay.steps.context import Context
from shotrelay.steps.sites.check_site import Readiness, prepare

_VOLUMES_IN_A_SPOOL = 3


class Router:
    """Finds routes for one source. It logs in to a site only when a route leads through it."""

    def __init__(
        self,
        ctx: Context,
        source: str,
        paused: frozenset[str],
        broken: Sequence[BrokenLink] = (),
        *,
        create_stores: bool = True,
        live: Mapping[str, int] | None = None,
        embargoes: Sequence[Embargo] = (),
        restoring: bool = False,
    ) -> None:
        """For a live plan, `live` has the spool size of each site that needs no new check."""
        self._live = live is not None
        self._embargoes, self._restoring = embargoes, restoring
        self._in_force: list[Embargo] = []
        self._barred = frozenset[str]()
        self._cut_off: dict[str, Embargo] = {}
        self._ctx = ctx
        self._name = source
        self._source = ctx.config.sources[source]
        self._paused = paused
        self._broken = broken
        self._create_stores = create_stores
        self.sites = {site: Readiness(spool) for site, spool in (live or {}).items()}
        self.unserved: set[str] = set()
        self._unconfirmed: set[str] = set()

    def confirm(self, stores: Collection[str]) -> None:
        """Checks these stores, even if no volume will go there."""
        asked = set(stores) - self._paused
        self._ask(asked - self.sites.keys())
        self._unconfirmed = {site for site in asked if self.sites[site].fault}

    def _ask(self, sites: Collection[str]) -> None:
        found = prepare(self._ctx, sites, create_stores=self._create_stores)
        self.sites |= {site: ready.for_source(self._name) for site, ready in found.items()}

    def measure_again(self, site: str) -> bool:
        """Returns whether it did, which is only needed for a live plan."""
        if self._live:
            self._ask([site])
        return self._live

    def enter(self, campaign: str) -> None:
        """The next routes are for this campaign. No embargo keeps the origin from its source."""
        self._in_force = embargo.on(self._embargoes, campaign)
        others = self._ctx.config.sites.keys() - {self._source.origin}
        self._barred = embargo.barred(self._in_force, others)

    def find(self, need: Need) -> list[VolumeRoute]:
        """The routes to the sites that lack a file: one for each copy that is nearest to a site."""
        if need.bare:
            others = tuple(site for site in need.lacking if site not in need.bare)
            groups = (need._replace(lacking=sites, bare=()) for sites in (others, need.bare))
            return [route for group in groups for route in self.find(group)]
        while True:
            choices = self._best(need, self._barred)
            unasked = {site for route in choices for site in route.tree} - self.sites.keys()
            if not unasked:
                unserved = set(need.lacking) - _served(choices)
                if unserved and self._barred:
                    cut_off = unserved & _served(self._best(need, frozenset()))
                    self._cut_off |= dict.fromkeys(cut_off, self._in_force[0])
                    unserved -= cut_off
                self.unserved |= unserved
                return choices
            self._ask(unasked)

    def room(self, route: VolumeRoute) -> tuple[int, str]:
        """The largest image size that fits each spool on the route, and the tightest site."""
        return min(
            ((size - (0 if self._live else kept)) // copies, site)
            for site, size, kept, copies in self._spools(route)
        )

    def takes_any_size(self, route: VolumeRoute) -> bool:
        """Whether a file can go from store to store on this route, and so needs no spool."""
        config, hops = self._ctx.config, [(up, site) for site, up in route.tree.items() if up]
        landing = {site for _, site in hops}.union(route.destinations)
        return (
            not (route.downloaded or self._restoring)
            and config.sites[route.start].direct
            and config.are_native(hops)
            and all(config.sites[s].lands_in_store and not self.sites[s].fault for s in landing)
        )

    def portion(self, route: VolumeRoute, *, alone: bool) -> int:
        """The largest image size at which several volumes fit into each spool at once.

        For live work they must also fit into the space that is kept for it. A volume that is
        `alone` may take it all.
        """
        portion = self.room(route)[0] // (1 if alone else _VOLUMES_IN_A_SPOOL)
        live = (kept // copies for _, _, kept, copies in self._spools(route) if kept)
        own = (size // (1 if alone else 2) for size in live)
        return min([portion, *own]) if self._live else portion

    def _spools(self, route: VolumeRoute) -> Iterator[tuple[str, int, int, int]]:
        for site, upstream in route.tree.items():
            size = self.sites[site].spool_bytes
            copies = 2 if route.downloaded and not upstream else 1
            yield site, size, self._ctx.config.kept_for_live(site, size), copies

    def _best(self, need: Need, barred: frozenset[str]) -> list[VolumeRoute]:
        down = {name for name, site in self.sites.items() if not site.spool_bytes}
        faulty = {name for name, site in self.sites.items() if site.fault}
        avoid, links = down | self._paused, self._links(without_broken=True)
        trees = {}
        # Any copy is better than reading the source again.
        holders = [site for site in need.holders if site not in faulty]
        # A copy that breaks an embargo serves only if nothing else can.
        allowed = [site for site in holders if site not in barred]
        for site in allowed or (holders if need.gone or need.repair else ()):
            either_way = links + self._backwards() if need.repair else links
            trees[site, True] = routes.reachable(either_way, site, avoid | (barred - {site}))
        if not need.gone:
            origin = self._source.origin
            trees[origin, False] = routes.reachable(links, origin, avoid | barred)
        served: dict[tuple[str, bool], list[str]] = defaultdict(list)
        for site in need.lacking:
            reaching = [start for start in trees if site in trees[start]]
            if reaching and (self._restoring or site not in faulty):
                served[min(reaching, key=lambda s: (not s[1], _hops(trees[s], site)))].append(site)
        return [
            VolumeRoute(
                routes.leading_to(trees[start], sites), tuple(sites), start[1], self._in_s3(*start)
            )
            for start, sites in served.items()
        ]

    def _links(self, *, without_broken: bool) -> list[tuple[str, str]]:
        broken = {link[:2] for link in self._broken if without_broken}
        pairs = ((link.sender, link.receiver) for link in self._ctx.config.links)
        return [pair for pair in pairs if pair not in broken]

    def _backwards(self) -> list[tuple[str, str]]:
        broken = {link[:2] for link in self._broken}
        pairs = ((link.receiver, link.sender) for link in self._ctx.config.links)
        return [pair for pair in pairs if pair not in broken]

    def _in_s3(self, site: str, from_store: bool) -> bool:
        return self._ctx.config.sites[site].store_in_s3 if from_store else self._source.in_s3

    def problems(self, source: str, plan: Plan | None) -> Iterator[Problem]:
        """The faults of sites and links. They fail the run only where no other route was found.

        A paused site fails only a backfill, a move or a restore.
        """
        plan_id = plan.id if plan else None
        unpaused = routes.reachable(
            self._links(without_broken=False), self._source.origin, self._paused
        )
        waiting = {site for site in self.unserved if site not in unpaused and self._paused}
        stranded = self.unserved - waiting
        for link in self._broken:
            yield Problem(
                source,
                Step.TRANSFER,
                link.code,
                link.reason,
                link.receiver,
                None,
                link.volume,
                plan_id,
                bool(stranded),
            )
        for name, site in sorted(self.sites.items()):
            blocking = bool(stranded) or name in self._unconfirmed
            if site.fault and (name in stranded | self._unconfirmed or not site.spool_bytes):
                retryable = blocking and isinstance(site.fault, TemporaryError)
                yield Problem(
                    source,
                    Step.PLAN,
                    site.fault.code,
                    str(site.fault),
                    name,
                    None,
                    None,
                    plan_id,
                    blocking,
                    retryable,
                )
        for name in sorted(stranded):
            if not self.sites.get(name, Readiness()).fault:
                reason = (
                    f"{name}: no route to it is up. Fix the sites and links that lead to it, and "
                    "sync again"
                )
                yield Problem(source, Step.PLAN, Code.NO_ROUTE, reason, name, plan_id=plan_id)
        for name, cause in sorted(self._cut_off.items()):
            reason = (
                f"{name}: there is no route to it, because {cause}. Add a link that goes round "
                "the other sites, or add a relay to the embargo's sites"
            )
            yield Problem(source, Step.PLAN, Code.NO_ROUTE, reason, name, plan_id=plan_id)
        for name in sorted(waiting):
            state = (
                "is paused" if name in self._paused else "can only be reached through a paused site"
            )
            reason = (
                f"{name} {state}: it gets its files after that site is resumed (`shotrelay resume`)"
            )
            backfill = bool(plan and (plan.rule_id or plan.request))
            yield Problem(
                source, Step.PLAN, Code.PAUSED, reason, name, plan_id=plan_id, blocking=backfill
            )


def _hops(tree: Route, site: str) -> int:
    return len(routes.leading_to(tree, [site]))


def _served(choices: Sequence[VolumeRoute]) -> set[str]:
    return {site for route in choices for site in route.destinations}
