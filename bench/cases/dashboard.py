"""How long each route of the Replication page takes on a catalog of 22 million files.

The catalog also has 45,000 volumes, 50,000 open problems and 400 days of link rates, in 9.5 GB.
Each page is asked three times, logged in and with warm caches. The figure is the slowest answer,
without the browser's drawing.
"""

import json
import os
import secrets
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

import httpx
import sqlalchemy as sa

from bench import synthetic_catalog as synthetic
from bench.registry import Run, case
from bench.results import Figure
from shotrelay.catalog import Catalog
from shotrelay.catalog.models import Revision
from shotrelay.embedded.postgres import Postgres
from shotrelay.embedded.process import LOOPBACK, Service, free_port, listens

_PROBLEMS = 50_000
_TRIES = 3


@case("dashboard", root=False)
def dashboard(run: Run) -> Iterator[Figure]:
    """Every route of the Replication page, through Airflow, on 22 million synthetic files."""
    with Postgres(run.disk) as postgres, closing(Catalog(postgres.url())) as catalog:
        catalog.prepare()
        synthetic.fill(catalog, run.scale)
        synthetic.add_problems(catalog, int(_PROBLEMS * run.scale))
        with _api_server(run.disk / "airflow", postgres.url()) as client:
            yield from measure(catalog, client)


def measure(catalog: Catalog, client: httpx.Client) -> Iterator[Figure]:
    # The server loads the dashboard with its first request.
    client.get("parts/search").raise_for_status()
    slowest = 0.0
    for name, path, query, expected in _requests(catalog):
        times = []
        for _ in range(_TRIES):
            start = time.perf_counter()
            answer = client.get(path, params=query).raise_for_status()
            times.append(time.perf_counter() - start)
            assert expected in answer.text, f"{name}: the answer lacks {expected}"
        slowest = max(slowest, *times)
        yield Figure(
            name, max(times), "s", at_most=1, note=f"median {statistics.median(times):.3f}"
        )
    yield Figure("the slowest answer", slowest, "s", at_most=1)
    start = time.perf_counter()
    client.get("report").raise_for_status()
    yield Figure("the monthly report", time.perf_counter() - start, "s")
    start = time.perf_counter()
    rows = client.get("problems.csv").raise_for_status().text.count("\n") - 1
    yield Figure("all problems as CSV", time.perf_counter() - start, "s", note=f"{rows:,} rows")


def _requests(catalog: Catalog) -> Iterator[tuple[str, str, dict[str, str | int], str]]:
    """Each with words that only a right answer holds."""
    largest = {"source": "lhd", "campaign": synthetic.LARGEST}
    with catalog.snapshot() as db:
        first = sa.select(Revision.key, Revision.shot).filter_by(
            **largest, diagnostic="Thomson", current=True
        )
        key, shot = db.execute(first.limit(1)).one()
    key, rare, name = key.decode(), synthetic.RARE_DIAGNOSTIC, key.decode().rpartition("/")[2]
    yield "the frame", "overview", {}, "Replication"
    yield "overview", "parts/overview", {}, "Did last night work?"
    for span in ("15m", "1h", "24h", "7d", "30d"):
        yield f"transfers over {span}", "parts/transfers", {"span": span}, "Rule 4"
    yield "older live shots", "parts/transfers", {"source": "iter", "before": 50}, "104049"
    yield "campaigns", "parts/coverage", {}, "ITER"
    for what, query, expected in (
        ("diagnostics", {}, "Thomson"),
        ("incomplete diagnostics", {"incomplete": 1}, "Thomson"),
        ("shots", {"by_shot": 1}, f">{shot}<"),
        ("incomplete shots", {"by_shot": 1, "incomplete": 1}, f">{shot}<"),
        ("incomplete shots, of none", {"campaign": 20, "by_shot": 1, "incomplete": 1}, "Nothing"),
        ("shots of a diagnostic", {"diagnostic": "Thomson"}, f">{shot}<"),
        ("shots of a rare diagnostic", {"diagnostic": rare}, f">{shot}<"),
        ("files of a shot", {"shot": shot}, "/archive/lhd/"),
        ("incomplete files of a shot", {"shot": shot, "incomplete": 1}, "on its way"),
        ("files of a shot and diagnostic", {"shot": shot, "diagnostic": "Thomson"}, name),
        ("files with no shot", {"shot": -1}, "README.txt"),
        ("files with no campaign", {"campaign": ""}, "index.html"),
    ):
        yield what, "parts/coverage", largest | query, expected
    for what, typed, expected in (
        ("a shot", str(shot), "BLAKE3"),
        ("a key", key, "BLAKE3"),
        ("a file name", name, key),
        ("the start of a name", name[:-6], key),
        ("a name that most shots have", "equilibrium.h5", "BLAKE3"),
        ("a pulse and its run", "104049/1", "BLAKE3"),
        ("a name without a shot", "README.txt", "BLAKE3"),
        ("the start of a key", "2021-23rd/", "BLAKE3"),
        ("the start of most keys", "2", "BLAKE3"),
        ("a key that isn't there", "2021-23rd/none", "file"),
    ):
        yield f"search for {what}", "parts/search", {"q": typed}, expected
    yield "problems", "parts/problems", {}, "AccessDenied"
    yield "the last page of problems", "parts/problems", {"page": 10**6}, "AccessDenied"
    yield "problems, filtered", "parts/problems", {"containing": "timed out"}, "timed out:"
    yield "rules", "parts/rules", {}, "the configuration"
    yield "history", "parts/history", {}, "Who did what"
    yield "a backfill's form", "parts/order", {"source": "lhd"}, "See the forecast"
    yield "coverage as CSV", "coverage.csv", {}, "ITER"
    yield "a scrape of the metrics", "metrics", {}, "shotrelay_lag_seconds"


@contextmanager
def _api_server(home: Path, catalog_url: str) -> Iterator[httpx.Client]:
    """With no scheduler, since the catalog's sites don't exist."""
    home.mkdir()
    port, login = free_port(), {"username": "admin", "password": secrets.token_urlsafe()}
    (home / "passwords.json").write_text(json.dumps({"admin": login["password"]}))
    env = {name: value for name, value in os.environ.items() if not name.startswith("AIRFLOW")} | {
        "AIRFLOW_HOME": str(home),
        "AIRFLOW__CORE__SIMPLE_AUTH_MANAGER_USERS": "admin:admin",
        "AIRFLOW__CORE__SIMPLE_AUTH_MANAGER_PASSWORDS_FILE": str(home / "passwords.json"),
        "SHOTRELAY_CATALOG": catalog_url,
    }
    airflow, url = [sys.executable, "-m", "airflow"], f"http://{LOOPBACK}:{port}"
    subprocess.run([*airflow, "db", "migrate"], env=env, check=True, capture_output=True)
    argv = [*airflow, "api-server", "--apps", "core", "--host", LOOPBACK, "--port", str(port)]
    with (
        Service("Airflow's API server", argv, home / "log", env) as server,
        httpx.Client(base_url=f"{url}/shotrelay", trust_env=False, timeout=60) as client,
    ):
        server.wait_until(lambda: listens(port))
        token = client.post(f"{url}/auth/token", json=login).raise_for_status().json()
        client.headers["Authorization"] = f"Bearer {token['access_token']}"
        yield client
