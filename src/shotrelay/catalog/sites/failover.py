"""Moves work away from a node that is down or no longer configured.

A replica that has only reserved space moves to another node. Any other is cancelled, and its files
are planned again in a new volume. So a node that comes back can't confuse the two.
"""

import sqlalchemy as sa
from sqlalchemy.orm import aliased

from shotrelay.catalog.delivery import admission, replicas
from shotrelay.catalog.models import Plan, Replica, State, Volume
from shotrelay.catalog.models.nodes import Node
from shotrelay.catalog.plan import plans
from shotrelay.catalog.sites import nodes


def _on_lost_node(replica: type[Replica]) -> sa.ColumnElement[bool]:
    working = sa.exists().where(Node.site == replica.site, nodes.UP).correlate(replica)
    others_work = sa.and_(working, ~working.where(Node.name == replica.node))
    # The one node of a site has no name, and no row.
    has_one = ~sa.exists().where(Node.site == replica.site).correlate(replica)
    return sa.and_(replica.node != "", others_work | has_one)


def _stranded() -> sa.ColumnElement[bool]:
    sender = aliased(Replica)
    from_there = sa.exists().where(
        sender.volume_id == Replica.volume_id,
        sender.site == Replica.upstream,
        _on_lost_node(sender),
    )
    cut_off = _on_lost_node(Replica) | (Replica.spooled_at.is_(None) & from_there)
    return sa.and_(Replica.reserved_bytes > 0, Replica.finished_at.is_(None), cut_off)


def move_off_lost_nodes(db: sa.Connection) -> None:
    query = sa.select(Volume.source).distinct().join_from(Replica, Volume).where(_stranded())
    if not (sources := db.scalars(query).all()):
        return
    plans.lock_planning(db, *sources)
    admission.lock_admission(db)
    theirs = Replica.volume_id.in_(sa.select(Volume.id).where(Volume.source.in_(sources)))
    admission.move(db, theirs, _on_lost_node(Replica), Replica.state == State.PLANNED)
    lost = db.scalars(sa.select(Replica.id).where(theirs, _stranded())).all()
    if lost:
        replicas.cancel(db, "its node was lost: its files will be sent in another volume", lost)
        plans.mark_outdated(db, Plan.source.in_(sources))
