"""A deployment with something to show in every view and metric."""

import os

from shotrelay.admin import backfill
from shotrelay.catalog.delivery import volumes
from shotrelay.config.units import parse_selection
from tests.support.world import shots

ODD = os.fsdecode("2025-26th/FIR1/温度 {{ 7*7 }} <b>\\".encode() + b"\xff\r")


def fill(world):
    """One file is too big to go, one is damaged at rec, and three shots came live."""
    world.pair()
    world.site("nii", store_format="volumes", spool_size="1MiB", direct=False)
    world.link("rec", "nii")
    files = shots([100, 101]) | {ODD: b"odd", "index.html": b"x"}
    files["2024-25th/<b>big</b>"] = bytes(2_000_000)
    world.directory("tokyo", ["rec", "nii"], files)
    outcome = world.json("sync", status=1)
    with world.context() as ctx:
        backfill.add(
            ctx,
            backfill.make_rule(ctx.config, "lhd", ["rec"], parse_selection(shots="101")),
            approved=True,
        )
        ((damaged,),) = world.sql(
            "SELECT id FROM revision WHERE shot = 100 AND diagnostic = 'FIR1'"
        )
        with ctx.catalog.transaction() as db:
            volumes.record_damage(db, "lhd", "26", "rec", {damaged: "a flipped bit"})
    world.sql("UPDATE rule SET created_at = now() - interval '2 days'")
    # Each has 60 s. At rec, they take 20 s, take 90 s, and have only an older version.
    for number, minutes_ago, delay, sequence in ((1, 10, 20, 2), (2, 30, 90, 2), (3, 5, 1, 1)):
        world.sql(
            """WITH new AS (
                INSERT INTO shot (source, name, campaign, number, changed_at, found_at, sequence,
                    completed_at, due_at)
                SELECT 'lhd', :name, '26', :number, at, at, 2, at, at + interval '60 s'
                FROM (SELECT now() - :ago * interval '1 min' AS at) AS t RETURNING *
            ) INSERT INTO shot_copy (shot_id, site, sequence, completed_at, verified_at)
            SELECT id, 'rec', :sequence, completed_at, completed_at + :delay * interval '1 s'
            FROM new
            """,
            name=b"%d" % number,
            number=number,
            ago=minutes_ago,
            delay=delay,
            sequence=sequence,
        )
    world.sql(
        """INSERT INTO audit (site, holder, "full", finished_at, missing, corrupt, repaired, error)
        VALUES ('rec', 'test', true, now(), 1, 2, 2, NULL),
            ('rec', 'test', false, NULL, 0, 0, 0, 'unmounted')"""
    )
    world.sql(
        "INSERT INTO finding (audit_id, source, flaw, name, reason, replica_id) "
        "SELECT 1, 'lhd', 'corrupt', :key, 'a flipped bit', generate_series(1, 2)",
        key=b"a\xff",
    )
    return outcome
