"""The Replication page in Chromium, inside a real Airflow."""

import csv
import functools
import html
import http.server
import io
import os
import re
import threading
import uuid
from contextlib import closing, contextmanager
from types import SimpleNamespace
from urllib.parse import parse_qs

import psycopg
import pytest
from playwright.sync_api import expect

from bench import synthetic_catalog
from shotrelay.catalog import Catalog
from shotrelay.embedded.process import LOOPBACK
from tests import CHECKOUT
from tests.support.world import World, shots, write
from tests.system.airflow.browser import Server, api_server, look

pytestmark = pytest.mark.slow

SCRIPT = "<img src=x onerror=parent.document.title='run'>\"'"
ODD_KEY = os.fsdecode(f"2025-26th/{SCRIPT}/Odd\r\u202e".encode() + b"\xff-7-1.zip")
ODD_KEY_SHOWN = f"2025-26th/{SCRIPT}/Odd\\r\\u202e\\xff-7-1.zip"
FORMULA = '=HYPERLINK(1);@x,"y"'
PAGES = ("overview", "coverage", "transfers", "problems", "search", "rules", "history")
ACTION = r'data-action|href="order'
OURS = {"X-Shotrelay": "1"}


def configure(world, s3):
    world.site("unreached")
    world.link("tokyo", "unreached", engine="command", command=["/none", "{source}", "{target}"])
    world.directory("tokyo", ["unreached"], shots([7]), name="board", schedule="manual")


@pytest.fixture(scope="module")
def own(deployment, postgres, tmp_path_factory):
    """A server with a catalog of its own, which doesn't exist at first."""
    name = f"test_{uuid.uuid4().hex}"
    world = World(tmp_path_factory.mktemp("dashboard"), postgres.url(name))
    world.pair()
    world.site("nii", store_format="volumes")
    world.link("rec", "nii")
    shared = world.directory("tokyo", ["rec"], shots([7, 8]) | {ODD_KEY: b"odd"}, name="shared")
    os.mkfifo(shared / FORMULA)
    os.mkfifo(shared / SCRIPT)
    world.directory("tokyo", ["rec"], name="secret").rmdir()

    @functools.cache
    def fill():
        postgres.create_database(name)
        world.run("sync", "shared")
        world.run("sync", "secret", status=1)

    with api_server(deployment.airflow, postgres.url(name), world.root) as server:
        yield SimpleNamespace(server=server, world=world, database=name, fill=fill)


@pytest.fixture
def filled(own):
    own.fill()
    return own


@contextmanager
def refusing(postgres, database):
    with psycopg.connect(postgres.url(), autocommit=True) as db:
        db.execute(f"ALTER DATABASE {database} ALLOW_CONNECTIONS false")
        users = "SELECT pg_terminate_backend(pid, 60000) FROM pg_stat_activity WHERE datname = %s"
        db.execute(users, [database])
        try:
            yield
        finally:
            db.execute(f"ALTER DATABASE {database} ALLOW_CONNECTIONS true")


def paused(own):
    return own.world.sql("SELECT name FROM site WHERE paused")


def test_it_says_when_the_catalog_is_down_empty_or_slow(own, postgres, browser):
    with own.server.visit(browser, "admin") as (_, frame):
        fault, tab = frame.get_by_role("alert"), frame.get_by_role("navigation", name="Pages")
        expect(fault).to_contain_text("The catalog doesn't answer")
        expect(fault).to_contain_text("does not exist")

        postgres.create_database(own.database)
        tab.get_by_text("Coverage").click()
        expect(frame.get_by_text("Nothing is in the catalog yet")).to_be_visible()
        expect(fault).to_be_hidden()

        own.fill()
        with psycopg.connect(postgres.url(own.database)) as db:
            db.execute("LOCK shotrelay.source_setting")
            tab.get_by_text("Overview").click()
            expect(frame.get_by_text("Reading the catalog")).to_be_visible()
        expect(frame.locator("[data-source=shared]")).to_contain_text("All verified")
        expect(frame.locator("[data-source=shared]")).to_contain_text("rec: 5 files, 8 kB")
        expect(frame.locator("[data-source=secret]")).to_contain_text("Failed")

        with refusing(postgres, own.database):
            tab.get_by_text("Overview").click()
            expect(fault).to_contain_text("What is shown is from")
            expect(frame.locator("main")).to_have_class("outdated")
            frame.get_by_role("button", name="Sync now").first.click()
            expect(frame.locator("#toast")).to_contain_text("catalog: ")
        expect(fault).to_be_hidden()


