"""A synthetic catalog in the shape of LHD's archive, made in SQL. No file or site exists.

tokyo sends to rec, and rec to nii. rec has all of `lhd`. nii has the newest campaigns and one
diagnostic of some older ones, and a backfill is bringing it more. `iter` is a small live source.
"""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import sqlalchemy as sa
from psycopg.types.numeric import Int8

from bench.synthetic_listing import CAMPAIGNS, LARGEST, NEWEST, Campaign, campaigns
from shotrelay.catalog import Catalog, models
from shotrelay.catalog.models import Step
from shotrelay.catalog.plan import rules
from shotrelay.catalog.problems import problems
from shotrelay.catalog.problems.problems import Problem
from shotrelay.catalog.sites import registry
from shotrelay.catalog.totals import coverage, traffic
from shotrelay.codes import Code
from shotrelay.config import Config
from shotrelay.domain.selection import Selection

RARE_DIAGNOSTIC = "Visitor"
"""The largest campaign has it in its first and its last shot only."""
_VOLUME_BYTES = 64 * 2**30
_LIVE_SHOTS = 400
CONFIG = {
    "sources": {
        "lhd": {
            "url": "s3://synthetic-lhd",
            "layout": "lhd",
            "origin": "tokyo",
            "replicate_to": ["rec", "nii"],
            "campaigns": "24-28",
        },
        "iter": {
            "url": "/data/imasdb",
            "layout": "imas",
            "origin": "cadarache",
            "replicate_to": ["rec"],
            "live": True,
            "settle": "10s",
            "deadline": "120s",
        },
    },
    "sites": {
        "tokyo": {"spool": "/nvme/tokyo"},
        "cadarache": {"spool": "/nvme/cadarache"},
        "rec": {"spool": "/nvme/rec", "store": "/archive"},
        "nii": {"spool": "/nvme/nii", "store": "/lustre/fusion", "store_format": "volumes"},
    },
    "links": [
        {"from": "tokyo", "to": "rec", "rate": "8Gbps"},
        {"from": "rec", "to": "nii", "rate": "8Gbps"},
        {"from": "cadarache", "to": "rec", "rate": "10Gbps"},
    ],
}


def fill(catalog: Catalog, scale: float = 1.0) -> None:
    """The catalog must be empty. `scale` multiplies the number of shots."""
    with catalog.transaction() as db:
        registry.register(db, Config.model_validate(CONFIG))
        _sql(db, "SET LOCAL maintenance_work_mem = '1GB'")
        nightly = _plan(db, "lhd", "sync", None, hours_ago=9)
        older = _plan(db, "lhd", "backfill", _rule(db, "rec", range(1, 24), filled=True), 9000)
        running = _plan(db, "lhd", "backfill", _rule(db, "nii", range(19, 24), filled=False), 150)
        narrow = _rule(db, "nii", range(13, 19), filled=True, diagnostics=("Bolometer*",))
        with _loading(db):
            for its in campaigns(scale, first_shot=1):
                plan = older if its.cycle < 19 else running if its.cycle < 24 else nightly
                _campaign(db, its, plan)
            _live_source(db)
            _sql(db, "SELECT setval(pg_get_serial_sequence('revision', 'id'), :n)", n=10**10)
        _one_diagnostic(db, _plan(db, "lhd", "backfill", narrow, 3000), range(13, 19))
        _replicas(db, nightly, running)
        _odd_ones(db)
        _sites(db)
        _audits(db)
        coverage.outdate_campaigns(db, "lhd", ["", *map(str, CAMPAIGNS)])
        coverage.outdate_campaigns(db, "iter", ["ITER"])
    sample_links(catalog)
    with catalog.connection() as db:
        db.execution_options(isolation_level="AUTOCOMMIT").execute(sa.text("VACUUM ANALYZE"))
    for source in CONFIG["sources"]:
        coverage.refresh(catalog, source)
    with catalog.transaction() as db:
        _sql(db, "ANALYZE diagnostic_total, shot_total")


