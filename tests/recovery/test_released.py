"""What the release with catalog 0008 recorded means the same after `catalog upgrade`."""

from contextlib import closing

import psycopg
import pytest

from shotrelay.catalog import Catalog, database

pytestmark = pytest.mark.empty_catalog

# As that release worded them.
MESSAGES = {
    "archived": "status code: 403; it is archived, so restore it at the source",
    "corrupt": "corrupt at rec: it can't be read: Permission denied (os error 13)",
    "denied": "rec: cannot make /spool/x: Permission denied; give the agent's user access",
    "disk_full": "rec: cannot write /s: No space left on device; free some space there",
    "link_down": "tokyo: link tokyo>rec: no connection for 30s at 127.0.0.1:7440; check firewalls",
    "s3_denied": "s3://lhd: S3 answers 403 AccessDenied: check the credentials",
    "s3_refused": "tokyo: s5cmd: x509: unknown authority; check the endpoint's certificate",
    "ssh_unreachable": "rec: can't reach dtn@rec:22 over SSH (timed out): check sites.rec.ssh",
    "store_missing": "rec: the store /archive has no identity file: its disk may be unmounted",
    "unreadable": "cannot read it: Permission denied (os error 13); give the agent's user access",
}
ACKNOWLEDGE = """
INSERT INTO acknowledgement (handle, source, step, site, key, problem, reason, person, ends_at)
VALUES (md5(random()::text), %s, %s, %s, %s, %s, 'known', 'dm', now() + %s * interval '1 day')
"""


@pytest.fixture
def released(world):
    with closing(Catalog(world.settings["catalog"])) as catalog, catalog.migrating() as db:
        database.migrate(db, "0008")
    with psycopg.connect(world.settings["catalog"], autocommit=True) as db:
        db.execute("SET search_path = shotrelay")
        yield db


def test_an_acknowledgement_still_covers_its_problem(world, released):
    world.site("here", spool_size="1MiB", direct=False)
    world.directory("here", ["here"], {"big": bytes(2_000_000), "small": b"a"})
    world.directory("here", ["here"], name="iter").rmdir()
    for days, size in ((1, "2 MB"), (9, "2.5 MB")):
        too_large = f"its {size} don't fit through the spool at here, which takes files up to 1 MB"
        released.execute(ACKNOWLEDGE, ("lhd", "plan", "here", b"big", too_large, days))
    missing = "here: /data/iter does not exist; mount it, or correct the source's url"
    released.execute(ACKNOWLEDGE, ("iter", "scan", None, None, missing, 1))
    (latest,) = released.execute("SELECT max(ends_at) FROM acknowledgement").fetchone()

    world.run("catalog", "upgrade")

    problems = world.json("sync")["problems"]
    assert {(one["code"], one["status"]) for one in problems} == {
        ("too_large", "acknowledged"),
        ("source_missing", "acknowledged"),
    }
    assert world.sql("SELECT ends_at FROM acknowledgement WHERE source = 'lhd'") == [(latest,)]


def test_each_old_message_gets_its_code(world, released):
    for code, message in MESSAGES.items():
        released.execute(ACKNOWLEDGE, (code, "plan", None, None, message, 1))

    world.run("catalog", "upgrade")

    assert dict(world.sql("SELECT source, code FROM acknowledgement")) == {c: c for c in MESSAGES}


def test_copies_by_size_and_copies_with_a_second_hash_stop_counting(world, released):
    world.site("here")
    world.directory("here", ["here"], layout="plain")
    released.execute("""
        INSERT INTO source (name, layout) VALUES ('lhd', 'plain');
        INSERT INTO site (name) VALUES ('here');
        INSERT INTO plan (source, work, priority) VALUES ('lhd', 'sync', 100);
        INSERT INTO revision (source, key, sequence, size, mtime_ns, mode, kind, token, campaign)
        SELECT 'lhd', key::bytea, 1, 1, 1, 420, 'file', 't', ''
        FROM unnest(ARRAY['good', 'by size', 'rotten']) AS key;
        INSERT INTO volume (name, plan_id, source, campaign, sites, files, size, image_size)
        SELECT name, 1, 'lhd', '', '{here}', 1, 1, 1 FROM unnest(ARRAY['first', 'repair']) AS name;
        INSERT INTO replica (volume_id, site, publishes, state, finished_at)
        SELECT id, 'here', true, 'verified', now() + id * interval '1 s' FROM volume ORDER BY id;
        INSERT INTO member VALUES (1, 1, 'a', NULL), (1, 2, 'b', 'size'), (1, 3, 'c', NULL);
        INSERT INTO exception (replica_id, revision_id, reason, damaged)
        VALUES (1, 3, 'lost', true);
        INSERT INTO member VALUES (2, 3, 'd', NULL);
    """)

    world.run("catalog", "upgrade")

    def located(key):
        (file,) = world.json("locate", "lhd", "--key", key, status=None)["files"]
        return file["sites"], file["blake3"]

    assert located("good") == (["here"], b"a".hex())
    assert located("by size") == ([], None)
    assert located("rotten") == ([], b"c".hex())
