"""Asks for problems to be tried again. It changes only the catalog."""

from collections.abc import Collection
from dataclasses import dataclass

import sqlalchemy as sa

from shotrelay.catalog import models
from shotrelay.catalog.models import Plan, Problem, Replica, State, Volume
from shotrelay.catalog.plan import plans
from shotrelay.catalog.problems import problems
from shotrelay.errors import UsageError
from shotrelay.text import printable


@dataclass(frozen=True)
class Retry:
    problems: int
    sources: list[str]
    """The caller starts a sync for each of these. Airflow resumes backfills by itself."""


def require(db: sa.Connection, handles: Collection[str], *which: sa.ColumnElement[bool]) -> None:
    """Refuse a handle that names no problem."""
    query = sa.select(Problem.handle).where(problems.matching(handles=handles), *which)
    for handle in sorted(set(handles) - set(db.scalars(query.distinct()))):
        raise UsageError(
            f"there is no problem {printable(handle)}, or a run is trying it again just now: "
            "look at the list again (`shotrelay problems`)"
        )


def ask(db: sa.Connection, which: sa.ColumnElement[bool]) -> Retry:
    """Let the next run try these problems at once. They stay listed until then."""
    # Lock plans before problems, in the same order as a planner.
    theirs = list(db.scalars(sa.select(Problem.plan_id).where(which).distinct()))
    plans.mark_outdated(db, Plan.id.in_(theirs))
    backfills = sa.select(Plan.rule_id).where(Plan.id.in_(theirs))
    db.execute(sa.update(models.Rule).where(models.Rule.id.in_(backfills)).values(retry_at=None))
    # A running plan avoids a link for as long as it has a record of the link's failure.
    failed = sa.select(Volume.id).where(Volume.plan_id.in_(theirs))
    db.execute(
        sa.update(Replica)
        .where(Replica.volume_id.in_(failed), Replica.state == State.FAILED)
        .where(Replica.site.in_(sa.select(Problem.site).where(which, Problem.key.is_(None))))
        .values(failed_step=None)
    )
    sources = sorted(db.scalars(sa.select(Problem.source).where(which).distinct()))
    asked = db.execute(sa.update(Problem).where(which).values(retried_at=sa.func.now()))
    return Retry(asked.rowcount, sources)
