"""Who may read and act. A source's rights are those on its `<source>_sync` DAG."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Annotated, Any
from urllib.parse import urlsplit

from airflow.api_fastapi.app import get_auth_manager
from airflow.api_fastapi.auth.managers.models.resource_details import DagAccessEntity, DagDetails
from airflow.api_fastapi.core_api.security import get_user
from airflow.configuration import conf
from airflow.models.dag import DagModel
from fastapi import Depends, HTTPException, Request

from shotrelay.catalog import Connection, database
from shotrelay.catalog.sites import settings
from shotrelay.plugins import connection
from shotrelay.plugins.airflow_state import AUDIT, UPKEEP, AirflowState, Run

OWN_HEADER = "X-Shotrelay"
_QUERY_SECONDS = 15


@dataclass(frozen=True)
class Visitor:
    user: Any
    _rights: dict[tuple[str, str | None], bool] = field(default_factory=dict)

    @property
    def name(self) -> str:
        return str(self.user.get_name())

    def may(self, method: str, dag_id: str | None) -> bool:
        # A grid asks for each cell, and some auth managers call another server for each answer.
        if (method, dag_id) not in self._rights:
            self._rights[method, dag_id] = self._ask(method, dag_id)
        return self._rights[method, dag_id]

    def _ask(self, method: Any, dag_id: str | None) -> bool:
        team = None
        if dag_id and conf.getboolean("core", "multi_team"):
            team = DagModel.get_team_name(dag_id)
        details = DagDetails(id=dag_id, team_name=team)
        # The page creates only runs.
        entity = DagAccessEntity.RUN if method == "POST" else None
        return get_auth_manager().is_authorized_dag(
            method=method, access_entity=entity, details=details, user=self.user
        )


def visitor(user: Annotated[Any, Depends(get_user)]) -> Visitor:
    return Visitor(user)


Someone = Annotated[Visitor, Depends(visitor)]


@dataclass(frozen=True)
class Visit:
    """One request's view of the catalog."""

    db: Connection
    visitor: Visitor
    sources: list[str]
    """The sources that the visitor may read."""
    editable: list[str]
    may_pause: bool
    """A pause stops every source, so it needs permission to edit them all."""
    airflow: AirflowState

    def source(self, name: str) -> str:
        if name not in self.sources:
            raise HTTPException(404, f"there is no source {name} that you may read")
        return name

    def chosen(self, source: str | None) -> list[str]:
        return [self.source(source)] if source else self.sources

    def may_run(self, dag_id: str) -> bool:
        return self.visitor.may("PUT", dag_id) and self.visitor.may("POST", dag_id)

    def may(self, source: str, kind: str) -> bool:
        """Whether the visitor may do this kind of work, which is the end of its DAG's name."""
        needs_sync = kind != "backfill" and source not in self.editable
        return not needs_sync and self.may_run(f"{source}_{kind}")

    def require(self, source: str, kind: str) -> None:
        if not self.may(self.source(source), kind):
            dags = sorted(
                {f"{source}_{kind}", f"{source}_{kind if kind == 'backfill' else 'sync'}"}
            )
            raise HTTPException(
                403, f"you need permission to edit and trigger {' and '.join(dags)}"
            )

    @property
    def may_audit(self) -> bool:
        return self.may_run(AUDIT)

    def require_audit(self) -> None:
        if not self.may_audit:
            raise HTTPException(403, f"you need permission to edit and trigger {AUDIT}")

    def run(self, dag_id: str, run_id: str) -> Run:
        found = self.airflow.run(dag_id, run_id)
        if not (found and found.kind in ("backfill", *UPKEEP) and self.visitor.may("GET", dag_id)):
            raise HTTPException(404, "Airflow has no such run that you may read")
        return found


@contextmanager
def visit(who: Visitor, *, acting: bool = False) -> Iterator[Visit]:
    catalog = connection.catalog()
    with (
        catalog.transaction() if acting else catalog.snapshot() as db,
        database.time_limit(db, _QUERY_SECONDS),
    ):
        every = settings.source_names(db)
        readable = [name for name in every if who.may("GET", f"{name}_sync")]
        editable = [name for name in readable if who.may("PUT", f"{name}_sync")]
        if not readable and (every or not who.may("GET", None)):
            raise HTTPException(
                403, "you don't have permission to read any source's sync DAG: ask an administrator"
            )
        yield Visit(
            db, who, readable, editable, bool(every) and editable == every, AirflowState(readable)
        )


def refuse_other_sites(request: Request) -> None:
    """Airflow's cookie also comes with requests from other ports and from sibling hosts.

    A form can't set our header. A script can where Airflow's CORS settings let it, and then
    the browser says where it is from.
    """
    headers = request.headers
    if "Sec-Fetch-Site" in headers:
        ours = headers["Sec-Fetch-Site"] == "same-origin"
    elif "Origin" in headers:
        # Browsers send Sec-Fetch-Site only over HTTPS and to loopback.
        hosts = headers.get("Host"), urlsplit(conf.get("api", "base_url", fallback="")).netloc
        ours = headers["Origin"].partition("://")[2] in filter(None, hosts)
    else:
        ours = True
    if not ours or OWN_HEADER not in headers:
        raise HTTPException(
            403, f"an action must come from Airflow's own address, with the header {OWN_HEADER}"
        )
