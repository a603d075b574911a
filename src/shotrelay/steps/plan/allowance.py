"""Leaves out of a plan what its stores have no room for, or its egress budget doesn't allow."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress

from shotrelay import text
from shotrelay.agent.restore import Look
from shotrelay.catalog import Connection
from shotrelay.catalog.models import Step, Work
from shotrelay.catalog.plan.missing_files import Need
from shotrelay.catalog.plan.plans import Plan, VolumeRoute
from shotrelay.catalog.problems.problems import Problem
from shotrelay.catalog.sites import space
from shotrelay.catalog.totals import egress
from shotrelay.codes import Code
from shotrelay.domain.volume_cuts import Missing
from shotrelay.errors import ShotrelayError
from shotrelay.steps.context import Context
from shotrelay.steps.plan.routing import Router

# More than admission counts for a file, so that it refuses nothing that was just planned.
_BESIDE_A_FILE = 4608
_MOST_NAMED = 100
_WORTH_A_LOOK = 16 * 2**20


class Allowance:
    def __init__(self, ctx: Context, db: Connection, plan: Plan, router: Router) -> None:
        self._ctx, self._db, self._plan, self._router = ctx, db, plan, router
        self._settings = ctx.config.sources[plan.source]
        self._egress = egress.left(db, plan.source, plan.work)
        self._rooms: dict[str, space.Room | None] = {}
        self._taken = Counter[str]()
        self._measured = set[str]()
        self._looks = _MOST_NAMED
        self._named: list[tuple[str, Missing]] = []
        # By the site, or None for the budget.
        self._files, self._sizes = Counter[str | None](), Counter[str | None]()

    def take(
        self, file: Missing, need: Need, routes: Sequence[VolumeRoute]
    ) -> tuple[Missing, tuple[str, ...]]:
        """Returns the file with the sites that can have it. It counts only if all of them can."""
        sites = [site for route in routes for site in route.destinations]
        if self._plan.work == Work.RESTORE:
            return file, tuple(sites)
        full = [site for site in sites if not self._fits(file, need, site)]
        if full and (holes := self._holes(file)) > file.reusable:
            file = file._replace(reusable=holes)
            full = [site for site in sites if not self._fits(file, need, site)]
        for site in full:
            self._leave_out(file, site)
        paid = [s for r in routes if r.downloaded and not r.from_store for s in r.destinations]
        downloads = file.size if set(paid) - set(full) else 0
        if need.bare and {*paid} - {*need.bare} and {*paid} & {*need.bare}:
            downloads *= 2
        if self._egress is not None and downloads > self._egress:
            self._leave_out(file, None)
            full += paid
        if not full:
            for site in sites:
                self._taken[site] += _takes(file, need, site)
            self._egress = self._egress and self._egress - downloads
        return file, tuple(site for site in sites if site not in full)

    def _fits(self, file: Missing, need: Need, site: str) -> bool:
        if site not in self._rooms:
            self._rooms[site] = space.room(self._db, site)
        room = self._rooms[site]
        if not room or self._taken[site] + _takes(file, need, site) <= room.free:
            return True
        if site in self._measured:
            return False
        self._measured.add(site)
        if self._router.measure_again(site):
            del self._rooms[site]
        return self._fits(file, need, site)

    def _holes(self, file: Missing) -> int:
        """The catalog doesn't know them, so the origin is asked about the first large files."""
        if self._settings.in_s3 or file.size < _WORTH_A_LOOK or not self._looks:
            return 0
        self._looks -= 1
        with suppress(ShotrelayError):
            origin = self._ctx.sites.open(self._settings.origin)
            found = Look(self._settings.url, [file.key]).call(origin.agent, self._ctx.cancel)
            return min(file.size, found.holes[0] or 0)
        self._looks = 0
        return 0

    def _leave_out(self, file: Missing, site: str | None) -> None:
        self._files[site] += 1
        self._sizes[site] += file.size
        if site and self._files[site] <= _MOST_NAMED:
            self._named.append((site, file))

    def problems(self) -> Iterator[Problem]:
        source = self._plan.source

        def full(site: str, what: str, key: bytes | None) -> Problem:
            room = self._rooms[site] or space.Room(0, True)
            reason = (
                f"the store at {site} has no room for {what}, with "
                f"{text.size(room.free - self._taken[site])} left after this plan: free some "
                "space, or prune, evict or move some copies"
            )
            about = (site, key, None, self._plan.id)
            return Problem(
                source, Step.PLAN, Code.DISK_FULL, reason, *about, retryable=not room.is_exact
            )

        for site, file in self._named:
            if self._files[site] <= _MOST_NAMED:
                yield full(site, f"this file of {text.size(file.size)}", file.key)
        for where, files in self._files.items():
            what = text.amount(files, self._sizes[where])
            if where is None:
                budget = text.size(self._settings.egress_budget or 0)
                share = " beside the nightly sync" if self._plan.work.can_wait else ""
                reason = (
                    f"{what} must wait for the next month, because the budget of {budget} has "
                    f"no room left for them{share}: wait, or raise sources.{source}.egress_budget"
                )
                yield Problem(source, Step.PLAN, Code.EGRESS_BUDGET, reason, plan_id=self._plan.id)
            elif files > _MOST_NAMED:
                yield full(where, what, None)


def _takes(file: Missing, need: Need, site: str) -> int:
    return file.size - (0 if site in need.bare else file.reusable) + _BESIDE_A_FILE
