"""One hash for each revision. Copies that were adopted by size stop counting as verified."""

import sqlalchemy as sa
from alembic import op

revision = "0011"
down_revision = "0010"

SCHEMA = "shotrelay"

# A repair could take a rotten source's bytes as a revision's new hash. The first one stands.
_ONE_HASH = """
CREATE TEMPORARY TABLE first ON COMMIT DROP AS
SELECT DISTINCT ON (revision_id) revision_id, blake3
FROM shotrelay.member JOIN shotrelay.replica USING (volume_id)
WHERE state = 'verified' AND evidence IS DISTINCT FROM 'size' AND revision_id IN (
    SELECT revision_id FROM shotrelay.member WHERE evidence IS DISTINCT FROM 'size'
    GROUP BY revision_id HAVING count(DISTINCT blake3) > 1
)
ORDER BY revision_id, finished_at;

INSERT INTO shotrelay.exception (replica_id, revision_id, reason, damaged)
SELECT replica.id, revision_id,
    'its bytes aren''t those that this revision was first read with', true
FROM shotrelay.member JOIN first USING (revision_id) JOIN shotrelay.replica USING (volume_id)
WHERE state = 'verified' AND member.blake3 <> first.blake3
ON CONFLICT DO NOTHING;

UPDATE shotrelay.member SET blake3 = first.blake3 FROM first
WHERE member.revision_id = first.revision_id AND member.blake3 <> first.blake3;

UPDATE shotrelay.member SET proof = evidence WHERE evidence IN ('md5', 'etag');

-- Nothing but its size can be wrong with what is empty.
UPDATE shotrelay.member SET evidence = 'blake3' FROM shotrelay.revision
WHERE evidence = 'size' AND revision.id = revision_id AND revision.size = 0;

UPDATE shotrelay.campaign SET stale = true WHERE (source, name) IN (
    SELECT source, campaign FROM shotrelay.volume JOIN shotrelay.member ON volume_id = volume.id
    WHERE evidence = 'size'
    UNION SELECT source, campaign FROM shotrelay.revision JOIN first ON revision_id = revision.id
);
"""


def upgrade() -> None:
    op.add_column("member", sa.Column("proof", sa.String(16)), schema=SCHEMA)
    op.create_index(
        "member_unproven_ix",
        "member",
        ["volume_id"],
        schema=SCHEMA,
        postgresql_where="evidence = 'size'",
    )
    op.get_bind().exec_driver_sql(_ONE_HASH, execution_options={"no_parameters": True})
