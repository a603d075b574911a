-- Views for people who write SQL. docs/reference/views.md describes them.
-- Their names and columns are a promise. Migration 0006 runs this file, so it never changes:
-- a new view or column goes in the file of a new migration.

CREATE OR REPLACE FUNCTION shotrelay.escaped_text(bytes bytea) RETURNS text
LANGUAGE sql IMMUTABLE STRICT PARALLEL SAFE AS $$
    -- Each match is a run of well-formed characters, or else one byte that is none.
    SELECT string_agg(
        CASE WHEN part[1] IS NULL THEN E'\\x' || part[2]
        ELSE convert_from(decode(part[1], 'hex'), 'UTF8') END,
        '' ORDER BY place
    )
    FROM regexp_matches(
        encode(bytes, 'hex'),
        '((?:0[1-9a-f]|[1-7].|(?:c[2-9a-f]|d.)[89ab].'
        '|(?:e0[ab].|e[1-9abcef][89ab].|ed[89].)[89ab].'
        '|(?:f0[9ab].|f[1-3][89ab].|f48.)[89ab].[89ab].)+)|(..)',
        'g'
    ) WITH ORDINALITY AS found (part, place)
$$;

CREATE OR REPLACE FUNCTION shotrelay.key_text(bytes bytea) RETURNS text
LANGUAGE sql IMMUTABLE PARALLEL SAFE AS $$
    -- Most keys are plain ASCII, which `escape` leaves as it is.
    SELECT CASE WHEN octet_length(encode(bytes, 'escape')) = octet_length(bytes)
        THEN encode(bytes, 'escape') ELSE shotrelay.escaped_text(bytes) END
$$;
COMMENT ON FUNCTION shotrelay.key_text IS
    'A key as text. A byte that is not UTF-8 is written as a backslash, x and two hex digits.';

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
        )
        ORDER BY 1
    ) AS verified_sites
FROM shotrelay.revision
WHERE revision.current AND revision.kind <> 'directory';
COMMENT ON VIEW shotrelay.v_files IS
    'The newest revision of each file, with the sites where it is verified.';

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
    copy.evidence::text AS adopted_by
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
    )
    ORDER BY replica.site, replica.id DESC
) AS copy
LEFT JOIN shotrelay.site_setting ON site_setting.name = copy.site
LEFT JOIN shotrelay.escaped_path
    ON (escaped_path.source, escaped_path.key, escaped_path.site)
        = (revision.source, revision.key, copy.site)
WHERE revision.current AND revision.kind <> 'directory';
COMMENT ON VIEW shotrelay.v_copies IS 'Each file of v_files at each site where it is verified.';

CREATE OR REPLACE VIEW shotrelay.v_coverage AS
SELECT
    coverage.source,
    nullif(coverage.campaign, '') AS campaign,
    coverage.site,
    wanted_files,
    verified_files,
    wanted_bytes,
    verified_bytes,
    (wanted_files, wanted_directories) = (verified_files, verified_directories)
        AND NOT campaign.stale AS complete,
    campaign.stale
FROM shotrelay.coverage
JOIN shotrelay.campaign ON (campaign.source, campaign.name) = (coverage.source, coverage.campaign);
COMMENT ON VIEW shotrelay.v_coverage IS
    'What the rules want of each campaign at each site, and how much of that is verified.';

CREATE OR REPLACE VIEW shotrelay.v_problems AS
SELECT
    problem.handle,
    problem.source,
    problem.site,
    problem.step::text AS step,
    shotrelay.key_text(problem.key) AS key,
    problem.key AS key_bytes,
    problem.volume,
    problem.reason,
    CASE WHEN said.handle IS NOT NULL THEN 'acknowledged'
        WHEN problem.blocking THEN 'open' ELSE 'noted' END AS status,
    problem.found_at,
    said.person AS acknowledged_by,
    said.reason AS acknowledged_because,
    said.ends_at AS acknowledged_until
FROM shotrelay.problem
LEFT JOIN shotrelay.acknowledgement AS said
    ON said.handle = problem.handle AND said.ends_at > now();
COMMENT ON VIEW shotrelay.v_problems IS 'The problems that stand now.';

CREATE OR REPLACE VIEW shotrelay.v_deliveries AS
SELECT
    volume.source,
    nullif(volume.campaign, '') AS campaign,
    volume.name AS volume,
    replica.site,
    replica.upstream AS from_site,
    plan.work::text AS work,
    plan.rule_id AS rule,
    replica.state::text AS state,
    replica.reason,
    volume.files,
    volume.size AS bytes,
    replica.sent_bytes,
    replica.verified_files,
    replica.verified_bytes,
    replica.admitted_at AS started_at,
    replica.spooled_at,
    replica.finished_at,
    replica.holder AS run
