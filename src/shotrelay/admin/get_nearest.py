"""get without a site: the catalog says which is the nearest that has each shot."""

import functools
import glob
from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import replace
from datetime import UTC, datetime

from shotrelay import text
from shotrelay.admin.get import Got, Order, at_site, get
from shotrelay.agent.get import Found
from shotrelay.cancel import Cancel
from shotrelay.catalog import Catalog
from shotrelay.catalog.reports import contents, file_history
from shotrelay.catalog.sites import ownership, pauses, registry
from shotrelay.config import Config
from shotrelay.domain import routes
from shotrelay.errors import ShotrelayError
from shotrelay.steps.context import log

_NOWHERE = "no site that is in use has a verified copy: `shotrelay locate` says why"
Shots = Iterator[tuple[int | None, Got]]


def by_distance(config: Config) -> list[str]:
    """The stores, by their number of links from this machine. A directory comes before S3."""
    pairs = [(link.sender, link.receiver) for link in config.links]
    pairs += [(receiver, sender) for sender, receiver in pairs]
    trees = [routes.reachable(pairs, name) for name, site in config.sites.items() if site.is_local]

    def distance(site: str) -> tuple[int, bool]:
        hops = (len(routes.leading_to(tree, [site])) for tree in trees if site in tree)
        return min(hops, default=len(config.sites) + 1), config.sites[site].store_in_s3

    return sorted(config.stores, key=distance)


def get_nearest(config: Config, catalog: Catalog, order: Order) -> Shots:
    source, selection = order.source, order.selection
    with catalog.transaction() as db:
        registry.register(db, config)
    if order.as_of:
        order = replace(order, outdated=functools.partial(_outdated, catalog, source, order.as_of))
    with catalog.snapshot() as db:
        out = {*pauses.paused(db), *ownership.away(db, source)}
        sites = [site for site in by_distance(config) if site not in out]
        if order.as_of:
            older = contents.older_revisions(db, source, selection)
            sites.sort(key=lambda site: -older[site])
        groups = contents.by_shot(db, source, selection)
    whole, scattered = dict[int | None, list[str]](), []
    for shot, its in groups.items():
        needed = [one.sites for one in its if not one.gone or one.sites.intersection(sites)]
        if able := [site for site in sites if all(site in at for at in needed)]:
            whole |= {shot: able} if needed else {}
        else:
            scattered.append(shot)
    yield from _from_first_that_works(config, order, whole)
    for shot in scattered:
        keys, got = defaultdict[tuple[str, ...], list[bytes]](list), Got()
        with catalog.transaction() as db:
            for key, (at, gone) in contents.keys_of_shot(db, source, selection, shot):
                if (able := [site for site in sites if site in at]) or not gone:
                    keys[tuple(able)].append(key)
        got.problems = dict.fromkeys(keys.pop((), ()), _NOWHERE)
        yield shot, got
        for at_sites, some in keys.items():
            exact = replace(selection, keys=tuple(glob.escape(text.decode(key)) for key in some))
            part = replace(order, selection=exact)
            yield from _from_first_that_works(config, part, {shot: list(at_sites)})


def _outdated(catalog: Catalog, source: str, moment: datetime, found: Found) -> list[bytes]:
    files = {held.file.key: held.file for held in found.files}
    with catalog.snapshot() as db:
        versions = file_history.of_keys(db, source, files.keys(), ())
    # A whole shot counts from the scan that found it.
    then = {
        k: file_history.at_moment(v, moment, by_mtime=not found.folders)
        for k, v in versions.items()
    }
    return [
        key
        for key, one in then.items()
        if one
        and one.found_at > datetime.fromtimestamp(files[key].sequence / 1e6, UTC)
        and one.blake3 != files[key].blake3.hex()
    ]


def _from_first_that_works(
    config: Config, order: Order, able: dict[int | None, list[str]]
) -> Shots:
    """`able` has the sites for each shot, the nearest first."""
    while able:
        site = next(iter(able.values()))[0]
        shots = {shot: able.pop(shot)[1:] for shot in list(able) if able[shot][0] == site}
        try:
            for shot, got in _from(config, site, order, list(shots)):
                if not (got.problems and shots.get(shot)):
                    shots.pop(shot, None)
                    yield shot, got
        except ShotrelayError as error:
            if not all(shots.values()):
                raise
            log.warning("Trying the next site: %s", error)
        able |= {shot: others for shot, others in shots.items() if others}


def _from(config: Config, site: str, order: Order, shots: Collection[int | None]) -> Shots:
    log.info("Reading from %s", site)
    with at_site(config, site) as store:
        yield from get(store, order, Cancel(), shots)
