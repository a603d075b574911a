"""What a backfill would cost, and how long it would take."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import UTC, datetime

from shotrelay import text
from shotrelay.catalog import Connection
from shotrelay.catalog.models import Step, Work
from shotrelay.catalog.plan import rules
from shotrelay.catalog.plan.plans import VolumeRoute
from shotrelay.catalog.plan.rules import Rule
from shotrelay.catalog.problems.problems import Problem
from shotrelay.catalog.sites import pauses
from shotrelay.catalog.totals import timings
from shotrelay.catalog.totals.egress import left as egress_left
from shotrelay.domain.embargo import Embargo
from shotrelay.steps.context import Context
from shotrelay.steps.plan.proposal import Proposal
from shotrelay.steps.plan.routing import Router

# Logging in, planning, starting the engines and clearing up.
_FIXED_SECONDS = 4


@dataclass(frozen=True)
class StepTime:
    step: Step
    place: str
    size: int
    seconds: float | None
    """None if the step has no configured rate and has never been measured."""
    measured: bool

    def __str__(self) -> str:
        return f"{self.step} {'over' if self.step == Step.TRANSFER else 'at'} {self.place}"


@dataclass(frozen=True)
class Room:
    site: str
    spool_bytes: int
    store_needs: int
    store_free: int | None
    nodes: int

    @property
    def enough(self) -> bool:
        return self.store_free is None or self.store_needs <= self.store_free


@dataclass(frozen=True)
class Forecast:
    files: int
    size: int
    volumes: int
    seconds: float
    steps: list[StepTime]
    rooms: list[Room]
    egress_bytes: int
    egress_cost: float | None
    currency: str
    needs_approval: bool
    problems: list[Problem]
    reusable: int
    """The most that the sites may have already."""
    egress_left: int | None
    """What the budget still allows a backfill in this month."""
    withheld: list[Embargo]

    @property
    def limit(self) -> StepTime | None:
        timed = (step for step in self.steps if step.seconds)
        return max(timed, key=lambda step: step.seconds or 0, default=None)

    @property
    def ok(self) -> bool:
        return all(room.enough for room in self.rooms) and not any(
            p.blocking for p in self.problems
        )

    def summary(self) -> Iterator[str]:
        volumes = text.count(self.volumes, "volume")
        files = text.count(self.files, "file")
        yield f"It would move {files} ({text.size(self.size)}) in {volumes}"
        if self.reusable:
            yield f"The sites may have {text.size(self.reusable)} of that, which would be reused"
        if limit := self.limit:
            basis = "as measured" if limit.measured else "at its set rate"
            yield f"Time: about {text.duration(self.seconds)}, limited by {limit} ({basis})"
        if unknown := [str(step) for step in self.steps if step.seconds is None]:
            yield f"Never measured, and so left out of the time: {', '.join(unknown)}"
        for room in self.rooms:
            line = f"{room.site}: spool of {text.size(room.spool_bytes)}"
            line += f" or more at each of {room.nodes} nodes" if room.nodes > 1 else ""
            if room.store_needs:
                free = (
                    "no limit" if room.store_free is None else f"{text.size(room.store_free)} free"
                )
                line += f"; the store needs {text.size(room.store_needs)} and has {free}"
            yield line if room.enough else f"{line}: NOT ENOUGH"
        if self.egress_bytes:
            cost = "set egress_price to see its cost"
            if self.egress_cost is not None:
                cost = f"{self.egress_cost:,.2f} {self.currency}".rstrip()
            yield f"Egress from S3: {text.size(self.egress_bytes)}, {cost}"
        if self.egress_left is not None and self.egress_bytes > self.egress_left:
            yield f"egress_budget allows {text.size(self.egress_left)} this month: the rest waits"
        yield from (f"Some of it is left out, because {embargo}" for embargo in self.withheld)
        if self.needs_approval:
            yield "It is above confirm_above, so it would wait for approval"
        yield from (f"Problem: {problem}" for problem in self.problems[:20])


def forecast(ctx: Context, rule: Rule) -> Forecast:
    """Estimate the backfill without adding it. The time assumes that the links are free."""
    source = ctx.config.sources[rule.source]
    loads = Counter[tuple[Step, str]]()
    files = size = volumes = egress = reusable = twins = 0
    with ctx.catalog.transaction() as db:
        embargoes = rules.embargoes(db, rule.source)
        router = Router(
            ctx, rule.source, pauses.paused(db), create_stores=False, embargoes=embargoes
        )
        proposal = Proposal(ctx, db, rule.source, router, None)
        for _, cut, route, *_ in proposal.volumes(rules.under_embargoes(db, rule.source, [rule])):
            files, size, volumes = files + cut.files, size + cut.size, volumes + 1
            egress += cut.size if route.downloaded and not route.from_store else 0
            reusable, twins = reusable + cut.reusable, twins + cut.twins
            for step, place in _steps(route):
                load = cut.likely_image_size if step == Step.TRANSFER else cut.size
                loads[step, place] += load - cut.twins
        steps = [_time(ctx, db, rule.source, *where, load) for where, load in loads.items()]
        allowed = egress_left(db, rule.source, Work.BACKFILL)
    times = [step.seconds or 0 for step in steps]
    slowest = max(times, default=0)
    price = source.egress_price
    return Forecast(
        *(files, size, volumes),
        # The steps run in parallel, except at the start of the first volume and the end of the
        # last.
        seconds=_FIXED_SECONDS + slowest + (sum(times) - slowest) / volumes if volumes else 0,
        steps=steps,
        rooms=[
            Room(
                *(name, site.spool_bytes, loads[Step.PUBLISH, name], site.store_free),
                nodes=len(ctx.config.sites[name].nodes),
            )
            for name, site in sorted(router.sites.items())
        ],
        egress_bytes=egress,
        egress_cost=price and price.of(egress),
        currency=price.currency if price else "",
        needs_approval=source.confirm_above is not None and size - twins > source.confirm_above,
        problems=proposal.problems(),
        reusable=reusable,
        egress_left=allowed,
        withheld=[
            one
            for one in embargoes
            if set(rule.sites) - one.sites and one.selection.meets(rule.selection)
        ],
    )


def _steps(route: VolumeRoute) -> Iterator[tuple[Step, str]]:
    if route.downloaded and not route.from_store:
        yield Step.STAGE, route.start
    yield Step.PACK, route.start
    for site, upstream in route.tree.items():
        if upstream:
            yield Step.TRANSFER, f"{upstream}>{site}"
        if site in route.destinations:
            yield Step.PUBLISH, site


def _time(ctx: Context, db: Connection, source: str, step: Step, place: str, size: int) -> StepTime:
    link = next((link for link in ctx.config.links if link.name == place), None)
    if link:
        known = {rate: timings.measured_bps(db, step, place, rate) for rate in link.rates}
        seconds = link.seconds_for(8 * size, datetime.now(UTC), lambda rate: known[rate] or rate)
        return StepTime(step, place, size, seconds, any(known.values()))
    settings = ctx.config.sources[source]
    reads = step == (Step.STAGE if settings.in_s3 else Step.PACK) and place == settings.origin
    set_bps = settings.read_rate if reads else None
    measured = timings.measured_bps(db, step, place, set_bps)
    bps = measured or set_bps
    return StepTime(step, place, size, 8 * size / bps if bps else None, bool(measured))
