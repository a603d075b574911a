"""What the catalog records for the dashboard and the metrics."""

import shutil
from datetime import UTC, datetime, timedelta

import pytest

from shotrelay.agent.engine import Sending
from shotrelay.catalog.reports import progress
from shotrelay.catalog.sites import settings, space
from shotrelay.catalog.totals import traffic
from shotrelay.engines.native import _status
from shotrelay.steps.deliver.record_traffic import Meter
from shotrelay.steps.plan.plan import plan
from shotrelay.steps.scan.scan import scan
from shotrelay.steps.sites.check_site import prepare
from tests.support.steps import admitted, ask, deliver
from tests.support.world import shots

LINK = ("tokyo", "rec")


def at_moment(monkeypatch, moment):
    monkeypatch.setattr(traffic, "now", lambda db: moment)


def test_the_catalog_mirrors_the_configuration_and_keeps_nothing_that_left_it(world):
    world.pair(timetable=[{"days": "Mon", "from": "08:00", "to": "18:00", "rate": "1Gbps"}])
    world.settings["links"][0]["timezone"] = "Asia/Tokyo"
    world.site("nii", store_format="volumes")
    world.link("rec", "nii", engine="rsync")
    world.directory("tokyo", ["rec"], schedule="0 3 * * *")
    world.directory("tokyo", ["nii"], name="old")

    onward, first = ask(world, settings.links)
    assert (onward.name, onward.engine, onward.rate) == ("rec>nii", "rsync", 4 * 10**9)
    monday = datetime(2026, 1, 5, tzinfo=UTC)
    assert [first.rate_at(monday + timedelta(hours=h)) for h in (1, 10)] == [10**9, 4 * 10**9]
    nii = ask(world, space.sites)[0]
    assert (nii.store, nii.store_format) == (str(world.root / "nii/store"), "volumes")

    versions = "SELECT xmin::text FROM link_setting UNION ALL SELECT xmin::text FROM source_setting"
    before = world.sql(versions)
    ask(world, settings.links)
    assert world.sql(versions) == before

    del world.settings["sources"]["old"], world.settings["sites"]["nii"], world.settings["links"][1]
    assert [(s.name, s.origin, s.schedule) for s in ask(world, progress.sources)] == [
        ("lhd", "tokyo", "0 3 * * *")
    ]
    assert [site.name for site in ask(world, space.sites)] == ["rec", "tokyo"]
    assert [(link.sender, link.receiver) for link in ask(world, traffic.links)] == [LINK]


def test_a_live_source_has_its_deadline_in_the_catalog(world):
    world.pair()
    world.directory("tokyo", ["rec"], layout="imas", live=True, marker="DONE", deadline="90s")

    (source,) = ask(world, progress.sources)

    assert (source.live, source.deadline) == (True, timedelta(seconds=90))


def test_a_site_is_ready_only_while_its_spool_and_store_are_in_order(world):
    world.site("rec")

    def look(create):
        with world.context() as ctx:
            prepare(ctx, ["rec"], create_stores=create)
        return ask(world, space.sites)[0]

    assert ask(world, space.sites)[0].spool_fill is None
    unmade = look(create=False)
    assert (unmade.ready_at, unmade.fault) == (None, None)
    made = look(create=True)
    assert made.ready_at and made.store_free > 0 and made.spool_fill == made.store_fill == 0

    world.settings["sites"]["rec"]["spool"] += "2"
    assert ask(world, space.sites)[0].ready_at is None
    assert look(create=True).ready_at

    shutil.rmtree(world.root / "rec/store")
    unmounted = look(create=True)
    assert unmounted.ready_at is None
    assert "store" in unmounted.fault


@pytest.mark.parametrize("engine", ["native", "command"])
def test_a_sync_records_what_its_link_carried_and_its_store_took(world, engine):
    tool = {"command": ["cp", "{source}", "{target}"]} if engine == "command" else {}
    world.pair(engine=engine, **tool)
    world.directory("tokyo", ["rec"], shots(range(100, 104)), volume_size="5kB")

    (sent,) = world.json("sync")["links"]

    assert world.sql("SELECT sender, receiver, sum(size) FROM link_sample GROUP BY 1, 2") == [
        (*LINK, sent["sent_bytes"])
    ]
    (link,) = ask(world, traffic.links)
    assert (link.engine, link.sent_bytes, link.volumes_left) == (engine, sent["sent_bytes"], 0)
    rec = ask(world, space.sites)[0]
    assert (rec.store_bytes, rec.spool_reserved) == (16_000, 0)
    ((measured,),) = world.sql("SELECT store_free FROM site_space WHERE site = 'rec'")
    assert rec.store_free == measured - 16_000


@pytest.mark.slow
def test_a_failure_to_record_fails_no_transfer(world):
    world.pair()
    world.directory("tokyo", ["rec"], shots([100]))
    world.sql("ALTER TABLE link_sample ADD CHECK (size < 0)")

    assert world.json("sync")["files"] == 2
    assert world.sql("SELECT * FROM link_sample") == []


