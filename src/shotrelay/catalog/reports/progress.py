"""How far behind each source is, and how far each backfill has got."""

from dataclasses import dataclass
from datetime import datetime, timedelta
from zoneinfo import ZoneInfo

import sqlalchemy as sa
from croniter import croniter

from shotrelay.catalog import models
from shotrelay.catalog.database import now, records
from shotrelay.catalog.delivery import holdings
from shotrelay.catalog.models import Campaign, Plan, Replica, Revision, Source, Step, Volume, Work
from shotrelay.catalog.models.monitoring import Backlog, RuleCoverage, SourceSetting
from shotrelay.catalog.plan import rules
from shotrelay.catalog.plan.rules import Rule
from shotrelay.catalog.problems import problems
from shotrelay.catalog.sites import pauses

GRACE = timedelta(hours=2)
"""How long a scheduled run may take to scan its source and plan."""
_RECENT_VOLUMES = 50
_AT_ONE_SITE = (Step.TRANSFER, Step.PUBLISH, Step.AUDIT)
_MOST_ACKNOWLEDGED = 5000
"""Each acknowledged key costs a look-up, for every page and every scrape of the metrics."""
_FORESEEABLE = timedelta(days=36_500)


@dataclass(frozen=True)
class Lag:
    site: str
    files: int
    """Files that the nightly sync has yet to verify, without those with acknowledged problems."""
    seconds: float
    """How long the oldest has waited since it was both found and wanted. 0 if none waits."""


@dataclass(frozen=True)
class SourceState:
    name: str
    url: str
    origin: str
    layout: str
    schedule: str
    timezone: str
    live: bool
    deadline: timedelta | None
    egress_budget: int | None
    scanned_at: datetime | None
    synced_at: datetime | None
    """When a sync last got as far as its plan."""
    due_at: datetime | None
    """The first scheduled run after that. None if its schedule is manual."""
    overdue: bool
    counting: bool
    """Some of its totals are out of date, until a run has counted them again."""
    lags: list[Lag]
    scan_overdue: bool = False
    """Also set if syncs run but skip the scan, for an acknowledged problem or a paused origin."""

    @property
    def in_s3(self) -> bool:
        return self.url.startswith("s3://")


@dataclass(frozen=True)
class Backfill:
    """A backfill's progress. A file counts once for each site. All counts are 0 until approval."""

    rule: Rule
    created_at: datetime
    wanted_files: int
    wanted_bytes: int
    verified_files: int
    verified_bytes: int
    coming_bytes: int
    """What has reached its sites, and is not verified yet."""
    rate_bps: float | None
    """The rate at which its last volumes arrived, summed over its sites."""
    finish_at: datetime | None
    """None if it can't be estimated, because a site that lacks files is paused or receives none."""


def sources(db: sa.Connection) -> list[SourceState]:
    """The state of each configured source."""
    its_syncs = (Plan.source == Source.name, Plan.work == Work.SYNC)
    rows = db.execute(
        sa.select(SourceSetting, Source.layout, Source.scanned_at)
        .add_columns(
            sa.select(sa.func.max(Plan.created_at)).where(*its_syncs).label("synced_at"),
            sa.exists().where(Campaign.source == Source.name, Campaign.stale).label("counting"),
        )
        .join(Source, Source.name == SourceSetting.name)
        .order_by(Source.name)
    )
    moment, states = now(db), []
    for row in rows.mappings():
        facts = dict(row)
        since = facts.pop("scheduled_at")
        due_at = _next_run(row.schedule, row.timezone, max(since, row.synced_at or since))
        overdue = due_at is not None and moment > due_at + GRACE
        lags = _lags(db, row.name, moment)
        scan_at = _next_run(row.schedule, row.timezone, max(since, row.scanned_at or since))
        # A source that no site wants is not scanned.
        facts["scan_overdue"] = bool(lags and scan_at and moment > scan_at + GRACE)
        states.append(SourceState(**facts, due_at=due_at, overdue=overdue, lags=lags))
    return states


def _next_run(schedule: str, timezone: str, after: datetime) -> datetime | None:
    if schedule == "manual":
        return None
    return croniter(schedule, after.astimezone(ZoneInfo(timezone))).get_next(datetime)


def _lags(db: sa.Connection, source: str, moment: datetime) -> list[Lag]:
    nightly = rules.nightly(db, source)
    sites = sorted({site for rule in nightly for site in rule.sites})
    return [_lag(db, source, site, nightly, moment) for site in sites]


