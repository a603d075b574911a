"""Which nodes get work, at the sites that have several."""

from collections import defaultdict
from collections.abc import Collection, Mapping
from datetime import timedelta

import sqlalchemy as sa
from sqlalchemy.dialects.postgresql import insert

from shotrelay.catalog import models
from shotrelay.catalog.database import lock
from shotrelay.catalog.models import Plan, Replica, Site, State, Step, Work
from shotrelay.catalog.models.nodes import Node
from shotrelay.catalog.plan.plans import AVOID_BROKEN_FOR
from shotrelay.catalog.problems import problems
from shotrelay.catalog.problems.problems import Problem
from shotrelay.codes import Code
from shotrelay.config import Config
from shotrelay.text import printable

LOOK_AGAIN = timedelta(minutes=1)
UP = sa.and_(Node.fault.is_(None), Node.spool_bytes > 0)


def _recent(moment: sa.SQLColumnExpression[object], span: timedelta) -> sa.ColumnElement[bool]:
    """Whether the moment is within `span`, and no run has begun since. A new run retries all."""
    new_run = sa.exists().where(Plan.created_at > moment, Plan.work != Work.LIVE)
    return sa.func.coalesce(sa.and_(moment > sa.func.now() - span, ~new_run), False)


_SUSPENDED = _recent(Node.barred_at, AVOID_BROKEN_FOR)
_DUE = sa.and_(~UP, ~_SUSPENDED, ~_recent(Node.checked_at, LOOK_AGAIN))


def register(db: sa.Connection, config: Config) -> None:
    known: dict[str, set[str]] = defaultdict(set)
    for site, name in db.execute(sa.select(Node.site, Node.name)):
        known[site].add(name)
    named = {name: list(site.nodes) for name, site in config.sites.items() if site.has_several}
    for site in sorted(known.keys() | named.keys()):
        names = named.get(site, [])
        if known[site] == set(names):
            continue
        lock(db, f"nodes {site}")
        db.execute(sa.delete(Node).where(Node.site == site, Node.name.not_in(names)))
        for name in names:
            db.execute(insert(Node).values(site=site, name=name).on_conflict_do_nothing())
        if not known[site]:
            _inherit(db, site, names[0])
        elif not names and (only := config.sites.get(site)):
            its = Replica.node == (only.ssh or only.ssh_conn_id or "")
            db.execute(sa.update(Replica).where(Replica.site == site, its).values(node=""))
        db.execute(sa.update(Site).where(Site.name == site).values(ready_at=None))
        _show_problems(db, config, site)


def _inherit(db: sa.Connection, site: str, name: str) -> None:
    """When a site gets several nodes, the first one takes over its spool and its work."""
    size = sa.select(Site.spool_bytes).where(Site.name == site).scalar_subquery()
    db.execute(sa.update(Node).filter_by(site=site, name=name).values(spool_bytes=size))
    held = sa.and_(Replica.node == "", sa.or_(Replica.reserved_bytes > 0, Replica.in_spool))
    db.execute(sa.update(Replica).where(Replica.site == site, held).values(node=name))


def spools(db: sa.Connection) -> dict[str, dict[str, int]]:
    """For each site that has several nodes, the sizes of the spools that may take work."""
    found: dict[str, dict[str, int]] = {}
    query = sa.select(Node.site, Node.name, Node.spool_bytes, UP).order_by(Node.site, Node.name)
    for site, name, size, up in db.execute(query):
        found.setdefault(site, {}).update({name: size} if up else {})
    return found


def _names(db: sa.Connection, site: str, which: sa.ColumnElement[bool]) -> set[str]:
    return set(db.scalars(sa.select(Node.name).where(Node.site == site, which)))


def up(db: sa.Connection, site: str) -> set[str]:
    return _names(db, site, UP)


def down(db: sa.Connection, site: str) -> set[str]:
    return _names(db, site, Node.fault.is_not(None))


def due(db: sa.Connection, site: str) -> set[str]:
    """The nodes that get no work, and should be checked again."""
    return _names(db, site, _DUE)


def sites_due(db: sa.Connection) -> set[str]:
    return set(db.scalars(sa.select(Node.site).where(_DUE)))


def record(
    db: sa.Connection,
    config: Config,
    site: str,
    sizes: Mapping[str, int],
    faults: Mapping[str, str],
) -> int:
    """Record which nodes passed their check and which failed. Returns the smallest spool in use."""
    lock(db, f"nodes {site}")
    look = sa.update(Node).where(Node.site == site).values(checked_at=sa.func.clock_timestamp())
    for name, size in sizes.items():
        sound = look.where(Node.name == name, ~_SUSPENDED)
        db.execute(sound.values(spool_bytes=size, fault=None))
    for name, fault in faults.items():
        db.execute(look.where(Node.name == name).values(fault=printable(fault)))
    if not up(db, site):
        # The site must keep at least one node, so end the suspensions.
        spared = look.where(Node.name.in_(list(sizes)))
        db.execute(spared.values(fault=None, barred_at=None))
    _show_problems(db, config, site)
    return min(spools(db).get(site, {}).values(), default=min(sizes.values()))


def record_look(db: sa.Connection, site: str, names: Collection[str]) -> None:
    looked_at = sa.update(Node).where(Node.site == site, Node.name.in_(list(names)))
    db.execute(looked_at.values(checked_at=sa.func.clock_timestamp()))


def suspend(
    db: sa.Connection, config: Config, site: str, name: str, fault: str, plan_id: int
) -> None:
    """Give the node no work, unless it is the site's last node or this didn't help last time."""
    lock(db, f"nodes {site}")
    arrived = Replica.state.in_([State.SPOOLED, State.VERIFIED])
    helped = sa.exists().where(Replica.site == site, arrived, Replica.finished_at > Node.barred_at)
    in_this_run = sa.exists().where(Plan.id == plan_id, Plan.created_at < Node.barred_at)
    if up(db, site) > {name} and name not in _names(db, site, in_this_run & ~helped):
        this = sa.update(Node).filter_by(site=site, name=name)
        db.execute(this.values(fault=printable(fault), barred_at=sa.func.clock_timestamp()))
        _show_problems(db, config, site)


def _show_problems(db: sa.Connection, config: Config, site: str) -> None:
    """Record a problem for each failed node.

    It belongs to no plan, and lasts until the node works.
    """
    faulty = sa.select(Node.name, Node.fault).where(Node.site == site, Node.fault.is_not(None))
    reasons = [f"the node {name} gets no work: {fault}" for name, fault in db.execute(faulty)]
    now = {
        Problem(name, Step.PLAN, Code.NODE_DOWN, printable(reason), site, blocking=False)
        for name, source in config.sources.items()
        if site in config.reachable(source.origin)
        for reason in reasons
    }
    table = models.Problem
    these = (table.site == site, table.step == Step.PLAN, table.plan_id.is_(None))
    if now != set(problems.read(db, *these)):
        problems.clear(db, *these)
        problems.record(db, now)
