"""How well each site has lately kept a live source's deadline."""

from dataclasses import dataclass
from datetime import timedelta

import sqlalchemy as sa
from sqlalchemy.dialects.postgresql import aggregate_order_by

from shotrelay.catalog import models, rules
from shotrelay.catalog.models import Shot, ShotCopy
from shotrelay.catalog.rules import Rule

LATELY = timedelta(hours=24)
_REMEMBERED = timedelta(days=7)
"""An older shot that is still missing shows as lag."""


@dataclass(frozen=True)
class Punctuality:
    """Of the shots that were noticed live in the last week."""

    site: str
    delivered: int
    """Verified there lately."""
    late: int
    """Of those."""
    overdue: int
    """Past their deadline and still not verified."""
    last_seconds: float | None
    """The delay of the last that was delivered."""
    worst_seconds: float | None


def of_source(db: sa.Connection, source: str) -> list[Punctuality]:
    nightly = [rule for rule in rules.in_force(db, source) if rule.nightly]
    sites = sorted({site for rule in nightly for site in rule.sites})
    return [_at(db, source, site, [r for r in nightly if site in r.sites]) for site in sites]


def _at(db: sa.Connection, source: str, site: str, wishes: list[Rule]) -> Punctuality:
    its_copy = sa.and_(
        ShotCopy.shot_id == Shot.id, ShotCopy.site == site, ShotCopy.sequence == Shot.sequence
    )
    lately = ShotCopy.verified_at > sa.func.now() - LATELY
    overdue = sa.and_(
        ShotCopy.site.is_(None), Shot.due_at < sa.func.now(), sa.or_(*map(_wanted_by, wishes))
    )
    delay = sa.cast(sa.extract("epoch", ShotCopy.verified_at - ShotCopy.completed_at), sa.Double)
    newest_first = aggregate_order_by(delay, ShotCopy.verified_at.desc())
    count = sa.func.count()
    query = (
        sa.select(
            count.filter(lately),
            count.filter(lately, ShotCopy.verified_at > Shot.due_at),
            count.filter(overdue),
            sa.type_coerce(sa.func.array_agg(newest_first).filter(lately), sa.ARRAY(sa.Double))[1],
            sa.func.max(delay).filter(lately),
        )
        .outerjoin_from(Shot, ShotCopy, its_copy)
        .where(Shot.source == source, Shot.due_at.is_not(None))
        .where(Shot.completed_at > sa.func.now() - _REMEMBERED)
    )
    return Punctuality(site, *db.execute(query).one())


def _wanted_by(rule: Rule) -> sa.ColumnElement[bool]:
    """A shot that was due before the rule was made can't be late for it."""
    made_at = sa.select(models.Rule.created_at).where(models.Rule.id == rule.id).scalar_subquery()
    tests = [Shot.due_at >= made_at]
    if rule.selection.campaigns:
        tests.append(Shot.campaign.in_(rule.selection.campaigns))
    if rule.selection.shots:
        tests.append(Shot.number.between(*rule.selection.shots))
    return sa.and_(*tests)
