"""A rule says that a selection of a source belongs at some sites.

The configuration gives each source one rule. A backfill adds another, and delivers it until it is
finished (`filled`). From then on the nightly sync keeps it up to date.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import datetime, timedelta
from typing import Any

import sqlalchemy as sa

from shotrelay.catalog import models
from shotrelay.catalog.database import any_key
from shotrelay.catalog.models import Revision
from shotrelay.catalog.models.rules_copy import DroppedRule
from shotrelay.domain.embargo import Embargo
from shotrelay.domain.selection import Selection, regex, start
from shotrelay.text import encode

NIGHTLY_PRIORITY = 100
USUAL_PRIORITY = 50


@dataclass(frozen=True)
class Rule:
    source: str
    sites: tuple[str, ...]
    selection: Selection
    priority: int = USUAL_PRIORITY
    id: int = 0
    configured: bool = False
    approved: bool = False
    filled: bool = False
    proposed: bool = False
    made_by: str | None = None

    @property
    def nightly(self) -> bool:
        return self.configured or self.filled

    def __str__(self) -> str:
        return f"rule {self.id}: {self.selection} of {self.source}, at {', '.join(self.sites)}"

    @property
    def state(self) -> str:
        if self.nightly:
            return "configured" if self.configured else "filled"
        return "filling" if self.approved else "waiting for approval"


def selection_in(row: sa.Row[*tuple[Any, ...]]) -> Selection:
    span = None if row.first_shot is None else (row.first_shot, row.last_shot)
    return Selection.stored(row.campaigns, span, row.diagnostics, row.details)


def read(db: sa.Connection, *which: sa.ColumnExpressionArgument[bool]) -> list[Rule]:
    return [
        Rule(
            row.source,
            tuple(row.sites),
            selection_in(row),
            *(row.priority, row.id, row.configured, row.approved, row.filled, row.proposed),
            row.made_by,
        )
        for row in db.execute(sa.select(models.Rule).where(*which).order_by(models.Rule.id))
    ]


def get(db: sa.Connection, rule_id: int) -> Rule | None:
    return next(iter(read(db, models.Rule.id == rule_id)), None)


def of_source(db: sa.Connection, source: str) -> list[Rule]:
    return read(db, models.Rule.source == source)


def nightly(db: sa.Connection, source: str) -> list[Rule]:
    return [rule for rule in in_force(db, source) if rule.nightly]


def in_force(db: sa.Connection, source: str) -> list[Rule]:
    return under_embargoes(db, source, [rule for rule in of_source(db, source) if rule.approved])


def embargoes(db: sa.Connection, source: str) -> list[Embargo]:
    table = models.upkeep.Embargo
    rows = db.execute(sa.select(table).where(table.source == source).order_by(table.id))
    return [
        Embargo(
            *(source, frozenset(row.campaigns or ()) or None, frozenset(row.sites)),
            *(row.group, row.mode, row.until),
        )
        for row in rows
    ]


def under_embargoes(db: sa.Connection, source: str, rules: Sequence[Rule]) -> list[Rule]:
    """What the rules may ask for. A rule is split if its sites may have different parts of it."""
    standing, allowed = embargoes(db, source), []
    for rule in rules:
        parts = defaultdict[Selection, list[str]](list)
        for site in rule.sites:
            left: Selection | None = rule.selection
            for embargo in (one for one in standing if site not in one.sites):
                left = left and left.minus(embargo.selection)
            if left:
                parts[left].append(site)
        split = [replace(rule, sites=tuple(at), selection=part) for part, at in parts.items()]
        allowed += split or [replace(rule, sites=())]
    return allowed


def _columns(rule: Rule) -> dict[str, Any]:
    first, last = rule.selection.span or (None, None)
    return {
        "source": rule.source,
        "sites": list(rule.sites),
        "campaigns": rule.selection.sorted_campaigns,
        "first_shot": first,
        "last_shot": last,
        "diagnostics": rule.selection.diagnostics and list(rule.selection.diagnostics),
        "details": rule.selection.details,
        "priority": rule.priority,
    }


def insert(db: sa.Connection, rule: Rule) -> int:
    new = sa.insert(models.Rule).values(_columns(rule))
    new = new.values(configured=rule.configured, approved=rule.approved, made_by=rule.made_by)
    return db.execute(new.returning(models.Rule.id)).scalar_one()


def redefine(db: sa.Connection, old: Rule, new: Rule) -> None:
    """Gives a rule other sites or another selection. The stores see a drop and a new rule."""
    record_dropped(db, old, next_moment(db))
    update(db, old.id, **_columns(new), created_at=next_moment(db))


def record_dropped(db: sa.Connection, rule: Rule, when: datetime) -> None:
    db.execute(sa.insert(DroppedRule).values(**_columns(rule), dropped_at=when))


def next_moment(db: sa.Connection) -> datetime:
    """The time for a change of rules: now, or just after the latest change if that is later.

    The latest change may come from a lost catalog whose clock was ahead.
    """
    times = (models.Rule.created_at, DroppedRule.dropped_at)
    later = (sa.select(sa.func.max(t) + timedelta(microseconds=1)).label(None) for t in times)
    moment: datetime = db.execute(sa.select(sa.func.greatest(sa.func.now(), *later))).scalar_one()
    return moment


def update(db: sa.Connection, rule_id: int, **values: Any) -> None:
    db.execute(sa.update(models.Rule).where(models.Rule.id == rule_id).values(values))


def delete(db: sa.Connection, rule_id: int) -> None:
    db.execute(sa.delete(models.Rule).where(models.Rule.id == rule_id))


def sites_of(rules: Sequence[Rule], campaign: str) -> list[str]:
    return sorted({s for rule in rules if rule.selection.touches(campaign) for s in rule.sites})


def campaigns_of(rules: Sequence[Rule]) -> frozenset[str] | None:
    """The campaigns that the rules want. None if a rule wants all of them."""
    if any(rule.selection.campaigns is None for rule in rules):
        return None
    return frozenset(name for rule in rules for name in rule.selection.campaigns or ())


def selected(selection: Selection) -> sa.ColumnElement[bool]:
    """Whether a `revision` row is in the selection, and still in the source."""
    return sa.and_(Revision.current, Revision.gone_at.is_(None), matches(selection))


def matches(selection: Selection, file: type[Revision] = Revision) -> sa.ColumnElement[bool]:
    """Whether a `revision` row is in the selection. It is never null."""
    tests = [~matches(part, file) for part in selection.without]
    if selection.campaigns:
        tests.append(file.campaign.in_(selection.campaigns))
    if selection.shots:
        single = [first for first, last in selection.shots if first == last]
        ranges = (file.shot.between(*ends) for ends in selection.shots if ends[0] != ends[1])
        tests += [file.shot.is_not(None), sa.or_(*[file.shot.in_(single)] * bool(single), *ranges)]
    if selection.diagnostics:
        named = file.diagnostic.regexp_match(regex(selection.diagnostics))
        tests += [file.diagnostic.is_not(None), named]
    if selection.keys:
        globs = (_matches_key(file, glob) for glob in selection.key_globs)
        exact = [file.key == any_key(selection.exact_keys)] * bool(selection.exact_keys)
        tests.append(sa.or_(*exact, *globs))
    return sa.and_(sa.true(), *tests)


def _matches_key(file: type[Revision], glob: str) -> sa.ColumnElement[bool]:
    found = getattr(sa.func, models.SCHEMA).key_text(file.key, type_=sa.Text)
    first = encode(start(glob))
    # The range lets the index find them. No character ends in the byte 0xFF.
    within = (file.key >= first, file.key < first[:-1] + bytes([first[-1] + 1])) if first else ()
    return sa.and_(*within, found.regexp_match(regex([glob])))


def wanted(rules: Sequence[Rule], site: str) -> sa.ColumnElement[bool]:
    """Whether a `revision` row belongs at the site."""
    return sa.or_(sa.false(), *(selected(rule.selection) for rule in rules if site in rule.sites))
