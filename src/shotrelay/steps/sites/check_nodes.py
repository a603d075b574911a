"""Checks a site's nodes, and records which of them get work."""

import functools
import time
from collections.abc import Collection, Iterable
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from shotrelay.agent.node import Prepare, Prepared
from shotrelay.cancel import POLL_SECONDS, Cancel, in_background, together
from shotrelay.catalog.sites import failover, nodes, registry
from shotrelay.codes import Code
from shotrelay.errors import CancelledError, ShotrelayError, TemporaryError, UsageError
from shotrelay.sites import Node
from shotrelay.sites.first_reachable import site_error
from shotrelay.sites.node import spool_size
from shotrelay.steps.context import Context, log
from shotrelay.steps.sites import check_mounts
from shotrelay.steps.sites.store_lock import store_locked

# If one node has answered, the others must answer within this time from the start.
_ANSWER_SECONDS = 45
_ANSWER_SECONDS_IF_DOWN = 15


class Found(NamedTuple):
    spool_bytes: int
    prepared: Prepared
    """The agent's answer. Its `spool_free` is the sum over all working nodes."""
    store_fault: ShotrelayError | None
    """Why no node can use the store. The site can then only relay."""


@dataclass(frozen=True)
class _Look:
    node: Node
    prepared: Prepared
    store_fault: ShotrelayError | None
    sources: set[str]


@dataclass
class _Results:
    """The nodes that have passed all checks so far, and the error of each other node."""

    passed: dict[str, _Look] = field(default_factory=dict)
    faults: dict[str, ShotrelayError] = field(default_factory=dict)

    def reject(self, faults: Iterable[tuple[Node, ShotrelayError]]) -> None:
        for node, fault in list(faults):
            self.passed.pop(node.site.node_name, None)
            self.faults[node.site.node_name] = fault


def examine(ctx: Context, site: str, *, create: bool = False) -> Found:
    """Checks the site's nodes, and records which are up. `create` makes the store if it is new.

    If all nodes fail, the error is raised for the site, and no node is marked as down.
    """
    with ctx.catalog.transaction() as db:
        up, due, known = nodes.up(db, site), nodes.due(db, site), registry.store_id(db, site)
        down = nodes.down(db, site)
        nodes.record_look(db, site, due)
    every = list(ctx.config.sites[site].nodes)
    # Working nodes come first, since the others are compared with the first one.
    asked = sorted((n for n in every if n not in down or n in due), key=lambda n: n not in up)
    results = _ask_nodes(ctx, site, asked, down)
    if not any(not look.store_fault for look in results.passed.values()):
        rest = _ask_nodes(ctx, site, [name for name in every if name not in asked], ())
        results = _Results(results.passed | rest.passed, results.faults | rest.faults)
    if not results.passed:
        raise site_error(results.faults.values())
    results.reject(
        check_mounts.unmounted({look.node: look.sources for look in results.passed.values()})
    )
    if not results.passed:
        raise site_error(results.faults.values())
    first = _check_shared_store(ctx, site, results, create and not known)

    sizes = {
        name: spool_size(look.node.site, look.prepared) for name, look in results.passed.items()
    }
    faults = {name: str(fault) for name, fault in results.faults.items()}
    with ctx.catalog.transaction() as db:
        smallest = nodes.record(db, ctx.config, site, sizes, faults)
        back = nodes.up(db, site) & down
    for name in faults.keys() - down:
        log.warning("%s; the site's other nodes continue without it", faults[name])
    for name in back:
        log.info("%s (%s) is back, and gets work again", site, name)
    first.prepared.spool_free = sum(look.prepared.spool_free for look in results.passed.values())
    return Found(smallest, first.prepared, first.store_fault)