def test_every_route_needs_a_login(filled):
    gets = ["", *PAGES, *(f"parts/{page}" for page in PAGES), "static/page.js"]
    gets += ["coverage.csv", "problems.csv", "metrics", "report", "order", "run"]
    code = "".join(file.read_text() for file in (CHECKOUT / "plugins/actions").glob("*.py"))
    posts = re.findall(r'router.post\("/(\w+)', code)
    assert {"pause", "confirm"} < set(posts)
    with filled.server.client() as nobody, filled.server.client("viewer") as viewer:
        assert {nobody.get(path).status_code for path in gets} == {401}
        tried = (nobody.post(f"actions/{action}", json={}, headers=OURS) for action in posts)
        assert {answer.status_code for answer in tried} == {401}
        assert {viewer.get(path, follow_redirects=True).status_code for path in gets} == {200}
        assert {nobody.get(path).status_code for path in ("docs", "openapi.json")} == {404}


def test_only_those_who_may_edit_a_source_act_on_it(filled):
    [(handle,)] = filled.world.sql("SELECT handle FROM problem WHERE source = 'secret'")
    excuse = {"handle": handle, "reason": "known", "until": "1d"}
    tries = {
        "pause": {"site": "rec"},
        "resume": {"site": "rec"},
        "retry": {"handle": handle},
        "acknowledge": excuse,
        "withdraw": {"handle": handle},
        "backfill": {"source": "secret", "to": ["nii"]},
        "preview": {"source": "secret", "kind": "evict", "site": "rec"},
        "list": {"source": "secret"},
        "sync": {"source": "secret"},
        "accept": {"source": "secret", "handle": handle},
        "accept_loss": {"source": "secret", "handle": handle},
        "audit": {"sites": ["rec"]},
        "drop": {"rule": 2},
        "prioritize": {"rule": 2, "priority": 1},
    }
    of_guest = [403, 403, 400, 400, 400, *[404] * 6, 403, 404, 404]
    for user, expected in ("viewer", [403] * len(tries)), ("guest", of_guest):
        with filled.server.client(user) as client:
            answers = (client.post(f"actions/{a}", json=b, headers=OURS) for a, b in tries.items())
            assert [answer.status_code for answer in answers] == expected
    assert paused(filled) == filled.world.sql("SELECT FROM acknowledgement") == []
    assert filled.world.sql("SELECT FROM problem WHERE retried_at IS NOT NULL") == []
    for user, buttons in ("viewer", False), ("admin", True):
        with filled.server.client(user) as client:
            for page in PAGES[:4]:
                assert bool(re.search(ACTION, client.get(f"parts/{page}").text)) == buttons


def test_a_source_shows_only_to_those_who_may_read_its_dag(filled):
    paths = [*(f"parts/{page}" for page in PAGES), "coverage.csv", "problems.csv"]
    with filled.server.client("guest") as guest, filled.server.client("stranger") as stranger:
        seen = "".join(guest.get(path).raise_for_status().text for path in paths)
        assert "shared" in seen and "secret" not in seen
        asked = (
            guest.get(path, params={"source": "secret"})
            for path in paths[1:]
            if path[6:] not in PAGES[5:]
        )
        assert {answer.status_code for answer in asked} == {404}
        assert {stranger.get(path).status_code for path in paths} == {403}


