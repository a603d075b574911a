"""Plans: what is missing, and the volumes and replicas that will bring it."""

import secrets
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from datetime import datetime

import sqlalchemy as sa

from shotrelay.catalog import holdings, models, problems, rules
from shotrelay.catalog.database import copy_rows, lock
from shotrelay.catalog.models import Kind, Member, Replica, Revision, State, Volume
from shotrelay.cutting import Cut, Missing
from shotrelay.errors import ShotrelayError
from shotrelay.routes import Route


@dataclass(frozen=True)
class Plan:
    id: int
    source: str
    rounds: int
    created_at: datetime

    def same_work(self) -> sa.Select[int]:
        """The ids of the plans that this one continues, and that continue it."""
        return sa.select(models.Plan.id).where(models.Plan.source == self.source)


_FIELDS = (models.Plan.id, models.Plan.source, models.Plan.rounds, models.Plan.created_at)


def create(db: sa.Connection, source: str) -> Plan:
    return Plan(*db.execute(sa.insert(models.Plan).values(source=source).returning(*_FIELDS)).one())


def get(db: sa.Connection, plan_id: int) -> Plan:
    row = db.execute(sa.select(*_FIELDS).where(models.Plan.id == plan_id)).one_or_none()
    if row is None:
        raise ShotrelayError(f"the catalog has no plan {plan_id}: start a new run")
    return Plan(*row)


def begin_round(db: sa.Connection, plan: Plan) -> None:
    """Become the source's only planner, and take back what hasn't started.

    That is planned again from today's rules, routes and files, as is whatever had a problem.
    """
    lock(db, f"plan {plan.source}")
    db.execute(sa.text("SET LOCAL work_mem = '64MB'"))
    waiting = db.scalars(
        sa.select(Replica.volume_id)
        .join(Volume)
        .where(Volume.plan_id.in_(plan.same_work()))
        .where(Replica.upstream.is_(None), Replica.admitted_at.is_(None))
        .with_for_update(of=Replica)
    ).all()
    ids = sa.any_(sa.literal(list(waiting), sa.ARRAY(sa.BigInteger)))
    db.execute(sa.delete(Member).where(Member.volume_id == ids))
    db.execute(sa.delete(Volume).where(Volume.id == ids))
    problems.clear(db, models.Problem.plan_id.in_(plan.same_work()))
    rounds = {"rounds": models.Plan.rounds + 1}
    db.execute(sa.update(models.Plan).where(models.Plan.id == plan.id).values(rounds))


def missing(
    db: sa.Connection, source: str, campaign: str, sites: Sequence[str]
) -> Iterator[tuple[tuple[str, ...], Missing]]:
    """Wanted, less present and on its way, with the sites that lack it.

    Ordered by those sites and then by shot.
    """
    standing = rules.of_source(db, source)
    held = holdings.by_revision(source, campaign, sa.or_(holdings.VERIFIED, holdings.ON_ITS_WAY))
    lacks = [sa.and_(rules.wanted(standing, s), ~holdings.includes(held, s)) for s in sites]
    lacking = sa.func.concat(*(sa.case((lack, "1"), else_="0") for lack in lacks)).label("lacking")
    query = (
        sa.select(lacking, Revision.id, Revision.key, Revision.size, Revision.shot)
        .add_columns(Revision.kind != Kind.DIRECTORY)
        .outerjoin_from(Revision, held, held.c.revision_id == Revision.id)
        .where(Revision.source == source, Revision.campaign == campaign, sa.or_(*lacks))
        .order_by(lacking, Revision.shot, Revision.key)
    )
    pattern, named = "", tuple[str, ...]()
    with db.execute(query.execution_options(yield_per=20_000)) as rows:
        for row in rows:
            if row[0] != pattern:
                pattern = row[0]
                named = tuple(s for s, bit in zip(sites, pattern, strict=True) if bit == "1")
            yield named, Missing(*row[1:])


def add_volume(
    db: sa.Connection,
    plan: Plan,
    campaign: str,
    cut: Cut,
    route: Route,
    destinations: Collection[str],
    staged: bool,
) -> None:
    sequence = sa.func.pg_get_serial_sequence(f"{models.SCHEMA}.volume", "id")
    number = db.execute(sa.select(sa.func.nextval(sequence))).scalar_one()
    db.execute(
        sa.insert(Volume).values(
            id=number,
            # The random part keeps it apart from a lost catalog's volumes in the same store.
            name=f"{plan.source}-{number:06}-{secrets.token_hex(3)}",
            plan_id=plan.id,
            source=plan.source,
            campaign=campaign,
            sites=list(route),
            files=cut.files,
            size=cut.size,
            image_size=cut.image_size,
            staged=staged,
        )
    )
    members = ((number, revision) for revision in cut.revisions)
    copy_rows(db, Member.__table__, {"volume_id": "int8", "revision_id": "int8"}, members)
    db.execute(
        sa.insert(Replica).values(volume_id=number, state=State.PLANNED),
        [
            {"site": site, "upstream": upstream, "publishes": site in destinations}
            for site, upstream in route.items()
        ],
    )
