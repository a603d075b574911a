"""The SQL views, the metrics and the summary say what the commands say."""

import random
import re
from types import SimpleNamespace

import pytest
import sqlalchemy as sa
from prometheus_client import generate_latest
from prometheus_client.parser import text_string_to_metric_families

from shotrelay import text
from shotrelay.catalog.reports import shot_delays
from shotrelay.monitoring import metrics
from shotrelay.monitoring.summary import summarise
from tests import CHECKOUT
from tests.catalog import watched
from tests.support.world import World

DOCS = CHECKOUT / "docs"


@pytest.fixture(scope="module")
def seen(tmp_path_factory, postgres):
    world = World(tmp_path_factory.mktemp("views"), postgres.new_catalog())
    sync = watched.fill(world)
    status = world.json("status", status=1)
    return SimpleNamespace(world=world, sql=world.sql, sync=sync, status=status)


def as_rows(found, columns):
    return {tuple(row[column] for column in columns.split(", ")) for row in found}


def test_coverage_and_problems_are_those_of_status(seen):
    columns = "source, campaign, site, wanted_files, verified_files, wanted_bytes, verified_bytes"
    assert set(seen.sql(f"SELECT {columns} FROM v_coverage")) == as_rows(
        seen.status["coverage"], columns
    )
    assert set(seen.sql("SELECT campaign, site FROM v_coverage WHERE complete")) >= {("26", "nii")}
    assert ("26", "rec") in seen.sql("SELECT campaign, site FROM v_coverage WHERE NOT complete")
    columns = "handle, source, site, step, key, volume, reason, status"
    problems = as_rows(seen.status["problems"], columns)
    assert problems
    assert set(seen.sql(f"SELECT {columns} FROM v_problems")) == problems


def test_files_and_copies_are_those_of_locate(seen):
    files = seen.sql("SELECT key_bytes, bytes, shot, campaign, verified_sites FROM v_files")
    assert len(files) == 7
    assert [sites for *_, sites in files].count(["nii"]) == 1
    for key, *facts in files:
        (file,) = seen.world.json("locate", "lhd", "--key", text.decode(key), status=None)["files"]
        assert facts == [file["size"], file["shot"], file["campaign"], file["sites"]]
        copies = seen.sql(
            "SELECT site, blake3, path, volume FROM v_copies WHERE key_bytes = :key ORDER BY 1",
            key=key,
        )
        assert [copy[:2] for copy in copies] == [(site, file["blake3"]) for site in file["sites"]]
        for site, _, path, volume in copies:
            where = file["paths"][site].replace("\udcff", "\\xff")
            assert where.endswith(f"/lhd/{path}") if site == "rec" else volume in where


def test_a_key_is_text_whatever_its_bytes(seen):
    chance = random.Random(1)
    pieces = [*(c.encode() for c in "a\\/é温😀\r\ud7ff\U0010ffff"), b"\xed\xa0\x80", b"\xc0\x80"]
    pieces += [bytes([byte]) for byte in (0, 0x80, 0x90, 0xBF, 0xC2, 0xE0, 0xF0, 0xF4, 0xFF)]
    keys = [b"".join(chance.choices(pieces, k=chance.randrange(8))) for _ in range(2000)]
    keys += ["温".encode() * 866, b"\xff" * 2600]

    shown = seen.sql("SELECT key_text(unnest(CAST(:keys AS bytea[])))", keys=keys)

    expected = [key.decode(errors="backslashreplace").replace("\0", "\\x00") for key in keys]
    assert [key for (key,) in shown] == expected


def test_deliveries_and_link_rates_add_up_to_what_sync_reported(seen):
    sent = as_rows(seen.sync["links"], "from, to, sent_bytes")
    deliveries = "SELECT from_site, site, sum(sent_bytes) FROM v_deliveries WHERE from_site > ''"
    assert set(seen.sql(f"{deliveries} GROUP BY 1, 2")) == sent
    rates = "SELECT from_site, to_site, round(sum(rate_bps * seconds / 8)) FROM v_link_rates"
    assert set(seen.sql(f"{rates} GROUP BY 1, 2")) == sent


def test_shots_show_their_delays_and_audits_their_findings(seen):
    assert seen.sql("SELECT shot, site, delay_seconds, late FROM v_shots ORDER BY 2, 1") == [
        *((number, "nii", None, True) for number in (1, 2, 3)),
        *((1, "rec", 20, False), (2, "rec", 90, True), (3, "rec", None, True)),
    ]
    assert seen.sql("SELECT state, reason, corrupt_files FROM v_audits ORDER BY audit") == [
        ("finished", None, 2),
        ("failed", "unmounted", 0),
    ]
    assert seen.sql("SELECT site, flaw, key FROM v_findings") == [("rec", "corrupt", "a\\xff")]


def test_shots_are_late_where_the_live_tasks_say_so(seen):
    with seen.world.context() as ctx, ctx.catalog.connection() as db:
        db.execute(sa.text("UPDATE shotrelay.site SET paused = name = 'nii'"))
        db.execute(sa.text("UPDATE shotrelay.shot SET waiting = 'changing' WHERE number = 3"))
        shown = db.execute(sa.text("SELECT shot, site FROM shotrelay.v_shots WHERE late")).all()

        assert shown == [(d.number, d.site) for d in shot_delays.read(db, "lhd") if d.missed] != []


