"""A data manager's whole job in Chromium, with a real scheduler behind the page."""

import re
import shutil
import signal
from types import SimpleNamespace

import pytest
from playwright.sync_api import expect

from shotrelay.embedded.postgres import Postgres
from shotrelay.embedded.process import stop_all
from tests.support.world import eventually, read, shots, write
from tests.system.airflow.browser import Server, api_server, look
from tests.upkeep.sites import NEW, OLD

pytestmark = pytest.mark.slow

THIRTEENTH = shots([90000], folder="2009-13th")
LARGE = shots([1], size=20_000_000)
MANY = shots(range(10))


def configure(world, s3):
    own = SimpleNamespace(endpoint=s3.endpoint, client=s3.client, bucket=f"{s3.bucket}-page")
    s3.client.create_bucket(Bucket=own.bucket)
    keys = {"schedule": "manual"}
    limits = {
        "confirm_above": "5kB",
        "egress_budget": "1MB",
        "anonymous": False,
        "aws_conn_id": "s3",
    }
    world.bucket(own, "tokyo", [], OLD | NEW | THIRTEENTH, name="cloud", **keys, **limits)
    del world.settings["sources"]["cloud"]["endpoint_url"]
    for site, rate in ("crawl", "1Mbps"), ("shelf", "1Gbps"), ("fragile", "1Gbps"):
        world.site(site)
        world.link("tokyo", site, rate=rate)
    world.directory("tokyo", [], LARGE, name="huge", **keys)
    world.directory("tokyo", ["crawl"], shots([1], size=1_000_000), name="cut", **keys)
    world.directory("tokyo", [], OLD, name="tidy", **keys)
    world.directory("tokyo", ["fragile"], MANY, name="asks", confirm_above="30kB", **keys)


class Visitor:
    def __init__(self, deployment, page, frame):
        self.url, self.page, self.frame = deployment.airflow.url, page, frame
        self.main, self.toast = frame.locator("main"), frame.locator("#toast")
        self.dialog = frame.get_by_role("dialog")

    def open(self, address):
        self.page.goto(f"{self.url}/plugin/replication/shotrelay/{address}")

    def press(self, name, within=None):
        """By keyboard."""
        text = re.compile(rf"^\s*{re.escape(name)}\s*$")
        button = (within or self.main).locator("a, button").filter(has_text=text)
        button.first.press("Enter")

    def sees(self, words, within=None):
        expect(within or self.main).to_contain_text(words, timeout=150_000)

    def ends(self, state="Done"):
        self.sees(state, self.main.locator(".bar .badge"))


@pytest.fixture
def admin(deployment, browser):
    airflow = deployment.airflow
    with Server(airflow.url, airflow.password).visit(browser, "admin") as (page, frame):
        yield Visitor(deployment, page, frame)


@pytest.fixture(scope="module")
def for_viewers(deployment, tmp_path_factory):
    """A second API server for the same Airflow and catalog."""
    with (
        Postgres(deployment.world.root / "state") as postgres,
        api_server(deployment.airflow, postgres.url(), tmp_path_factory.mktemp("api")) as server,
    ):
        yield server


@pytest.fixture
def viewer_sees(for_viewers, browser, admin):
    """Checks that a viewer has what the admin is looking at, without a way to change anything."""

    def check(words):
        address = admin.page.frames[1].url.rpartition("/shotrelay/")[2]
        with for_viewers.visit(browser, "viewer") as (page, frame):
            page.goto(f"{for_viewers.url}/plugin/replication/behind/proxy/shotrelay/{address}")
            expect(frame.locator("main")).to_contain_text(words)
            expect(frame.locator("main [data-action], main [href^=order]")).to_have_count(0)

    return check


def history(deployment, source):
    query = f"SELECT action, \"by\" FROM v_history WHERE source = '{source}' ORDER BY at"
    return [action for action, by in deployment.world.sql(query) if by == "admin"]


