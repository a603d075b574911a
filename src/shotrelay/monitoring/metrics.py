"""The catalog's totals as Prometheus metrics."""

from collections.abc import Iterator, Sequence
from datetime import datetime

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from shotrelay.catalog import Connection
from shotrelay.catalog.problems import acknowledged_gaps, problems
from shotrelay.catalog.problems.problems import Status
from shotrelay.catalog.reports import last_audit, progress, shot_delays
from shotrelay.catalog.sites import space
from shotrelay.catalog.totals import coverage, egress, traffic

HELP = {
    "catalog_up": "Whether the catalog answered",
    "wanted_files": "Files that the rules want at the site",
    "wanted_bytes": "Bytes that the rules want at the site",
    "verified_files": "Wanted files that are verified at the site",
    "verified_bytes": "Wanted bytes that are verified at the site",
    "lag_seconds": "How long the oldest file that the nightly sync should bring has waited",
    "waiting_files": "Files that the nightly sync should bring, and that aren't verified",
    "last_scan_timestamp_seconds": "When the source was last scanned",
    "sync_overdue": "Whether a scheduled sync has failed to plan in time",
    "scan_overdue": "Whether the source has missed a scheduled scan",
    "problems": "Current problems",
    "backfill_wanted_bytes": "Bytes that the backfill wants, summed over its sites",
    "backfill_verified_bytes": "Bytes of the backfill that are verified, summed over its sites",
    "backfill_finish_timestamp_seconds": "When the backfill should finish, at its recent rate",
    "link_rate_bytes_per_second": "The link's rate over the last ten seconds",
    "link_set_rate_bytes_per_second": "The link's rate limit now",
    "link_efficiency_ratio": "Rate over set rate while transfers ran, in the last hour",
    "link_bottleneck": "1 for the bottleneck that limits the link now",
    "link_transfers": "Volumes that are handed to the link's engine",
    "link_volumes_left": "Volumes that have yet to cross the link",
    "link_sent_bytes_total": "Bytes sent by transfers that finished",
    "site_paused": "Whether the site is paused",
    "site_fault": "Whether the last check of the site's spool and store failed",
    "site_nodes": "The site's transfer nodes",
    "site_nodes_down": "Nodes that get no work, while the site's other nodes do",
    "site_measured_timestamp_seconds": "When the site's free space was last measured",
    "spool_size_bytes": "Spool space that volumes may use",
    "spool_reserved_bytes": "Spool space that volumes have reserved",
    "spool_free_bytes": "Free space on the spool's file system",
    "store_used_bytes": "Bytes that were verified in the store",
    "store_free_bytes": "Free space on the store's file system",
    "store_full_timestamp_seconds": "When the store will be full, at the last 30 days' growth",
    "egress_bytes": "What was downloaded from the source in this month, by UTC",
    "egress_budget_bytes": "The most that may be downloaded from the source in a month",
    "live_deadline_seconds": "The delay that the source allows a shot",
    "live_last_delay_seconds": "From complete to verified, for the last shot within 24 hours",
    "live_worst_delay_seconds": "The longest delay of a shot in the last 24 hours",
    "live_late_shots": "Shots that were verified after their deadline in the last 24 hours",
    "live_overdue_shots": "Shots of the last week that are past their deadline and not verified",
    "audit_last_timestamp_seconds": "When an audit of the store last finished",
    "audit_failed": "Whether a later audit failed, or waits for approval",
    "audit_damaged_files": "Missing or corrupt files that are neither repaired nor acknowledged",
    "audit_unknown_files": "Files that the last audit found, and that the catalog doesn't know",
    "audit_oldest_read_timestamp_seconds": "All of the store's volumes were read after this time",
}


class Metrics(Collector):
    def __init__(self) -> None:
        self._families: dict[str, Metric] = {}

    def add(self, labels: dict[str, str], /, **values: float | datetime | None) -> None:
        """Add a sample for each value that isn't None."""
        for name, value in values.items():
            if value is None:
                continue
            full = f"shotrelay_{name}"
            if name not in self._families:
                kind = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
                self._families[name] = kind(full, HELP[name])
            number = value.timestamp() if isinstance(value, datetime) else float(value)
            self._families[name].add_sample(full, labels, number)

    def collect(self) -> Iterator[Metric]:
        return iter(self._families.values())


