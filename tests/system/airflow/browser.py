"""Headless Chromium, and a second API server whose users and catalog a test can choose."""

import json
import os
import sys
from contextlib import contextmanager

import httpx
from playwright.sync_api import expect, sync_playwright

from shotrelay.embedded.process import LOOPBACK, Service, free_port, listens
from tests import CHECKOUT
from tests.support.needs import need_program

_OFF_THE_NETWORK = (
    *("--disable-background-networking", "--disable-component-update", "--disable-sync"),
    *("--disable-quic", "--disable-gpu", "--no-first-run", "--no-proxy-server"),
)
_USERS = {"admin": "admin", "viewer": "viewer", "guest": "user", "stranger": "user"}
_PASSWORD = "for-tests"


@contextmanager
def chromium():
    expect.set_options(timeout=60_000)
    with sync_playwright() as playwright:
        program = need_program("chromium")
        yield playwright.chromium.launch(executable_path=program, args=_OFF_THE_NETWORK)


def look(page, name):
    """Nothing may scroll sideways. With $SCREENSHOTS, it also saves pictures in that directory."""
    sideways = """() => [...document.querySelectorAll("html, .scroll, .card, dialog")]
        .filter((one) => one.scrollWidth > one.clientWidth + 1)
        .map((one) => one.outerHTML.slice(0, 200))"""
    for width, scheme in (420, "dark"), (800, "light"), (1400, "dark"), (1400, "light"):
        page.set_viewport_size({"width": width, "height": 900 if width > 1000 else 1400})
        page.emulate_media(color_scheme=scheme)
        frame = page.frames[1]
        expect(frame.locator("html")).to_have_css("color-scheme", scheme)
        frame.evaluate(
            "new Promise((done) => requestAnimationFrame(() => requestAnimationFrame(done)))"
        )
        if folder := os.environ.get("SCREENSHOTS"):
            page.screenshot(path=f"{folder}/{name}-{width}-{scheme}.png")
        assert frame.evaluate(sideways) == [], (name, width)


class Server:
    def __init__(self, url, password=_PASSWORD):
        self.url, self._password = url, password

    def token(self, user):
        login = {"username": user, "password": self._password}
        answer = httpx.post(f"{self.url}/auth/token", json=login, trust_env=False, timeout=60)
        return answer.raise_for_status().json()["access_token"]

    def client(self, user=None):
        """For the dashboard's routes, logged in by cookie as a browser is."""
        cookies = {"_token": self.token(user)} if user else {}
        return httpx.Client(
            base_url=f"{self.url}/shotrelay", cookies=cookies, trust_env=False, timeout=60
        )

    @contextmanager
    def visit(self, browser, user):
        """Airflow's page and the dashboard's frame. No script may fail or call elsewhere."""
        with browser.new_context(viewport={"width": 1400, "height": 900}) as context:
            context.set_default_timeout(60_000)
            cookie = {"name": "_token", "value": self.token(user), "url": f"{self.url}/"}
            context.add_cookies([cookie])
            ours = (self.url, "blob:")
            page, faults = context.new_page(), []
            page.on("pageerror", lambda error: faults.append(error))
            page.on("request", lambda r: r.url.startswith(ours) or faults.append(r.url))
            page.on("console", lambda line: "Security Policy" in line.text and faults.append(line))
            page.goto(f"{self.url}/plugin/replication")
            yield page, page.frame_locator("iframe")
            assert not faults, faults


@contextmanager
def api_server(airflow, catalog_url, home):
    """It shares the database of `airflow`, and has a path prefix."""
    port = free_port()
    url = f"http://{LOOPBACK}:{port}/behind/proxy"
    (home / "passwords.json").write_text(json.dumps(dict.fromkeys(_USERS, _PASSWORD)))
    settings = {
        "API__PORT": str(port),
        "API__BASE_URL": url,
        "CORE__AUTH_MANAGER": "tests.system.airflow.per_dag_rights.PerDagRights",
        "CORE__SIMPLE_AUTH_MANAGER_USERS": ",".join(map(":".join, _USERS.items())),
        "CORE__SIMPLE_AUTH_MANAGER_PASSWORDS_FILE": str(home / "passwords.json"),
    }
    path = (str(CHECKOUT), airflow.env.get("PYTHONPATH"))
    env = airflow.env | {f"AIRFLOW__{key}": value for key, value in settings.items()}
    env |= {"SHOTRELAY_CATALOG": catalog_url, "PYTHONPATH": ":".join(filter(None, path))}
    argv = [sys.executable, "-m", "airflow", "api-server", "--apps", "core"]
    with Service("the second API server", argv, home / "api-server.log", env) as service:
        service.wait_until(lambda: listens(port))
        yield Server(url)