def test_a_backfill_from_s3_goes_from_its_forecast_to_a_site_over_ssh(
    deployment, admin, viewer_sees
):
    deployment.world.run("status", status=None)
    admin.open("order?source=cloud")
    admin.press("List them all")
    admin.ends()
    admin.press("Choose campaigns")
    admin.sees("12 kB", admin.main.get_by_role("row", name="7"))
    admin.main.get_by_label("7", exact=True).check()
    admin.main.get_by_label("Other campaigns").fill("2009-13th")
    admin.press("See the forecast")
    admin.sees("choose at least one site", admin.main.get_by_role("alert"))
    admin.main.get_by_label("rec", exact=True).check()
    admin.press("See the forecast")
    admin.sees("It would move 8 files (16 kB)")
    admin.sees("Campaigns 7, 13 to rec")
    look(admin.page, "forecast")

    admin.press("Start the backfill")
    admin.sees("2 files (4 kB) of campaign 13 to rec")
    admin.sees("Egress from S3: 16 kB")
    admin.main.get_by_text("The files", exact=True).click()
    expect(admin.main.get_by_text(min(OLD))).to_be_visible()
    look(admin.page, "approval")
    viewer_sees("needs your approval")
    admin.press("Reject")
    admin.sees("was rejected and dropped", admin.toast)
    admin.ends("Stopped")
    admin.page.go_back()
    admin.press("Start the backfill")
    admin.sees("needs your approval")
    admin.press("Approve")
    admin.sees("verified 8 files")
    assert read(deployment.world.store("rec", "cloud")) == OLD | THIRTEENTH

    admin.open("transfers")
    admin.sees("16 kB of 1 MB", admin.main.locator("#egress [data-source=cloud]"))
    admin.open("coverage?source=cloud")
    admin.sees("8 at rec", admin.main.locator("tr.sum"))
    admin.open("rules")
    rule = admin.main.get_by_role("row", name="cloud")
    admin.sees("admin", rule)
    admin.press("Drop", rule)
    admin.sees("campaigns 7, 13 of cloud, at rec", admin.dialog)
    admin.press("Drop the rule", admin.dialog)
    expect(rule).to_be_hidden()
    assert history(deployment, "cloud") == ["backfill", "reject", "backfill", "approve", "drop"]


def test_a_backfill_outlasts_a_restart_and_stops_when_a_person_says_so(
    deployment, admin, viewer_sees
):
    world, airflow = deployment.world, deployment.airflow
    world.run("status", status=None)

    def start():
        admin.open("order?source=huge&to=crawl")
        admin.press("Start without a forecast")
        admin.sees("has arrived")

    def has_stopped():
        left = "SELECT FROM replica WHERE finished_at IS NULL AND volume_id IN "
        left += "(SELECT id FROM volume WHERE source = 'huge')"
        assert world.sql(left) == world.sql("SELECT FROM rule WHERE source = 'huge'") == []
        deployment.finish("huge", list(deployment.runs("huge_backfill"))[-1], "backfill")

    start()
    admin.sees("finishes in")
    look(admin.page, "following")
    viewer_sees("has arrived")
    admin.press("Priority")
    admin.dialog.get_by_label("Priority").fill("70")
    admin.press("Change", admin.dialog)
    admin.sees("priority 70")
    assert world.sql("SELECT DISTINCT priority FROM plan WHERE source = 'huge'") == [(70,)]

    stop_all([airflow.services[name] for name in ("scheduler", "api-server")])
    admin.sees("Airflow doesn't answer", admin.frame.locator("#fault"))
    airflow.start("api-server")
    admin.sees("Held up: Airflow's scheduler isn't running")
    airflow.start("scheduler")
    admin.sees("Running", admin.main.locator("[data-rule]"))

    admin.press("Stop")
    admin.press("Drop the rule", admin.dialog)
    admin.sees("Its rule was dropped")
    has_stopped()

    start()
    run = list(deployment.runs("huge_backfill"))[-1]
    airflow.api("PATCH", f"/dags/huge_backfill/dagRuns/{run}", json={"state": "failed"})
    admin.ends("Stopped")
    has_stopped()
    assert history(deployment, "huge") == ["backfill", "prioritize", "drop", "backfill", "drop"]


