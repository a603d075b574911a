"""audit: compares a site's store with the catalog, and records the damage that it finds."""

from collections.abc import Iterator, Mapping
from dataclasses import replace

from shotrelay import text
from shotrelay.agent.node import Prepare
from shotrelay.agent.records import RecordsRules
from shotrelay.catalog import Connection
from shotrelay.catalog.audit import audits, findings, pending_findings
from shotrelay.catalog.audit.audits import Audit
from shotrelay.catalog.audit.inventory import Inventory
from shotrelay.catalog.database import try_lock
from shotrelay.catalog.models.audit import DAMAGE
from shotrelay.catalog.sites import pauses, registry
from shotrelay.catalog.totals import coverage
from shotrelay.codes import Code, Fault
from shotrelay.errors import CancelledError, ShotrelayError, TemporaryError
from shotrelay.steps.audit.amend_receipts import amend_receipts
from shotrelay.steps.audit.read_store import SkippedError, StoreReader
from shotrelay.steps.context import Context
from shotrelay.steps.plan.copy_rules import keep_rules_current
from shotrelay.steps.sites import check_ownership
from shotrelay.steps.sites.check_ownership import outdate_backups
from shotrelay.steps.sites.check_site import prepare

MOST_LOST = 0.1
"""If a larger share of a store seems gone, a disk or mount is the likely cause, so the audit asks.
"""
FEW_FILES = 4
"""Up to this many lost files are repaired without asking, unless they are most of the store."""


def audit(ctx: Context, site: str, *, full: bool = False, approved: bool = False) -> Audit:
    """Audits the site's store. If the same holder calls it again, it continues where it stopped.

    If too much seems lost and `approved` is false, it records no damage, and sets `awaits`.
    """
    _check_auditable(ctx, site)
    with ctx.catalog.connection() as db:
        if not try_lock(db, f"audit {site}", past_commits=True):
            raise TemporaryError(f"another audit of {site} is running: wait until it ends")
        begun = audits.begin(db, site, ctx.holder, full)
        db.commit()
        try:
            sources = _audit(ctx, db, begun, approved)
        except (SkippedError, CancelledError):
            raise
        except ShotrelayError as error:
            db.rollback()
            explained = _explained(site, error)
            audits.update(db, begun.id, error=str(explained))
            if not isinstance(error, TemporaryError):
                held = ctx.config.sources.keys() & audits.sources_at(db, site)
                fault = Fault(error.code, f"audit failed: {explained}")
                findings.record_faults(db, site, dict.fromkeys(held, fault))
            db.commit()
            raise explained from None
        ended = audits.get(db, begun.id)
        damaged = findings.sources_with(db, ended, *DAMAGE) if ended.finished_at else []
    for source in sources:
        coverage.refresh(ctx.catalog, source)
        amend_receipts(ctx, source)
    keep_rules_current(ctx, [site])
    outdate_backups(ctx, site, damaged)
    return ended


def accept_new_store(ctx: Context, site: str) -> None:
    """Makes whatever is at the store's path the site's store, even if it is empty."""
    _check_auditable(ctx, site)
    node = ctx.sites.open(site)
    store = replace(ctx.store(site, node), id=None, create=True)
    found = Prepare(node.site.spool, store).call(node.agent, ctx.cancel)
    check_ownership.check_not_behind(ctx, node, found)
    with ctx.catalog.transaction() as db:
        audits.accept_store(db, site, found.store_id)


def summary(found: Audit) -> Iterator[str]:
    held = text.amount(found.held_files, found.held_bytes)
    yield f"{found.site}: looked for {held}, and read {text.size(found.read_bytes)} again"
    counts = {
        "missing": found.missing,
        "corrupt": found.corrupt,
        "repaired": found.repaired,
        "unknown": found.unknown,
        "too open": found.too_open,
        "unreadable": found.unreadable,
        "lost in an older revision": found.superseded,
        "with a bad receipt": found.receipts,
    }
    flaws = ", ".join(f"{count:,} {flaw}" for flaw, count in counts.items() if count)
    yield f"{found.site}: {flaws or 'nothing is wrong'}"


def _check_auditable(ctx: Context, site: str) -> None:
    """Raises unless the site has a store that the catalog knows, and is not paused."""
    ctx.config.site_with_store(site)
    with ctx.catalog.transaction() as db:
        registry.register(db, ctx.config)
        paused = pauses.paused(db)
        unknown = {name for name in ctx.config.stores if not registry.store_id(db, name)}
    if site in paused:
        raise SkippedError(f"{site} is paused")
    if site not in unknown:
        return
    _refuse_existing_store(ctx, site)
    # To a catalog that was lost, an unmounted store looks like a new one. The others tell.
    for other in sorted(unknown - paused - {site}):
        try:
            _refuse_existing_store(ctx, other)
        except ShotrelayError as error:
            if error.code in (Code.OTHER_CATALOG, Code.CANCELLED):
                raise
    raise SkippedError(f"nothing has been delivered to {site} yet, so there is nothing to audit")


