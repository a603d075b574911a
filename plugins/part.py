"""What the content of every page starts from: the sources, the sites and the ways between."""

from collections.abc import Iterable
from typing import Any

from fastapi.responses import HTMLResponse

from shotrelay import stores, text
from shotrelay.catalog.database import now
from shotrelay.catalog.plan import rules
from shotrelay.catalog.reports import contents, coverage_grid, file_history, progress
from shotrelay.catalog.reports.contents import Contents
from shotrelay.catalog.reports.file_history import Version
from shotrelay.catalog.reports.file_locations import Copy, FileLocation
from shotrelay.catalog.reports.progress import SourceState
from shotrelay.catalog.sites import settings, space
from shotrelay.config import Site
from shotrelay.domain import routes
from shotrelay.domain.layouts import LAYOUTS
from shotrelay.domain.selection import Selection
from shotrelay.plugins.access import Visit
from shotrelay.plugins.rendering import render


class Part:
    def __init__(self, here: Visit) -> None:
        self.here = here
        self.sources = {s.name: s for s in progress.sources(here.db) if s.name in here.sources}
        self.sites = {site.name: site for site in space.sites(here.db)}
        self.stores = [site for site in self.sites.values() if site.store]
        self._links = [(link.sender, link.receiver) for link in settings.links(here.db)]

    def route(self, origin: str) -> routes.Route:
        return routes.reachable(self._links, origin)

    def wanted_route(self, sources: list[SourceState]) -> routes.Route:
        """The part of their origin's route that their rules use."""
        origin = sources[0].origin
        standing = (rule for s in sources for rule in rules.in_force(self.here.db, s.name))
        wanting = {site for rule in standing for site in rule.sites}
        return routes.leading_to(self.route(origin), {origin, *wanting})

    def destinations(self, source: str) -> list[str]:
        """The stores that a backfill of the source can fill, nearest first."""
        route = self.route(self.sources[source].origin)
        return [site for site in route if site in self.sites and self.sites[site].store]

    def columns(self, source: str, totals: coverage_grid.Row[Any]) -> list[str]:
        """The stores that a backfill can fill, and any other site that wants or has the source."""
        return list(dict.fromkeys([*self.destinations(source), *filter(None, totals.counts)]))

    def is_scanned_whole(self, source: str) -> bool:
        """A scan lists only the campaigns that some rule asks for."""
        return rules.campaigns_of(rules.in_force(self.here.db, source)) is None

    def takes_diagnostics(self, source: str) -> bool:
        """Where a shot is a folder that arrives whole, a backfill can't choose among its files."""
        layout = LAYOUTS.get(self.sources[source].layout)
        return not (layout and layout.splits_shots_by_diagnostic)

    def path(self, source: str, copy: Copy) -> str | None:
        state = self.sites.get(copy.site)
        if state is None or state.store is None:
            return None
        site = Site.model_construct(store=state.store, store_format=state.store_format)  # type: ignore[call-arg,arg-type]
        return stores.location(site, source, *copy.image, copy.path)

    def kept_path(self, source: str, copy: Copy) -> str | None:
        """Where a superseded copy is. Only a directory of files moves it."""
        state = self.sites.get(copy.site)
        if state and state.store and state.store_format == "files" and "://" not in state.store:
            folder = f"{state.store}/.shotrelay/superseded/{source}/*/replaced"
            return f"{folder}/{text.decode(copy.path)}"
        return self.path(source, copy)

    def versions(self, source: str, files: Iterable[FileLocation]) -> dict[bytes, list[Version]]:
        stores = [site.name for site in self.stores]
        return file_history.of_keys(self.here.db, source, [file.key for file in files], stores)

    def contents(self, source: str) -> dict[str, Contents]:
        stores = [site.name for site in self.stores]
        found = contents.of_campaigns(self.here.db, source, Selection(), stores)
        return {one.campaign: one for one in found}

    def offers(self, source: str, kind: str) -> bool:
        """Whether the page has a button for this kind of work."""
        fits = {
            "backfill": self.destinations(source),
            "move": len(self.stores) > 1,
            "restore": not self.sources[source].in_s3,
        }
        return bool(self.stores and fits.get(kind, True) and self.here.may(source, kind))

    def render(self, template: str, /, **values: object) -> HTMLResponse:
        if not self.sources:
            return render("empty")
        return render(
            "part",
            template=f"{template}.html",
            part=self,
            here=self.here,
            now=now(self.here.db),
            **values,
        )
