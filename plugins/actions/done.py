"""An action's result: the calls to Airflow that remain, and what is true once they are made."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import quote

from fastapi import HTTPException

from shotrelay.errors import UsageError
from shotrelay.plugins.access import Visit
from shotrelay.plugins.airflow_state import AUDIT, Question


@dataclass(frozen=True)
class Call:
    method: str
    path: str
    """Below Airflow's `api/v2/dags/`."""
    body: dict[str, Any]
    purpose: str
    """It completes "Airflow didn't ..."."""


@dataclass(frozen=True)
class Done:
    message: str = ""
    calls: list[Call] = field(default_factory=list)
    follow: bool = False
    """The browser then shows the run that the last call has started."""

    def __add__(self, more: "Done") -> "Done":
        message = f"{self.message} {more.message}".strip()
        return Done(message, self.calls + more.calls, more.follow)


def run_path(dag_id: str, run_id: str) -> str:
    return f"{dag_id}/dagRuns/{quote(run_id, safe='')}"


def answer(questions: Iterable[Question], approve: bool) -> Done:
    body = {"chosen_options": ["Approve" if approve else "Reject"], "params_input": {}}
    return Done(
        calls=[
            Call(
                "PATCH",
                f"{run_path(dag_id, run_id)}/taskInstances/{task_id}/-1/hitlDetails",
                body,
                f"take the answer for {dag_id}",
            )
            for dag_id, run_id, task_id in questions
        ]
    )


def start(
    here: Visit,
    dag_id: str,
    conf: dict[str, Any] | None = None,
    *,
    answered: Iterable[Question] = (),
    follow: bool = False,
) -> Done:
    """Raises if the run would do nothing. Call it in the transaction of the action's changes."""
    airflow = here.airflow
    if not here.may_run(dag_id):
        raise HTTPException(403, f"you need permission to edit and trigger {dag_id}")
    if dag_id not in airflow.is_paused:
        raise UsageError(f"Airflow has no DAG {dag_id}: look for import errors among its DAGs")
    if airflow.is_paused[dag_id]:
        raise UsageError(f"{dag_id} is paused in Airflow, so nothing would run: unpause it first")
    call = Call(
        "POST", f"{dag_id}/dagRuns", {"logical_date": None, "conf": conf or {}}, f"start {dag_id}"
    )
    one_at_a_time = dag_id == AUDIT or dag_id.endswith("_sync")
    ahead = [run for run in airflow.going if run.dag_id == dag_id and one_at_a_time]
    if any(one.dag_id == dag_id for one in set(airflow.questions) - set(answered)) and ahead:
        raise UsageError(
            f"a run of {dag_id} waits for an answer, and no other can start: answer it first"
        )
    if any(run.state == "queued" and run.conf == (conf or {}) for run in ahead):
        return Done(f"A run of {dag_id} is queued already.")
    if obstacle := airflow.obstacle(dag_id):
        return Done(f"Queued {dag_id}, but {obstacle}.", [call], follow)
    if ahead:
        return Done(f"Queued {dag_id}. It starts when its current run ends.", [call], follow)
    return Done(f"Started {dag_id}.", [call], follow)


def start_if_possible(here: Visit, dag_id: str) -> Done:
    """For an action that is worth doing even if the run has to wait."""
    try:
        return start(here, dag_id)
    except (UsageError, HTTPException) as error:
        return Done(f"No run was started, because {getattr(error, 'detail', error)}.")
