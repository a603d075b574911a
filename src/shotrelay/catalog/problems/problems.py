"""Records and reads problems. There may be millions, so readers count them or take pages."""

import enum
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field, replace
from datetime import datetime
from itertools import chain
from typing import Any

import sqlalchemy as sa
from sqlalchemy.dialects.postgresql import JSONB

from shotrelay.catalog import models
from shotrelay.catalog.database import Catalog, any_of, copy_rows
from shotrelay.catalog.models import Step
from shotrelay.catalog.models.problems import Acknowledgement
from shotrelay.catalog.problems.handles import handle_of
from shotrelay.codes import Code
from shotrelay.text import decode, encode, printable

MOST_REPORTED = 10_000
"""A run's report and `status` list no more. `shotrelay problems` pages through all."""

MOST_KEYS_SHOWN = 50
"""A question keeps this many of the keys that it is about."""

_TABLE = models.Problem
IN_FORCE = sa.and_(Acknowledgement.handle == _TABLE.handle, Acknowledgement.ends_at > sa.func.now())
ACKNOWLEDGED = sa.exists().where(IN_FORCE).correlate(_TABLE)
BLOCKING = _TABLE.blocking.is_(True)
GENERAL = _TABLE.key.is_(None) & (_TABLE.code != Code.UNPROVEN)
_COLUMNS = {
    "source": "text",
    "step": "text",
    "code": "text",
    "reason": "text",
    "site": "text",
    "key": "bytea",
    "volume": "text",
    "plan_id": "int8",
    "blocking": "bool",
    "mendable": "bool",
    "campaign": "text",
}
_BATCH = 2000


class Status(enum.StrEnum):
    OPEN = enum.auto()
    """It makes runs fail."""
    ACKNOWLEDGED = enum.auto()
    NOTED = enum.auto()
    """It is only for information, like a socket that was skipped."""


@dataclass(frozen=True)
class AcknowledgementNote:
    """Who acknowledged a problem, why, and until when."""

    reason: str
    person: str
    made_at: datetime
    ends_at: datetime

    def __str__(self) -> str:
        until = f"{self.ends_at.astimezone():%Y-%m-%d %H:%M %Z}"
        return f"acknowledged by {self.person} until {until}: {self.reason}"

    def as_json(self) -> dict[str, object]:
        at, until = self.made_at.isoformat(), self.ends_at.isoformat()
        return {"reason": self.reason, "by": self.person, "at": at, "until": until}


NOTE_COLUMNS = [
    getattr(Acknowledgement, name) for name in ("reason", "person", "made_at", "ends_at")
]


@dataclass(frozen=True)
class Problem:
    source: str
    step: Step
    code: Code
    reason: str
    site: str | None = None
    key: bytes | None = None
    volume: str | None = None
    plan_id: int | None = None
    blocking: bool = True
    retryable: bool = False
    """Planning again at once may fix it. Its column is called `mendable`."""
    campaign: str | None = None
    found_at: datetime | None = field(default=None, compare=False)
    retried_at: datetime | None = field(default=None, compare=False)
    holder: str | None = field(default=None, compare=False)
    about: dict[str, list[str]] | None = field(default=None, compare=False)
    acknowledged: AcknowledgementNote | None = field(default=None, compare=False)

    @property
    def explanation(self) -> list[str]:
        return (self.about or {}).get("lines", [])

    @property
    def first_keys(self) -> list[bytes]:
        return [bytes.fromhex(key) for key in (self.about or {}).get("keys", [])]

    @property
    def handle(self) -> str:
        return handle_of(self.source, self.step, self.site, self.key, self.code)

    @property
    def status(self) -> Status:
        if self.acknowledged:
            return Status.ACKNOWLEDGED
        return Status.OPEN if self.blocking else Status.NOTED

    @property
    def is_open(self) -> bool:
        return self.status == Status.OPEN

    @property
    def is_general(self) -> bool:
        """It concerns a whole source, site or link, and not just some files."""
        return self.key is None and self.code != Code.UNPROVEN

    def __str__(self) -> str:
        subject = printable(self.key) if self.key is not None else self.volume
        line = f"{subject}: {self.reason}" if subject else self.reason
        return f"{line} ({self.acknowledged})" if self.acknowledged else line

    def as_json(self) -> dict[str, object]:
        return {
            "handle": self.handle,
            "source": self.source,
            "key": None if self.key is None else decode(self.key),
            "site": self.site,
            "code": self.code,
            "reason": self.reason,
            "step": self.step,
            "volume": self.volume,
            "blocking": self.is_open,
            "status": self.status,
            "found_at": self.found_at and self.found_at.isoformat(),
            "retried_at": self.retried_at and self.retried_at.isoformat(),
            "acknowledged": self.acknowledged and self.acknowledged.as_json(),
        }


