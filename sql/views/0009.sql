-- Migration 0009 runs this file, so it never changes.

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
    said.ends_at AS acknowledged_until,
    problem.code::text AS code
FROM shotrelay.problem
LEFT JOIN shotrelay.acknowledgement AS said
    ON said.handle = problem.handle AND said.ends_at > now();