def test_another_site_cannot_act_with_the_users_cookie(filled, browser, tmp_path):
    target = f"{filled.server.url}/shotrelay/actions/pause"
    write(tmp_path, {"index.html": b"<form method=post enctype=text/plain><button>Go"})
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with (
        http.server.ThreadingHTTPServer((LOOPBACK, 0), handler) as other,
        browser.new_context() as context,
    ):
        threading.Thread(target=other.serve_forever, daemon=True).start()
        context.add_cookies(
            [{"name": "_token", "value": filled.server.token("admin"), "url": target}]
        )
        page = context.new_page()
        page.goto(f"http://{LOOPBACK}:{other.server_port}/")
        post = (
            "{method: 'POST', mode: 'no-cors', credentials: 'include', body: '{\"site\":\"rec\"}'}"
        )
        for script in (
            f"url => {{ fetch(url, {post}) }}",
            "url => Object.assign(document.forms[0], {action: url}).submit()",
        ):
            with page.expect_response(target) as answer:
                page.evaluate(script, target)
            # Not 401, so the cookie did come along.
            assert answer.value.status == 403
        other.shutdown()
    with filled.server.client("admin") as admin:
        for headers in (
            {},
            OURS | {"Sec-Fetch-Site": "same-site"},
            OURS | {"Origin": f"http://{LOOPBACK}:1"},
            OURS | {"Origin": "null"},
        ):
            assert admin.post(target, json={"site": "rec"}, headers=headers).status_code == 403
    assert paused(filled) == []


def test_bad_input_gets_one_line(filled):
    with filled.server.client("admin") as admin:
        for path, status in {
            "parts/search?q=%00": 400,
            "parts/search?q=a&after_key=xyz": 400,
            f"parts/coverage?source=shared&campaign=26&shot={2**63}": 400,
            "parts/coverage?source=shared&campaign=99": 404,
            "parts/coverage?source=shared&campaign=26&diagnostic=none": 404,
            "parts/transfers?span=1y": 400,
            "parts/problems?page=0": 400,
            "parts/order?source=shared&kind=burn": 400,
            "parts/run?dag=shared_evict&run=none": 404,
            "report?month=May": 400,
            "static/%2e%2e/app.py": 404,
        }.items():
            answer = admin.get(path)
            assert (answer.status_code, type(answer.json()["detail"])) == (status, str), path
        for action, body, words in (
            ("pause", {"site": "rek"}, "did you mean rec?"),
            ("retry", {}, "name a problem"),
            ("retry", {"seen_at": "2999-01-01T00:00Z", "seen": 1}, "more problems match"),
            ("retry", {"handle": "none"}, "there is no problem none"),
            ("acknowledge", {"handle": "", "reason": "x", "until": "soon"}, "is not a date"),
            ("backfill", {"source": "shared"}, "at least one site"),
            ("backfill", {"source": "shared", "to": ["nii"], "shots": "9-1"}, "runs backwards"),
            ("backfill", {"source": "shared", "to": ["nii"], "campaigns": "13th"}, "no cycle's"),
            ("preview", {"source": "shared", "kind": "evict"}, "choose the store"),
            (
                "preview",
                {"source": "shared", "kind": "move", "site": "rec", "to": ["rec"]},
                "other",
            ),
            ("sync", {"source": "shared"}, "Airflow has no DAG shared_sync"),
            ("audit", {}, "choose at least one"),
            ("drop", {"rule": 99}, "there is no rule 99"),
            ("answer_plan", {"source": "shared", "plan": 1, "approve": True}, "look again"),
        ):
            answer = admin.post(f"actions/{action}", json=body, headers=OURS)
            assert answer.status_code == 400 and words in answer.json()["detail"], answer.text