def read(db: Connection, sources: Sequence[str]) -> Metrics:
    found = Metrics()
    found.add({}, catalog_up=True)
    _add_coverage(found, db, sources)
    for source in progress.sources(db):
        if source.name in sources:
            _add_source(found, db, source)
    _add_problems(found, db, sources)
    _add_links(found, db)
    sites = space.sites(db)
    _add_sites(found, sites)
    _add_audits(found, db, [site.name for site in sites if site.store])
    return found


def _add_coverage(found: Metrics, db: Connection, sources: Sequence[str]) -> None:
    for row in coverage.read(db, sources):
        found.add(
            {"source": row.source, "campaign": row.campaign, "site": row.site},
            wanted_files=row.wanted_files,
            wanted_bytes=row.wanted_bytes,
            verified_files=row.verified_files,
            verified_bytes=row.verified_bytes,
        )
    for backfill in progress.backfills(db):
        if backfill.rule.source in sources:
            found.add(
                {"source": backfill.rule.source, "rule": str(backfill.rule.id)},
                backfill_wanted_bytes=backfill.wanted_bytes,
                backfill_verified_bytes=backfill.verified_bytes,
                backfill_finish_timestamp_seconds=backfill.finish_at,
            )


def _add_source(found: Metrics, db: Connection, source: progress.SourceState) -> None:
    name = {"source": source.name}
    found.add(name, last_scan_timestamp_seconds=source.scanned_at, sync_overdue=source.overdue)
    found.add(name, scan_overdue=source.scan_overdue)
    found.add(name, egress_bytes=egress.used(db, source.name))
    found.add(name, egress_budget_bytes=egress.budget(db, source.name))
    for lag in source.lags:
        found.add(name | {"site": lag.site}, lag_seconds=lag.seconds, waiting_files=lag.files)
    if not source.live:
        return
    if source.deadline:
        found.add(name, live_deadline_seconds=source.deadline.total_seconds())
    for stats in shot_delays.deadline_stats(db, source.name):
        found.add(
            name | {"site": stats.site},
            live_last_delay_seconds=stats.last_seconds,
            live_worst_delay_seconds=stats.worst_seconds,
            live_late_shots=stats.late,
            live_overdue_shots=stats.overdue,
        )


def _add_problems(found: Metrics, db: Connection, sources: Sequence[str]) -> None:
    for source in sources:
        counts = problems.count(db, problems.matching([source]))
        for status in Status:
            found.add({"source": source, "status": status}, problems=getattr(counts, status))


def _add_links(found: Metrics, db: Connection) -> None:
    for link in traffic.links(db):
        ends = {"from": link.sender, "to": link.receiver}
        found.add(
            ends,
            link_rate_bytes_per_second=link.rate_bps / 8,
            link_set_rate_bytes_per_second=link.set_bps / 8,
            link_efficiency_ratio=link.efficiency,
            link_transfers=link.transfers,
            link_volumes_left=link.volumes_left,
            link_sent_bytes_total=link.sent_bytes,
        )
        if link.bottleneck:
            found.add(ends | {"bottleneck": link.bottleneck}, link_bottleneck=1)


def _add_sites(found: Metrics, sites: Sequence[space.SiteState]) -> None:
    for site in sites:
        found.add(
            {"site": site.name},
            site_paused=site.paused,
            site_fault=bool(site.fault),
            site_nodes=site.nodes,
            site_nodes_down=site.nodes_down,
            site_measured_timestamp_seconds=site.measured_at,
            spool_size_bytes=site.spool_bytes or None,
            spool_reserved_bytes=site.spool_reserved,
            spool_free_bytes=site.spool_free,
            store_used_bytes=site.store_bytes if site.store else None,
            store_free_bytes=site.store_free,
            store_full_timestamp_seconds=site.full_at,
        )


def _add_audits(found: Metrics, db: Connection, stores: Sequence[str]) -> None:
    for audited in last_audit.of_sites(db, stores):
        site, later = {"site": audited.site}, audited.unfinished
        found.add(
            site,
            audit_failed=bool(later and later.stopped),
            audit_oldest_read_timestamp_seconds=audited.read_since,
        )
        if report := audited.finished:
            known = acknowledged_gaps.damaged_files(db, audited.site, report.id)
            found.add(
                site,
                audit_last_timestamp_seconds=report.finished_at,
                audit_damaged_files=max(0, report.damaged - known),
                audit_unknown_files=report.unknown,
            )
