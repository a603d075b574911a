"""What is downloaded from each source in a month. A volume counts as soon as it is admitted."""

from datetime import timedelta

import sqlalchemy as sa
from sqlalchemy.dialects.postgresql import insert

from shotrelay.catalog.models import Plan, Replica, Rule, State, Volume, Work
from shotrelay.catalog.models.monitoring import SourceSetting
from shotrelay.catalog.models.upkeep import Egress

_KEPT_BACK = 0.1
_FIRST_DAY = sa.func.date_trunc("month", sa.func.timezone("UTC", sa.func.now()))
_THIS_MONTH = sa.cast(_FIRST_DAY, sa.Date)
_LAST_MONTH = sa.cast(sa.func.date_trunc("month", _FIRST_DAY - timedelta(days=1)), sa.Date)


def add(db: sa.Connection, source: str, work: Work, size: int) -> None:
    new = insert(Egress).values(source=source, month=_THIS_MONTH, can_wait=work.can_wait, size=size)
    db.execute(new.on_conflict_do_update("egress_pk", set_={"size": Egress.size + size}))


def _sum(db: sa.Connection, source: str, *which: sa.ColumnElement[bool]) -> int:
    total = sa.select(sa.func.sum(Egress.size)).where(Egress.source == source, *which)
    return int(db.scalar(total) or 0)


def used(db: sa.Connection, source: str) -> int:
    return _sum(db, source, Egress.month == _THIS_MONTH)


def budget(db: sa.Connection, source: str) -> int | None:
    return db.scalar(sa.select(SourceSetting.egress_budget).where(SourceSetting.name == source))


def left(db: sa.Connection, source: str, work: Work) -> int | None:
    """What this kind of work may still download in this month. None without a budget."""
    if (most := budget(db, source)) is None:
        return None
    kept = _kept_for_syncs(db, source, most) if work.can_wait else 0
    return max(0, most - used(db, source) - kept)


def _kept_for_syncs(db: sa.Connection, source: str, most: int) -> int:
    """What the nightly sync has planned, or may still need by the measure of last month."""
    waiting = sa.select(sa.func.sum(Volume.size)).select_from(Replica).join(Volume).join(Plan)
    waiting = waiting.where(Volume.source == source, Volume.downloaded, ~Volume.from_store)
    waiting = waiting.where(Replica.upstream.is_(None), Replica.state == State.PLANNED)
    planned = db.scalar(waiting.where(Plan.work.in_([w for w in Work if not w.can_wait])))
    expected = 0
    if db.scalar(sa.select(sa.exists().where(Rule.source == source, Rule.configured))):
        last, this = (
            _sum(db, source, ~Egress.can_wait, Egress.month == month)
            for month in (_LAST_MONTH, _THIS_MONTH)
        )
        # A first sync may have used all of last month's budget.
        expected = max(int(_KEPT_BACK * most), min(last, most // 2)) - this
    return max(int(planned or 0), expected)