def test_a_viewer_drills_down_to_a_hostile_key_and_downloads_csv(filled, browser):
    with filled.server.visit(browser, "viewer") as (page, frame):
        frame.get_by_role("link", name="What is where?").click()
        frame.get_by_role("link", name="26", exact=True).click()
        frame.get_by_role("link", name=SCRIPT).click()
        frame.get_by_role("link", name="7", exact=True).click()
        file = frame.locator("details.file")
        expect(file.locator("summary .key")).to_have_text(ODD_KEY_SHOWN)
        [(blake3,)] = filled.world.sql(
            "SELECT member.blake3 FROM member JOIN revision ON id = revision_id WHERE size = 3"
        )
        expect(file).to_contain_text(blake3.hex())
        expect(file).to_contain_text(f"{filled.world.store('rec', 'shared')}/2025-26th/")
        expect(file).to_contain_text(re.compile(r"Verified\s+since \d{4}-\d\d-\d\d \d\d:\d\d"))
        expect(file).to_contain_text("Not there: no rule asks for it there")

        expect(file).to_contain_text(re.compile(r"Revision 1[\s\S]*rec: verified, last read"))
        look(page, "file")

        for typed, found in (ODD_KEY_SHOWN, 1), ("7", 3), (FORMULA, 0):
            frame.get_by_label("Find a shot or file").fill(typed)
            frame.get_by_label("Find a shot or file").press("Enter")
            expect(file).to_have_count(found)
        expect(frame.locator(".problem .key")).to_have_text(FORMULA)
        assert frame.locator("img").count() == 0 and page.title() != "run"

        def download(tab):
            frame.get_by_role("navigation", name="Pages").get_by_text(tab).click()
            with page.expect_download() as started:
                frame.locator(f"a[href^='{tab.lower()}.csv']").click()
            return list(csv.DictReader(io.StringIO(started.value.path().read_text("utf-8-sig"))))

        keys = {row["key"]: row["key_hex"] for row in download("Problems") if row["key"]}
        assert keys == {f"'{FORMULA}": FORMULA.encode().hex(), SCRIPT: SCRIPT.encode().hex()}
        assert [",".join(row.values()) for row in download("Coverage")] == [
            "shared,26,rec,5,5,8003,8003,true,true,complete,5,8003,0,0",
            "shared,26,nii,0,0,0,0,false,true,unwanted,5,8003,0,0",
        ]

        frame.get_by_role("link", name="History").click()
        with page.context.expect_page() as opened:
            frame.locator("#reports a").first.click()
        expect(opened.value.locator("svg").first).to_be_visible()
        expect(opened.value.locator("body")).to_contain_text("shared")


def test_back_goes_one_level_up_and_the_address_has_the_unfolded_file(filled, browser):
    with filled.server.visit(browser, "viewer") as (page, frame):
        place = frame.get_by_role("navigation", name="Place").get_by_role("link").last
        for name in ("Coverage", "26", "FIR1", "7"):
            link = frame.get_by_role("link", name=name, exact=True).first
            link.focus()
            page.keyboard.press("Enter")
        expect(place).to_have_text("Shot 7")
        page.reload()
        expect(place).to_have_text("Shot 7")
        page.get_by_role("link", name="Dags").first.click()
        expect(page).to_have_url(re.compile("/dags"))
        for level in ("Shot 7", "FIR1", "Campaign 26"):
            page.go_back()
            expect(place).to_have_text(level)
        page.go_forward()
        expect(place).to_have_text("FIR1")

        with page.context.expect_page() as opened:
            frame.get_by_role("link", name="8", exact=True).click(modifiers=["Control"])
        expect(opened.value.frame_locator("iframe").locator(".crumbs")).to_contain_text("Shot 8")
        expect(place).to_have_text("FIR1")

        frame.get_by_label("Find a shot or file").fill("2025-26th")
        frame.get_by_label("Find a shot or file").press("Enter")
        frame.locator("summary", has_text="FIR1-8").press("Enter")
        expect(page).to_have_url(re.compile("#file-"))
        page.reload()
        expect(frame.locator("details[open] summary")).to_contain_text("FIR1-8")


