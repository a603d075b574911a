"""Brings the configuration's embargoes into force, and ends them when their time is up."""

from collections import defaultdict

import sqlalchemy as sa

from shotrelay.catalog import models
from shotrelay.catalog.database import now
from shotrelay.catalog.delivery import holdings, replicas
from shotrelay.catalog.models import Plan, Replica, Revision, Step, Volume, Work, upkeep
from shotrelay.catalog.plan import plans, rules
from shotrelay.catalog.problems import problems
from shotrelay.catalog.problems.problems import Problem
from shotrelay.catalog.scan.listing import note_modes
from shotrelay.catalog.totals import coverage
from shotrelay.codes import Code
from shotrelay.config import Config
from shotrelay.domain.embargo import Embargo
from shotrelay.domain.layouts import campaign_order


def register(db: sa.Connection, config: Config) -> None:
    table = upkeep.Embargo
    known = set(db.scalars(sa.select(table.source))) & config.sources.keys()
    for source in sorted(known | {one.source for one in config.embargoes}):
        settings, standing = config.sources[source], config.embargoes_at(source, now(db))
        if changed := set(standing) ^ set(rules.embargoes(db, source)):
            # This also waits for the plans that are being made.
            plans.mark_outdated(db, Plan.source == source)
            db.execute(sa.delete(table).where(table.source == source))
            for one in standing:
                parts = {"campaigns": one.selection.sorted_campaigns, "sites": sorted(one.sites)}
                db.execute(sa.insert(table).values(vars(one) | parts))
        for one in standing:
            _stop_deliveries(db, one, settings.origin)
        for one in changed:
            coverage.outdate(db, source, one.selection)
            if one.mode is not None:
                keys = sa.select(Revision.source, Revision.key).filter_by(
                    source=source, current=True
                )
                note_modes(db, keys.where(rules.matches(one.selection)))
        note_breaches(db, source, config.stores)


def _elsewhere(embargo: Embargo) -> list[sa.ColumnElement[bool]]:
    within = Volume.campaign.in_(embargo.campaigns) if embargo.campaigns else sa.true()
    return [Volume.source == embargo.source, within, Replica.site.not_in(embargo.sites)]


def _stop_deliveries(db: sa.Connection, embargo: Embargo, origin: str) -> None:
    """The origin may read its source, and a store may give up what it has."""
    stores = Replica.publishes & (Plan.work != Work.RESTORE)
    relays = Replica.upstream.is_not(None) & (Replica.site != origin)
    query = sa.select(Replica.id, Plan.id).select_from(Replica).join(Volume).join(Plan)
    query = query.where(*_elsewhere(embargo), Replica.finished_at.is_(None), stores | relays)
    if found := db.execute(query).all():
        plans.mark_outdated(db, Plan.id.in_({plan for _, plan in found}))
        replicas.cancel(db, str(embargo), [replica for replica, _ in found])


def note_breaches(db: sa.Connection, source: str, stores: list[str]) -> None:
    """Keeps one problem for each store that has what it may not have."""
    campaigns, why = defaultdict[str, set[str]](set), {}
    for embargo in rules.embargoes(db, source):
        query = sa.select(Replica.site, Volume.campaign).join(Volume).distinct()
        there = (*_elsewhere(embargo), holdings.VERIFIED, Replica.site.in_(stores))
        for site, campaign in db.execute(query.where(*there)):
            campaigns[site].add(campaign if embargo.campaigns else "")
            why[site] = embargo
    found = set()
    for site, names in campaigns.items():
        part = "" if "" in names else f" --campaigns {','.join(sorted(names, key=campaign_order))}"
        reason = (
            f"{site} has copies although {why[site]}. Evict them "
            f"(`shotrelay evict {source} --site {site}{part}`)"
        )
        found.add(Problem(source, Step.PLAN, Code.EMBARGO, reason, site))
    ours = problems.matching([source], code=Code.EMBARGO) & models.Problem.plan_id.is_(None)
    if found != set(problems.read(db, ours)):
        problems.clear(db, ours)
        problems.record(db, found)