def _sql(db: sa.Connection, statement: str, **values: object) -> sa.CursorResult[Any]:
    db.execute(sa.text(f"SET LOCAL search_path = {models.SCHEMA}"))
    # Or each number would get the smallest type that holds it.
    wide = {name: Int8(value) for name, value in values.items() if isinstance(value, int)}
    return db.execute(sa.text(statement), values | wide)


@contextmanager
def _loading(db: sa.Connection) -> Iterator[None]:
    """The two large tables get no write-ahead log, and their indexes afterwards."""
    tables = [models.Base.metadata.tables[f"{models.SCHEMA}.{n}"] for n in ("revision", "member")]
    for table in tables:
        _sql(db, f"ALTER TABLE {table.name} SET UNLOGGED, DROP CONSTRAINT {table.name}_pk")
        for index in table.indexes:
            index.drop(db)
    yield
    for table in tables:
        key = ", ".join(table.primary_key.columns.keys())
        _sql(db, f"ALTER TABLE {table.name} ADD CONSTRAINT {table.name}_pk PRIMARY KEY ({key})")
        for index in table.indexes:
            index.create(db)
    _sql(db, "ANALYZE revision, volume")


def _rule(
    db: sa.Connection,
    site: str,
    cycles: range,
    *,
    filled: bool,
    diagnostics: tuple[str, ...] | None = None,
) -> int:
    selection = Selection(frozenset(map(str, cycles)), None, diagnostics)
    rule = rules.insert(db, rules.Rule("lhd", (site,), selection, approved=True))
    rules.update(db, rule, filled=filled)
    return rule


def _plan(db: sa.Connection, source: str, work: str, rule: int | None, hours_ago: float) -> int:
    plan: int = _sql(
        db,
        """INSERT INTO plan (source, work, rule_id, priority, approved, finished, created_at)
        VALUES (:source, :work, :rule, 50, true, true, now() - :hours * interval '1 hour')
        RETURNING id""",
        source=source,
        work=work,
        rule=rule,
        hours=hours_ago,
    ).scalar_one()
    run = f"{source}_{work}/synthetic-{plan}"
    _sql(db, "INSERT INTO plan_run (plan_id, holder) VALUES (:plan, :run)", plan=plan, run=run)
    return plan