@dataclass(frozen=True)
class Counts:
    open: int = 0
    acknowledged: int = 0
    noted: int = 0

    @property
    def total(self) -> int:
        return self.open + self.acknowledged + self.noted


def record(db: sa.Connection, found: Iterable[Problem]) -> None:
    rows = (
        (
            *(p.source, str(p.step), str(p.code), printable(p.reason), p.site, p.key, p.volume),
            *(p.plan_id, p.blocking, p.retryable, p.campaign, p.handle),
        )
        for p in found
    )
    if first := next(rows, None):
        copy_rows(db, _TABLE.__table__, _COLUMNS | {"handle": "text"}, chain([first], rows))


def explain(
    db: sa.Connection,
    which: sa.ColumnElement[bool],
    lines: Iterable[str] = (),
    keys: Iterable[bytes] = (),
) -> None:
    """Adds to a question what a person needs to answer it. What is left out stays as it is."""
    parts = {"lines": list(map(printable, lines)), "keys": [key.hex() for key in keys]}
    new = sa.literal({name: part for name, part in parts.items() if part}, JSONB)
    db.execute(
        sa.update(_TABLE).where(which).values(about=sa.func.coalesce(_TABLE.about, new).concat(new))
    )


def clear(db: sa.Connection, *which: sa.ColumnElement[bool]) -> None:
    db.execute(sa.delete(_TABLE).where(*which))


def clear_scan(
    db: sa.Connection,
    source: str,
    campaigns: Collection[str] | None = None,
    but: Collection[Code] = (),
) -> None:
    """Clear a scan's problems: the source's own, and those in the campaigns (None: all)."""
    within = sa.true() if campaigns is None else _TABLE.campaign.in_(campaigns)
    found = (_TABLE.source == source, _TABLE.step == Step.SCAN, _TABLE.code.not_in(list(but)))
    clear(db, *found, _TABLE.campaign.is_(None) | within)


def matching(
    sources: Iterable[str] | None = None,
    *,
    handles: Iterable[str] | None = None,
    site: str | None = None,
    step: Step | None = None,
    code: Code | None = None,
    status: Status | None = None,
    containing: str | None = None,
) -> sa.ColumnElement[bool]:
    """A filter for problems. Only the arguments that are given narrow it."""
    tests: list[sa.ColumnElement[bool]] = []
    if sources is not None:
        tests.append(_TABLE.source.in_(list(sources)))
    if handles is not None:
        tests.append(_TABLE.handle == any_handle(handles))
    if site is not None:
        tests.append(_TABLE.site == printable(site))
    if step is not None:
        tests.append(_TABLE.step == step)
    if code is not None:
        tests.append(_TABLE.code == code)
    if status == Status.ACKNOWLEDGED:
        tests.append(ACKNOWLEDGED)
    elif status is not None:
        tests += [~ACKNOWLEDGED, _TABLE.blocking == (status == Status.OPEN)]
    if containing:
        in_key = _TABLE.key.op("LIKE", is_comparison=True)(_pattern(encode(containing)))
        tests.append(in_key | (sa.func.strpos(_TABLE.reason, printable(containing)) > 0))
    return sa.and_(sa.true(), *tests)


