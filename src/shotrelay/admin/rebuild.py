"""rebuild: adds the stores' rules and receipts to the catalog. It removes nothing."""

import functools
from collections.abc import Collection, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime

from shotrelay import text
from shotrelay.agent import values
from shotrelay.agent.records import Holding, RecordsHoldings, RecordsRules, Rules
from shotrelay.agent.store import Claim
from shotrelay.cancel import Cancel, together
from shotrelay.catalog import Connection, database
from shotrelay.catalog.delivery import hashes
from shotrelay.catalog.models import Evidence
from shotrelay.catalog.recovery import missing_receipts, rebuilds, rules_copy
from shotrelay.catalog.recovery.rebuilds import Listed, Receipt
from shotrelay.catalog.recovery.rules_copy import Copy, Entry
from shotrelay.catalog.remove import removals
from shotrelay.catalog.sites import ownership, pauses, registry
from shotrelay.catalog.totals import coverage
from shotrelay.domain.layouts import NO_CAMPAIGN
from shotrelay.errors import CancelledError, ShotrelayError
from shotrelay.steps.audit.amend_receipts import amend_receipts
from shotrelay.steps.context import Context, Progress, log
from shotrelay.steps.plan.copy_rules import keep_rules_current
from shotrelay.steps.scan.renumber import renumber, tell_store
from shotrelay.steps.sites.check_ownership import outdate_backups

_FEWEST_FILES_ANALYZED = 10_000


@dataclass
class Store:
    """The result of reading one site's store."""

    site: str
    id: str | None = None
    copy: Copy | None = None
    volumes: int = 0
    files: int = 0
    size: int = 0
    fault: str | None = None
    ahead: set[str] = field(default_factory=set)
    """The sources for which the store is ahead of the catalog."""
    unusable: dict[str, str] = field(default_factory=dict)
    """Receipts and other records that were skipped, each with the reason."""


@dataclass(frozen=True)
class Rebuilt:
    stores: list[Store]
    rules: list[Entry]
    """The rules that the catalog lacked, or didn't know were dropped."""
    unconfigured: list[str]
    """Sources that have rules in the stores, but aren't configured."""


def rebuild(ctx: Context, sites: Collection[str] = (), *, full: bool = False) -> Rebuilt:
    """Read the rules of every store, and the receipts at `sites` (by default, everywhere)."""
    config = ctx.config
    for site in sites:
        config.site_with_store(site)
    with ctx.catalog.transaction() as db:
        registry.register(db, config)
    stores = [Store(name) for name in config.stores]
    together(ctx.cancel, *(functools.partial(_read_rules, ctx, store) for store in stores))
    merged = functools.reduce(Copy.over, (s.copy for s in stores if s.copy), Copy())
    with ctx.catalog.transaction() as db:
        for store in stores:
            _record_identity(db, store, merged)
    if not any(store.copy for store in stores):
        log.warning("No store has a copy of the rules: if you had backfills, request them again")
    with ctx.catalog.transaction() as db:
        trusted = rules_copy.agreed(store.copy for store in stores if store.id or store.fault)
        news = rules_copy.take_in(db, merged, config.sources, trusted)

    chosen = [store for store in stores if store.site in (sites or config.sites)]
    readable = [store for store in chosen if store.id and not store.fault]
    together(ctx.cancel, *(functools.partial(_read_receipts, ctx, s, full) for s in readable))
    with ctx.catalog.transaction() as db:
        database.analyze(db)
    for source in config.sources:
        with ctx.catalog.transaction() as db:
            hashes.reconcile(db, source)
        renumber(ctx, source)
        coverage.refresh(ctx.catalog, source)
        amend_receipts(ctx, source)
    keep_rules_current(ctx, [store.site for store in readable if not store.fault])
    named = {e.source for e in (*merged.backfills, *merged.configured) if e.state != "dropped"}
    return Rebuilt(chosen, news, sorted(named - config.sources.keys()))


def _with_any_owner(ctx: Context, store: Store, source: str | None = None) -> values.Store:
    return replace(ctx.store(store.site, source=source), catalog=None)


def _read_rules(ctx: Context, store: Store, cancel: Cancel) -> None:
    def ask() -> Rules:
        agent = ctx.sites.open(store.site).agent
        return RecordsRules(_with_any_owner(ctx, store)).call(agent, cancel)

    with _recording_errors(store):
        with ctx.catalog.transaction() as db:
            if store.site in pauses.paused(db):
                raise ShotrelayError(f"{store.site} is paused: run `shotrelay resume {store.site}`")
        found = ctx.retrying(ask, tries=3)
        store.id = found.store_id
        if found.text is not None:
            store.copy = Copy.parse(found.text, store.site)
            if store.copy is None:
                store.unusable[".shotrelay/rules.json"] = "it is damaged: check `shotrelay rules`"


def _record_identity(db: Connection, store: Store, merged: Copy) -> None:
    """Record the store's id even if it is unmounted, or a sync would fill the mount point."""
    if known := store.id or merged.stores.get(store.site):
        rebuilds.record_store(db, store.site, known)
    # A store that no other store has a record of was never created, which is no error.
    if not (store.id or store.fault) and (known or not merged.stores):
        store.fault = (
            f"{store.site}: there is no store: mount it, or correct sites.{store.site}.store"
        )