def _campaign(db: sa.Connection, its: Campaign, plan: int) -> None:
    """Ids rise in key order."""
    width, size = len(its.diagnostics), its.mean_size
    values = {
        "campaign": str(its.cycle),
        "folder": its.folder,
        "names": its.diagnostics,
        "width": width,
        "size": size,
        "shots": its.shots,
        "first": its.first_shot,
        "plan": plan,
        "base": its.cycle * 10**7,
        "together": max(1, min(_VOLUME_BYTES // size, 100_000) // width),
    }
    _sql(
        db,
        """INSERT INTO revision (id, sequence, size, mtime_ns, shot, mode, source,
            key, kind, token, campaign, diagnostic)
        SELECT :base + (d - 1) * :shots + shot - :first,
            (extract(epoch
                FROM now() - interval '9 hours') * 1e6)::bigint, :size, 0, shot, 420, 'lhd',
            convert_to(concat(CAST(:folder AS text), '/', name, '/', shot / 100, '00-', shot / 100,
                '99/', name, '-', shot, '-1.zip'), 'UTF8'),
            'file', '0123456789abcdef0123456789abcdef', :campaign, name
        FROM unnest(CAST(:names AS text[])) WITH ORDINALITY AS names (name, d),
            LATERAL generate_series(:first + 0 * d, :first + :shots - 1) AS shot""",
        **values,
    )
    _sql(
        db,
        """INSERT INTO volume (id, name, plan_id, source, campaign, sites, files, size, image_size)
        SELECT :base + v, concat('lhd-', :base + v, '-', left(md5(v::text), 6)), :plan, 'lhd',
            :campaign, '{tokyo,rec}', files, files * :size, files * :size
        FROM generate_series(0::bigint, (:shots - 1) / :together) AS v,
            LATERAL (SELECT least(:together, :shots - v * :together) * :width AS files) AS its""",
        **values,
    )
    _sql(
        db,
        """INSERT INTO member (volume_id, revision_id, blake3)
        SELECT :base + s / :together, :base + d * :shots + s,
            sha256(int8send(:base + d * :shots + s))
        FROM generate_series(0::bigint, :shots - 1) AS s,
            LATERAL generate_series(0 * s, :width - 1) AS d""",
        **values,
    )


def _one_diagnostic(db: sa.Connection, plan: int, cycles: range) -> None:
    _sql(
        db,
        """WITH chosen AS (
            SELECT id, size, campaign, campaign::bigint * 10000000 + 9000000 + shot / 100 AS volume
            FROM revision WHERE source = 'lhd' AND current AND campaign = ANY (:campaigns)
                AND diagnostic LIKE 'Bolometer%'
        ), members AS (
            INSERT INTO member (volume_id, revision_id, blake3)
            SELECT volume, id, sha256(int8send(id)) FROM chosen
        )
        INSERT INTO volume
            (id, name, plan_id, source, campaign, sites, files, size, image_size, from_store)
        SELECT volume, concat('lhd-', volume, '-0b010e'), :plan, 'lhd', campaign, '{rec,nii}',
            count(*), sum(size), sum(size), true
        FROM chosen GROUP BY volume, campaign""",
        plan=plan,
        campaigns=list(map(str, cycles)),
    )


def _live_source(db: sa.Connection) -> None:
    """A shot every three minutes, with a deadline of two."""
    values = {"shots": _LIVE_SHOTS, "plan": _plan(db, "iter", "live", None, hours_ago=20)}
    _plan(db, "iter", "sync", None, hours_ago=9)
    for statement in (
        """UPDATE source SET scanned_at = now()
            - CASE name WHEN 'lhd' THEN interval '9 h' ELSE '4 s' END""",
        """INSERT INTO shot
            (source, name, campaign, number, changed_at, found_at, sequence, completed_at, due_at)
        SELECT 'iter', convert_to(concat('ITER/3/', 104000 + s, '/1/'), 'UTF8'),
            'ITER', 104000 + s, t, t, 1, t, t + interval '2 min'
        FROM generate_series(1, :shots) AS s,
            LATERAL (SELECT now() - (:shots - s + 0.5) * interval '3 min' AS t) AS its""",
        """INSERT INTO shot_copy (shot_id, site, sequence, completed_at, verified_at)
        SELECT id, 'rec', 1, completed_at, completed_at
            + (38 + number * number * 7 % 31 + 95 * (number % 41 = 0)::int) * interval '1 s'
        FROM shot""",
        """INSERT INTO revision (id, sequence, size, mtime_ns, shot, mode, source,
            key, kind, token, campaign, diagnostic)
        SELECT id * 10 + d, 1, 9000000000, 0, number, 420, 'iter',
            shot.name || (ids || '.h5')::bytea, 'file', '', campaign, ids
        FROM shot, unnest('{core_profiles,equilibrium,magnetics,master,summary}'::text[])
            WITH ORDINALITY AS names (ids, d)""",
        """INSERT INTO volume (id, name, plan_id, source, campaign, sites, files, size, image_size)
        SELECT id, concat('iter-', 100000 + id, '-11fe00'), :plan, 'iter', campaign,
            '{cadarache,rec}', 5, 45000000000, 45000000000 FROM shot""",
        """INSERT INTO member (volume_id, revision_id, blake3)
        SELECT id, id * 10 + d, sha256(int8send(id * 10 + d))
        FROM shot, generate_series(1, 5) AS d""",
    ):
        _sql(db, statement, **values)


def _replicas(db: sa.Connection, nightly: int, running: int) -> None:
    """The running backfill is half through campaign 22, and a delivery failed last night."""
    values = {"nightly": nightly, "running": running}
    for statement in (
        "UPDATE volume SET sites = '{tokyo,rec,nii}' WHERE plan_id IN (:nightly, :running)",
        "UPDATE plan SET finished = false WHERE id = :running",
        "UPDATE rule SET created_at = now() - interval '150 h'",
        """CREATE TEMPORARY TABLE turn ON COMMIT DROP AS
        SELECT id, row_number() OVER (PARTITION BY plan_id ORDER BY id DESC) AS from_last,
            count(*) FILTER (WHERE campaign = '23') OVER ()
                + count(*) FILTER (WHERE campaign = '22') OVER () / 2 AS to_go
        FROM volume""",
        """INSERT INTO replica (volume_id, site, upstream, publishes, state, holder, sent_bytes,
            verified_files, verified_bytes, admitted_at, spooled_at, finished_at)
        SELECT volume.id, site, sites[hop - 1], hop > 1,
            CASE hop WHEN 1 THEN 'spooled' ELSE 'verified' END,
            concat(source, '_deliver/', name, '_at_', site), (hop > 1)::int * size,
            (hop > 1)::int * files, (hop > 1)::int * size, t - interval '5 min', t, t
        FROM volume JOIN turn USING (id), unnest(sites) WITH ORDINALITY AS route (site, hop),
            LATERAL (SELECT now() - CASE
                WHEN source = 'iter' THEN from_last * interval '3 min'
                WHEN plan_id = :nightly AND from_last <= 90
                    THEN (400 + from_last) * interval '1 min'
                WHEN plan_id = :running AND site = 'nii' THEN (from_last - to_go) * interval '85 s'
                ELSE interval '2 days' + from_last * interval '5 min' END AS t) AS its""",
        """UPDATE replica SET finished_at = NULL, spooled_at = NULL, sent_bytes = 0,
            verified_files = 0, verified_bytes = 0,
            state = CASE WHEN to_go - from_last < 3 THEN 'admitted' ELSE 'planned' END
        FROM volume JOIN turn USING (id)
        WHERE volume.id = volume_id AND plan_id = :running AND site = 'nii'
            AND from_last <= to_go""",
        """UPDATE replica SET state = 'failed', failed_step = 'transfer', verified_files = 0,
            verified_bytes = 0, reason = 'rec>nii: the connection timed out: check the link'
        FROM volume JOIN turn USING (id)
        WHERE volume.id = volume_id AND plan_id = :nightly AND site = 'nii' AND from_last = 2""",
        """UPDATE replica SET in_spool = true, reserved_bytes = 68719476736 WHERE id IN (
            SELECT id FROM (
                SELECT id, site, row_number() OVER (PARTITION BY site ORDER BY id DESC) FROM replica
            ) AS last WHERE row_number <= 16 - length(site)
        )""",
    ):
        _sql(db, statement, **values)
    failed = _sql(
        db,
        """SELECT name, site, reason FROM replica JOIN volume ON volume.id = volume_id
        WHERE state = 'failed'""",
    )
    problems.record(
        db,
        [
            Problem("lhd", Step.TRANSFER, Code.LINK_DOWN, why, site, None, v, nightly)
            for v, site, why in failed
        ],
    )
    _sql(db, "UPDATE problem SET found_at = now() - interval '402 min'")


def _odd_ones(db: sa.Connection) -> None:
    """Keys with no shot or no campaign, as the real bucket has, and a rare diagnostic."""
    ends = "SELECT min(shot), max(shot) FROM revision WHERE id BETWEEN :base AND :base + 9999999"
    shots = _sql(db, ends, base=int(LARGEST) * 10**7).one()
    rare = f"2021-23rd/{RARE_DIAGNOSTIC}"
    for key, campaign, diagnostic, shot in (
        ("index.html", "", None, None),
        ("2021-23rd/Bolometer/README.txt\r", LARGEST, "Bolometer", None),
        *((f"{rare}/{RARE_DIAGNOSTIC}-{n}-1.zip", LARGEST, RARE_DIAGNOSTIC, n) for n in shots),
    ):
        _sql(
            db,
            """WITH new AS (
                INSERT INTO revision (sequence, size, mtime_ns, shot, mode, source,
                    key, kind, token, campaign, diagnostic)
                VALUES (1, 4096, 0, :shot, 420, 'lhd', :key, 'file', '', :campaign, :diagnostic)
                RETURNING id
            )
            INSERT INTO member (volume_id, revision_id, blake3)
            SELECT volume.id, new.id, sha256(int8send(new.id)) FROM new, volume
            WHERE campaign = :campaign ORDER BY volume.id LIMIT 1""",
            key=key.encode(),
            campaign=campaign,
            diagnostic=diagnostic,
            shot=shot,
        )


def _sites(db: sa.Connection) -> None:
    _sql(db, "UPDATE site SET spool_bytes = 3e12, ready_at = now()")
    _sql(
        db,
        """INSERT INTO site_space (site, spool_free, store_free, measured_at)
        SELECT name, 2e12, CASE name WHEN 'rec' THEN 1.4e15 WHEN 'nii' THEN 2.1e15 END,
            now() - interval '12 min' FROM site""",
    )


def _audits(db: sa.Connection) -> None:
    """One a night and store. The last at rec found a file of its own."""
    _sql(
        db,
        """INSERT INTO audit (site, holder, "full", started_at, finished_at,
            held_files, held_bytes, read_files, read_bytes, unknown)
        SELECT site, concat('shotrelay_audit/synthetic-', night), false, t - interval '3 h', t,
            files, size, files / 90, size / 90, (site = 'rec' AND night = 0)::int
        FROM (SELECT site, sum(verified_files) AS files, sum(verified_bytes) AS size FROM replica
                WHERE publishes GROUP BY site) AS held,
            generate_series(365, 0, -1) AS night,
            LATERAL (SELECT now() - interval '4 h' - night * interval '1 day' AS t) AS its
        ORDER BY night DESC""",
    )
    _sql(
        db,
        """INSERT INTO finding (audit_id, source, flaw, name, reason)
        SELECT id, 'lhd', 'unknown', 'lhd/2024-25th/notes.txt', 'no volume brought it'
        FROM audit WHERE unknown > 0""",
    )


def sample_links(catalog: Catalog) -> None:
    """As many samples as are ever kept. They run an hour ahead, so the links stay busy."""
    with catalog.transaction() as db:
        _sql(db, "DELETE FROM link_sample")
        newer = -3600
        for seconds, kept in traffic.KEPT.items():
            _sql(
                db,
                """INSERT INTO link_sample (sender, receiver, seconds, started_at, size, set_bps,
                    busy_from, busy_to, bottleneck)
                SELECT sender, receiver, :seconds, to_timestamp(t), share * rate_bps * :seconds / 8,
                    rate_bps, 0, :seconds, CASE WHEN share < 0.9 THEN 'receiver disk' END
                FROM link_setting, generate_series(:newer + :seconds, :oldest, :seconds) AS age,
                    LATERAL (SELECT CAST(:now AS bigint) - age AS t) AS its,
                    LATERAL (SELECT CASE
                        WHEN sender = 'cadarache' THEN CASE WHEN t % 180 < 40 THEN 0.97 END
                        WHEN sender = 'tokyo'
                            THEN CASE WHEN age % 86400 BETWEEN 24000 AND 32000 THEN 0.98 END
                        WHEN age % 9000 BETWEEN 1300 AND 1900 THEN 0.62 + 0.05 * sin(t / 40.0)
                        ELSE 0.975 + 0.012 * sin(t / 23.0) + 0.008 * sin(t / 7.0)
                    END AS share) AS load
                WHERE share IS NOT NULL""",
                seconds=seconds,
                now=int(time.time()) // seconds * seconds,
                newer=newer,
                oldest=int(kept.total_seconds()),
            )
            newer = int(kept.total_seconds())


def add_problems(catalog: Catalog, count: int) -> None:
    """That many files of the newest campaign get one each. Their replicas stay as they are."""
    with catalog.transaction() as db:
        first = "SELECT key FROM revision WHERE id >= :base ORDER BY id LIMIT :count"
        keys = _sql(db, first, base=int(NEWEST) * 10**7, count=count).scalars().all()
        reason = "S3 answered AccessDenied: check the object's permissions"
        problems.record(
            db, (Problem("lhd", Step.STAGE, Code.S3_DENIED, reason, "tokyo", key) for key in keys)
        )
        _sql(db, "ANALYZE problem")