def test_an_interrupted_sync_has_stopped_and_a_resumed_site_fills(deployment, admin):
    world, row = deployment.world, admin.main.locator("#syncs [data-source=cut]")
    command = world.start("sync", "cut")
    under_way = "SELECT FROM replica WHERE site = 'crawl' AND lease_until > now()"
    eventually(lambda: world.sql(under_way))
    command.send_signal(signal.SIGSTOP)
    admin.open("overview")
    admin.sees("Running", row)
    command.send_signal(signal.SIGINT)
    command.send_signal(signal.SIGCONT)
    command.communicate()
    admin.sees("Stopped", row)
    expect(row.get_by_role("button", name="Sync now")).to_be_visible()
    admin.sees("the sync of cut has stopped")

    world.run("pause", "crawl")
    world.run("sync", "cut")
    admin.open("problems?status=noted&source=cut")
    admin.press("Resume crawl")
    admin.sees("Started cut_sync", admin.toast)
    admin.sees("No problem is noted")
    admin.open("overview")
    admin.sees("Running", row)
    admin.sees("All verified", row)


def test_each_question_is_answered_where_it_is_shown(deployment, admin, viewer_sees):
    world, source = deployment.world, deployment.world.root / "asks-source"
    world.run("status", status=None)
    row = admin.main.locator("#syncs [data-source=asks]")
    problem = admin.main.locator(".problem").first

    def finished(dag="asks_sync"):
        return deployment.finish("asks", list(deployment.runs(dag))[-1])

    def audited():
        eventually(
            lambda: set(deployment.runs("shotrelay_audit").values()) <= {"success", "failed"},
            300,
            1,
        )
        return list(deployment.runs("shotrelay_audit").values())[-1]

    admin.open("overview")
    admin.press("Sync now", row)
    admin.sees("Running", row)
    admin.sees("20 files (40 kB) of campaign 26 to fragile", row)
    look(admin.page, "nightly-question")
    admin.press("Reject", row)
    admin.sees("The plan was rejected", admin.toast)
    assert finished() == "failed"
    admin.open("problems?source=asks&status=noted")
    admin.sees("admin has rejected that", problem)
    admin.press("Approve", problem)
    admin.sees("Started asks_sync", admin.toast)
    assert (finished(), read(world.store("fragile", "asks"))) == ("success", MANY)

    lost = sorted(MANY)[:6]
    for key in lost:
        (source / key).unlink()
    deployment.sync("asks")
    admin.open("problems?source=asks")
    expect(problem.get_by_role("link", name="Log")).to_have_attribute("href", re.compile("/scan$"))
    expect(problem).not_to_contain_text("shotrelay")
    viewer_sees("seem gone")
    admin.press("Accept", problem)
    admin.sees(lost[-1], admin.dialog)
    admin.press("Accept", admin.dialog)
    admin.sees("Started asks_sync", admin.toast)
    assert finished() == "success"

    write(source, {key: MANY[key] for key in lost})
    world.run("sync", "asks")
    for key in lost:
        (world.store("fragile", "asks") / key).unlink()
    admin.open("problems?source=asks")
    admin.press("Audit now")
    for box in admin.dialog.locator("[name=sites]").all():
        box.set_checked(box.get_attribute("value") == "fragile")
    admin.press("Start the audit", admin.dialog)
    admin.sees("6 of the 20 files", problem)
    asking = "/dags/shotrelay_audit/dagRuns/~/hitlDetails?response_received=false"
    eventually(lambda: deployment.airflow.api("GET", asking)["total_entries"], every=1)
    admin.press("Look again", problem)
    admin.sees("Queued shotrelay_audit", admin.toast)
    eventually(lambda: list(deployment.runs("shotrelay_audit").values())[-2] == "failed", every=1)
    eventually(lambda: deployment.airflow.api("GET", asking)["total_entries"], every=1)
    admin.press("They are lost", problem)
    admin.sees(lost[-1], admin.dialog)
    look(admin.page, "store-loss")
    admin.press("Copy them again", admin.dialog)
    expect(admin.dialog).to_be_hidden()
    assert (audited(), read(world.store("fragile", "asks"))) == ("success", MANY)

    shutil.rmtree(world.root / "fragile/store")
    world.run("sync", "asks", status=1)
    admin.open("problems?source=asks")
    admin.sees(lost[0], admin.main.locator("#repairs-fragile"))
    admin.press("Accept the new store")
    admin.press("Copy them again", admin.dialog)
    admin.sees("Started shotrelay_audit", admin.toast)
    assert (audited(), read(world.store("fragile", "asks"))) == ("success", MANY)

    write(source, {max(MANY): b""})
    world.run("sync", "asks", status=1)
    admin.open("problems?source=asks")
    admin.press("Accept", problem)
    admin.sees(f"1 held file of asks: {max(MANY)}", admin.dialog)
    admin.press("Accept", admin.dialog)
    admin.sees("Started asks_sync", admin.toast)
    assert (finished(), read(world.store("fragile", "asks"))[max(MANY)]) == ("success", b"")


