"""Stops a catalog from using a store that has changes which the catalog does not know."""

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
    """Raises if the store has a higher sequence than the catalog. Claims a store without an owner.

    The agent has already refused a store that belongs to another catalog.
    """
    # Read the catalog after the store, since a publish raises the catalog's sequence first.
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


def check_now(ctx: Context, node: Node) -> None:
    """Asks the store, and raises if the catalog is behind it."""
    found = Prepare(node.site.spool, ctx.store(node.name, node)).call(node.agent, ctx.cancel)
    check_not_behind(ctx, node, found)


def record_sequence(ctx: Context, node: Node, source: str, sequence: int) -> None:
    """Records that the store may reach this sequence. Call it before writing to the store."""
    with ctx.catalog.transaction() as db:
        if ownership.sequences(db, node.name).get(source, 0) >= sequence:
            return
    # Check first: after the write, nothing would show that the catalog was behind.
    check_now(ctx, node)
    with ctx.catalog.transaction() as db:
        ownership.raise_sequences(db, node.name, {source: sequence})


def advance_store(ctx: Context, site: str, source: str) -> None:
    node = ctx.sites.open(site)
    with ctx.catalog.transaction() as db:
        reached, catalog = ownership.advance(db, source), ownership.catalog_id(db)
    record_sequence(ctx, node, source, reached)
    Claim(ctx.store(site, node), catalog, {source: reached}).call(node.agent, ctx.cancel)


def outdate_backups(ctx: Context, site: str, sources: Iterable[str]) -> None:
    """Raises the sequence in the catalog and the store, so the store refuses older catalog backups.

    Call it after recording something, such as damage, that those backups do not know.
    """
    try:
        for source in sources:
            advance_store(ctx, site, source)
    except ShotrelayError as error:
        ctx.cancel.check()
        log.warning(
            "Could not update the store's sequence at %s. If you restore the catalog from an "
            "earlier backup, audit that site. The error was: %s",
            site,
            error,
        )
