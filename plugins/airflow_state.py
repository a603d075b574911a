"""What Airflow's own database says: which DAGs can run, which runs are going, and who is asked."""

from collections.abc import Collection
from dataclasses import dataclass
from datetime import datetime
from functools import cached_property
from typing import Any, NamedTuple

import sqlalchemy as sa
from airflow.jobs.job import most_recent_job
from airflow.models.dag import DagModel
from airflow.models.dagrun import DagRun
from airflow.models.hitl import HITLDetail
from airflow.models.log import Log
from airflow.models.taskinstance import TaskInstance
from airflow.utils.session import create_session

AUDIT = "shotrelay_audit"
UPKEEP = ("evict", "move", "prune", "restore")
_GOING = ("queued", "running")
_SERVICES = {"scheduler": "SchedulerJob", "triggerer": "TriggererJob"}
_MOST_RUNS = 500


@dataclass(frozen=True)
class Run:
    dag_id: str
    run_id: str
    state: str
    conf: dict[str, Any]
    by: str | None
    asked_at: datetime

    @property
    def holder(self) -> str:
        return f"{self.dag_id}/{self.run_id}"

    @property
    def is_going(self) -> bool:
        return self.state in _GOING

    @property
    def source(self) -> str:
        return self.dag_id.rpartition("_")[0]

    @property
    def kind(self) -> str:
        return self.dag_id.rpartition("_")[2]

    @property
    def only_looks(self) -> bool:
        return bool(self.conf.get("dry_run") or self.conf.get("list_only"))


class Question(NamedTuple):
    """A task that waits for a person's answer."""

    dag_id: str
    run_id: str
    task_id: str

    @property
    def holder(self) -> str:
        return f"{self.dag_id}/{self.run_id}"


def _rows(query: sa.Executable) -> list[Any]:
    # Not the thread's own session, which a route of Airflow may be using.
    with create_session(scoped=False) as session:
        return list(session.execute(query))


def _runs(*which: Any, most: int = _MOST_RUNS) -> list[Run]:
    columns = (DagRun.state, DagRun.conf, DagRun.triggering_user_name, DagRun.run_after)
    query = sa.select(DagRun.dag_id, DagRun.run_id, *columns).where(*which)
    rows = _rows(query.order_by(DagRun.id.desc()).limit(most))
    return [Run(dag, run, str(state), conf or {}, by, at) for dag, run, state, conf, by, at in rows]


class AirflowState:
    """One request's view of the DAGs of some sources."""

    def __init__(self, sources: Collection[str]) -> None:
        kinds = ("sync", "live", "backfill", *UPKEEP)
        self._dags = [AUDIT, *(f"{source}_{kind}" for source in sources for kind in kinds)]
        self._deliveries = [f"{s}_{kind}" for s in sources for kind in ("deliver", "live_deliver")]

    @cached_property
    def is_paused(self) -> dict[str, bool]:
        """It lacks the DAGs that Airflow doesn't have."""
        query = sa.select(DagModel.dag_id, DagModel.is_paused).where(~DagModel.is_stale)
        return dict(_rows(query.where(DagModel.dag_id.in_(self._dags + self._deliveries))))

    @cached_property
    def services_down(self) -> list[str]:
        with create_session(scoped=False) as session:
            jobs = {name: most_recent_job(job, session=session) for name, job in _SERVICES.items()}
            return [name for name, job in jobs.items() if not (job and job.is_alive())]

    @cached_property
    def going(self) -> list[Run]:
        """The runs that are queued or running, the newest first."""
        return _runs(DagRun.dag_id.in_(self._dags), DagRun.state.in_(_GOING))

    @cached_property
    def questions(self) -> list[Question]:
        task = TaskInstance
        query = sa.select(task.dag_id, task.run_id, task.task_id)
        query = query.join(HITLDetail, HITLDetail.ti_id == task.id)
        waiting = (
            task.state.in_(["awaiting_input", "deferred"]),
            HITLDetail.responded_at.is_(None),
        )
        return [Question(*row) for row in _rows(query.where(task.dag_id.in_(self._dags), *waiting))]

    def asks(self, run: Run) -> bool:
        return any(question.holder == run.holder for question in self.questions)

    def obstacle(self, dag_id: str) -> str | None:
        """Why the DAG's runs make no progress."""
        if self.is_paused.get(dag_id):
            return f"{dag_id} is paused in Airflow"
        return "Airflow's scheduler isn't running" if "scheduler" in self.services_down else None

    def is_working(self, *dag_ids: str) -> bool:
        return any(run.dag_id in dag_ids and not self.obstacle(run.dag_id) for run in self.going)

    def run(self, dag_id: str, run_id: str) -> Run | None:
        its = (DagRun.dag_id == dag_id, DagRun.run_id == run_id)
        return next(iter(_runs(DagRun.dag_id.in_(self._dags), *its)), None)

    def latest(self, dag_ids: Collection[str], most: int) -> list[Run]:
        return _runs(DagRun.dag_id.in_(dag_ids), most=most)

    def tasks(self, run: Run) -> dict[str, str | None]:
        task = TaskInstance
        query = sa.select(task.task_id, task.state).filter_by(dag_id=run.dag_id, run_id=run.run_id)
        return dict(_rows(query))


def who_marked(dag_id: str, run_id: str) -> str:
    """Airflow logs a request before it carries it out."""
    query = sa.select(Log.owner).filter_by(dag_id=dag_id, run_id=run_id, event="patch_dag_run")
    return next((str(row[0]) for row in _rows(query.order_by(Log.id.desc()).limit(1))), "airflow")
