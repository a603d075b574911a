"""Standing wishes: this selection of a source belongs at these sites."""

from collections.abc import Sequence
from dataclasses import dataclass

import sqlalchemy as sa

from shotrelay.catalog import models
from shotrelay.catalog.models import Revision


@dataclass(frozen=True)
class Rule:
    id: int
    sites: list[str]
    campaigns: list[str] | None

    def touches(self, campaign: str) -> bool:
        return self.campaigns is None or campaign in self.campaigns

    def selects(self) -> sa.ColumnElement[bool]:
        return sa.true() if self.campaigns is None else Revision.campaign.in_(self.campaigns)


def of_source(db: sa.Connection, source: str) -> list[Rule]:
    table = models.Rule
    query = sa.select(table.id, table.sites, table.campaigns).where(table.source == source)
    return [Rule(*row) for row in db.execute(query.order_by(table.id))]


def sites_of(rules: Sequence[Rule], campaign: str) -> list[str]:
    return sorted({site for rule in rules if rule.touches(campaign) for site in rule.sites})


def campaigns_of(rules: Sequence[Rule]) -> frozenset[str] | None:
    """None if any campaign may be wanted."""
    if any(rule.campaigns is None for rule in rules):
        return None
    return frozenset(campaign for rule in rules for campaign in rule.campaigns or ())


def wanted(rules: Sequence[Rule], site: str) -> sa.ColumnElement[bool]:
    """Whether a `revision` row belongs at the site."""
    selected = sa.or_(sa.false(), *(rule.selects() for rule in rules if site in rule.sites))
    return sa.and_(Revision.current, Revision.gone_at.is_(None), selected)
