"""Chooses the file and the route for `doctor`'s rehearsal of a source, and reports each site."""

import functools
from collections.abc import Collection, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from datetime import UTC, datetime

from shotrelay.admin.check_result import CheckResult, check, failure
from shotrelay.admin.rehearsal import BadSampleError, Rehearsal
from shotrelay.config import Config
from shotrelay.domain import embargo, routes
from shotrelay.errors import ShotrelayError
from shotrelay.sites import Node, Sites
from shotrelay.sources import Sources
from shotrelay.sources.interface import Listed

_LARGEST = 2**30
_TRIES = 3


@dataclass(frozen=True)
class SampleRoute:
    config: Config
    sites: Sites
    sources: Sources
    source: str
    wanted: Collection[str]
    """The sites that are to have the source."""
    paused: Collection[str]
    broken: Collection[str]
    """The sites whose store can't be used, and the links that carry nothing."""

    @property
    def _origin(self) -> str:
        return self.config.sources[self.source].origin

    def results(
        self, files: Sequence[Listed], usable: dict[str, list[Node]]
    ) -> Iterator[CheckResult]:
        """It takes as many rounds as it needs to use every node."""
        awake = {site: its for site, its in usable.items() if its and site not in self.paused}
        for turn in range(max(map(len, awake.values())) if self._origin in awake else 0):
            nodes = {site: its[turn % len(its)] for site, its in awake.items()}
            for site, result in self._round(files, nodes).items():
                if turn < max(1, len(usable[site])):
                    yield result

    def _round(self, files: Sequence[Listed], nodes: dict[str, Node]) -> dict[str, CheckResult]:
        subject = f"sample of {self.source} at {nodes[self._origin].title}"
        result = CheckResult(subject, "skipped", "its first files are all over 1 GiB")
        small = [file for file in files if file[2] <= _LARGEST]
        small.sort(key=lambda file: (len(self._barred(file)), file[2]))
        # One file may be archived, or be changing.
        for file in small[:_TRIES]:
            try:
                return dict(self._rehearse(file, nodes))
            except BadSampleError as error:
                result = failure(subject, error)
            except ShotrelayError as error:
                return {self._origin: failure(subject, error)}
        return {self._origin: result}

    def _barred(self, file: Listed) -> frozenset[str]:
        campaign = self.config.sources[self.source].keys.place(file[0]).campaign
        in_force = embargo.on(self.config.embargoes_at(self.source, datetime.now(UTC)), campaign)
        return embargo.barred(in_force, self.config.sites) - {self._origin}

    def _rehearse(self, file: Listed, nodes: dict[str, Node]) -> Iterator[tuple[str, CheckResult]]:
        """Raises if the origin fails."""
        config, name, barred = self.config, self.source, self._barred(file)
        links = [(one.sender, one.receiver) for one in config.links if one.name not in self.broken]
        reached = routes.reachable(links, self._origin, barred | (config.sites.keys() - nodes))
        route = routes.leading_to(reached, [self._origin, *self.wanted])
        tried, arrived = set[str](), set[str]()
        with ExitStack() as held:
            rehearsal = Rehearsal(config, self.sites, self.sources, name, file, route, nodes, held)
            for site, upstream in route.items():
                if upstream and upstream not in arrived:
                    continue
                subject = f"sample of {name} at {nodes[site].title}"
                publish = site in self.wanted and site not in self.broken
                bring = functools.partial(rehearsal.bring, site, publish=publish)
                result = check(subject, bring) if upstream else CheckResult(subject, "ok", bring())
                tried.add(site)
                if result.status == "ok":
                    arrived.add(site)
                yield site, result
        for site in sorted(set(self.wanted) - tried):
            why = "it is paused" if site in self.paused else "the sample didn't get that far"
            why = "an embargo keeps its first files from there" if site in barred else why
            yield site, CheckResult(f"sample of {name} at {site}", "skipped", why)
