"""Problems get a code, and their handles go by it. Until now only messages told them apart."""

import functools
import re
from importlib.resources import files

import sqlalchemy as sa
from alembic import op

revision = "0009"
down_revision = "0008"

SCHEMA = "shotrelay"
CODE = sa.String(32)

# The messages of catalog 0008. The first pattern that is found decides.
_CODES = (
    ("missing", r"^missing at \S+: |files? must come again: "),
    ("corrupt", r"^corrupt at \S+: |^the copy at \S+ is bad: "),
    ("unknown", r"^the catalog doesn't know it"),
    ("more_damage", r"^more files are missing or corrupt"),
    ("store_loss", r"seem to be missing or corrupt"),
    ("source_loss", r" seem gone from "),
    ("approval", r"above confirm_above"),
    ("watcher_failed", r"^the live watcher is blind"),
    ("node_down", r"^the node .* gets no work"),
    ("skipped", r"^skipped: "),
    ("paused", r" is paused[:,]|lies behind a paused site"),
    ("no_route", r"no route to it is up"),
    ("no_good_copy", r"^no good copy is left"),
    ("no_shots", r"^no key below "),
    ("source_empty", r" has nothing in | lists nothing, but had "),
    ("stopped", r"^its delivery was stopped|^the volume didn't reach"),
    ("late", r"^the store has a newer version of it"),
    ("changed", r"^it changed while it was read|^its size is \d+, but was"),
    ("gone", r"^it vanished "),
    ("checksum", r"^the download doesn't match"),
    ("archived", r"it is archived"),
    ("unreadable", r"^cannot read it: |^its name isn't UTF-8|^it was not staged|^its staged copy"),
    ("unreadable", r"^it doesn't hold as many bytes|^a symlink's target must|^a directory needs"),
    (
        "too_large",
        r"^its key is over|^it has over|don't fit through|over a volume's|over the limit",
    ),
    ("too_large", r"S3 takes no key of over"),
    ("later_format", r"has format \d+, and this agent reads"),
    (
        "receipt",
        r"^the receipt (is|can't)|^its shot record is|the (receipt|shot record) .* damaged",
    ),
    ("store_missing", r"has no identity file|is no store, or an empty one"),
    ("store_replaced", r" has the identity "),
    ("wrong_store", r"is the store of the site|and can't change to|identity.json is not valid"),
    ("wrong_group", r"this node has no group|is not in the group"),
    ("source_missing", r"does not exist; mount it"),
    ("unmounted", r"which /etc/fstab names|mount the one store|with flock across|is empty here"),
    ("spool_damaged", r"^its BLAKE3 hash in the image|pack or transfer|stage the volume again"),
    ("spool_damaged", r"is gone from the spool|brought to this spool again|is another volume"),
    ("engine_failed", r" ended with status |GNU findutils"),
    ("host_key", r"host key"),
    ("ssh_refused", r"refused the login"),
    ("ssh_unreachable", r" over SSH \(|the SSH connection broke"),
    ("agent_lost", r"lost the connection to the agent|has been silent for|doesn't answer"),
    ("agent_unusable", r"the agent didn't start|speaks |can't run |can't upload to|, not Linux "),
    ("not_understood", r"the agent, of version"),
    ("program_missing", r"is missing on this node|which is missing: |is not a program for"),
    ("configuration", r"no longer configured|is not configured|has no store|Airflow connection"),
    (
        "configuration",
        r"can't read |check ssh_config|ProxyJump goes|private_key|_conn_id.* Airflow",
    ),
    ("engine_occupied", r"the engine of another version"),
    ("cannot_listen", r"port \d+ is in use|may not listen|cannot listen|cannot resolve"),
    ("link_down", r": link \S+: "),
    ("engine_failed", r"the engine of |the engine's (key|socket)|chunks unwritten|a newer call"),
    ("s3_denied", r"(S3 answers|status code:) 40[13]|no AWS credentials|objects in .* was denied"),
    (
        "s3_unavailable",
        r"(S3 answers|status code:) (5\d\d|408|429)|ExpiredToken|SlowDown|cut short",
    ),
    ("s3_unavailable", r"check the network and|no whole S3 listing|nothing has come from S3"),
    ("s3_refused", r"(S3 answers|status code:) [34]\d\d|check store_endpoint_url"),
    ("s3_refused", r"s5cmd: .*; (check the endpoint's|give the|correct |make the|set this|use s5)"),
    ("s3_unavailable", r"s5cmd"),
    ("catalog", r"^catalog: "),
    ("denied", r"give the agent's user access"),
    ("read_only", r"mount it for writing"),
    ("disk_full", r"free some space there"),
    ("io_error", r"\bcannot "),
)


