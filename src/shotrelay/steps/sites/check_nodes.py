"""Looks at a site's nodes, and records which of them get work."""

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
from shotrelay.sites.first_reachable import most_hopeful
from shotrelay.sites.node import spool_size
from shotrelay.steps.context import Context, log
from shotrelay.steps.sites import check_mounts
from shotrelay.steps.sites.store_lock import store_locked

# Once one node has answered, the others get this long from the start.
_PATIENCE_SECONDS = 45
_PATIENCE_WITH_THE_DOWN = 15


class Found(NamedTuple):
    spool_bytes: int
    prepared: Prepared
    """What the agent said, with the free space of all the spools in use."""
    store_fault: ShotrelayError | None
    """No node has the store, so the site can only relay."""


@dataclass(frozen=True)
class _Look:
    node: Node
    prepared: Prepared
    store_fault: ShotrelayError | None
    sources: set[str]


@dataclass
class _Roll:
    """Those that are in order so far, and the others."""

    sound: dict[str, _Look] = field(default_factory=dict)
    faults: dict[str, ShotrelayError] = field(default_factory=dict)

    def strike(self, faults: Iterable[tuple[Node, ShotrelayError]]) -> None:
        for node, fault in list(faults):
            self.sound.pop(node.site.node_name, None)
            self.faults[node.site.node_name] = fault


def examine(ctx: Context, site: str, *, create: bool = False) -> Found:
    """A fault that all nodes have is the site's: it is raised, and no node is blamed."""
    with ctx.catalog.transaction() as db:
        up, due, known = nodes.up(db, site), nodes.due(db, site), registry.store_id(db, site)
        down = nodes.down(db, site)
        nodes.record_look(db, site, due)
    every = list(ctx.config.sites[site].nodes)
    # Those at work come first, since the first is the one that the others must agree with.
    asked = sorted((n for n in every if n not in down or n in due), key=lambda n: n not in up)
    roll = _call_roll(ctx, site, asked, down)
    if not any(not look.store_fault for look in roll.sound.values()):
        rest = _call_roll(ctx, site, [name for name in every if name not in asked], ())
        roll = _Roll(roll.sound | rest.sound, roll.faults | rest.faults)
    if not roll.sound:
        raise most_hopeful(roll.faults.values())
    roll.strike(check_mounts.unmounted({look.node: look.sources for look in roll.sound.values()}))
    if not roll.sound:
        raise most_hopeful(roll.faults.values())
    first = _with_one_store(ctx, site, roll, create and not known)

    sizes = {name: spool_size(look.node.site, look.prepared) for name, look in roll.sound.items()}
    faults = {name: str(fault) for name, fault in roll.faults.items()}
    with ctx.catalog.transaction() as db:
        smallest = nodes.record(db, ctx.config, site, sizes, faults)
        back = nodes.up(db, site) & down
    for name in faults.keys() - down:
        log.warning("%s; the site's other nodes carry on", faults[name])
    for name in back:
        log.info("%s (%s) is back, and gets work again", site, name)
    first.prepared.spool_free = sum(look.prepared.spool_free for look in roll.sound.values())
    return Found(smallest, first.prepared, first.store_fault)


def _call_roll(ctx: Context, site: str, names: list[str], down: Collection[str]) -> _Roll:
    asking, start = replace(ctx, cancel=Cancel(ctx.cancel)), time.monotonic()
    looks: dict[str, Future[_Look]] = {}
    for name in names:
        tries = 1 if name in down else 3
        looks[name] = in_background(functools.partial(_look, asking, site, name, tries))
    try:
        while pending := {name: look for name, look in looks.items() if not look.done()}:
            ctx.cancel.check()
            patience = _PATIENCE_SECONDS if pending.keys() - down else _PATIENCE_WITH_THE_DOWN
            answered = any(look.done() and not look.exception() for look in looks.values())
            if answered and time.monotonic() - start > patience:
                break
            wait(pending.values(), POLL_SECONDS, FIRST_COMPLETED)
        roll = _Roll()
        for name, future in looks.items():
            try:
                roll.sound[name] = future.result(0)
            except TimeoutError:
                roll.faults[name] = TemporaryError(
                    f"{site} ({name}): it doesn't answer: check the node and its mounts",
                    Code.AGENT_LOST,
                )
            except (CancelledError, UsageError):
                raise
            except ShotrelayError as error:
                roll.faults[name] = error
        return roll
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
    return Prepare(node.site.spool, store).call(node.agent, ctx.cancel)


def _with_one_store(ctx: Context, site: str, roll: _Roll, create: bool) -> _Look:
    """Strikes the nodes that lack the site's store, and returns the look that speaks for it."""
    first = min(
        roll.sound.values(),
        key=lambda look: (bool(look.store_fault), not look.prepared.store_id),
    )
    if first.store_fault or not first.node.site.store:
        return first
    roll.strike((look.node, look.store_fault) for look in roll.sound.values() if look.store_fault)
    if not (first.prepared.store_id or create):
        return first
    others = [look.node for look in roll.sound.values() if look is not first]
    try:
        apart = check_mounts.apart(first.node, others, ctx.cancel)
        if first.prepared.store_id:
            roll.strike(apart.items())
            return first
        # Nothing tells yet which of them has the store, and which a bare mount point.
        for fault in apart.values():
            raise fault
        with store_locked(ctx, site, "identity") as held:
            made = held.retrying(functools.partial(_prepare, held, first.node, create=True), 3)
        return replace(first, prepared=made)
    except ShotrelayError as error:
        ctx.cancel.check()
        return replace(first, store_fault=error)


def recheck(ctx: Context, sites: Iterable[str]) -> None:
    """Look at these sites' nodes again, and take the work from any node that is lost."""
    several = (name for name in sites if (site := ctx.config.sites.get(name)) and site.has_several)
    together(ctx.cancel, *(functools.partial(_review, ctx, site) for site in several))
    with ctx.catalog.transaction() as db:
        failover.evacuate(db)


def _review(ctx: Context, site: str, cancel: Cancel) -> None:
    # Whoever needs the site meets its fault again, and reports it.
    with suppress(ShotrelayError):
        examine(replace(ctx, cancel=cancel), site)
    cancel.check()
