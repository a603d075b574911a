"""Checks each site's spool and store before work is planned for it."""

import functools
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace

from shotrelay import text
from shotrelay.agent.node import Prepared
from shotrelay.agent.spool import Release
from shotrelay.cancel import Cancel, together
from shotrelay.catalog.audit import findings
from shotrelay.catalog.delivery import spools
from shotrelay.catalog.sites import ownership, pauses, registry, space
from shotrelay.codes import Code
from shotrelay.errors import CancelledError, ShotrelayError, UsageError
from shotrelay.steps.context import Context
from shotrelay.steps.sites import check_nodes
from shotrelay.steps.sites.check_ownership import check_not_behind

NOT_OURS = frozenset({Code.OTHER_CATALOG, Code.CATALOG_BEHIND})
# These mean that the store is unavailable. After other errors it may be intact.
_AWAY = NOT_OURS | {Code.STORE_MISSING, Code.STORE_REPLACED, Code.WRONG_STORE}
# A site that is ready has none of these, whatever its last audit met.
_UNREADY = _AWAY | {Code.UNMOUNTED, Code.SSH_REFUSED, Code.HOST_KEY, Code.AGENT_UNUSABLE}


@dataclass(frozen=True)
class Readiness:
    spool_bytes: int = 0
    """0 where the site can't be used at all."""
    fault: ShotrelayError | None = None
    """If `spool_bytes` is above 0, only the store is at fault, and the site can still relay."""
    store_free: int | None = None
    of_sources: Mapping[str, ShotrelayError] = field(default_factory=dict)
    """The sources whose folder can't be used, in a store that works otherwise."""

    def for_source(self, source: str) -> "Readiness":
        return replace(self, fault=self.fault or self.of_sources.get(source))


def prepare(ctx: Context, sites: Collection[str], *, create_stores: bool) -> dict[str, Readiness]:
    """Checks the sites, and records the results. With `create_stores`, makes the new stores."""
    with ctx.catalog.transaction() as db:
        new = {s for s in sites if s in ctx.config.stores and not registry.store_id(db, s)}
        others = set(ctx.config.stores) - pauses.paused(db) - set(sites)
    if not (create_stores and new and len(ctx.config.stores) > 1):
        return _each(ctx, sites, create_stores)
    # To a catalog that was lost and is empty, an unmounted store looks like a new one. So first
    # check that no other store belongs to another catalog.
    found = _each(ctx, {*sites, *others}, False)
    faults = (one.fault for one in found.values() if one.fault)
    unmade = {site for site in new if found[site].spool_bytes and not found[site].fault}
    if refusal := next((fault for fault in faults if fault.code in NOT_OURS), None):
        fault = ShotrelayError(f"the new store was not created, because {refusal}", refusal.code)
        found |= {site: replace(found[site], fault=fault) for site in unmade}
    else:
        found |= _each(ctx, unmade, True)
    return {site: found[site] for site in sites}


def _each(ctx: Context, sites: Collection[str], create: bool) -> dict[str, Readiness]:
    jobs = (functools.partial(_prepare, ctx, site, create) for site in sites)
    return dict(zip(sites, together(ctx.cancel, *jobs), strict=True))


def _if_ahead(ctx: Context, name: str, found: Prepared) -> ShotrelayError | None:
    try:
        check_not_behind(ctx, ctx.sites.open(name), found)
    except ShotrelayError as error:
        ctx.cancel.check()
        return error
    return None


def _emptied(name: str, store: str | None, source: str) -> ShotrelayError:
    return ShotrelayError(
        f"{name}: {store}/{source} is missing or empty, but had verified files: mount it, or move "
        "it back. If they are lost, have them copied again "
        f"(`shotrelay audit {name} --repair --yes`)",
        Code.STORE_MISSING,
    )


def apart(name: str, store: str | None, source: str) -> ShotrelayError:
    return ShotrelayError(
        f"{name}: {store}/{source} is a file system or quota project of its own, so no file can be "
        f"moved there from {store}/.shotrelay: make it part of the store's, or add a site whose "
        "store is on that file system",
        Code.CONFIGURATION,
    )


def _clear_landings(ctx: Context, name: str, found: Collection[str]) -> None:
    """Removes what a lost node, a lost catalog or a store's outage has left in the store."""
    with ctx.catalog.transaction() as db:
        abandoned = spools.abandoned(db, name, found)
    if abandoned:
        # The next plan tries again.
        with suppress(ShotrelayError):
            node = ctx.sites.open(name)
            Release(node.site.spool, abandoned, node.site.store).call(node.agent, ctx.cancel)


def _prepare(ctx: Context, name: str, create: bool, cancel: Cancel) -> Readiness:
    site = ctx.config.sites[name]
    # Read this before the store, or a first volume that arrives meanwhile would seem lost.
    with ctx.catalog.transaction() as db:
        counted = ownership.sources_counted_at(db, name)
    try:
        room, found, fault = check_nodes.examine(replace(ctx, cancel=cancel), name, create=create)
        if found.store_id and not fault:
            fault = _if_ahead(replace(ctx, cancel=cancel), name, found)
    except CancelledError:
        raise
    except UsageError as error:
        # Only Airflow can log in there, so nothing was learnt of the site.
        return Readiness(fault=error)
    except ShotrelayError as error:
        with ctx.catalog.transaction() as db:
            registry.record_unready(db, name)
            space.record(db, name, str(error), None)
        return Readiness(fault=error)
    # A store that does not exist yet is no error, but nothing can be published to it.
    ready = not fault and bool(found.store_id or not site.store)
    if ready and found.store_landings:
        _clear_landings(replace(ctx, cancel=cancel), name, found.store_landings)
    free = (found.spool_free, found.store_free)
    lacking = (
        counted - set(map(text.decode, found.store_folders)) if ready and site.store else set()
    )
    emptied = {source: _emptied(name, site.store, source) for source in lacking}
    unusable = {source: apart(name, site.store, source) for source in found.store_apart} | emptied
    with ctx.catalog.transaction() as db:
        store_id = None if fault else found.store_id
        registry.record_site(db, name, room, store_id, ready=ready and not unusable)
        if site.store and (ready or (fault and fault.code in _AWAY)):
            away = dict.fromkeys(ctx.config.sources, fault) if fault else emptied
            reasons = {source: str(error) for source, error in away.items()}
            ownership.record_away(db, name, ctx.config.sources, reasons)
        if ready:
            findings.clear_faults(db, name, ctx.config.sources.keys() - emptied, _UNREADY)
        if not isinstance(fault, UsageError):
            space.record(db, name, str(fault) if fault else None, free)
    return Readiness(room, fault, found.store_free, unusable)
