"""A person can acknowledge a problem, so that it doesn't fail runs until a given date."""

import re
from collections.abc import Collection, Iterable
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta, tzinfo

import sqlalchemy as sa
from sqlalchemy.dialects.postgresql import distinct_on, insert

from shotrelay.catalog import history, models
from shotrelay.catalog.history import Action
from shotrelay.catalog.models.problems import Acknowledgement
from shotrelay.catalog.problems import problems
from shotrelay.catalog.problems.problems import AcknowledgementNote, Problem
from shotrelay.codes import QUESTIONS
from shotrelay.config.units import parse_moment
from shotrelay.errors import UsageError
from shotrelay.text import printable

LONGEST_REASON = 1000
_IN_FORCE = Acknowledgement.ends_at > sa.func.now()
_UNITS = {"h": "hours", "d": "days", "w": "weeks"}


@dataclass(frozen=True)
class Entry:
    problem: Problem
    """The problem as it was when it was acknowledged."""
    standing: bool
    """Whether the latest run found it again."""


def parse_end(typed: str, zone: tzinfo | None = None) -> datetime:
    """Parse a date, a time or a duration. A date includes its last second, in `zone` or locally."""
    typed = typed.strip()
    with suppress(ValueError, OverflowError):
        if span := re.fullmatch(r"(\d+) ?(h|hours?|d|days?|w|weeks?)", typed):
            if not int(span[1]):
                raise UsageError(f"until: {typed} would end at once; give a later time, like 14d")
            return datetime.now(UTC) + timedelta(**{_UNITS[span[2][0]]: int(span[1])})
        return parse_moment(typed, zone, end=True)
    raise UsageError(
        f"until: '{printable(typed)}' is not a date; write it like 2031-03-31, "
        f"2031-03-31T09:00 or 14d"
    )


def acknowledge(
    db: sa.Connection, which: sa.ColumnElement[bool], *, reason: str, until: datetime, person: str
) -> int:
    """Acknowledge the problems that match now. Returns the number of their handles."""
    reason = printable(reason.strip())
    if not 0 < len(reason) <= LONGEST_REASON:
        raise UsageError(
            f"reason: say why the problem can wait, in at most {LONGEST_REASON:,} characters"
        )
    if until <= db.execute(sa.select(sa.func.clock_timestamp())).scalar_one():
        raise UsageError(
            f"until: {until.astimezone():%Y-%m-%d %H:%M %Z} is in the past; give a later date"
        )
    _refuse_questions(db, which)
    db.execute(sa.delete(Acknowledgement).where(~_IN_FORCE))
    table = models.Problem
    names = ("handle", "source", "step", "site", "key", "code")
    what = {name: getattr(table, name) for name in names}
    said = {"reason": reason, "person": printable(person), "ends_at": until}
    chosen = (
        sa.select(*what.values(), table.reason, *map(sa.literal, said.values()))
        .where(which)
        .ext(distinct_on(table.handle))
        .order_by(table.handle)
    )
    new = insert(Acknowledgement).from_select([*what, "problem", *said], chosen)
    again = new.on_conflict_do_update("acknowledgement_pk", set_=said | {"made_at": sa.func.now()})
    done = again.returning(Acknowledgement.source, Acknowledgement.handle)
    note = f" until {until.astimezone():%Y-%m-%d %H:%M %Z}: {reason}"
    return _record(db, done.cte(), person, Action.ACKNOWLEDGE, note)


def _record(db: sa.Connection, done: sa.CTE, person: str, action: Action, note: str = "") -> int:
    """Runs the change, and adds it to each source's history. Returns the number of handles."""
    source, handle = done.c
    each = sa.select(source, sa.func.count(), sa.func.min(handle)).group_by(source)
    rows = db.execute(each).all()
    for name, number, first in rows:
        what = f"problem {first}" if number == 1 else f"{number:,} problems"
        history.record(db, person, action, name, f"{what} of {name}{note}")
    return sum(number for _, number, _ in rows)


def _refuse_questions(db: sa.Connection, which: sa.ColumnElement[bool]) -> None:
    """Refuse to acknowledge a question: plans, scans or audits would be discarded unnoticed."""
    for problem in problems.read(db, which, models.Problem.code.in_(QUESTIONS), most=1):
        raise UsageError(
            f"problem {problem.handle} is a question, which must be answered and can't be "
            f"acknowledged: {problem.reason}"
        )


def withdraw(
    db: sa.Connection, handles: Collection[str], sources: Iterable[str], person: str
) -> int:
    """Withdraw these acknowledgements. If one of them isn't in the sources, withdraw none."""
    chosen = (Acknowledgement.handle == problems.any_handle(handles), _of(sources))
    known = set(db.scalars(sa.select(Acknowledgement.handle).where(*chosen)))
    for handle in sorted(set(handles) - known):
        raise UsageError(
            f"{printable(handle)} isn't acknowledged: "
            "look at the list again (`shotrelay problems acknowledgements`)"
        )
    return _withdraw(db, sa.and_(*chosen), person)


def withdraw_all(db: sa.Connection, sources: Iterable[str], person: str) -> int:
    return _withdraw(db, _of(sources), person)


def _withdraw(db: sa.Connection, which: sa.ColumnElement[bool], person: str) -> int:
    gone = sa.delete(Acknowledgement).where(which)
    done = gone.returning(Acknowledgement.source, Acknowledgement.handle)
    return _record(db, done.cte(), person, Action.WITHDRAW)


def end(db: sa.Connection, *which: sa.ColumnElement[bool]) -> None:
    """Ends those whose problem was fixed, or they would hide the next damage to the same file."""
    standing = sa.exists().where(models.Problem.handle == Acknowledgement.handle)
    db.execute(sa.delete(Acknowledgement).where(*which, ~standing))


def covers(db: sa.Connection, problem: Problem) -> bool:
    query = sa.select(Acknowledgement.handle).where(Acknowledgement.handle == problem.handle)
    return db.scalar(query.where(_IN_FORCE)) is not None


def count(db: sa.Connection, sources: Iterable[str]) -> int:
    return db.execute(sa.select(sa.func.count()).where(_of(sources))).scalar_one()


def read(
    db: sa.Connection, sources: Iterable[str], *, most: int, skip: int = 0, idle: bool = False
) -> list[Entry]:
    """The current ones, or only the `idle` ones, which have no problem. The first ends first."""
    table = Acknowledgement
    standing = sa.exists().where(models.Problem.handle == table.handle)
    query = (
        sa.select(standing, table.source, table.step, table.code, table.problem, table.site)
        .add_columns(table.key, *problems.NOTE_COLUMNS)
        .where(_of(sources), ~standing if idle else sa.true())
        .order_by(table.ends_at, table.source, table.key.nulls_first(), table.handle)
        .limit(most)
        .offset(skip)
    )
    return [
        Entry(
            Problem(source, step, code, why, site, key, acknowledged=AcknowledgementNote(*said)),
            stands,
        )
        for stands, source, step, code, why, site, key, *said in db.execute(query)
    ]


def _of(sources: Iterable[str]) -> sa.ColumnElement[bool]:
    return sa.and_(Acknowledgement.source.in_(list(sources)), _IN_FORCE)