def test_the_manual_names_every_column_of_every_view(seen):
    sections = re.findall(
        r"### `(v_\w+)`\n(.*?)(?=\n#|\Z)", (DOCS / "reference/views.md").read_text(), re.S
    )
    documented = {
        (view, column)
        for view, section in sections
        for cell in re.findall(r"^\| (`.*?) \|", section, re.M)
        for column in re.findall(r"`(\w+)`", cell)
    }
    columns = "SELECT table_name, column_name FROM information_schema.columns"
    assert documented == set(seen.sql(f"{columns} WHERE starts_with(table_name, 'v_')"))


def scrape(world, sources=("lhd",)):
    world.sql("UPDATE source_setting SET live = true, deadline = '60 s'")
    with world.context() as ctx, ctx.catalog.snapshot() as db:
        page = generate_latest(metrics.read(db, sources)).decode()
    return {
        (sample.name.removeprefix("shotrelay_"), *sample.labels.values()): sample.value
        for family in text_string_to_metric_families(page)
        for sample in family.samples
    }


def test_the_metrics_say_what_the_commands_say(seen):
    found = scrape(seen.world)

    for row in seen.status["coverage"]:
        for name in ("wanted_files", "verified_files", "wanted_bytes", "verified_bytes"):
            assert found[name, row["campaign"] or "", row["site"], "lhd"] == row[name]
    for link in seen.sync["links"]:
        assert found["link_sent_bytes_total", link["from"], link["to"]] == link["sent_bytes"]
    assert found["problems", "lhd", "open"] == len(seen.status["problems"])
    lacking = [r["wanted_files"] - r["verified_files"] for r in seen.status["coverage"]]
    assert sum(found["waiting_files", site, "lhd"] for site in ("rec", "nii")) == sum(lacking)
    assert found["spool_size_bytes", "nii"] == 2**20
    live = ("last_delay_seconds", "worst_delay_seconds", "late_shots", "overdue_shots")
    assert [found[f"live_{name}", "rec", "lhd"] for name in live] == [20, 90, 1, 1]
    assert (found["audit_damaged_files", "rec"], found["audit_failed", "rec"]) == (1, 1)
    assert not [labels for labels in scrape(seen.world, []) if "lhd" in labels]


def test_every_metric_that_an_alert_names_exists_and_the_manual_has_all(seen):
    named = set(re.findall(r"\bshotrelay_(\w+)", (DOCS / "alerts.yml").read_text()))
    # A link's samples count only once no transfer can add to them.
    seen.sql("UPDATE link_sample SET started_at = started_at - interval '10 min'")
    seen.sql("UPDATE site_space SET store_free = 1000000")

    assert len(named) > 10
    assert named <= {name for name, *_ in scrape(seen.world)}
    manual = (DOCS / "reference/metrics.md").read_text()
    assert [name for name in metrics.HELP if f"`{name}`" not in manual] == []


def test_the_summary_puts_what_needs_a_person_first(seen):
    with seen.world.context() as ctx:
        message = summarise(ctx, "http://127.0.0.1/page")

    worries, news = message.text.split("\n\n")
    assert message.subject == f"shotrelay: {len(worries.splitlines()) - 1} things to look at"
    assert "lhd: 2024-25th/<b>big</b>: " in worries
    assert "rec: the audit found 1 damaged file" in worries
    assert "rec: the audit didn't finish: unmounted" in worries
    assert "lhd: verified 6 files (8 kB) at nii" in news
    assert "&lt;b&gt;big" in message.html and "<b>" not in message.html


def test_the_summary_of_a_good_night_asks_for_nothing(world):
    world.site("here")
    world.directory("here", ["here"], {"a": b"123"})
    world.run("sync")
    # However full the disk under the test is.
    world.sql("UPDATE site_space SET store_free = 1e9")

    with world.context() as ctx:
        lines = summarise(ctx).text.splitlines()

    assert lines == ["shotrelay: nothing needs you", "lhd: verified 1 file (3 B) at here"]


@pytest.mark.slow
def test_acknowledged_damage_raises_no_alarm(world):
    world.site("here")
    source = world.directory("here", ["here"], {f"f{n}": b"123" for n in range(40)})
    world.run("sync")
    for root in (source, world.store("here")):
        (root / "f0").unlink()
    world.run("audit", "here", status=1)
    assert scrape(world)["audit_damaged_files", "here"] == 1

    for problem in world.json("problems", status=1)["problems"]:
        world.run("problems", "acknowledge", problem["handle"], "--reason", "x", "--until", "1d")

    assert scrape(world)["audit_damaged_files", "here"] == 0
    world.sql("UPDATE site_space SET store_free = 1e9")
    with world.context() as ctx:
        message = summarise(ctx)
    assert message.subject == "shotrelay: nothing needs you", message.text
