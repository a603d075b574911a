"""Keeps a catalog away from a store that has seen more than it knows."""

from collections.abc import Iterable
from dataclasses import replace

from shotrelay.agent.node import Prepare, Prepared
from shotrelay.agent.store import Claim
from shotrelay.catalog.sites import ownership
from shotrelay.codes import Code
from shotrelay.errors import ShotrelayError
from shotrelay.sites import Node
from shotrelay.steps.context import Context, log


def check_not_behind(ctx: Context, node: Node, prepared: Prepared) -> None:
    """By what `prepare` gave. The agent has already refused another catalog's store."""
    # After the store was read, since a publish raises the catalog's sequence before the store's.
    with ctx.catalog.transaction() as db:
        ours, catalog = ownership.sequences(db, node.name), ownership.catalog_id(db)
    for source, sequence in prepared.store_sequences.items():
        if sequence > ours.get(source, 0):
            raise ShotrelayError(
                f"{node.title}: the store {node.site.store} has had changes of {source} that "
                "this catalog doesn't know, as after a restore from a backup; check state_dir "
                "and catalog. If they are right, run `shotrelay catalog rebuild`",
                Code.CATALOG_BEHIND,
            )
    if prepared.store_id and not prepared.store_catalog:
        store = replace(ctx.store(node.name, node), id=prepared.store_id)
        Claim(store, catalog).call(node.agent, ctx.cancel)


def record_sequence(ctx: Context, node: Node, source: str, sequence: int) -> None:
    """Call it before the store gets anything of this sequence."""
    with ctx.catalog.transaction() as db:
        if ownership.sequences(db, node.name).get(source, 0) >= sequence:
            return
    # Afterwards, nothing would show that the catalog had been behind.
    store = ctx.store(node.name, node)
    found = Prepare(node.site.spool, store).call(node.agent, ctx.cancel)
    check_not_behind(ctx, node, found)
    with ctx.catalog.transaction() as db:
        ownership.raise_sequences(db, node.name, {source: sequence})


def move_on(ctx: Context, site: str, sources: Iterable[str]) -> None:
    """Leaves every backup and copy of the catalog behind, which lack what it has just learnt."""
    try:
        for source in sources:
            node = ctx.sites.open(site)
            with ctx.catalog.transaction() as db:
                reached, catalog = ownership.advance(db, source), ownership.catalog_id(db)
            record_sequence(ctx, node, source, reached)
            store = ctx.store(site, node)
            Claim(store, catalog, {source: reached}).call(node.agent, ctx.cancel)
    except ShotrelayError as error:
        ctx.cancel.check()
        log.warning("If the catalog is restored from an earlier backup, audit %s: %s", site, error)
