# Example alert rules for Prometheus. reference/metrics.md describes the metrics.
groups:
  - name: shotrelay
    rules:
      - alert: ShotrelayNotScraped
        expr: absent(shotrelay_catalog_up)
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: No metrics arrive. Check Airflow's API server, and that the token is renewed.

      - alert: ShotrelayCatalogDown
        expr: shotrelay_catalog_up == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: The catalog doesn't answer. The API server's log says why.

      - alert: ShotrelaySyncOverdue
        expr: shotrelay_sync_overdue == 1
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.source }}_sync hasn't planned since it was due."

      - alert: ShotrelayScanOverdue
        expr: shotrelay_scan_overdue == 1 unless shotrelay_sync_overdue == 1
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.source }} isn't being scanned, so its new files go unnoticed."

      - alert: ShotrelayLag
        expr: shotrelay_lag_seconds > 24 * 3600 unless on (site) shotrelay_site_paused == 1
        labels: {severity: warning}
        annotations:
          summary: "Files of {{ $labels.source }} have waited {{ $value | humanizeDuration }} for {{ $labels.site }}."

      - alert: ShotrelayOpenProblems
        expr: shotrelay_problems{status="open"} > 0
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.source }} has {{ $value }} open problems. `shotrelay problems` lists them."

      - alert: ShotrelayShotOverdue
        expr: shotrelay_live_overdue_shots > 0
        labels: {severity: critical}
        annotations:
          summary: "{{ $value }} shots of {{ $labels.source }} are past their deadline at {{ $labels.site }}."

      - alert: ShotrelayLinkSlow
        expr: shotrelay_link_efficiency_ratio < 0.5 and shotrelay_link_transfers > 0
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.from }}>{{ $labels.to }} carries {{ $value | humanizePercentage }} of its set rate."

      - alert: ShotrelaySiteFault
        expr: shotrelay_site_fault == 1 unless on (site) shotrelay_site_paused == 1
        for: 90m
        labels: {severity: warning}
        annotations:
          summary: "The spool or store at {{ $labels.site }} can't be used. Run `shotrelay doctor`."

      # A fully reserved spool is normal: work waits. A disk that others have filled is not.
      - alert: ShotrelaySpoolDiskLow
        expr: shotrelay_spool_free_bytes < 0.05 * shotrelay_spool_size_bytes
        for: 90m
        labels: {severity: warning}
        annotations:
          summary: "The spool's disk at {{ $labels.site }} has {{ $value | humanize }}B free."

      - alert: ShotrelayStoreFilling
        expr: >
          shotrelay_store_free_bytes
          < 0.1 * (shotrelay_store_free_bytes + shotrelay_store_used_bytes)
        labels: {severity: warning}
        annotations:
          summary: "The store at {{ $labels.site }} has {{ $value | humanize }}B free."

      - alert: ShotrelayStoreFullSoon
        expr: shotrelay_store_full_timestamp_seconds - time() < 60 * 86400
        for: 1d
        labels: {severity: warning}
        annotations:
          summary: "The store at {{ $labels.site }} will be full in {{ $value | humanizeDuration }}."

      - alert: ShotrelayDamage
        expr: shotrelay_audit_damaged_files > 0
        for: 6h
        labels: {severity: critical}
        annotations:
          summary: "{{ $value }} damaged files at {{ $labels.site }} aren't repaired."

      # A little over `period` in [audit].
      - alert: ShotrelayStoreUnread
        expr: time() - shotrelay_audit_oldest_read_timestamp_seconds > 100 * 86400
        labels: {severity: warning}
        annotations:
          summary: "Data at {{ $labels.site }} hasn't been read for {{ $value | humanizeDuration }}."

      - alert: ShotrelayAuditStalled
        expr: >
          (shotrelay_audit_failed == 1 or time() - shotrelay_audit_last_timestamp_seconds > 3 * 86400)
          unless on (site) shotrelay_site_paused == 1
        labels: {severity: warning}
        annotations:
          summary: "The audit of {{ $labels.site }} has failed, waits for approval, or hasn't run."