def of_rule(rule_id: int | None = None) -> sa.ColumnElement[bool]:
    """The problems of this backfill, or of any."""
    rule = models.Plan.rule_id
    its = sa.select(models.Plan.id).where(rule == rule_id if rule_id else rule.is_not(None))
    return _TABLE.plan_id.is_not(None) & _TABLE.plan_id.in_(its)


def any_handle(handles: Iterable[str]) -> sa.ColumnElement[Any]:
    return sa.any_(sa.literal([printable(handle) for handle in handles], sa.ARRAY(sa.Text)))


def _pattern(part: bytes) -> bytes:
    return b"%" + part.replace(b"\\", b"\\\\").replace(b"%", b"\\%").replace(b"_", b"\\_") + b"%"


def read(
    db: sa.Connection, *which: sa.ColumnElement[bool], most: int | None = None, skip: int = 0
) -> list[Problem]:
    """The matching problems: open ones first, and those of a site before those of files."""
    acknowledged = Acknowledgement.handle.is_not(None)
    order = (acknowledged | ~_TABLE.blocking, ~acknowledged, _TABLE.key.is_not(None))
    query = (
        sa.select(*(getattr(_TABLE, name) for name in _COLUMNS))
        .add_columns(_TABLE.found_at, _TABLE.retried_at, _TABLE.holder, _TABLE.about, *NOTE_COLUMNS)
        .outerjoin_from(_TABLE, Acknowledgement, IN_FORCE)
        .where(*which)
        .order_by(*order, ~_TABLE.mendable, _TABLE.source, _TABLE.key, _TABLE.id)
        .limit(most)
        .offset(skip)
    )
    return [_problem(*row) for row in db.execute(query)]


def _problem(*row: Any) -> Problem:
    own, said = row[: -len(NOTE_COLUMNS)], row[-len(NOTE_COLUMNS) :]
    problem = Problem(*own)
    return problem if said[0] is None else replace(problem, acknowledged=AcknowledgementNote(*said))


def of_sources(db: sa.Connection, sources: Iterable[str]) -> list[Problem]:
    return read(db, matching(sources), most=MOST_REPORTED)


def count(db: sa.Connection, *which: sa.ColumnElement[bool]) -> Counts:
    return Counts(*db.execute(_counting().where(*which)).one())


def count_by_place(
    db: sa.Connection, *which: sa.ColumnElement[bool]
) -> dict[tuple[str, str | None, Step], Counts]:
    """The counts for each source, site and step that has problems."""
    place = (_TABLE.source, _TABLE.site, _TABLE.step)
    query = _counting().add_columns(*place).where(*which).group_by(*place).order_by(*place)
    return {(row.source, row.site, row.step): Counts(*row[:3]) for row in db.execute(query)}


def _counting() -> sa.Select[*tuple[Any, ...]]:
    plain = Acknowledgement.handle.is_(None)
    kinds = (plain & _TABLE.blocking, ~plain, plain & ~_TABLE.blocking)
    counts = (sa.func.count().filter(kind) for kind in kinds)
    return sa.select(*counts).select_from(_TABLE).outerjoin(Acknowledgement, IN_FORCE)


def every(catalog: Catalog, which: sa.ColumnElement[bool]) -> Iterator[Problem]:
    """Yield the matching problems in batches. A slow reader holds no connection between them."""
    number, last = _TABLE.id, 0
    while True:
        with catalog.snapshot() as db:
            query = sa.select(number).where(which, number > last).order_by(number)
            ids = db.scalars(query.limit(_BATCH)).all()
            batch = read(db, number == any_of(ids))
        if not ids:
            return
        yield from batch
        last = ids[-1]