def test_the_meter_leaves_out_what_was_resumed_and_hears_the_engines_bottleneck():
    meter = Meter(8000)
    event = Sending(0, 0, rate_bps=1, connections=4, rtt_ms=2, bottleneck="receiver disk")
    meter.progress(0, None)
    meter.progress(10**9, None)
    meter.progress(10**9 + 500, _status(event, "link").bottleneck)

    assert (meter.moved, meter.bottleneck) == (500, "receiver disk")


def test_concurrent_transfers_are_summed_and_share_their_busy_time(world, monkeypatch):
    world.pair(rate="8Mbps")
    start = datetime(2026, 1, 5, tzinfo=UTC)

    def run(db):
        for second in range(2, 31):
            # Two transfers, out of step, each with a quarter of the set rate.
            at_moment(monkeypatch, start + timedelta(seconds=second))
            traffic.record(db, LINK, 500_000, 2, 8_000_000, "network")
        traffic.record(db, LINK[::-1], 100, 1, 8_000_000, None)
        at_moment(monkeypatch, start + timedelta(seconds=29))
        return traffic.links(db), traffic.history(db, *LINK, timedelta(seconds=30))

    (link, back), points = ask(world, run)

    assert (link.rate_bps, link.bottleneck, link.backwards) == (4_000_000, "network", False)
    assert link.efficiency == pytest.approx(0.49)
    assert (back.sender, back.backwards, back.set_bps) == ("rec", True, 8_000_000)
    assert [point.rate_bps for point in points] == [0, 3_600_000, *[4_000_000] * 4]
    assert [point.efficiency for point in points[:3]] == [None, 0.45, 0.5]


def test_old_samples_are_merged_without_loss_and_the_oldest_dropped(world, monkeypatch):
    world.pair(rate="8Mbps", engine="rsync")
    end = datetime(2026, 1, 5, tzinfo=UTC)

    def run(db):
        for days in (500, 30, 1, 0):
            at_moment(monkeypatch, end - timedelta(days=days))
            traffic.record(db, LINK, 300_000_000, 600, 8_000_000, None)
        traffic.thin(db)
        at_moment(monkeypatch, end + timedelta(seconds=3))
        return traffic.history(db, *LINK, timedelta(days=9999))

    points = ask(world, run)

    stored = "SELECT seconds, count(*), sum(size) FROM link_sample GROUP BY 1 ORDER BY 1"
    assert world.sql(stored) == [(5, 120, 3e8), (300, 2, 3e8), (3600, 1, 3e8)]
    assert len(points) <= 400
    assert [(p.efficiency, p.bottleneck) for p in points if p.rate_bps] == [(0.5, "rsync tool")] * 3


def test_an_idle_link_says_what_it_waits_for(world):
    world.pair()
    world.directory("tokyo", ["rec"], shots([100, 101]), volume_size="5kB")
    with world.context() as ctx:
        scan(ctx, "lhd")
        plan(ctx, "lhd")
        first, *_ = admitted(ctx)
        (link,) = ask(world, traffic.links)
        assert (link.rate_bps, link.volumes_left, link.bottleneck) == (0, 2, "source")
        assert all(site.spool_reserved > 8000 for site in ask(world, space.sites))
        deliver(ctx, first)

    assert ask(world, traffic.links)[0].bottleneck is None
    world.sql("UPDATE replica SET state = 'spooled' WHERE site = 'rec' AND volume_id = 2")
    assert ask(world, traffic.links)[0].bottleneck == "receiver store"


def test_a_transfer_that_has_begun_before_its_data_says_what_it_waits_for(world):
    world.pair()
    world.directory("tokyo", ["rec"], shots([100]))
    with world.context() as ctx:
        scan(ctx, "lhd")
        plan(ctx, "lhd")
        admitted(ctx)
    world.sql("UPDATE replica SET state = 'admitted' WHERE site = 'rec'")

    (link,) = ask(world, traffic.links)
    assert (link.transfers, link.bottleneck) == (1, "source")
    world.sql("UPDATE replica SET state = 'spooled', spooled_at = now() WHERE site = 'tokyo'")
    assert ask(world, traffic.links)[0].bottleneck is None


@pytest.mark.slow
def test_a_run_is_overdue_once_its_time_and_the_grace_have_passed(world):
    world.site("here")
    world.directory("here", ["here"], shots([100]), timezone="Asia/Tokyo")
    world.directory("here", [], name="manual", schedule="manual")
    assert [source.overdue for source in ask(world, progress.sources)] == [False, False]

    world.sql("UPDATE source_setting SET scheduled_at = '2020-01-01 00:00Z'")
    lhd, manual = ask(world, progress.sources)
    assert (lhd.overdue, lhd.due_at) == (True, datetime(2020, 1, 1, 17, tzinfo=UTC))
    assert (manual.overdue, manual.due_at) == (False, None)

    world.settings["sources"]["manual"]["schedule"] = "@daily"
    world.run("sync", "lhd")
    assert [source.overdue for source in ask(world, progress.sources)] == [False, False]
    assert not ask(world, progress.sources)[0].scan_overdue

    world.sql("UPDATE source SET scanned_at = now() - interval '2 days'")
    world.run("pause", "here")
    world.run("sync", "lhd", status=None)
    lhd, unwanted = ask(world, progress.sources)
    assert (lhd.overdue, lhd.scan_overdue, unwanted.scan_overdue) == (False, True, False)