def _lag(db: sa.Connection, source: str, site: str, nightly: list[Rule], moment: datetime) -> Lag:
    found_at = sa.func.to_timestamp(Backlog.sequence / 1e6)
    # Rules may overlap, so take the largest backlog of any one rule as a lower bound.
    scans = (
        sa.select(Backlog.campaign, Backlog.sequence, sa.func.max(Backlog.files).label("files"))
        .add_columns(sa.func.min(sa.func.greatest(found_at, models.Rule.created_at)).label("since"))
        .join(models.Rule, models.Rule.id == Backlog.rule_id)
        .where(Backlog.source == source, Backlog.site == site)
        .where(Backlog.rule_id.in_([rule.id for rule in nightly]))
        .group_by(Backlog.campaign, Backlog.sequence)
        .subquery()
    )
    problem = models.Problem
    keys = sa.select(problem.key).where(problem.source == source, problems.ACKNOWLEDGED)
    keys = keys.where(problem.step.not_in(_AT_ONE_SITE) | (problem.site == site))
    acknowledged = (
        sa.select(Revision.campaign, Revision.sequence, sa.func.count().label("files"))
        .where(
            Revision.source == source,
            Revision.key.in_(keys.limit(_MOST_ACKNOWLEDGED)),
            Revision.current,
        )
        .where(rules.wanted(nightly, site), ~holdings.verified_at(site))
        .group_by(Revision.campaign, Revision.sequence)
        .subquery()
    )
    same = (scans.c.campaign == acknowledged.c.campaign) & (
        scans.c.sequence == acknowledged.c.sequence
    )
    left = scans.c.files - sa.func.coalesce(acknowledged.c.files, 0)
    query = sa.select(sa.func.sum(left), sa.func.min(scans.c.since)).where(left > 0)
    files, since = db.execute(query.outerjoin_from(scans, acknowledged, same)).one()
    return Lag(site, int(files or 0), max(0, (moment - (since or moment)).total_seconds()))


@dataclass(frozen=True)
class _AtSite:
    site: str
    wanted_files: int
    wanted_bytes: int
    verified_files: int
    verified_bytes: int


def backfills(db: sa.Connection) -> list[Backfill]:
    """The backfills that aren't finished."""
    table = models.Rule
    unfinished = (~table.configured, ~table.filled, table.source.in_(sa.select(SourceSetting.name)))
    created = dict(db.execute(sa.select(table.id, table.created_at).where(*unfinished)).all())
    return [_backfill(db, rule, created[rule.id]) for rule in rules.read(db, table.id.in_(created))]


def _backfill(db: sa.Connection, rule: Rule, created_at: datetime) -> Backfill:
    table = RuleCoverage
    sums = (table.wanted_files, table.wanted_bytes, table.verified_files, table.verified_bytes)
    query = sa.select(table.site, *(sa.cast(sa.func.sum(n), sa.BigInteger) for n in sums))
    sites = records(db, _AtSite, query.where(table.rule_id == rule.id).group_by(table.site))
    moment, paused = now(db), pauses.paused(db)
    lacking = [at for at in sites if at.verified_files < at.wanted_files]
    recent = [_recent(db, rule, at.site, moment) for at in lacking]
    rates = [0 if at.site in paused else bps for at, (_, bps) in zip(lacking, recent, strict=True)]
    to_go = [at.wanted_bytes - at.verified_bytes for at in lacking]
    coming = [min(size, left) for (size, _), left in zip(recent, to_go, strict=True)]
    finish_at = None
    if lacking and all(rates):
        left = (8 * (size - there) for size, there in zip(to_go, coming, strict=True))
        seconds = max(bits / rate for bits, rate in zip(left, rates, strict=True))
        if seconds < _FORESEEABLE.total_seconds():
            finish_at = moment + timedelta(seconds=seconds)
    return Backfill(
        rule,
        created_at,
        wanted_files=sum(at.wanted_files for at in sites),
        wanted_bytes=sum(at.wanted_bytes for at in sites),
        verified_files=sum(at.verified_files for at in sites),
        verified_bytes=sum(at.verified_bytes for at in sites),
        coming_bytes=sum(coming),
        rate_bps=sum(rates) or None,
        finish_at=finish_at,
    )


def _recent(db: sa.Connection, rule: Rule, site: str, moment: datetime) -> tuple[int, float]:
    """The bytes in flight to the site, and the rate up to now, which falls while nothing comes."""
    its_own = (
        sa.select(Replica.verified_bytes, Replica.admitted_at, Replica.finished_at)
        .join_from(Replica, Volume)
        .join(Plan)
        .where(Plan.rule_id == rule.id, Replica.site == site)
    )
    there = sa.case((Replica.spooled_at.is_not(None), Volume.size), else_=Replica.arrived_bytes)
    sums = (sa.func.sum(sa.func.least(there, Volume.size)), sa.func.min(Replica.admitted_at))
    coming, began = db.execute(its_own.with_only_columns(*sums).where(holdings.ON_ITS_WAY)).one()
    newest = its_own.where(holdings.VERIFIED).order_by(Replica.finished_at.desc())
    recent = db.execute(newest.limit(_RECENT_VOLUMES + 1)).all()
    if coming is None or not (recent or began):
        return 0, 0
    if len(recent) > _RECENT_VOLUMES:
        start = recent[-1].finished_at
    else:
        start = min(filter(None, (began, *(row.admitted_at for row in recent))))
    size: int = int(coming) + sum(row.verified_bytes for row in recent[:_RECENT_VOLUMES])
    seconds: float = (moment - start).total_seconds()
    return int(coming), 8 * size / max(seconds, 0.001)
