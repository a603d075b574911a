"""How each source's last sync went, what has arrived, and which deliveries failed."""

import enum
from collections.abc import Iterable
from dataclasses import dataclass
from datetime import datetime, timedelta

import sqlalchemy as sa

from shotrelay.catalog import models
from shotrelay.catalog.database import now, records
from shotrelay.catalog.delivery import holdings
from shotrelay.catalog.models import Plan, Replica, State, Step, Volume, Work
from shotrelay.catalog.models.monitoring import PlanRun
from shotrelay.catalog.plan import outcomes, plans, runs
from shotrelay.catalog.plan.outcomes import VolumeCounts
from shotrelay.catalog.problems import problems
from shotrelay.catalog.problems.problems import Problem
from shotrelay.catalog.reports.progress import SourceState
from shotrelay.codes import Code

LATELY = timedelta(hours=24)
MOST_FAILURES = 100
_AUTOMATIC = (Work.SYNC, Work.LIVE, Work.REPAIR)
"""The kinds of work that start automatically."""


class Verdict(enum.StrEnum):
    """The state of a source's sync. The worst comes first."""

    FAILED = enum.auto()
    OVERDUE = enum.auto()
    APPROVAL = enum.auto()
    STOPPED = enum.auto()
    """Work is unfinished, and nothing is running."""
    UNSCANNED = enum.auto()
    """Its syncs run, but don't scan because of a pause or an acknowledged problem."""
    BEHIND = enum.auto()
    """Files are missing, though no problem is open and nothing is on its way."""
    ACKNOWLEDGED = enum.auto()
    RUNNING = enum.auto()
    COUNTING = enum.auto()
    NEVER = enum.auto()
    VERIFIED = enum.auto()
    UNWANTED = enum.auto()
    """No rule gives the nightly sync anything to keep."""


@dataclass(frozen=True)
class Arrival:
    site: str
    files: int
    size: int


@dataclass(frozen=True)
class Failure:
    volume: str
    site: str
    step: Step | None
    reason: str
    at: datetime
    holder: str | None


@dataclass(frozen=True)
class LastSync:
    source: SourceState
    holder: str | None
    """Who ran the last sync."""
    awaits: str | None
    standing: VolumeCounts | None
    unfinished: bool
    running: bool
    """A command or a step is at work. Only Airflow knows of its runs between their steps."""
    open_problems: int
    """Without the problems of backfills, which don't fail the nightly sync."""
    acknowledged_problems: int
    arrivals: list[Arrival]
    failures: list[Failure]
    failure_count: int

    @property
    def late_files(self) -> int:
        return sum(lag.files for lag in self.source.lags)

    @property
    def verdict(self) -> Verdict:
        holds = {
            Verdict.APPROVAL: self.awaits,
            Verdict.FAILED: self.open_problems,
            Verdict.OVERDUE: self.source.overdue,
            Verdict.UNSCANNED: self.source.scan_overdue,
            Verdict.RUNNING: self.running,
            Verdict.STOPPED: self.unfinished,
            Verdict.COUNTING: self.source.counting,
            Verdict.BEHIND: self.late_files,
            Verdict.ACKNOWLEDGED: self.acknowledged_problems,
            Verdict.UNWANTED: not self.source.lags,
            Verdict.NEVER: not self.source.scanned_at,
        }
        return next((verdict for verdict, it in holds.items() if it), Verdict.VERIFIED)


def last(db: sa.Connection, source: SourceState) -> LastSync:
    its_own = (Plan.source == source.name, Plan.work == Work.SYNC)
    syncs = sa.select(Plan, PlanRun.holder).outerjoin(PlanRun).where(*its_own)
    newest = db.execute(syncs.order_by(Plan.id.desc()).limit(1)).first()
    since = now(db) - LATELY
    automatic = sa.select(Plan.id).where(Plan.source == source.name, Plan.work.in_(_AUTOMATIC))
    # A count, since with a LIMIT the planner hopes for an early hit, and reads every volume.
    leased = sa.func.count().filter(Replica.lease_until > sa.func.now())
    unfinished = sa.select(sa.func.count(), leased).join_from(Replica, Volume)
    unfinished = unfinished.where(Replica.finished_at.is_(None), Volume.plan_id.in_(automatic))
    table = models.Problem
    nightly = table.plan_id.is_(None) | table.plan_id.in_(automatic)
    counts = problems.count(db, problems.matching([source.name]), problems.BLOCKING, nightly)
    asks = sa.exists().where(
        table.code == Code.APPROVAL, table.blocking, table.plan_id.in_(automatic)
    )
    failed = _failures(source.name, min(since, newest.created_at) if newest else since)
    left, at_work = db.execute(unfinished).one()
    return LastSync(
        source,
        holder=newest.holder if newest else None,
        awaits=newest.awaits if newest and db.scalar(sa.select(asks)) else None,
        standing=outcomes.count_volumes(db, plans.get(db, newest.id)) if newest else None,
        unfinished=bool(left or (newest and not (newest.finished or newest.awaits))),
        running=bool(at_work or runs.is_syncing(db, source.name)),
        open_problems=counts.open,
        acknowledged_problems=counts.acknowledged,
        arrivals=_arrivals(db, automatic, since),
        failures=records(db, Failure, failed.limit(MOST_FAILURES)),
        failure_count=db.scalar(sa.select(sa.func.count()).select_from(failed.subquery())) or 0,
    )


def _arrivals(db: sa.Connection, plan_ids: sa.Select[int], since: datetime) -> list[Arrival]:
    sums = (sa.func.sum(Replica.verified_files), sa.func.sum(Replica.verified_bytes))
    query = (
        sa.select(Replica.site, *(sa.cast(total, sa.BigInteger) for total in sums))
        .join(Volume)
        .where(holdings.VERIFIED, Replica.finished_at >= since, Volume.plan_id.in_(plan_ids))
    )
    return records(db, Arrival, query.group_by(Replica.site).order_by(Replica.site))


def _failures(
    source: str, since: datetime
) -> sa.Select[str, str, Step | None, str | None, datetime | None, str | None]:
    """The deliveries that started and failed, without those that were cancelled as a result."""
    return (
        sa.select(
            *(Volume.name, Replica.site, Replica.failed_step, Replica.reason),
            *(Replica.finished_at, Replica.holder),
        )
        .join_from(Replica, Volume)
        .where(Volume.source == source, Replica.state == State.FAILED)
        .where(Replica.finished_at >= since, Replica.admitted_at.is_not(None))
        .order_by(Replica.finished_at.desc())
    )


def holders(db: sa.Connection, found: Iterable[Problem]) -> dict[tuple[str, str], str | None]:
    """Who made the deliveries that met these problems, by volume and site."""
    query = sa.select(Volume.name, Replica.site, Replica.holder).join_from(Replica, Volume)
    rows = db.execute(query.where(Volume.name.in_({p.volume for p in found if p.volume})))
    return {(volume, site): holder for volume, site, holder in rows}
