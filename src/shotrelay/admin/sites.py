"""`site rename` and `site retire`. Neither deletes a file."""

from collections.abc import Iterator
from dataclasses import replace

from shotrelay import text
from shotrelay.admin.evict import other_stores, still_wanted, too_few
from shotrelay.agent.store import Claim
from shotrelay.catalog import Connection, history
from shotrelay.catalog.audit import audits
from shotrelay.catalog.history import Action
from shotrelay.catalog.remove.choice import Choice
from shotrelay.catalog.sites import lifecycle, ownership, registry
from shotrelay.catalog.totals import coverage
from shotrelay.domain.selection import Selection
from shotrelay.errors import UsageError
from shotrelay.steps.context import Context
from shotrelay.steps.deliver.release import release_unneeded
from shotrelay.steps.plan.copy_rules import keep_rules_current
from shotrelay.steps.remove.remove import Removal, Removed


def _require_known(db: Connection, site: str) -> None:
    if site not in (known := lifecycle.names(db)):
        raise UsageError(f"the catalog has no site {site}; {text.suggestion(site, known)}")


def rename(ctx: Context, old: str, new: str) -> None:
    """The configuration has the new name already. The store's identity changes first."""
    if old in ctx.config.sites or new not in ctx.config.sites:
        raise UsageError(
            f"first change {old} to {new} everywhere in the configuration, and then run this again"
        )
    with ctx.catalog.transaction() as db:
        _require_known(db, old)
        store_id, catalog = registry.store_id(db, old), ownership.catalog_id(db)
        if lifecycle.has_copies(db, new):
            raise UsageError(
                f"{new} has copies of its own: choose another name, or use `shotrelay move`"
            )
    if store_id:
        ctx.config.site_with_store(new)
        node = ctx.sites.open(new)
        store = replace(ctx.store(new, node), site=None, id=store_id)
        ctx.retrying(lambda: Claim(store, catalog, site=new).call(node.agent, ctx.cancel))
    with ctx.catalog.transaction() as db:
        lifecycle.rename(db, old, new)
        registry.register(db, ctx.config)
        history.record(db, ctx.person, Action.RENAME, None, f"{old} to {new}")
    _settle(ctx)


def _settle(ctx: Context) -> None:
    keep_rules_current(ctx)
    release_unneeded(ctx, leftovers=True)
    for source in ctx.config.sources:
        coverage.refresh(ctx.catalog, source)


def _removals(ctx: Context, site: str, min_copies: int) -> Iterator[Removal]:
    with ctx.catalog.transaction() as db:
        unchecked = set(audits.sources_at(db, site)) - ctx.config.sources.keys()
    if unchecked and min_copies:
        raise UsageError(
            f"{site} has copies of {', '.join(sorted(unchecked))}, which is no longer configured, "
            "so they may be the last: configure it again, or add --min-copies 0"
        )
    for source, settings in ctx.config.sources.items():
        if site in settings.replicate_to:
            raise still_wanted(ctx.config, source, site, ())
        others = other_stores(ctx, source, site)

        def choose(choice: Choice, others: list[str] = others) -> None:
            choice.choose_keys(Selection(), others)

        yield Removal(ctx, source, site, choose, others, too_few(min_copies), deletes=False)


def preview_retiring(ctx: Context, site: str, min_copies: int) -> Removed:
    with ctx.catalog.transaction() as db:
        registry.register(db, ctx.config)
        _require_known(db, site)
    return sum((one.preview() for one in _removals(ctx, site, min_copies)), Removed())


def retire(ctx: Context, site: str, min_copies: int) -> Removed:
    """Forgets all the site's copies, or none if any is refused."""
    if min_copies:
        read = sum((one.check() for one in _removals(ctx, site, min_copies)), Removed())
        if read.refused:
            return replace(read, files=0, size=0)
    with ctx.catalog.transaction() as db:
        sources = lifecycle.lock_all(db)
        # An eviction elsewhere may have counted on this site meanwhile.
        found = sum((one.preview() for one in _removals(ctx, site, min_copies)), Removed())
        if found.refused:
            return replace(found, files=0, size=0)
        lifecycle.retire(db, site, sources)
        history.record(db, ctx.person, Action.RETIRE, None, f"{site}: {found}")
    _settle(ctx)
    return found