def test_each_removal_shows_what_goes_and_is_recorded_under_the_users_name(
    deployment, admin, viewer_sees
):
    world, source = deployment.world, deployment.world.root / "tidy-source"
    world.run("backfill", "tidy", "--to", "shelf")
    write(source, revised := {min(OLD): b"revised" * 400})
    world.run("sync", "tidy")

    def preview(kind, site, **fields):
        admin.open("transfers" if kind == "Prune" else "coverage?source=tidy")
        admin.press(kind)
        if kind == "Prune":
            admin.press("tidy")
            admin.sees("Prune tidy")
        admin.main.locator(f"[name=site][value={site}]").check()
        if kind == "Move":
            admin.main.locator("[name=to][value=rec]").check()
        for name, value in fields.items():
            admin.main.locator(f"[name={name}]").fill(value)
        admin.press("See what would happen")

    def confirm(button, named):
        admin.sees(named)
        viewer_sees(named)
        admin.press(button)
        admin.sees(named, admin.dialog)
        admin.press("Yes, go ahead", admin.dialog)
        expect(admin.main.locator(".title")).not_to_contain_text("Preview")
        admin.ends()

    preview("Move", "shelf")
    confirm("Move 6 files", "6 files (14.8 kB): everything of tidy from shelf to rec")
    assert read(world.store("shelf", "tidy")) == {}

    shutil.rmtree(source)
    preview("Restore", "rec")
    admin.press("Restore 6 files")
    admin.sees("verified 6 files")
    assert read(source) == OLD | revised

    preview("Prune", "rec", older_than="0")
    confirm("Delete 1 file", "1 file (2 kB)")

    preview("Evict", "rec", shots="7001")
    admin.sees("2 files must stay")
    expect(admin.main.get_by_role("button", name="Delete")).to_have_count(0)
    look(admin.page, "refused")
    admin.press("Change the request")
    admin.main.locator("[name=min_copies]").fill("0")
    admin.press("See what would happen")
    confirm("Delete 2 files", "shots 7001 of tidy at rec")
    assert len(read(world.store("rec", "tidy"))) == 4

    admin.open("history")
    admin.sees(re.compile(r"admin\s*evict\s*shots 7001 of tidy at rec"))
    look(admin.page, "history-filled")
    assert history(deployment, "tidy") == ["move", "restore", "prune", "evict"]
