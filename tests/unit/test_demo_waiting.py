"""How the demo waits for Airflow's runs. test_install.py runs all of it, at the hour it is."""

import sys
from types import SimpleNamespace

import httpx
import pytest

from shotrelay.embedded import demo
from shotrelay.embedded.airflow import Airflow
from shotrelay.embedded.process import LOOPBACK, Service, free_port, listens
from shotrelay.errors import ShotrelayError

NIGHTLY = "scheduled__2026-01-05T02:00:00+00:00"
SYNC, PULSE = ("lhd_sync", "ours", "success"), ("iter_live", "pulse", "success")


@pytest.fixture
def wait(monkeypatch, tmp_path):
    """Takes the runs that Airflow has at each look, and returns what the demo says."""

    def waiting(*looks):
        left, said = list(looks), []

        def api(method, path, params=None, json=None):
            if method == "POST":
                return {"dag_run_id": "ours"}
            runs = [{"dag_id": d, "dag_run_id": r, "state": s} for d, r, s in left[0]]
            page = runs[params.get("offset", 0) :][: params["limit"]]
            return {"dag_runs": page, "total_entries": len(runs)}

        def sleep(_):
            del left[0]
            assert left, "it waits though all has ended"

        airflow = Airflow("", "", tmp_path, {}, {}, None)
        monkeypatch.setattr(airflow, "api", api)
        monkeypatch.setattr(demo, "time", SimpleNamespace(monotonic=lambda: 0, sleep=sleep))
        demo.Demo(tmp_path, None, airflow).run_sync(said.append)
        assert len(left) == 1, "it didn't wait for the last run"
        return said

    return waiting


def test_runs_of_two_dags_may_have_the_same_id(wait):
    others = [SYNC, PULSE, ("iter_sync", NIGHTLY, "success")]

    said = wait(*([*others, ("lhd_sync", NIGHTLY, state)] for state in ("running", "success")))

    assert said == [
        "lhd_sync ours: success",
        "iter_live pulse: success",
        f"iter_sync {NIGHTLY}: success",
        f"lhd_sync {NIGHTLY}: success",
    ]


def test_it_waits_for_the_pulse_and_for_runs_beyond_the_first_page(wait):
    many = [SYNC, PULSE, *(("lhd_deliver", str(n), "success") for n in range(100))]

    said = wait([SYNC], *([*many, ("lhd_deliver", "last", s)] for s in ("queued", "success")))

    assert said[-1] == "lhd_deliver last: success"


@pytest.mark.parametrize(("failed", "green"), [(SYNC, PULSE), (PULSE, SYNC)])
def test_a_failed_sync_or_pulse_is_an_error(wait, failed, green):
    with pytest.raises(ShotrelayError, match="a run failed"):
        wait([(*failed[:2], "failed"), green])


def test_the_password_goes_only_to_a_port_that_the_api_server_holds(tmp_path):
    port = free_port()
    argv = [sys.executable, "-m", "http.server", "--bind", LOOPBACK, str(port)]
    with (
        Service("listener", argv, tmp_path / "heard") as listener,
        Service("idler", ["sleep", "600"], tmp_path / "log") as idler,
    ):
        listener.wait_until(lambda: listens(port))
        for server, error in ((idler, httpx.ConnectError), (listener, httpx.HTTPStatusError)):
            services = {"api-server": server}
            airflow = Airflow(f"http://{LOOPBACK}:{port}", "secret", tmp_path, {}, services, None)

            with pytest.raises(error):
                airflow.api("GET", "/dags")

            assert ("/auth/token" in listener.log.read_text()) == (server is listener)
