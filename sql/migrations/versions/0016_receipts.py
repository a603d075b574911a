"""A receipt follows what the catalog learns about its files' hashes."""

import sqlalchemy as sa
from alembic import op

revision = "0016"
down_revision = "0015"

# Their receipts may give a hash that is not the revision's, or call an empty file unproven.
_BEHIND = """
UPDATE shotrelay.replica SET receipt_behind = true WHERE id IN (
    SELECT replica_id FROM shotrelay.exception
    WHERE damaged AND reason = 'its bytes aren''t those that this revision was first read with'
) OR volume_id IN (
    SELECT volume_id FROM shotrelay.member JOIN shotrelay.revision ON revision.id = revision_id
    WHERE evidence = 'blake3' AND size = 0
)
"""


def upgrade() -> None:
    column: sa.Column[bool] = sa.Column(
        "receipt_behind", sa.Boolean(), nullable=False, server_default=sa.false()
    )
    op.add_column("replica", column, schema="shotrelay")
    op.execute(_BEHIND)
