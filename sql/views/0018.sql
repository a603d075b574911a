-- Migration 0018 runs this file, so it never changes.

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
        SELECT wanting COLLATE "C", true FROM shotrelay.rule, unnest(rule.sites) AS wanting
        WHERE rule.source = shot.source AND rule.approved AND (rule.configured OR rule.filled)
            AND rule.diagnostics IS NULL AND rule.details IS NULL AND NOT EXISTS (
                SELECT FROM shotrelay.embargo
                WHERE embargo.source = shot.source AND wanting <> ALL (embargo.sites)
                    AND (embargo.campaigns IS NULL OR shot.campaign = ANY (embargo.campaigns))
            )
            AND (rule.campaigns IS NULL OR shot.campaign = ANY (rule.campaigns))
            AND (rule.first_shot IS NULL OR shot.number BETWEEN rule.first_shot AND rule.last_shot)
    ) AS reasons GROUP BY site
) AS place ON true
LEFT JOIN shotrelay.site ON site.name = place.site
LEFT JOIN shotrelay.shot_copy AS copy
    ON (copy.shot_id, copy.site, copy.sequence) = (shot.id, place.site, shot.sequence);

CREATE VIEW shotrelay.v_history AS
SELECT at, person AS "by", action, source, subject FROM shotrelay.event;
COMMENT ON VIEW shotrelay.v_history IS 'What people have done, in Airflow and on the command line.';

CREATE VIEW shotrelay.v_egress AS
SELECT source, month, sum(size)::bigint AS bytes FROM shotrelay.egress GROUP BY source, month;
COMMENT ON VIEW shotrelay.v_egress IS 'What was downloaded from each source in each month.';