def _refuse_existing_store(ctx: Context, site: str) -> None:
    if RecordsRules(ctx.store(site)).call(ctx.sites.open(site).agent, ctx.cancel).store_id:
        raise ShotrelayError(
            f"{site} has a store that this catalog doesn't know: check state_dir and catalog. "
            "If they are right, run `shotrelay catalog rebuild`",
            Code.OTHER_CATALOG,
        )


def _audit(ctx: Context, db: Connection, audit: Audit, approved: bool) -> list[str]:
    """Lists the store, reads a part of it and records the damage. Returns the audited sources."""
    if fault := prepare(ctx, [audit.site], create_stores=False)[audit.site].fault:
        raise fault
    inventory = Inventory(db, audit, ctx.config.sources)
    reader = StoreReader(ctx, inventory)
    sources = inventory.sources()
    present = reader.list_top(sources)
    # The files of a source that is no longer configured are not audited or reported.
    audited = (name for name in ctx.config.sources if sources[name] or name in present)
    held = {name: inventory.held(name) for name in audited}
    files, size = (sum(totals[at] for totals in held.values()) for at in (0, 1))
    audits.update(db, audit.id, held_files=files, held_bytes=size)
    for source in held:
        reader.compare(source)

    def must_ask() -> bool:
        pending_findings.dismiss_removed(db, audit)
        if pending_findings.any_about_copies(db, audit):
            inventory.catch_up()
            pending_findings.dismiss_work_in_flight(db, audit, in_place=reader.in_place)
        lost = {} if approved else pending_findings.newly_lost(db, audit)
        if why := reason_to_ask(
            audit.site, lost, {name: totals[0] for name, totals in held.items()}
        ):
            advice = (
                "check its disks and mounts. If they are really lost, have them repaired "
                f"(`shotrelay audit {audit.site} --repair --yes`)"
            )
            findings.stop(db, audit, sorted(lost), why, advice)
        db.commit()
        return bool(why)

    # Ask before the reading, which can take hours.
    if not must_ask():
        reader.read_queue(_choose_slice(ctx, inventory))
        if not must_ask():
            pending_findings.record_damage(db, audit, in_place=reader.in_place)
            inventory.record_read(inventory.with_findings())
            findings.finish(db, audit)
            findings.record_faults(db, audit.site, reader.faults)
            db.commit()
    return list(held)


def _choose_slice(ctx: Context, inventory: Inventory) -> int:
    """Queues the volumes that this audit reads again. Returns their size in bytes."""
    settings, now = ctx.config.audit, inventory.audit.started_at
    interval = settings.interval(now)
    last = audits.latest(inventory.db, inventory.site, finished=True)
    # After nights without an audit, it reads more.
    share = max(interval, now - last.started_at if last else interval) / settings.period
    return inventory.enqueue_slice(
        1 if inventory.audit.full else share, settings.min_slice, settings.period - interval
    )


def reason_to_ask(site: str, lost: Mapping[str, int], held: Mapping[str, int]) -> str | None:
    """Why a person must approve this loss, or None. `lost` and `held` count each source's files.

    Each source is also judged alone, since it may have a disk of its own.
    """

    def many(gone: int, of: int) -> bool:
        return gone > MOST_LOST * of and gone > FEW_FILES

    def phrase(gone: int, of: int, whose: str = "") -> str:
        files = text.count(of, "file")
        return f"{gone:,} of the {files}{whose} at {site} seem to be missing or corrupt"

    gone, of = sum(lost.values()), sum(held.values())
    if many(gone, of) or 2 * gone > of:
        return phrase(gone, of)
    for source, count in sorted(lost.items()):
        if many(count, held[source]):
            return phrase(count, held[source], f" of {source}")
    return None


def _explained(site: str, error: ShotrelayError) -> ShotrelayError:
    if error.code not in (Code.STORE_MISSING, Code.STORE_REPLACED):
        return error
    return ShotrelayError(
        f"{error}. No file was marked as lost. If the store was replaced on purpose, accept the "
        "new one, which copies its files again "
        f"(`shotrelay audit {site} --accept-new-store --repair`)",
        error.code,
    )
