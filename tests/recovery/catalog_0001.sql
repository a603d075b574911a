-- Synthetic rows for the tables of migration 0001.
SET search_path = shotrelay;
INSERT INTO source (name, layout, sequence, scanned_at) VALUES ('lhd', 'plain', 5, now());
INSERT INTO site (name) VALUES ('here');
INSERT INTO rule (source, sites, priority, configured, approved)
VALUES ('lhd', '{here}', 100, true, true);
INSERT INTO revision (sequence, size, mtime_ns, mode, source, key, kind, token, campaign)
VALUES (5, 1, 0, 420, 'lhd', 'good', 'file', 'a', ''),
       (5, 2000000, 0, 420, 'lhd', 'big', 'file', 'b', '');
INSERT INTO campaign VALUES ('lhd', '', false);
INSERT INTO coverage (source, campaign, site, wanted_files, wanted_bytes, wanted_directories,
                      verified_files, verified_bytes, verified_directories)
VALUES ('lhd', '', 'here', 2, 2000001, 0, 1, 1, 0);
INSERT INTO plan (source, work, priority, approved, finished) VALUES ('lhd', 'sync', 100, true, true);
INSERT INTO volume (name, plan_id, source, campaign, sites, files, size, image_size, manifest_hash)
VALUES ('lhd-000001-0a1b2c', 1, 'lhd', '', '{here}', 1, 1, 16384, repeat('0', 64));
INSERT INTO member (volume_id, revision_id, blake3) VALUES (1, 1, sha256(''));
INSERT INTO replica (volume_id, site, publishes, state, verified_files, verified_bytes,
                     admitted_at, finished_at)
VALUES (1, 'here', true, 'verified', 1, 1, now(), now());
INSERT INTO problem (source, plan_id, step, site, key, reason, blocking, mendable)
VALUES ('lhd', 1, 'plan', 'here', 'big', 'its 2 MB don''t fit through the spool', true, false);