def _ask_nodes(ctx: Context, site: str, names: list[str], down: Collection[str]) -> _Results:
    """Checks these nodes at the same time. One that answers much later than another has failed."""
    asking, start = replace(ctx, cancel=Cancel(ctx.cancel)), time.monotonic()
    looks: dict[str, Future[_Look]] = {}
    for name in names:
        tries = 1 if name in down else 3
        looks[name] = in_background(functools.partial(_look, asking, site, name, tries))
    try:
        while pending := {name: look for name, look in looks.items() if not look.done()}:
            ctx.cancel.check()
            timeout = _ANSWER_SECONDS if pending.keys() - down else _ANSWER_SECONDS_IF_DOWN
            answered = any(look.done() and not look.exception() for look in looks.values())
            if answered and time.monotonic() - start > timeout:
                break
            wait(pending.values(), POLL_SECONDS, FIRST_COMPLETED)
        results = _Results()
        for name, future in looks.items():
            try:
                results.passed[name] = future.result(0)
            except TimeoutError:
                results.faults[name] = TemporaryError(
                    f"{site} ({name}): the node doesn't answer: check the node and its mounts",
                    Code.AGENT_LOST,
                )
            except (CancelledError, UsageError):
                raise
            except ShotrelayError as error:
                results.faults[name] = error
        return results
    finally:
        asking.cancel.set()


def _look(ctx: Context, site: str, name: str, tries: int) -> _Look:
    opened, fault = functools.partial(ctx.sites.open_node, site, name), None
    try:
        prepared = ctx.retrying(lambda: _prepare(ctx, opened()), tries)
    except ShotrelayError as error:
        alive = {node.site.node_name for node in ctx.sites.opened() if node.name == site}
        if not (ctx.config.sites[site].store and name in alive):
            raise
        prepared, fault = Prepare(opened().site.spool).call(opened().agent, ctx.cancel), error
    # What a node sees of the sources only matters in comparison with the others.
    sources = (
        ctx.config.directories_at(site) if ctx.config.sites[site].nodes.keys() - {name} else []
    )
    return _Look(opened(), prepared, fault, check_mounts.filled(opened(), sources, ctx.cancel))


def _prepare(ctx: Context, node: Node, create: bool = False) -> Prepared:
    store = replace(ctx.store(node.name, node), create=create) if node.site.store else None
    return Prepare(node.site.spool, store, sources=list(ctx.config.sources)).call(
        node.agent, ctx.cancel
    )


def _check_shared_store(ctx: Context, site: str, results: _Results, create: bool) -> _Look:
    """Rejects the nodes that do not see the site's store. Returns the answer of one that does."""
    first = min(
        results.passed.values(),
        key=lambda look: (bool(look.store_fault), not look.prepared.store_id),
    )
    if first.store_fault or not first.node.site.store:
        return first
    results.reject(
        (look.node, look.store_fault) for look in results.passed.values() if look.store_fault
    )
    if not (first.prepared.store_id or create):
        return first
    others = [look.node for look in results.passed.values() if look is not first]
    try:
        apart = check_mounts.apart(first.node, others, ctx.cancel)
        if first.prepared.store_id:
            results.reject(apart.items())
            return first
        # With a new store, we cannot tell which node has the right directory mounted.
        for fault in apart.values():
            raise fault
        with store_locked(ctx, site, "identity") as held:
            made = held.retrying(functools.partial(_prepare, held, first.node, create=True), 3)
        return replace(first, prepared=made)
    except ShotrelayError as error:
        ctx.cancel.check()
        return replace(first, store_fault=error)


def recheck(ctx: Context, sites: Iterable[str]) -> None:
    """Checks these sites' nodes again, and takes the work away from any node that is down."""
    several = (name for name in sites if (site := ctx.config.sites.get(name)) and site.has_several)
    together(ctx.cancel, *(functools.partial(_review, ctx, site) for site in several))
    with ctx.catalog.transaction() as db:
        failover.move_off_lost_nodes(db)


def _review(ctx: Context, site: str, cancel: Cancel) -> None:
    # The next step that needs the site gets the same error, and reports it.
    with suppress(ShotrelayError):
        examine(replace(ctx, cancel=cancel), site)
    cancel.check()