def test_an_editor_pauses_and_acknowledges_in_either_theme(filled, browser):
    with filled.server.visit(browser, "admin") as (page, frame):
        frame.get_by_role("link", name="What is moving?").click()
        expect(frame.locator("[data-link='tokyo>rec'] canvas")).to_be_visible()
        colours = set()
        for mode in ("dark", "light"):
            page.emulate_media(color_scheme=mode)
            expect(frame.locator("html")).to_have_css("color-scheme", mode)
            colours.add(frame.locator("body").evaluate("e => getComputedStyle(e).backgroundColor"))
        assert len(colours) == 2
        # Airflow's own switch outranks the system's.
        with page.context.new_page() as second_tab:
            second_tab.goto(f"{filled.server.url}/shotrelay/static/page.css")
            second_tab.evaluate("localStorage.setItem('theme', 'dark')")
            expect(frame.locator("html")).to_have_css("color-scheme", "dark")

        rec, dialog = frame.locator("tbody[data-site=rec]"), frame.get_by_role("dialog")
        rec.get_by_role("button", name="Pause").click()
        dialog.get_by_role("button", name="Pause").click()
        expect(rec).to_contain_text("Paused")
        assert paused(filled) == [("rec",)]
        rec.get_by_role("button", name="Resume").click()
        expect(rec).not_to_contain_text("Paused")
        assert paused(filled) == []

        frame.get_by_role("link", name="Problems").click()
        frame.get_by_role("button", name="Acknowledge").click()
        dialog.get_by_label("Why it can wait").fill(SCRIPT)
        dialog.get_by_label("Until").fill("2001-01-01")
        dialog.get_by_role("button", name="Acknowledge").click()
        expect(dialog.get_by_role("alert")).to_contain_text("is in the past")
        dialog.get_by_label("Until").fill("3d")
        dialog.get_by_role("button", name="Acknowledge").click()
        frame.get_by_role("link", name="Acknowledged 1").click()
        expect(frame.locator(".problem")).to_contain_text(SCRIPT)
        assert filled.world.sql("SELECT person, reason FROM acknowledgement") == [("admin", SCRIPT)]
        frame.get_by_role("button", name="Withdraw").click()
        expect(frame.get_by_role("link", name="Open 1")).to_be_visible()


