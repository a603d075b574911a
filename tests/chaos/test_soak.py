"""A light, steady load, under which no long-lived process may grow.

Airflow's tasks each start their own agents, so one long `shotrelay sync` runs beside it.
"""

import time

import psutil
import pytest

from shotrelay.embedded import airflow as embedded
from shotrelay.embedded.process import free_port
from tests.chaos.gauge import Crowd, Gauge
from tests.support.deployment import ENDED, Deployment
from tests.support.world import eventually

pytestmark = pytest.mark.slow

SAMPLE_SECONDS = 10
NIGHT_SECONDS = 300
BYTES_A_SECOND = 125_000
QUIET = {
    "SCHEDULER__SCHEDULER_IDLE_SLEEP_TIME": "3",
    "DAG_PROCESSOR__MIN_FILE_PROCESS_INTERVAL": "600",
    "CORE__PARALLELISM": "6",
}


def long_sync(rig, seconds):
    rig.lay_out(rate="1Mbps", ssh=["rec"], own_postgres=True, every=60)
    rig.source(rig.files(int(seconds) + 30, BYTES_A_SECOND), volume_size="1MB")
    run = rig.start()
    run.until("after", "publish")
    run.let_go()
    yield Gauge("`shotrelay sync`", run.process.pid)
    for role in ("agent", "engine"):
        for site, end in ("tokyo", "sender"), ("rec", "receiver"):
            yield Gauge(f"the {end}'s {role}", rig.find(role, site)[0].pid)
    yield Crowd("PostgreSQL under the sync", rig.find("postgres")[0].pid)


def services(rig, airflow):
    pids = {name: service.process.pid for name, service in airflow.services.items()}
    yield Gauge("scheduler", pids["scheduler"])
    yield Gauge("scheduler with its workers", pids["scheduler"], family=sum)
    yield Gauge("triggerer", pids["triggerer"], family=sum)
    yield Gauge("API server", pids["api-server"], family=sum)
    yield Gauge("DAG processor", pids["dag-processor"])
    yield Crowd("PostgreSQL under Airflow", rig.find("postgres")[0].pid)


@pytest.mark.long
@pytest.mark.timeout(0)
def test_nothing_grows_under_a_steady_load(new_rig, pytestconfig, monkeypatch, capsys):
    seconds = 60 * pytestconfig.getoption("soak")
    for name, value in QUIET.items():
        monkeypatch.setenv(f"AIRFLOW__{name}", value)
    with new_rig("nights") as nightly, new_rig("long sync") as steady:
        nightly.lay_out(rate="1Mbps", ssh=["rec"], own_postgres=True, every=60)
        nightly.source({}, schedule="manual")
        nightly.shot_source(schedule="manual")
        with embedded.run(nightly.world.save(), free_port()) as airflow:
            deployment, nights = Deployment(nightly.world, airflow, None), []
            gauges = [*long_sync(steady, seconds), *services(nightly, airflow)]
            start, own = time.monotonic(), sum(psutil.Process().cpu_times()[:2])
            while (elapsed := time.monotonic() - start) < seconds:
                if elapsed >= len(nights) * NIGHT_SECONDS:
                    nightly.put(nightly.files(150, BYTES_A_SECOND, first=200 * len(nights)))
                    nights.append(deployment.trigger("lhd_sync"))
                if elapsed >= (len(nightly.witness.shots) + 0.6) * NIGHT_SECONDS:
                    nightly.put_shot(len(nightly.witness.shots), 100_000)
                for gauge in gauges:
                    gauge.read()
                time.sleep(SAMPLE_SECONDS)
            own = sum(psutil.Process().cpu_times()[:2]) - own
            leaks = [leak for gauge in gauges for leak in gauge.leaks]
            with capsys.disabled():
                print("\n| process | MB in each third | descriptors | CPU |", *gauges, sep="\n")
                print(f"{elapsed:.0f} s, {len(nights)} nights, the test's own CPU {own:.0f} s")
                print(f"leaks: {leaks}")

            def states():
                dags = ("lhd_sync", "lhd_deliver", "iter_live", "iter_live_deliver")
                return {state for dag in dags for state in deployment.runs(dag).values()}

            eventually(lambda: states() <= set(ENDED), seconds=600, every=5)
            assert states() == {"success"}
            assert len(deployment.runs("iter_live")) >= len(nightly.witness.shots)
            # The scheduler keeps each version, so a DAG must parse the same every time.
            versions = airflow.api("GET", "/dags/~/dagVersions")["dag_versions"]
            assert {version["version_number"] for version in versions} == {1}
        eventually(lambda: not steady.command.running, seconds=seconds + 100, every=1)
        steady.command.finish()
        for rig in steady, nightly:
            ((volumes,),) = rig.world.sql("SELECT count(*) FROM volume")
            rig.settle(twice=0.05 * rig.needed())
            with capsys.disabled():
                print(f"{volumes} volumes, {len(rig.claims())} files, {rig.needed()} B")

    assert leaks == []
