"""A rule says that a selection of a source belongs at some sites.

The configuration gives each source one rule. A backfill adds another, and delivers it until it is
finished (`filled`). From then on the nightly sync keeps it up to date.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import Any

import sqlalchemy as sa

from shotrelay.catalog import models
from shotrelay.catalog.models import Revision
from shotrelay.catalog.models.rules_copy import DroppedRule
from shotrelay.domain.selection import Selection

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

    @property
    def nightly(self) -> bool:
        return self.configured or self.filled

    @property
    def state(self) -> str:
        if self.nightly:
            return "configured" if self.configured else "filled"
        return "filling" if self.approved else "waiting for approval"


def read(db: sa.Connection, *which: sa.ColumnExpressionArgument[bool]) -> list[Rule]:
    return [
        Rule(
            row.source,
            tuple(row.sites),
            Selection(
                frozenset(row.campaigns) if row.campaigns else None,
                None if row.first_shot is None else (row.first_shot, row.last_shot),
                tuple(row.diagnostics) if row.diagnostics else None,
            ),
            *(row.priority, row.id, row.configured, row.approved, row.filled, row.proposed),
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
    return [rule for rule in of_source(db, source) if rule.approved]


def _columns(rule: Rule) -> dict[str, Any]:
    first, last = rule.selection.shots or (None, None)
    return {
        "source": rule.source,
        "sites": list(rule.sites),
        "campaigns": rule.selection.sorted_campaigns,
        "first_shot": first,
        "last_shot": last,
        "diagnostics": rule.selection.diagnostics and list(rule.selection.diagnostics),
        "priority": rule.priority,
    }


def insert(db: sa.Connection, rule: Rule) -> int:
    new = sa.insert(models.Rule).values(_columns(rule))
    new = new.values(configured=rule.configured, approved=rule.approved)
    return db.execute(new.returning(models.Rule.id)).scalar_one()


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
    tests = [sa.and_(Revision.current, Revision.gone_at.is_(None))]
    if selection.campaigns:
        tests.append(Revision.campaign.in_(selection.campaigns))
    if selection.shots:
        tests += [Revision.shot.is_not(None), Revision.shot.between(*selection.shots)]
    if selection.diagnostics:
        matches = Revision.diagnostic.regexp_match(selection.diagnostics_regex)
        tests += [Revision.diagnostic.is_not(None), matches]
    return sa.and_(*tests)


def wanted(rules: Sequence[Rule], site: str) -> sa.ColumnElement[bool]:
    """Whether a `revision` row belongs at the site."""
    return sa.or_(sa.false(), *(selected(rule.selection) for rule in rules if site in rule.sites))