def _read_receipts(ctx: Context, store: Store, full: bool, cancel: Cancel) -> None:
    with _recording_errors(store):
        # Claim it first, so that no other catalog writes to it. This catalog stays behind until the
        # end.
        reached = ctx.retrying(functools.partial(_claim, ctx, store, cancel), tries=3)
        with ctx.catalog.transaction() as db:
            ours = ownership.sequences(db, store.site)
        store.ahead = {source for source in reached if reached[source] > ours.get(source, 0)}
        for source in ctx.config.sources:
            ctx.retrying(functools.partial(_take_in, ctx, store, source, full, cancel), tries=3)
        with ctx.catalog.transaction() as db:
            ahead = sorted(store.ahead & ctx.config.sources.keys())
            rebuilds.exclude_scans(db, ahead)
            ownership.catch_up(db, store.site, reached)
            for source in ahead:
                rebuilds.forget_shots(db, source)
            ownership.record_away(db, store.site, ctx.config.sources, {})
        # The catalog that this one was restored from has the same id.
        outdate_backups(
            replace(ctx, cancel=cancel), store.site, sorted(reached.keys() & ctx.config.sources)
        )


def _claim(ctx: Context, store: Store, cancel: Cancel) -> dict[str, int]:
    with ctx.catalog.transaction() as db:
        ours = ownership.catalog_id(db)
    agent = ctx.sites.open(store.site).agent
    return Claim(_with_any_owner(ctx, store), ours).call(agent, cancel)


def _take_in(ctx: Context, store: Store, source: str, full: bool, cancel: Cancel) -> None:
    layout, analyzed, misnumbered, volumes = ctx.config.sources[source].keys, 0, 0, set()
    for receipt in _receipts(ctx, store, source, full, cancel):
        volumes.add(receipt.volume)
        files = receipt.files if layout.has_shots_anywhere else ()
        if any(layout.place(file.key).shot != file.shot for file in files):
            misnumbered = max(misnumbered, *(file.sequence for file in files))
        with ctx.catalog.transaction() as db:
            held = rebuilds.take_in(db, receipt)
        if held is None:
            continue
        store.volumes += 1
        store.files += held.files
        store.size += held.size
        ctx.progress(Progress(f"rebuild {store.site}", store.files, None))
        if store.files > max(2 * analyzed, _FEWEST_FILES_ANALYZED):
            analyzed = store.files
            with ctx.catalog.transaction() as db:
                database.analyze(db)
    if volumes and layout.has_shots_anywhere:
        # The catalog that was lost may have had another layout.
        tell_store(replace(ctx, cancel=cancel), source, store.site, misnumbered)
    if source in store.ahead:
        site = ctx.config.sites[store.site]
        has_folders = site.store_format == "files" and not site.store_in_s3
        with ctx.catalog.transaction() as db:
            missing_receipts.distrust(db, source, store.site, volumes, has_folders)


def _receipts(
    ctx: Context, store: Store, source: str, full: bool, cancel: Cancel
) -> Iterator[Receipt]:
    """Yield the store's receipts. Known ones are skipped, unless the store is ahead."""
    with ctx.catalog.transaction() as db:
        known = [] if source in store.ahead else rebuilds.known(db, source, store.site)
        latest = database.now(db).timestamp()
    files: list[Listed] = []
    events = RecordsHoldings(
        store=_with_any_owner(ctx, store, source),
        source=source,
        known=known,
        suspects=store.copy.suspects if store.copy else [],
        # Without its copy of the rules, nothing tells which volumes had damage.
        full=full or not store.copy,
    ).stream(ctx.sites.open(store.site).agent, cancel)
    with closing(events):
        for event in events:
            files += map(_listed, event.files)
            if event.evicted:
                with ctx.catalog.transaction() as db:
                    rebuilds.take_in_evictions(db, source, store.site, event.evicted)
            elif unreadable := event.unreadable:
                store.unusable[unreadable.receipt] = unreadable.reason
            elif volume := event.volume:
                yield Receipt(
                    source,
                    store.site,
                    volume.name,
                    volume.campaign or NO_CAMPAIGN,
                    volume.manifest_hash,
                    # No hash protects this time, and a node's clock may be ahead.
                    datetime.fromtimestamp(min(volume.published_at, latest), UTC),
                    volume.image_size,
                    files,
                )
                files = []


def _listed(file: Holding) -> Listed:
    matched = file.evidence or (Evidence.MD5.value if file.md5 else None)
    return Listed(
        *(file.key, file.sequence, file.kind, file.size, file.mtime_ns, file.mode, file.token),
        *(file.shot, file.diagnostic, file.blake3, file.evidence),
        proof=None if matched in (Evidence.BLAKE3, Evidence.SIZE) else matched,
        path=file.path,
        absent=removals.REMOVED if file.evicted else file.absent and text.printable(file.absent),
        lost=file.lost,
        closed=file.closed,
        lies_in=list(file.lies_in) or None,
        moved_to=file.moved_to,
        late=file.late,
        evicted=file.evicted,
    )


@contextmanager
def _recording_errors(store: Store) -> Iterator[None]:
    """Record an error as this store's result, so that the other stores continue."""
    try:
        yield
    except CancelledError:
        raise
    except ShotrelayError as error:
        store.fault = str(error)
