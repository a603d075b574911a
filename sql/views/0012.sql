-- Migration 0012 runs this file, so it never changes.
-- No copy counts that was adopted by size, or whose store is away or no longer configured.

CREATE OR REPLACE VIEW shotrelay.v_files AS
SELECT
    revision.source,
    shotrelay.key_text(revision.key) AS key,
    revision.key AS key_bytes,
    nullif(revision.campaign, '') AS campaign,
    revision.shot,
    revision.diagnostic,
    revision.kind::text AS kind,
    revision.size AS bytes,
    to_timestamp(revision.mtime_ns / 1e9) AS modified_at,
    to_timestamp(revision.sequence / 1e6) AS found_at,
    revision.gone_at,
    ARRAY(
        SELECT DISTINCT replica.site
        FROM shotrelay.member JOIN shotrelay.replica USING (volume_id)
        WHERE member.revision_id = revision.id AND replica.state = 'verified' AND NOT EXISTS (
            SELECT FROM shotrelay.exception
            WHERE replica_id = replica.id AND exception.revision_id = revision.id
        ) AND member.evidence IS DISTINCT FROM 'size' AND NOT EXISTS (
            SELECT FROM shotrelay.stored_source AS stored
            WHERE (stored.site, stored.source) = (replica.site, revision.source) AND away IS NOT NULL
        ) AND replica.site IN (SELECT name FROM shotrelay.site_setting WHERE store IS NOT NULL)
        ORDER BY 1
    ) AS verified_sites
FROM shotrelay.revision
WHERE revision.current AND revision.kind <> 'directory';

CREATE OR REPLACE VIEW shotrelay.v_copies AS
SELECT
    revision.source,
    shotrelay.key_text(revision.key) AS key,
    revision.key AS key_bytes,
    nullif(revision.campaign, '') AS campaign,
    revision.shot,
    revision.diagnostic,
    revision.size AS bytes,
    copy.site,
    encode(copy.blake3, 'hex') AS blake3,
    copy.finished_at AS verified_at,
    copy.volume,
    CASE WHEN site_setting.store_format IS DISTINCT FROM 'volumes'
        THEN shotrelay.key_text(coalesce(escaped_path.path, revision.key)) END AS path,
    copy.evidence::text AS adopted_by,
    (
        SELECT coalesce(max(proof), 'blake3') FROM shotrelay.member WHERE revision_id = revision.id
    ) AS proof
FROM shotrelay.revision
CROSS JOIN LATERAL (
    -- Two volumes may have brought the same revision. The later one counts.
    SELECT DISTINCT ON (replica.site)
        replica.site, replica.finished_at, member.blake3, member.evidence, volume.name AS volume
    FROM shotrelay.member
    JOIN shotrelay.replica USING (volume_id)
    JOIN shotrelay.volume ON volume.id = member.volume_id
    WHERE member.revision_id = revision.id AND replica.state = 'verified' AND NOT EXISTS (
        SELECT FROM shotrelay.exception
        WHERE replica_id = replica.id AND exception.revision_id = revision.id
    ) AND member.evidence IS DISTINCT FROM 'size' AND NOT EXISTS (
        SELECT FROM shotrelay.stored_source AS stored
        WHERE (stored.site, stored.source) = (replica.site, revision.source) AND away IS NOT NULL
    ) AND replica.site IN (SELECT name FROM shotrelay.site_setting WHERE store IS NOT NULL)
    ORDER BY replica.site, replica.id DESC
) AS copy
LEFT JOIN shotrelay.site_setting ON site_setting.name = copy.site
LEFT JOIN shotrelay.escaped_path
    ON (escaped_path.source, escaped_path.key, escaped_path.site)
        = (revision.source, revision.key, copy.site)
WHERE revision.current AND revision.kind <> 'directory';

CREATE OR REPLACE VIEW shotrelay.v_coverage AS
SELECT
    coverage.source,
    nullif(coverage.campaign, '') AS campaign,
    coverage.site,
    wanted_files,
    CASE WHEN away IS NULL THEN verified_files ELSE 0 END AS verified_files,
    wanted_bytes,
    CASE WHEN away IS NULL THEN verified_bytes ELSE 0 END AS verified_bytes,
    (wanted_files, wanted_directories) = (verified_files, verified_directories)
        AND away IS NULL AND NOT campaign.stale AS complete,
    campaign.stale
FROM shotrelay.coverage
JOIN shotrelay.campaign ON (campaign.source, campaign.name) = (coverage.source, coverage.campaign)
LEFT JOIN shotrelay.stored_source AS stored
    ON (stored.site, stored.source) = (coverage.site, coverage.source);
