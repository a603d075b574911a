"""The nightly summary: what needs a person, and then what the last 24 hours brought."""

from collections.abc import Iterator

from shotrelay import text
from shotrelay.catalog import Connection
from shotrelay.catalog.database import now
from shotrelay.catalog.problems import acknowledged_gaps, notifications, problems
from shotrelay.catalog.problems.problems import Status
from shotrelay.catalog.reports import last_audit, last_sync, progress, shot_delays
from shotrelay.catalog.reports.last_sync import LastSync, Verdict
from shotrelay.catalog.sites import registry, space
from shotrelay.monitoring.messages import Message
from shotrelay.steps.context import Context

_MOST_PROBLEMS = 3
_NEARLY_FULL = 0.9
_ATTENTION, _NEWS = True, False
_Lines = Iterator[tuple[bool, str]]


def summarise(ctx: Context, url: str | None = None) -> Message:
    with ctx.catalog.transaction() as db:
        registry.register(db, ctx.config)
    with ctx.catalog.snapshot() as db:
        lines = [line for state in progress.sources(db) for line in _source(db, state)]
        lines += (*_backfills(db), *_sites(db), *_held_back(db))
    attention = [line for kind, line in lines if kind == _ATTENTION]
    news = [line for kind, line in lines if kind == _NEWS]
    verdict = (
        f"{text.count(len(attention), 'thing')} to look at" if attention else "nothing needs you"
    )
    return Message.of(f"shotrelay: {verdict}", [*attention, *[""] * bool(attention), *news], url)


def _source(db: Connection, state: progress.SourceState) -> _Lines:
    sync = last_sync.last(db, state)
    for about in (_problems(db, sync), _arrivals(sync), _deadlines(db, state)):
        yield from ((kind, f"{state.name}: {line}") for kind, line in about)


def _problems(db: Connection, sync: LastSync) -> _Lines:
    state = sync.source
    if state.overdue:
        yield (
            _ATTENTION,
            f"the sync that was due at {state.due_at:%Y-%m-%d %H:%M %Z} hasn't made its plan yet",
        )
    elif state.scan_overdue:
        last = f"since {state.scanned_at:%Y-%m-%d %H:%M %Z}" if state.scanned_at else "yet"
        yield _ATTENTION, f"it hasn't been scanned {last}, so new files go unnoticed"
    its_own = problems.matching([state.name])
    counts = problems.count(db, its_own)
    first = problems.read(db, its_own, problems.matching(status=Status.OPEN), most=_MOST_PROBLEMS)
    yield from ((_ATTENTION, str(problem)) for problem in first)
    if counts.open > len(first):
        more = text.count(counts.open - len(first), "more open problem")
        yield _ATTENTION, f"{more}, which `shotrelay problems` lists"
    if counts.acknowledged:
        yield _NEWS, text.count(counts.acknowledged, "acknowledged problem")
    if sync.failure_count:
        yield _NEWS, f"{sync.failure_count:,} of its deliveries failed"


def _arrivals(sync: LastSync) -> _Lines:
    for arrival in sync.arrivals:
        files = text.count(arrival.files, "file")
        yield _NEWS, f"verified {files} ({text.size(arrival.size)}) at {arrival.site}"
    if not sync.arrivals:
        yield _NEWS, "nothing new arrived" if sync.source.scanned_at else "never scanned"
    for lag in sync.source.lags:
        if lag.files:
            files, waited = text.count(lag.files, "file"), text.duration(lag.seconds)
            stuck = sync.verdict == Verdict.BEHIND or lag.seconds > last_sync.LATELY.total_seconds()
            yield stuck, f"{lag.site} lacks {files}, the oldest for {waited}"


def _deadlines(db: Connection, state: progress.SourceState) -> _Lines:
    for stats in shot_delays.deadline_stats(db, state.name) if state.live else ():
        if stats.overdue:
            yield _ATTENTION, f"{stats.site} lacks {text.count(stats.overdue, 'overdue shot')}"
        if stats.worst_seconds is not None:
            shots, worst = (
                text.count(stats.delivered, "live shot"),
                text.duration(stats.worst_seconds),
            )
            late = f"{stats.late:,} late, the slowest after {worst}"
            yield bool(stats.late), f"{shots} reached {stats.site}, {late}"


def _backfills(db: Connection) -> _Lines:
    for backfill in progress.backfills(db):
        rule = backfill.rule
        line = f"{rule.source}: backfill {rule.id} ({rule.selection}, to {', '.join(rule.sites)})"
        if not rule.approved:
            yield _NEWS, f"{line} hasn't started"
            continue
        line += f" has {text.size(backfill.verified_bytes)} of {text.size(backfill.wanted_bytes)}"
        if backfill.finish_at:
            line += f", {text.duration((backfill.finish_at - now(db)).total_seconds())} to go"
        yield _NEWS, line


def _sites(db: Connection) -> _Lines:
    sites = space.sites(db)
    for site in sites:
        if site.paused:
            yield _NEWS, f"{site.name} is paused"
        elif site.fault:
            yield _ATTENTION, site.fault
        if site.store_free is not None and (site.store_fill or 0) >= _NEARLY_FULL:
            yield _ATTENTION, f"{site.name}: the store has only {text.size(site.store_free)} free"
    for audited in last_audit.of_sites(db, [site.name for site in sites if site.store]):
        later, report = audited.unfinished, audited.finished
        if later and (why := later.stopped):
            yield _ATTENTION, f"{audited.site}: the audit didn't finish: {why}"
        if report and report.damaged:
            damaged = text.count(report.damaged, "damaged file")
            open_still = report.damaged > acknowledged_gaps.damaged_files(
                db, audited.site, report.id
            )
            yield open_still, f"{audited.site}: the audit found {damaged}, not yet repaired"
        elif report:
            read = f"read {text.size(report.read_bytes)}, with {report.repaired:,} repaired"
            yield _NEWS, f"{audited.site}: the audit of {report.started_at:%Y-%m-%d} {read}"


def _held_back(db: Connection) -> _Lines:
    for topic, count in notifications.held_back(db, last_sync.LATELY).items():
        yield _NEWS, f"{topic} failed {text.count(count, 'more time')} after its last message"
