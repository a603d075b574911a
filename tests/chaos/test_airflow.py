"""SIGKILL of tasks, of Airflow's services and of PostgreSQL, in an Airflow of this file's own."""

import contextlib
import fcntl
import time

import httpx
import psycopg
import pytest

from shotrelay.embedded import airflow as embedded
from shotrelay.embedded.postgres import Postgres
from shotrelay.embedded.process import free_port
from tests.support.airflow_tasks import ended, family, task_process
from tests.support.deployment import ENDED, Deployment
from tests.support.world import eventually, shots

pytestmark = [pytest.mark.slow, pytest.mark.long, pytest.mark.timeout(1200)]
# Airflow's own patience with its API server is at most 15 s.
OUTAGE_SECONDS = 20


class Night:
    """One run of the sync DAG. Whatever dies is started again, as `shotrelay up` does."""

    def __init__(self, rig, airflow):
        self.rig, self.airflow = rig, airflow
        self.deployment = Deployment(rig.world, airflow, None)
        self.run = self.deployment.trigger("lhd_sync")

    def wait(self, condition):
        def met():
            self.airflow.revive()
            with contextlib.suppress(httpx.HTTPError):
                return condition()

        return eventually(met, seconds=500, every=0.5)

    def see(self, pattern):
        return self.wait(lambda: list(self.rig.root.glob(pattern)))[0]

    def kill_task(self, task, site):
        (run,) = (r for r, state in self._deliveries() if r.endswith(site) and state == "running")
        process = task_process(self.deployment, "lhd_deliver", run, task)
        self._kill(process, process.children())

    def kill_service(self, name):
        process, *descendants = family(self.airflow.services[name])
        self._kill(process, descendants)

    def await_progress(self):
        journal = self.see("rec/spool/*/journal")
        seen = {journal.read_bytes()}
        self.wait(lambda: seen.add(journal.read_bytes()) or len(seen) > 3)

    def finish(self):
        def states():
            return [self.deployment.runs("lhd_sync")[self.run], *dict(self._deliveries()).values()]

        self.wait(lambda: set(states()) <= set(ENDED))
        assert set(states()) == {"success"}
        self.rig.assert_whole()

    def _deliveries(self):
        return self.deployment.runs("lhd_deliver").items()

    def _kill(self, process, descendants):
        process.kill()
        self.rig.witness.testify()
        self.wait(lambda: all(map(ended, descendants)))


@contextlib.contextmanager
def night_of(rig, size, **source):
    rig.lay_out(rate="4Mbps", ssh=["rec"], own_postgres=True, every=1)
    rig.source(rig.files(20, size // 20), schedule="manual", **source)
    with embedded.run(rig.world.save(), free_port()) as airflow:
        night = Night(rig, airflow)
        yield night
        night.finish()
    rig.settle(twice=3_000_000)


def test_a_night_is_green_although_a_task_is_killed_at_each_step(new_rig):
    with new_rig("tasks") as rig, night_of(rig, 8_000_000, in_s3=True, read_rate="8Mbps") as night:
        own = night.see("rec/store/.shotrelay")
        with (own / "publish-lhd.lock").open("a") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            night.see("tokyo/spool/*/staged/*")
            (volume,) = rig.world.spool("tokyo").glob("lhd-*")
            night.kill_task("stage", "tokyo")
            # Packing is over too soon, unless it has to wait for its place in the spool.
            night.wait(lambda: len(list(volume.glob("staged/*"))) == 20)
            with (volume / "lock").open("a") as place:
                fcntl.flock(place, fcntl.LOCK_EX)
                lease = (volume / "lease").read_text()
                night.wait(lambda: (volume / "lease").read_text() != lease)
                night.kill_task("pack", "tokyo")
            night.await_progress()
            night.kill_task("transfer", "rec")
            night.see("rec/store/.shotrelay/.scratch-*/files/*")
            night.kill_task("publish", "rec")
        assert rig.s3.back < 1.2 * rig.needed()


def test_a_night_is_green_although_each_service_and_postgresql_are_killed(new_rig):
    with new_rig("services") as rig, night_of(rig, 40_000_000) as night:
        for service in ("scheduler", "triggerer", "api-server"):
            night.await_progress()
            night.kill_service(service)
        night.await_progress()
        rig.kill("postgres")


def test_a_task_that_starts_while_the_api_server_is_down_loses_no_try(new_rig):
    with new_rig("outage") as rig:
        rig.lay_out(own_postgres=True)
        rig.source(shots([1]), schedule="manual")
        with (
            embedded.run(rig.world.save(), free_port()) as airflow,
            psycopg.connect(Postgres(rig.root / "state").url("airflow"), autocommit=True) as db,
        ):

            def scan():
                query = "SELECT state, try_number FROM task_instance WHERE task_id = 'scan'"
                return db.execute(query).fetchall()

            scheduler = family(airflow.services["scheduler"])[0]
            scheduler.suspend()
            Deployment(rig.world, airflow, None).trigger("lhd_sync")
            airflow.services["api-server"].process.kill()
            scheduler.resume()
            eventually(lambda: scan() == [("queued", 1)], seconds=120, every=0.2)
            time.sleep(OUTAGE_SECONDS)
            assert airflow.revive() == ["api-server"]
            eventually(lambda: scan()[0][0] == "success", seconds=300, every=1)
            assert scan() == [("success", 1)]
