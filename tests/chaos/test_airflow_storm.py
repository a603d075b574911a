"""Random kills in Airflow. The seed picks victims and delays, and timing does the rest."""

import contextlib
import itertools
import time
from collections import Counter

import httpx
import psutil
import psycopg
import pytest

from shotrelay.embedded import airflow as embedded
from shotrelay.embedded.postgres import Postgres
from shotrelay.embedded.process import free_port
from tests.chaos.witness import litter
from tests.support.airflow_tasks import family
from tests.support.deployment import Deployment
from tests.support.world import eventually

pytestmark = pytest.mark.slow

SERVICES = ["scheduler", "triggerer", "api-server", "postgres"]
SECONDS_BETWEEN_SERVICES = (20, 70)
CHANCE = 0.4
# Of six. A service's death takes tries too, and a task that has none left is rightly red.
LAST_TRY_STRUCK = 2
_RUNNING = """
SELECT id::text, pid, task_id, (
    SELECT coalesce(avg(duration), 2) FROM task_instance
    WHERE task_id = its.task_id AND state = 'success' AND task_id != 'deliver')
FROM task_instance its WHERE state = 'running' AND try_number <= %s
"""


class Storm:
    def __init__(self, rig, airflow):
        self.rig, self.airflow = rig, airflow
        self.tasks, self.services, self.nights = {}, Counter(), 0
        self._url = Postgres(rig.root / "state").url("airflow")
        self._db, self._seen, self._due = None, set(), {}
        self._victims = itertools.cycle(rig.chance.sample(SERVICES, len(SERVICES)))
        self._next_service = time.monotonic() + rig.chance.uniform(*SECONDS_BETWEEN_SERVICES)

    def ask(self, query, *values):
        """Airflow's own database. Whatever has died is started again, as `shotrelay up` does."""
        while True:
            self.airflow.revive()
            try:
                self._db = self._db or psycopg.connect(self._url, autocommit=True)
                return self._db.execute(query, values).fetchall()
            except psycopg.OperationalError:
                self._db = None
                time.sleep(0.5)

    def night(self, calm):
        """New files, a revision and a live shot. Kills go on until `calm` says so."""
        rig, number = self.rig, self.nights
        self.nights += 1
        if earlier := sorted(rig.witness.versions["lhd"]):
            rig.put({rig.chance.choice(earlier): rig.chance.randbytes(50_000 + number)})
        rig.put(rig.files(4, 240_000, first=100 + 4 * number))
        rig.put_shot(number, 200_000)
        self.sync(calm)

    def sync(self, calm=lambda: True):
        def triggered():
            self.airflow.revive()
            with contextlib.suppress(httpx.HTTPError):
                return Deployment(self.rig.world, self.airflow, None).trigger("lhd_sync")

        def over():
            if not calm():
                self._strike_tasks()
                self._strike_service()
            return not self.ask(
                "SELECT FROM dag_run WHERE dag_id = 'lhd_sync' AND end_date IS NULL"
            )

        eventually(triggered, seconds=300, every=1)
        eventually(over, seconds=1200, every=0.2)

    def hits(self):
        """The killed tasks whose work Airflow had to try again."""
        ended = self.ask("SELECT task_instance_id::text FROM task_instance_history")
        return Counter(self.tasks[one] for (one,) in ended if one in self.tasks)

    def _strike_tasks(self):
        chance = self.rig.chance
        for one, pid, task, usual in self.ask(_RUNNING, LAST_TRY_STRUCK):
            if (one, pid) not in self._seen and chance.random() < CHANCE:
                self._due[one, pid, task] = time.monotonic() + chance.uniform(0, usual)
            self._seen.add((one, pid))
        for one, pid, task in [key for key, at in self._due.items() if at < time.monotonic()]:
            del self._due[one, pid, task]
            with contextlib.suppress(psutil.NoSuchProcess):
                for process in family(self.airflow.services["scheduler"]):
                    if process.pid == pid:
                        process.kill()
                        self.tasks[one] = task
                        self.rig.witness.testify()

    def _strike_service(self):
        if time.monotonic() < self._next_service:
            return
        self.services[victim := next(self._victims)] += 1
        if victim == "postgres":
            self.rig.kill(victim)
        else:
            self.airflow.services[victim].process.kill()
            self.rig.witness.testify()
        self._next_service = time.monotonic() + self.rig.chance.uniform(*SECONDS_BETWEEN_SERVICES)


@pytest.mark.long
@pytest.mark.timeout(0)
def test_every_night_is_green_despite_random_deaths(new_rig, pytestconfig, monkeypatch, capsys):
    monkeypatch.setenv("AIRFLOW__CORE__PARALLELISM", "8")
    seconds = pytestconfig.getoption("storm") or 600
    with new_rig("airflow storm") as rig:
        rig.lay_out(rate="4Mbps", ssh=["rec"], own_postgres=True, every=1)
        rig.source({}, in_s3=True, schedule="manual", volume_size="500kB", read_rate="4Mbps")
        rig.shot_source(schedule="manual")
        with embedded.run(rig.world.save(), free_port()) as airflow:
            storm, end = Storm(rig, airflow), time.monotonic() + seconds
            while time.monotonic() < end:
                storm.night(calm=lambda: time.monotonic() > end)

            def at_rest():
                arrived = {key for _, source, key, *_ in rig.witness.look() if source == "iter"}
                busy = storm.ask("SELECT FROM dag_run WHERE end_date IS NULL")
                return len(arrived) == len(rig.witness.versions["iter"]) and not busy

            eventually(at_rest, seconds=600, every=1)
            rig.assert_whole()
            storm.sync()
            hits = storm.hits()
            runs = storm.ask("SELECT state, dag_id, run_id FROM dag_run")
            with capsys.disabled():
                print(f"\nseed {pytestconfig.getoption('seed')}: {storm.nights} nights")
                print(f"runs: {dict(Counter(run[0] for run in runs))}")
                print(f"{len(storm.tasks)} kills of tasks, {hits.total()} hits: {dict(hits)}")
                print(f"services: {dict(storm.services)}; {rig.witness.looks} looks")
                print(f"the link carried {rig.links['rec'].forth} B, for {rig.needed()} B")
            assert [run for run in runs if run[0] != "success"] == []
            assert litter(rig.root) == []
            assert hits and storm.services
        rig.assert_audits_clean()
        # A kill may cost a fifth of a volume, on average.
        rig.settle(twice=100_000 * (len(storm.tasks) + storm.services.total()))