@functools.lru_cache(maxsize=1024)
def _code(reason: str) -> str:
    return next((code for code, pattern in _CODES if re.search(pattern, reason)), "failed")


def upgrade() -> None:
    db = op.get_bind()
    for table in ("problem", "acknowledgement", "replica"):
        op.add_column(table, sa.Column("code", CODE), schema=SCHEMA)
    _fill_codes(db, "replica", "reason", "reason IS NOT NULL")
    # Two messages of one fault now share a handle, and the later end counts.
    op.drop_constraint("acknowledgement_pk", "acknowledgement", schema=SCHEMA)
    for table, reason in (("problem", "reason"), ("acknowledgement", "problem")):
        _fill_codes(db, table, reason, "true")
        # A download that is compared with a known hash is no longer compared with its ETag.
        op.execute(
            f"UPDATE shotrelay.{table} AS old SET code = 'source_damaged' WHERE code = 'checksum'"
            " AND EXISTS (SELECT FROM shotrelay.revision JOIN shotrelay.member ON revision_id = id"
            " WHERE (source, key) = (old.source, old.key) AND current AND blake3 IS NOT NULL)"
        )
        _fill_handles(db, table)
        op.alter_column(table, "code", nullable=False, schema=SCHEMA)
    op.execute(
        "DELETE FROM shotrelay.acknowledgement AS a USING shotrelay.acknowledgement AS b"
        " WHERE a.handle = b.handle AND (a.ends_at, a.ctid) < (b.ends_at, b.ctid)"
    )
    op.create_primary_key("acknowledgement_pk", "acknowledgement", ["handle"], schema=SCHEMA)

    for table, column, was in (
        ("shot", "oversized", "waiting LIKE 'it has over %'"),
        ("finding", "absent", "reason = 'the receipt is missing' AND name LIKE '%*'"),
    ):
        op.execute(f"ALTER TABLE shotrelay.{table} ADD {column} boolean NOT NULL DEFAULT false")
        db.execute(sa.text(f"UPDATE shotrelay.{table} SET {column} = true WHERE {was}"))
    script = (files("shotrelay.sql") / "views" / "0009.sql").read_text()
    db.exec_driver_sql(script, execution_options={"no_parameters": True})


def _fill_codes(db: sa.Connection, table: str, reason: str, which: str) -> None:
    read = sa.text(f"SELECT DISTINCT {reason} FROM shotrelay.{table} WHERE {which}")
    reasons = list(db.scalars(read))
    write = sa.text(
        f"UPDATE shotrelay.{table} AS old SET code = new.code"
        " FROM unnest(CAST(:reasons AS text[]), CAST(:codes AS text[])) AS new (message, code)"
        f" WHERE old.{reason} = new.message"
    )
    db.execute(write, {"reasons": reasons, "codes": list(map(_code, reasons))})


def _fill_handles(db: sa.Connection, table: str) -> None:
    """As `handles.handle_of` makes them."""
    named = "convert_to(concat_ws(E'\\n', source, step, coalesce(site, ''), code, ''), 'UTF8')"
    whole = f"{named} || coalesce('/' || key, '')"
    handle = f"left(encode(sha256({whole}), 'hex'), 12)"
    db.execute(sa.text(f"UPDATE shotrelay.{table} SET handle = {handle}"))