FROM shotrelay.replica
JOIN shotrelay.volume ON volume.id = replica.volume_id
JOIN shotrelay.plan ON plan.id = volume.plan_id;
COMMENT ON VIEW shotrelay.v_deliveries IS 'Each volume at each site on its route.';

CREATE OR REPLACE VIEW shotrelay.v_shots AS
SELECT
    shot.source,
    nullif(shot.campaign, '') AS campaign,
    shot.number AS shot,
    shotrelay.key_text(shot.name) AS name,
    place.site,
    shot.waiting AS waits_for,
    shot.completed_at,
    shot.due_at,
    copy.verified_at,
    extract(epoch FROM copy.verified_at - copy.completed_at)::float8 AS delay_seconds,
    coalesce(place.wanted AND CASE
        WHEN copy.verified_at IS NOT NULL THEN copy.verified_at > shot.due_at
        ELSE now() > shot.due_at AND shot.waiting IS NULL AND NOT site.paused
    END, false) AS late
FROM shotrelay.shot
LEFT JOIN LATERAL (
    SELECT site, bool_or(wanted) AS wanted FROM (
        SELECT site, false AS wanted FROM shotrelay.shot_copy WHERE shot_id = shot.id
        UNION ALL
        SELECT unnest(rule.sites) COLLATE "C", true FROM shotrelay.rule
        WHERE rule.source = shot.source AND rule.approved AND (rule.configured OR rule.filled)
            AND rule.diagnostics IS NULL
            AND (rule.campaigns IS NULL OR shot.campaign = ANY (rule.campaigns))
            AND (rule.first_shot IS NULL OR shot.number BETWEEN rule.first_shot AND rule.last_shot)
    ) AS reasons GROUP BY site
) AS place ON true
LEFT JOIN shotrelay.site ON site.name = place.site
LEFT JOIN shotrelay.shot_copy AS copy
    ON (copy.shot_id, copy.site, copy.sequence) = (shot.id, place.site, shot.sequence);
COMMENT ON VIEW shotrelay.v_shots IS
    'Each shot that is delivered whole, at each site that wants it or has it, with its delay.';

CREATE OR REPLACE VIEW shotrelay.v_link_rates AS
SELECT
    sender AS from_site,
    receiver AS to_site,
    started_at,
    seconds,
    busy_to - busy_from AS busy_seconds,
    size AS bytes,
    8.0::float8 * size / seconds AS rate_bps,
    set_bps,
    8.0::float8 * size / nullif(set_bps * (busy_to - busy_from), 0) AS efficiency,
    bottleneck
FROM shotrelay.link_sample;
COMMENT ON VIEW shotrelay.v_link_rates IS
    'What each link carried in each stretch of time. An idle stretch has no row.';

CREATE OR REPLACE VIEW shotrelay.v_audits AS
SELECT
    id AS audit,
    site,
    "full" AS is_full,
    CASE WHEN finished_at IS NOT NULL THEN 'finished' WHEN awaits IS NOT NULL THEN 'waiting'
        WHEN error IS NOT NULL THEN 'failed' ELSE 'started' END AS state,
    CASE WHEN finished_at IS NULL THEN coalesce(awaits, error) END AS reason,
    started_at,
    finished_at,
    held_files,
    held_bytes,
    read_files,
    read_bytes,
    missing AS missing_files,
    corrupt AS corrupt_files,
    repaired AS repaired_files,
    unknown AS unknown_files,
    receipts AS bad_receipts,
    holder AS run
FROM shotrelay.audit;
COMMENT ON VIEW shotrelay.v_audits IS 'Each audit of each store.';

CREATE OR REPLACE VIEW shotrelay.v_findings AS
SELECT DISTINCT ON (audit.id, audit.site, finding.source, finding.name, finding.flaw)
    audit.id AS audit,
    audit.site,
    finding.source,
    finding.flaw::text AS flaw,
    shotrelay.key_text(finding.name) AS key,
    finding.name AS key_bytes,
    finding.reason,
    finding.mended AS repaired
FROM shotrelay.finding
JOIN shotrelay.audit ON audit.id = finding.audit_id
WHERE audit.finished_at IS NOT NULL
ORDER BY audit.id, audit.site, finding.source, finding.name, finding.flaw, finding.mended;
COMMENT ON VIEW shotrelay.v_findings IS 'What the last finished audit of each store found.';
