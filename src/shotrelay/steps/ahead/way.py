"""The sites that a source's drafts go to, and the links that lead there."""

from collections.abc import Collection
from dataclasses import dataclass

from shotrelay.agent.values import Drafts
from shotrelay.catalog import Connection
from shotrelay.catalog.plan import rules
from shotrelay.catalog.sites import pauses
from shotrelay.config import Config
from shotrelay.domain import embargo, routes
from shotrelay.domain.routes import Route
from shotrelay.steps.deliver.bases import place_of_drafts


@dataclass(frozen=True)
class Way:
    tree: Route
    places: dict[str, Drafts]
    """Of the sites that keep drafts. The others only pass them on."""


def sites_that_could(
    db: Connection, config: Config, source: str, down: Collection[str] = ()
) -> Route:
    """The route, without the branches that have a site that needs the whole shot in any case."""
    settings = config.source(source)
    if not (settings.sends_ahead and config.sites[settings.origin].direct):
        return {}
    links = ((link.sender, link.receiver) for link in config.links)
    # A round may have shots of any campaign.
    barred = embargo.barred(rules.embargoes(db, source), config.sites.keys() - {settings.origin})
    tree = routes.reachable(links, settings.origin, {*pauses.paused(db), *barred, *down})
    branches: dict[str, list[str]] = {}
    useless = set()
    for name in (name for name in settings.replicate_to if tree.get(name)):
        path, site = routes.leading_to(tree, [name]), config.sites[name]
        first = list(path)[1]
        branches.setdefault(first, []).append(name)
        native = config.are_native((up, to) for to, up in path.items() if up)
        if not native or (site.has_several and not site.lands_in_store):
            useless.add(first)
    wanted = (name for first in branches.keys() - useless for name in branches[first])
    return routes.leading_to(tree, wanted)


def destinations(config: Config, source: str, tree: Route) -> list[str]:
    return [site for site in config.source(source).replicate_to if tree.get(site)]


def find(db: Connection, config: Config, source: str, down: Collection[str]) -> Way:
    tree = sites_that_could(db, config, source, down)
    sites = destinations(config, source, tree)
    places = {s: place for s in sites if (place := place_of_drafts(db, config, source, s))}
    return Way(routes.leading_to(tree, places), places)