def test_every_kind_of_link_leads_to_a_page_in_every_state(filled, postgres, browser):
    """It replaces the catalog, so it is the last to use this server."""
    world = filled.world
    world.sql("DROP SCHEMA shotrelay CASCADE")
    with closing(Catalog(postgres.url(filled.database))) as catalog:
        catalog.prepare()
        synthetic_catalog.fill(catalog, scale=0.001)
        synthetic_catalog.add_problems(catalog, 120)
    with filled.server.visit(browser, "admin") as (page, frame):
        for name in ("Overview", "Transfers", "Problems", "Rules", "History", "Coverage"):
            with page.expect_response(f"**/parts/{name.lower()}"):
                frame.get_by_role("navigation", name="Pages").get_by_text(name).click()
            expect(frame.locator("main .card").first).to_be_visible()
            look(page, name.lower())
        frame.get_by_role("link", name="Backfill", exact=True).last.click()
        expect(frame.get_by_role("button", name="See the forecast")).to_be_visible()
        look(page, "order")
    with filled.server.client("admin") as admin:
        waiting, kinds = list(PAGES), set()
        while waiting:
            page, _, query = waiting.pop().partition("?")
            if (kind := (page, *sorted(parse_qs(query, keep_blank_values=True)))) not in kinds:
                kinds.add(kind)
                content = admin.get(f"parts/{page}?{query}").raise_for_status().text
                links = re.findall(rf'href="((?:order|{"|".join(PAGES)})\?[^"#]*)', content)
                waiting += map(html.unescape, reversed(links))
        assert {("problems", "page", "status"), ("transfers", "before", "source", "span")} < kinds

        world.sql("""
            UPDATE plan SET finished = false, awaits = 'too large' WHERE source = 'iter';
            INSERT INTO problem (source, plan_id, step, code, reason, blocking, mendable, handle)
            SELECT source, max(id), 'plan', 'approval', 'too large', true, false, 'h' FROM plan
            WHERE source = 'iter' GROUP BY source;
            UPDATE plan SET created_at = now() - interval '3 days';
            UPDATE source_setting SET scheduled_at = now() - interval '9 days';
            UPDATE site SET paused = true WHERE name = 'nii';
            UPDATE site_space SET fault = 'unmounted', store_free = NULL WHERE site = 'rec';
            UPDATE campaign SET stale = true WHERE name = '23';
            UPDATE rule SET approved = false WHERE NOT configured AND NOT filled;
            UPDATE shot SET waiting = 'no marker', sequence = 2 WHERE number = 104400;
            UPDATE link_sample SET size = size / 2, bottleneck = 'network';
            UPDATE audit SET corrupt = 2 WHERE site = 'rec';
            INSERT INTO audit (site, holder, "full", error) VALUES ('nii', '', false, 'no login');
            UPDATE member SET evidence = 'size' FROM revision WHERE id = revision_id AND shot = 1
        """)
        for path, phrases in {
            "overview": (
                "Awaits approval",
                "too large",
                "was due",
                "an error at rec",
                "nii paused",
            ),
            "transfers": (
                "Held back by the network",
                "unmounted",
                "Waits for its next run",
                "no marker",
            ),
            "problems": ("2 damaged files", "Audit failed", "no login", "notes.txt"),
            "coverage": ("All scanned", "Paused", "at the last count"),
            "coverage?source=lhd&campaign=23": ("out of date",),
            "search?q=104400": ("no marker",),
            "search?q=1": ("adopted by its size alone", "Not verified", "Not there"),
        }.items():
            content = admin.get(f"parts/{path}").raise_for_status().text
            assert [phrase for phrase in phrases if phrase not in content] == [], path

        every = {"seen_at": "2999-01-01T00:00Z", "reason": "known", "until": "1d"}
        said = admin.post("actions/acknowledge", json=every, headers=OURS).json()["message"]
        assert said.endswith("1 question must still be answered.")


def test_a_red_night_leads_to_its_log_and_a_retry_runs_or_says_why_not(deployment, browser):
    airflow = deployment.airflow
    assert deployment.sync("board")[1] == "failed"
    airflow.api("PATCH", "/dags/board_sync", json={"is_paused": True})
    with Server(airflow.url, airflow.password).visit(browser, "admin") as (page, frame):
        night = frame.locator("tbody[data-source=board]")
        expect(night).to_contain_text("Failed")
        expect(night).to_contain_text("unreached: 2 files")
        night.get_by_role("link", name="Log of").first.click()
        expect(page).to_have_url(re.compile(r"/dags/board_deliver/runs/board-.*/tasks/transfer"))
        expect(page.get_by_text("/none").first).to_be_visible()

        page.get_by_role("link", name="Replication").click()
        frame.get_by_role("link", name="What needs me?").click()
        problem = frame.locator(".problem", has_text="board · transfer").first
        problem.get_by_role("button", name="Retry").click()
        expect(frame.locator("#toast")).to_contain_text("board_sync is paused in Airflow")
        expect(problem).not_to_contain_text("retry asked")
        assert list(deployment.runs("board_sync").values()) == ["failed"]

        banner = frame.locator(".banner", has_text="board_sync")
        banner.get_by_role("button", name="Unpause").click()
        expect(banner).to_be_hidden()
        problem.get_by_role("button", name="Retry").click()
        expect(frame.locator("#toast")).to_contain_text("Started board_sync")
    assert deployment.finish("board", list(deployment.runs("board_sync"))[1]) == "failed"
