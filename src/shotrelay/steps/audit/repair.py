"""Repairs what an audit found: receipts and modes directly, and files through ordinary plans."""

from shotrelay.agent.audit import AuditReceipt, FileOutcomes
from shotrelay.catalog.audit import audits, findings, receipts
from shotrelay.catalog.audit.audits import Audit
from shotrelay.catalog.delivery import replicas, shots
from shotrelay.catalog.models import Evidence
from shotrelay.catalog.models.audit import DAMAGE, Flaw
from shotrelay.steps.audit.close_copies import close_all
from shotrelay.steps.context import Context, log
from shotrelay.steps.deliver.checksums import entry
from shotrelay.steps.deliver.reveal import reveal
from shotrelay.steps.plan.plan import plan_repair
from shotrelay.steps.sites.store_lock import store_locked


def repair(ctx: Context, site: str) -> list[int]:
    """Repairs what the site's last audit found. Returns the plans for the caller to deliver."""
    with ctx.catalog.transaction() as db:
        audit = audits.latest(db, site, finished=True)
        if not audit:
            return []
        bad_receipts = findings.bad_receipts(db, audit)
        bad_records = findings.bad_records(db, audit)
        sources = {*findings.sources_with(db, audit, *DAMAGE), *bad_records}
        too_open = set(findings.sources_with(db, audit, Flaw.TOO_OPEN))
    # Receipts come first, because publish fails at a damaged receipt.
    rewritten = {_write_receipt(ctx, audit, replica) for replica in bad_receipts}
    # A new receipt starts with the modes in the manifest, which may be too open by now.
    for source in (name for name in ctx.config.sources if name in too_open | rewritten):
        if fault := close_all(ctx, source, site):
            log.warning("%s", fault.reason)
            continue
        with ctx.catalog.transaction() as db:
            findings.note_all_closed(db, audit, source)
    plans = {name: plan_repair(ctx, name) for name in ctx.config.sources if name in sources}
    for source, plan_id in plans.items():
        if folders := bad_records.get(source):
            reveal(ctx, source, site, shots.named(folders), plan_id, again=folders)
    return list(plans.values())


def _write_receipt(ctx: Context, audit: Audit, replica_id: int) -> str:
    """Writes the replica's receipt again from the catalog. Returns the name of its source."""
    with ctx.catalog.transaction() as db:
        replica = replicas.get(db, replica_id)
        lines = receipts.lines(db, audit.site, replica_id)
        moved = dict(receipts.amendment(db, audit.site, replica_id).moved)
    source = ctx.config.sources.get(replica.source)
    files = []
    for line in lines:
        md5 = (
            line.file.token.lower()
            if line.proof == Evidence.MD5 and not replica.from_store
            else None
        )
        files.append(entry(line.file, md5, line.blake3))
        files[-1].lies_in = line.lies_in or ()
    with store_locked(ctx, audit.site, replica.source) as held:
        AuditReceipt(
            store=ctx.store(
                audit.site, source=replica.source if source else None, campaign=replica.campaign
            ),
            source=replica.source,
            source_url=source.url if source else "",
            campaign=replica.campaign,
            volume=replica.volume,
            manifest_hash=replica.manifest_hash,
            files=files,
            fates=FileOutcomes(
                failed=[line.file.id for line in lines if line.failed],
                evicted=[line.file.id for line in lines if line.evicted],
                late=[],
                hidden=[line.file.id for line in lines if line.hidden],
                adopted=[(line.file.id, line.evidence) for line in lines if line.evidence],
                moved=[(f.id, moved[f.key]) for f in files if f.key in moved],
            ),
        ).call(ctx.sites.open(audit.site).agent, held.cancel)
    with ctx.catalog.transaction() as db:
        findings.note_receipt_written(db, audit, replica_id)
    log.info("Wrote the receipt of %s at %s again", replica.volume, audit.site)
    return replica.source
