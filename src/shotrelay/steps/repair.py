"""Mends what an audit found. Files come by the ordinary reconciliation, receipts from here."""

from shotrelay.catalog import audits, findings, receipts, replicas, shots
from shotrelay.catalog.audits import Audit
from shotrelay.steps.checksums import entry
from shotrelay.steps.context import Context, log
from shotrelay.steps.plan import plan_repair
from shotrelay.steps.reveal import reveal
from shotrelay.steps.turns import taking_turns


def repair(ctx: Context, site: str) -> list[int]:
    """Returns the plans that the caller must deliver."""
    with ctx.catalog.transaction() as db:
        audit = audits.latest(db, site, finished=True)
        if not audit:
            return []
        bad_receipts = findings.bad_receipts(db, audit)
        bad_records = findings.bad_records(db, audit)
        sources = {*findings.damaged_sources(db, audit), *bad_records}
    # First, because a publish stops at a damaged receipt.
    for replica in bad_receipts:
        _write_receipt(ctx, audit, replica)
    plans = {name: plan_repair(ctx, name) for name in ctx.config.sources if name in sources}
    for source, plan_id in plans.items():
        if folders := bad_records.get(source):
            reveal(ctx, source, site, shots.named(folders), plan_id, again=folders)
    return list(plans.values())


def _write_receipt(ctx: Context, audit: Audit, replica_id: int) -> None:
    with ctx.catalog.transaction() as db:
        delivery = replicas.get(db, replica_id)
        lines = receipts.lines(db, audit.site, replica_id)
    source = ctx.config.sources.get(delivery.source)
    files = []
    for line in lines:
        md5 = source.md5_in(line.file.token) if source and delivery.staged else None
        files.append(entry(line.file, md5) | ({"blake3": line.blake3.hex()} if line.blake3 else {}))
    with taking_turns(ctx, audit.site, delivery.source) as held:
        ctx.sites.open(audit.site).agent.call(
            "audit_receipt",
            held.cancel,
            store=ctx.store(audit.site),
            source=delivery.source,
            source_url=source.url if source else "",
            campaign=delivery.campaign,
            volume=delivery.volume,
            manifest_hash=delivery.manifest_hash,
            files=files,
            fates={
                "failed": [line.file.id for line in lines if line.failed],
                "late": [],
                "hidden": [line.file.id for line in lines if line.hidden],
                "adopted": [(line.file.id, line.evidence) for line in lines if line.evidence],
            },
        )
    with ctx.catalog.transaction() as db:
        findings.note_receipt_written(db, audit, replica_id)
    log.info("Wrote the receipt of %s at %s anew", delivery.volume, audit.site)
