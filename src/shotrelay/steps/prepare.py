"""Makes sure of each site's spool and store before work is planned for it."""

import functools
from collections.abc import Collection
from dataclasses import dataclass, replace

from shotrelay.cancel import Cancel, together
from shotrelay.catalog import registry, space
from shotrelay.errors import CancelledError, ShotrelayError, UsageError
from shotrelay.sites.agent import Message
from shotrelay.sites.node import spool_size
from shotrelay.steps import nodes
from shotrelay.steps.context import Context


@dataclass(frozen=True)
class Readiness:
    spool_bytes: int = 0
    """0 where the site can't be used at all."""
    fault: ShotrelayError | None = None
    """With a spool, this is the store's fault: the site can still relay."""
    store_free: int | None = None


def prepare(ctx: Context, sites: Collection[str], *, create_stores: bool) -> dict[str, Readiness]:
    jobs = (functools.partial(_prepare, ctx, site, create_stores) for site in sites)
    return dict(zip(sites, together(ctx.cancel, *jobs), strict=True))


def _only_node(ctx: Context, name: str, create: bool, cancel: Cancel) -> nodes.Found:
    site = ctx.config.sites[name]

    def ask(with_store: bool) -> Message:
        store = ctx.store(name) | {"create": create} if with_store else None
        return ctx.sites.open(name).agent.call("prepare", cancel, spool=site.spool, store=store)

    fault = None
    try:
        found = ctx.retrying(lambda: ask(bool(site.store)), tries=3)
    except ShotrelayError as error:
        if not site.store or name not in (node.name for node in ctx.sites.opened()):
            raise
        found, fault = ask(with_store=False), error
    return nodes.Found(spool_size(site, found), found, fault)


def _prepare(ctx: Context, name: str, create: bool, cancel: Cancel) -> Readiness:
    site = ctx.config.sites[name]
    try:
        if site.has_several:
            room, found, fault = nodes.examine(replace(ctx, cancel=cancel), name, create=create)
        else:
            room, found, fault = _only_node(ctx, name, create, cancel)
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
    # A store that has yet to be made is no fault, but nothing can be published to it.
    ready = not fault and bool(found["store_id"] or not site.store)
    free = (found["spool_free"], found["store_free"])
    with ctx.catalog.transaction() as db:
        registry.record_site(db, name, room, found["store_id"], ready=ready)
        if not isinstance(fault, UsageError):
            space.record(db, name, str(fault) if fault else None, free)
    return Readiness(room, fault, found["store_free"])
